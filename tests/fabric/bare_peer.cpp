// Bare sockets, bare links, and a relay made of two of them.
#include "fabric/bare_peer.h"

#include "fabric/setup/address.h"
#include "fabric/setup/providers.h"
#include "net/stream.h"

namespace farblock::fabric {
namespace {

using test::must;

class BareSocket final : public BarePeer {
 public:
  explicit BareSocket(os::Fd socket) : socket_(std::move(socket)) {}

  void poll() override {
    while (!unsent.empty()) {
      Packet& next = unsent.front();
      std::vector<int> fds;
      for (const os::Fd& fd : *next.fds) fds.push_back(fd.get());
      const auto sent = os::send_with_fds(socket_.get(), bytes_of_text(next.head), fds);
      if (!sent) break;
      next.head.erase(0, *sent);
      if (next.head.empty()) unsent.pop_front();
    }
    static thread_local std::array<std::byte, 16384> buffer;
    while (!closed) {
      Packet packet;
      const auto got = os::receive_with_fds(socket_.get(), buffer, *packet.fds);
      closed = !got;
      if (closed || *got == 0) break;
      packet.head = text_of(Bytes(buffer).first(*got));
      heard.push_back(std::move(packet));
    }
  }

 private:
  os::Fd socket_;
};

class BareLink final : public BarePeer, public LinkEvents {
 public:
  void poll() override {
    if (closed && !std::exchange(let_go_, true)) link->close();
    for (; !closed && !unsent.empty(); unsent.pop_front()) {
      const Packet& next = lent_.emplace_back(unsent.front());
      const Slice payload(next.payload.data(), next.payload.size());
      const Frame frame{bytes_of_text(next.head),
                        {},
                        {&payload, next.payload.empty() ? 0U : 1U},
                        payload.size_bytes};
      if (link->send(WorkId{}, frame) == Posted::kBusy) return lent_.pop_back();
    }
  }

  void on_frame(Bytes head, Bytes payload) override {
    heard.push_back({std::string(text_of(head)), std::string(text_of(payload))});
  }
  std::byte* payload_destination(Bytes /*head*/, std::size_t /*payload_bytes*/) override {
    return nullptr;
  }
  void on_immediate(std::uint32_t /*immediate*/, std::size_t /*size_bytes*/) override {}
  void on_done(WorkId /*id*/) override {}
  void on_writable() override {}
  void on_failed(Error /*error*/) override { closed = true; }
  void on_drained() override {}

  std::unique_ptr<Link> link;

