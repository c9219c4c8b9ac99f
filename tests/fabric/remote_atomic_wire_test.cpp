// The frames of atomics, against a peer that says only what a test has it say.
#include "fabric/core/wire.h"
#include "fabric/fixture.h"
#include "fabric/setup/address.h"
#include "fabric/setup/providers.h"

namespace farblock::fabric {
namespace {

using test::must;
using wire::Type;

/// Listens with a provider alone, and takes one link.
class ScriptedCore final : public LinkEvents {
 public:
  explicit ScriptedCore(const std::string& address)
      : scheme_(address.substr(0, address.find(':'))) {
    ProviderAddress place;
    std::vector<os::IpAddress> near;
    if (address != scheme_ && scheme_ != "shm") {
      place.ip = near.emplace_back(must(os::parse_ip(must(Address::parse(address)).host, 0)));
    }
    domain_ = must(must(find_provider(scheme_))->open(near, {}));
    worker_ = must(domain_->create_worker());
    listener_ = must(worker_->listen(place, [this](auto came) { incoming_ = std::move(came); }));
  }

  [[nodiscard]] std::string address() const {
    const ProviderAddress place = listener_->address();
    if (scheme_ == "shm") return "shm:" + place.path;
    return scheme_ + "://" + (place.ip ? place.ip->to_string() : "@" + place.path);
  }

  void say(const wire::Prefix& prefix, Bytes fields = {}) {
    unsent_.push_back(std::string(text_of(bytes_of(prefix))) + std::string(text_of(fields)));
  }

  void poll() {
    worker_->poll();
    if (incoming_) link_ = must(worker_->adopt(std::move(incoming_), *this));
    while (link_ && !unsent_.empty() &&
           link_->send({}, {.head = bytes_of_text(unsent_.front())}) != Posted::kBusy) {
      unsent_.pop_front();
    }
    worker_->submit();
  }

  std::deque<wire::Prefix> heard;

 private:
  void on_frame(Bytes head, Bytes /*payload*/) override {
    heard.push_back(take<wire::Prefix>(head).value());
  }
  std::byte* payload_destination(Bytes /*head*/, std::size_t /*payload_bytes*/) override {
    return nullptr;
  }
  void on_immediate(std::uint32_t /*immediate*/, std::size_t /*size_bytes*/) override {}
  void on_done(WorkId /*id*/) override {}
  void on_writable() override {}
  void on_failed(Error /*error*/) override {}
  void on_drained() override {}

  std::string scheme_;
  std::deque<std::string> unsent_;
  std::unique_ptr<ProviderDomain> domain_;
  std::unique_ptr<ProviderWorker> worker_;
  std::unique_ptr<ProviderListener> listener_;
  std::unique_ptr<Incoming> incoming_;
  std::unique_ptr<Link> link_;
};

class AtomicFrames : public FabricTest {
 protected:
  static constexpr RemoteRegion kTheirs{
      .key = {1, 2}, .size_bytes = 8, .access = Access::kReadWrite};

  void TearDown() override { peer.reset(); }

  /// Starts afresh, with a new peer. The last connection must have failed.
  void dial(const EndpointOptions& options = {}) {
    peer.reset();
    if (client.endpoint != nullptr) run_until([&] { return client.closed; });
    client = {};
    peer.emplace(GetParam());
    client.endpoint = must(client_node->worker->connect(
        peer->address(), client, {.endpoint = options, .timeout = std::chrono::seconds(30)}));
  }

  void welcome(std::uint64_t features = wire::kAtomics | wire::kDenials) {
    hear(Type::kHello);
    peer->say({Type::kWelcome}, bytes_of(wire::Greeting{.magic = wire::kMagic,
                                                        .version = wire::kVersion,
                                                        .features = features,
                                                        .unexpected_bytes = 65536}));
    EXPECT_TRUE(run_both([&] { return client.connected; }));
  }

  void grant() {
    hear(Type::kAsk);
    peer->say({.type = Type::kGrant, .value = static_cast<std::uint32_t>(kTheirs.access)},
              bytes_of(wire::Grant{kTheirs.key.id, kTheirs.size_bytes}));
  }

  void ask_for(const Region& region) {
    peer->say({Type::kAsk},
              bytes_of(wire::Ask{region.remote().key.id, region.remote().key.secret}));
    hear(Type::kGrant);
  }

  bool run_both(const std::function<bool()>& done) {
    return run_until([&] {
      peer->poll();
      return done();
    });
  }

  /// Returns the `value` of the next frame.
  std::uint32_t hear(Type type) {
    if (!run_both([&] { return !peer->heard.empty(); })) throw std::runtime_error("no frame came");
    const wire::Prefix prefix = peer->heard.front();
    peer->heard.pop_front();
    EXPECT_EQ(prefix.type, type);
    return prefix.value;
  }

