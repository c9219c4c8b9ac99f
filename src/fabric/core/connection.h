// What stands behind an Endpoint: the life of one link, and the parts that share it.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fabric/auth/psk_authenticator.h"
#include "fabric/core/control_frame_queue.h"
#include "fabric/core/receive_matcher.h"
#include "fabric/core/rendezvous_sends.h"
#include "fabric/core/send_queue.h"
#include "fabric/core/worker.h"
#include "fabric/memory/region_exports.h"
#include "fabric/memory/rkey_cache.h"
#include "fabric/setup/address.h"
#include "os/error.h"

namespace farblock::fabric::detail {

inline constexpr std::uint32_t kMaxDepth = 32768;
/// Longer timeouts are cut to this, so that arithmetic on them cannot overflow.
inline constexpr std::chrono::milliseconds kMaxWait = std::chrono::years(100);

Result<> check(const EndpointOptions& options);
/// Errors: kInvalidArgument, also for another provider's address.
Result<Address> parse_for(const Domain& domain, std::string_view address);

struct RequestState {
  Connection* connection = nullptr;  ///< Null once it can no longer be answered.
  Worker* worker = nullptr;
  std::vector<std::byte> private_data;
  std::uint64_t client_id = 0;
  std::string peer_address;
  std::string local_address;
  std::optional<Key> key;
  std::string key_name;
};

/// Thread: its worker's. Handlers are called from service() and from the link's calls, never from
/// a call that the user makes.
class Connection final : public Endpoint, private LinkEvents {
 public:
  Connection(WorkerState& worker, std::uint64_t id);
  ~Connection();

  // Making it (handshake.cpp).
  void connect(const Address& address, const std::optional<os::IpAddress>& source, Handler& handler,
               const ConnectOptions& options);
  void adopt(std::unique_ptr<Incoming> incoming, std::shared_ptr<ListenerState> listener);
  bool accept(Handler& handler, const EndpointOptions& options);

  [[nodiscard]] const std::optional<os::IpAddress>& found_ip() const { return found_ip_; }

  // Ending it. The first cause stands.
  void fail(Errc code, std::string_view why);
  /// Also tells the peer why.
  void refuse(const Error& error);
  void violated(std::string_view how);
  /// Ends it at once if it is still short of a Request.
  void evict(const std::string& why);
  /// Ends it with no more calls to its handler.
  void abandon();
  /// Ends it if one of its operations uses memory that may be gone.
  void end_if_memory_is_abandoned();
  /// In a child of fork(): tells the handler that it has ended, and leaves the link alone.
  void end_in_child();

  /// For a SharedEndpoint: operations take effect in posting order, and on_closed() does not wait
  /// for receives.
  void serve_pool();

  /// Does what schedule() was called for. False when the connection is over, and is to be
  /// destroyed.
  bool service();
  void schedule() {
    if (!std::exchange(scheduled_, true)) worker_.schedule(*this);
  }
  /// Enforces the deadlines, and gives the length of the shortest.
  Duration tick(TimePoint now);

  // For its parts.
  [[nodiscard]] bool takes_posts() const { return state_ <= State::kOpen && !closing_; }
  [[nodiscard]] bool alive() const { return state_ <= State::kLeaving; }
  /// The peer has closed, and its messages can still be received.
  [[nodiscard]] bool keeps_messages() const { return keeps_messages_; }
  /// Whether both ends have named a feature of fabric/core/wire.h.
  [[nodiscard]] bool has_feature(std::uint64_t feature) const {
    return (own_features() & peer_features_ & feature) != 0;
  }
  [[nodiscard]] WorkerState& worker_state() const { return worker_; }
  [[nodiscard]] const ConnectionRef& ref() const { return ref_; }
  [[nodiscard]] DomainState& domain() const { return worker_.domain_state; }
  [[nodiscard]] ArgumentStore& argument_store() const { return worker_.argument_store; }
  [[nodiscard]] std::pmr::memory_resource& copies() const { return worker_.copies; }
  [[nodiscard]] Handler& handler() const { return *handler_; }
  [[nodiscard]] const EndpointOptions& options() const { return options_; }
  [[nodiscard]] Link& link() const { return *link_; }
  /// What both ends allow.
  [[nodiscard]] const LinkLimits& link_limits() const { return limits_; }
  [[nodiscard]] std::size_t inline_bytes() const { return inline_bytes_; }
  [[nodiscard]] std::size_t chunk_bytes(bool placed) const {
    return std::max(limits_.frame_payload_bytes, placed ? limits_.placed_payload_bytes : 0);
  }
  void count_copy(std::size_t size_bytes) const {
    worker_.provider->counters.copied_bytes += size_bytes;
  }
  void complete(const Completion& completion) {
    worker_.call_user([&] { handler_->on_completion(*this, completion); });
  }

  /// Posts to the link, unless it has said that it is busy.
  template <typename Call>
  Posted with_link(Call call) {
    if (!writable_) return Posted::kBusy;
    const Posted posted = call(*link_);
    if (posted == Posted::kBusy) writable_ = false;
    return posted;
  }
  Posted send_frame(WorkId id, const Frame& frame) {
    if (frame.payload_bytes != 0 && domain().has_guarded_memory.load(std::memory_order_relaxed) &&
        !can_read(frame.payload)) {
      return Posted::kBusy;
    }
    return with_link([&](Link& link) { return link.send(id, frame); });
  }