 private:
  std::deque<Packet> lent_;
  bool let_go_ = false;
};

ProviderAddress place_of(const std::string& address) {
  if (address.find(':') == std::string::npos) return {};
  const Address parsed = must(Address::parse(address));
  if (parsed.host.empty()) return {.path = parsed.path};
  return {.ip = must(os::parse_ip(parsed.host, parsed.port))};
}

}  // namespace

BareNetwork::BareNetwork(const std::string& address)
    : address_(address), scheme_(address.substr(0, address.find(':'))) {
  if (scheme_ == "tcp" || scheme_ == "shm") return;
  std::vector<os::IpAddress> near;
  if (const auto ip = place_of(address).ip) near.push_back(*ip);
  domain_ = must(must(find_provider(scheme_))->open(near, {}));
  worker_ = must(domain_->create_worker());
}

BareNetwork::~BareNetwork() = default;

BarePeer& BareNetwork::dial(const std::string& address) {
  const ProviderAddress place = place_of(address);
  if (worker_) {
    auto peer = std::make_unique<BareLink>();
    peer->link = must(worker_->connect(place, {}, *peer));
    return *peers_.emplace_back(std::move(peer));
  }
  os::Fd socket = place.ip ? must(os::Fd::duplicate(must(net::Stream::connect(*place.ip, {})).fd()))
                           : must(os::connect_unix(place.path, SOCK_SEQPACKET));
  return *peers_.emplace_back(std::make_unique<BareSocket>(std::move(socket)));
}

std::string BareNetwork::listen() {
  if (scheme_ == "shm") {
    const auto listener = std::make_shared<os::UnixListener>(
        must(os::UnixListener::open(scratch_.path("bare"), SOCK_SEQPACKET)));
    socket_ = listener->fd();
    socket_owner_ = listener;
    return "shm:" + scratch_.path("bare");
  }
  if (scheme_ == "tcp") {
    const auto listener = std::make_shared<net::ListeningSocket>(
        must(net::listen_on(must(os::parse_ip("127.0.0.1", 0)))));
    socket_ = listener->socket.get();
    socket_owner_ = listener;
    return "tcp://" + listener->address.to_string();
  }
  listener_ = must(worker_->listen(place_of(address_), [this](std::unique_ptr<Incoming> incoming) {
    incoming_.push_back(std::move(incoming));
  }));
  const ProviderAddress place = listener_->address();
  return scheme_ + "://" + (place.ip ? place.ip->to_string() : "@" + place.path);
}

void BareNetwork::poll() {
  if (os::Fd socket = socket_ >= 0 ? must(os::accept_connection(socket_)) : os::Fd()) {
    callers.push_back(peers_.emplace_back(std::make_unique<BareSocket>(std::move(socket))).get());
  }
  if (worker_) worker_->poll();
  for (auto& incoming : std::exchange(incoming_, {})) {
    auto peer = std::make_unique<BareLink>();
    peer->link = must(worker_->adopt(std::move(incoming), *peer));
    callers.push_back(peers_.emplace_back(std::move(peer)).get());
  }
  for (const auto& peer : peers_) peer->poll();
  if (worker_) worker_->submit();
}

std::string joined(const std::vector<Packet>& packets) {
  std::string all;
  for (const Packet& packet : packets) all += packet.head + packet.payload;
  return all;
}

void GuardedTest::SetUp() {
  FabricTest::SetUp();
  bare.emplace(GetParam());
  must(ring.replace({{"alice", alice}}));
  guard();
}

// The listener's callback uses members that go before it does.
void GuardedTest::TearDown() { listener.reset(); }

void GuardedTest::guard(ListenOptions options) {
  if (options.timeout == ListenOptions().timeout) options.timeout = std::chrono::seconds(120);
  options.keys = ring;
  options.on_request = [this](Request request) { requests.push_back(std::move(request)); };
  options.on_turned_away = [this](Errc code) { turned_away.push_back(code); };
  listener.reset();
  Worker& worker = *server_node->worker;
  listener = must(GetParam().find(':') == std::string::npos ? worker.listen(options)
                                                            : worker.listen(GetParam(), options));
}

void GuardedTest::start_connect(Recorder& near, const std::optional<Key>& key,
                                const std::string& address) {
  near.endpoint =
      must(client_node->worker->connect(address.empty() ? listener->address() : address, near,
                                        {.endpoint = {.private_data = bytes_of_text(kPrivateData)},
                                         .timeout = std::chrono::seconds(30),
                                         .key = key}));
}

std::string GuardedTest::authenticate(Recorder& near, Recorder& far,
                                      const std::optional<Key>& key) {
  start_connect(near, key);
  run_until([&] { return !requests.empty() || near.error; });
  if (near.error) throw std::runtime_error(near.error->message);
  EXPECT_TRUE(requests.at(0).key() == key);
  EXPECT_EQ(text_of(requests.at(0).private_data()), kPrivateData);
  std::string name = requests.at(0).key_name();
  accept(far);
  EXPECT_TRUE(run_until([&] { return near.connected && far.connected; }));
  EXPECT_EQ(far->key_name(), name);
  return name;
}

bool GuardedTest::run_all_until(const std::function<bool()>& done) {
  return run_until([&] {
    bare->poll();
    if (near_tap != nullptr) {
      for (; passed_up_ < near_tap->heard.size(); ++passed_up_) {
        far_tap->unsent.push_back(near_tap->heard[passed_up_]);
        if (meddle) meddle(far_tap->unsent);
      }
      for (; passed_down_ < far_tap->heard.size(); ++passed_down_) {
        near_tap->unsent.push_back(far_tap->heard[passed_down_]);
      }
    }
    return done();
  });
}

void GuardedTest::start_connect_through_relay(const std::optional<Key>& key) {
  start_connect(client, key, bare->listen());
  run_all_until([&] { return !bare->callers.empty(); });
  near_tap = bare->callers.at(0);
  far_tap = &bare->dial(listener->address());
}

void GuardedTest::authenticate_through_relay(const std::optional<Key>& key) {
  start_connect_through_relay(key);
  run_all_until([&] { return !requests.empty() || client.error; });
  if (client.error) throw std::runtime_error(client.error->message);
  accept(server);
  EXPECT_TRUE(run_all_until([&] { return client.connected && server.connected; }));
}

}  // namespace farblock::fabric