  Errc cause_of_failure() {
    return run_both([&] { return client.error.has_value(); }) ? client.error->code : Errc::kOk;
  }

  std::optional<ScriptedCore> peer;
};
FABRIC_SUITE(AtomicFrames);

// Release 0.1.0 announces no features.
TEST_P(AtomicFrames, an_older_peer_is_sent_none_and_stays_connected) {
  dial();
  ASSERT_OK(client->fetch_add(kTheirs, 0, 1, {.context = 1}));
  welcome(0);
  grant();
  ASSERT_TRUE(run_both([&] { return !client.completions.empty(); }));
  EXPECT_EQ(next(client).status, Errc::kUnsupported);
  EXPECT_EQ(client->compare_swap(kTheirs, 0, 0, 1), Errc::kUnsupported);
  ASSERT_OK(client->flush());
  peer->say({.type = Type::kFlushed, .value = hear(Type::kFlush)});
  ASSERT_TRUE(run_both([&] { return !client.completions.empty(); }));
  EXPECT_OK(next(client).status);
}

TEST_P(AtomicFrames, an_older_peer_ends_a_connection_that_allows_no_failure) {
  dial({.end_on_any_failure = true});
  ASSERT_OK(client->fetch_add(kTheirs, 0, 1));
  welcome(0);
  grant();
  EXPECT_EQ(cause_of_failure(), Errc::kUnsupported);
}

TEST_P(AtomicFrames, a_wrong_answer_ends_the_connection) {
  struct Answer {
    Type asked;
    Type type;
    std::uint32_t token;
    std::size_t size_bytes;
  };
  const wire::OldValue value{7};
  for (const Answer answer : {Answer{Type::kFetchAdd, Type::kOldValue, 0, 7},
                              Answer{Type::kFetchAdd, Type::kOldValue, 1, 8},
                              Answer{Type::kFetchAdd, Type::kFlushed, 0, 0},
                              Answer{Type::kFlush, Type::kOldValue, 0, 8}}) {
    dial();
    welcome();
    const bool adds = answer.asked == Type::kFetchAdd;
    ASSERT_OK(adds ? client->fetch_add(kTheirs, 0, 1) : client->flush());
    if (adds) grant();
    ASSERT_EQ(hear(answer.asked), 0U);
    peer->say({.type = answer.type, .value = answer.token},
              bytes_of(value).first(answer.size_bytes));
    EXPECT_EQ(cause_of_failure(), Errc::kProtocol);
    EXPECT_EQ(next(client).status, Errc::kProtocol);
  }
}

TEST_P(AtomicFrames, the_owner_checks_each_request) {
  struct Wrong {
    Errc cause;
    std::uint64_t offset_bytes = 0;
    Access access = Access::kReadWrite;
    std::size_t size_bytes = sizeof(wire::WordChange);
    std::uint64_t features = wire::kAtomics;
  };
  for (const Wrong wrong : {Wrong{Errc::kInvalidArgument, 4}, Wrong{Errc::kOutOfRange, 16},
                            Wrong{Errc::kOutOfRange, UINT64_MAX - 7},
                            Wrong{.cause = Errc::kAccessDenied, .access = Access::kWrite},
                            Wrong{.cause = Errc::kAccessDenied, .access = Access::kRead},
                            Wrong{.cause = Errc::kProtocol, .size_bytes = 31},
                            Wrong{.cause = Errc::kProtocol, .features = 0}}) {
    const Region owned = client_node->zeros(20, wrong.access);
    dial();
    welcome(wrong.features);
    ask_for(owned);
    const wire::WordChange change{owned.remote().key.id, wrong.offset_bytes, 1, 0};
    peer->say({Type::kFetchAdd}, bytes_of(change).first(wrong.size_bytes));
    EXPECT_EQ(cause_of_failure(), wrong.cause);
    EXPECT_TRUE(all_are(bytes_in(owned), 0));
  }
}

// On rdma the owner's own device does it, because other peers may be using that device.
TEST_P(AtomicFrames, the_owner_answers_only_for_a_region_that_it_has_granted) {
  const Region owned = client_node->zeros(8, Access::kReadWrite);
  const wire::WordChange change{owned.remote().key.id, 0, 9, 0};
  dial();
  welcome();
  peer->say({.type = Type::kFetchAdd, .value = 1}, bytes_of(change));
  EXPECT_EQ(hear(Type::kDenied), 1U);
  ask_for(owned);
  peer->say({.type = Type::kCompareSwap, .value = 2}, bytes_of(change));
  peer->say({.type = Type::kFetchAdd, .value = 3}, bytes_of(change));
  EXPECT_EQ(hear(Type::kOldValue), 2U);
  EXPECT_EQ(hear(Type::kOldValue), 3U);
  EXPECT_EQ(owned.data()[0], std::byte{18});
}

}  // namespace
}  // namespace farblock::fabric