 private:
  friend class fabric::Endpoint;

  enum class State : std::uint8_t {
    kConnecting,  // Until the peer's kWelcome.
    kAdopted,     // Until the peer's kHello, which follows the proof of a key.
    kRequested,   // Until the user's answer.
    kOpen,
    kLeaving,    // We said kBye.
    kLingering,  // We sent kFailure, which closing at once could lose.
    kEnding,     // The link is to be closed, and to drain.
  };

  enum class LinkState : std::uint8_t { kInUse, kClosed, kDrained };

  /// What only the making of a connection needs.
  struct Dial {
    std::vector<ProviderAddress> places;  // Still to try, the next one last.
    std::optional<os::IpAddress> source;
    std::string looking_up;  // The host's name, until its addresses are known.
    // So many of `places` have had their share of the time without an answer. They come last.
    std::size_t silent_places = 0;
    // While others have not been tried: the present one's share, and when that ends.
    Duration share = Duration::max();
    TimePoint move_on_at = TimePoint::max();
  };

  void on_frame(Bytes head, Bytes payload) override;
  std::byte* payload_destination(Bytes head, std::size_t payload_bytes) override;
  void on_immediate(std::uint32_t immediate, std::size_t size_bytes) override;
  void on_done(WorkId id) override;
  void on_writable() override;
  void on_failed(Error error) override;
  void on_drained() override;
  PskAuthenticator* authenticator() override { return authenticator_.get(); }

  [[nodiscard]] std::uint64_t own_features() const {
    return wire::kPauses | (options_.end_on_any_failure ? 0 : wire::kDenials);
  }
  void configure(Handler& handler, const EndpointOptions& options);
  void set_deadline(std::chrono::milliseconds length);
  void dial(const Result<std::vector<os::IpAddress>>& ips);
  void dial_next();
  void move_on_from_silent_place();
  void greet(wire::Type type);
  bool on_greeting(const wire::Prefix& prefix, Bytes fields, Bytes payload);
  void request();
  void open();
  void on_handshake_timeout();

  // In admission.cpp.
  void introduce();
  bool on_proof(Bytes message);
  void follow(const ProofOutcome& outcome);
  /// For a greeting that has come. If not, the connection has been ended.
  bool admits_peer();
  void leave_lobby();
  void report_turned_away();

  /// Whether no page is missing. If one is, the connection has been ended.
  bool can_read(std::span<const Slice> payload);
  void linger(const Error& error);
  void on_peers_failure(Errc code, Bytes reason);
  bool dispatch(const wire::Prefix& prefix, Bytes fields, Bytes payload);
  void announce();
  void pump();
  void close_gracefully();
  void end(Errc status, std::optional<Error> error = {}, State next = State::kEnding);
  void watch(TimePoint now);
  void stop_keeping_messages();
  bool waits_for_receives();
  void fail_operations();
  void finish();

  WorkerState& worker_;
  const ConnectionRef ref_;
  Handler* handler_;
  std::vector<std::byte> own_data_;  // These two are lent to the link.
  std::string reason_;
  std::unique_ptr<PskAuthenticator> authenticator_;  // Null with no key.
  std::unique_ptr<Link> link_;  // Before the parts, whose imports and exports must go first.

 public:
  Outbox outbox{*this};
  Keys keys{*this};
  Grants grants{*this};
  Offers offers{*this};
  Inbox inbox{*this};
  SendQueue ops{*this};

 private:
  State state_ = State::kConnecting;
  LinkState link_state_ = LinkState::kInUse;
  bool writable_ = false;
  bool outbox_waited_ = false;  // The last time that the link had room again.
  bool scheduled_ = false;
  bool unannounced_ = false;  // on_connected() is owed.
  bool closing_ = false;
  bool serves_pool_ = false;
  bool keeps_messages_ = false;
  bool redial_ = false;    // When the link has drained, try the next place.
  bool reported_ = false;  // The end has been; nothing succeeds any more.
  LinkLimits limits_;
  std::size_t inline_bytes_ = 0;
  EndpointOptions options_;

  std::uint64_t frames_heard_ = 0;
  Stall silence_;
  std::optional<TimePoint> pinged_;
  TimePoint deadline_ = TimePoint::max();  // Of the handshake, the close or the lingering.
  Duration deadline_length_ = Duration::max();

  Errc status_ = Errc::kOk;  // For the operations that it leaves unfinished.
  std::optional<Error> error_;

  std::vector<std::byte> peer_data_;
  std::string peer_address_;
  std::string local_address_;
  std::string key_name_;
  std::uint64_t peer_instance_ = 0;
  std::uint64_t peer_features_ = 0;
  std::uint64_t client_id_ = 0;
  std::uint32_t peer_unexpected_bytes_ = 0;
  Dial dial_;
  std::optional<os::IpAddress> found_ip_;  // Of a host's name: the one that was dialled last.
  std::shared_ptr<ListenerState> listener_;
  std::uint64_t ticket_ = 0;  // Of its listener's lobby, until it makes a Request.
  std::shared_ptr<RequestState> request_;
};

}  // namespace farblock::fabric::detail
