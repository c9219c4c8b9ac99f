// The state that the parts of one connection share: its link, its phase and its worker.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fabric/auth/psk_authenticator.h"
#include "fabric/core/wire.h"
#include "fabric/core/worker.h"
#include "os/error.h"

namespace farblock::fabric::detail {

inline constexpr std::uint32_t kMaxDepth = 32768;
/// Longer timeouts are cut to this, so that arithmetic on them cannot overflow.
inline constexpr std::chrono::milliseconds kMaxWait = std::chrono::years(100);
inline constexpr std::size_t kMaxReasonBytes = 1024;

/// A connection only moves down this list.
enum class Phase : std::uint8_t {
  kConnecting,  ///< A client waits for kWelcome.
  kAdopted,     ///< A listener waits for kHello, which follows authentication.
  kRequested,   ///< A listener waits for the user's answer to the Request.
  kOpen,
  kByeSent,
  kLingering,  ///< This end has sent kFailure, which closing at once could lose.
  kEnding,     ///< The link is being closed and drained.
};

/// What the handshake has learned.
struct PeerInfo {
  std::vector<std::byte> data;
  std::string address;
  std::string local_address;
  std::string key_name;
  std::uint64_t instance = 0;
  std::uint64_t client_id = 0;
  std::uint64_t features = 0;
  std::uint32_t unexpected_bytes = 0;
};

struct RequestState {
  ConnectionState* connection = nullptr;  ///< Null once the request can no longer be answered.
  Worker* worker = nullptr;
  PeerInfo peer;
  std::optional<Key> key;
};

/// Through this a part posts to the link, reports completions, and ends the connection. It knows
/// none of the parts. Only Connection and ConnectionHandshake set it up. Thread: its worker's.
class ConnectionState : public Endpoint {
 public:
  [[nodiscard]] bool takes_posts() const { return phase_ <= Phase::kOpen && !closing_; }
  [[nodiscard]] bool alive() const { return phase_ <= Phase::kByeSent; }
  /// Whether the peer has closed, and its messages can still be received.
  [[nodiscard]] bool keeps_messages() const { return keeps_messages_; }
  /// Whether both ends have announced this feature of fabric/core/wire.h.
  [[nodiscard]] bool has_feature(std::uint64_t feature) const {
    return (own_features() & peer_.features & feature) != 0;
  }
  [[nodiscard]] WorkerState& worker_state() const { return worker_; }
  [[nodiscard]] const ConnectionRef& ref() const { return ref_; }
  [[nodiscard]] DomainState& domain() const { return domain_; }
  [[nodiscard]] ArgumentStore& argument_store() const { return worker_.argument_store; }
  [[nodiscard]] Handler& handler() const { return *handler_; }
  [[nodiscard]] const EndpointOptions& options() const { return options_; }
  [[nodiscard]] const PeerInfo& peer() const { return peer_; }
  [[nodiscard]] Link& link() const { return *link_; }
  [[nodiscard]] const LinkLimits& link_limits() const { return limits_; }
  [[nodiscard]] std::size_t inline_bytes() const { return inline_bytes_; }
  /// The largest payload of one frame. `placed` means that the receiver has a destination for it.
  [[nodiscard]] std::size_t chunk_bytes(bool placed) const {
    return std::max(limits_.frame_payload_bytes, placed ? limits_.placed_payload_bytes : 0);
  }

  /// Makes the worker's poll call Connection::service().
  void schedule() {
    if (!std::exchange(scheduled_, true)) worker_.schedule(*this);
  }
  void count_copy(std::size_t size_bytes) const {
    worker_.provider->counters.copied_bytes += size_bytes;
  }
  void complete(const Completion& completion) {
    worker_.call_user([&] { handler_->on_completion(*this, completion); });
  }

  /// Posts to the link through `call`, unless the link is known to be busy.
  template <typename Call>
  Posted with_link(Call call) {
    if (!writable_) return Posted::kBusy;
    const Posted posted = call(*link_);
    if (posted == Posted::kBusy) writable_ = false;
    return posted;
  }
  Posted send_frame(WorkId id, const Frame& frame) {
    if (frame.payload_bytes != 0 && domain_.has_guarded_memory.load(std::memory_order_relaxed)) {
      return send_guarded_frame(id, frame);
    }
    return with_link([&](Link& link) { return link.send(id, frame); });
  }

  // These end the connection. Only the first cause is reported.
  void fail(Errc code, std::string_view why);
  void fail_for_violation(std::string_view how);
  /// Keeps the link open for a moment, to send a refusal. The connection must be alive(). Returns
  /// the error's text, in memory that outlives the link.
  Bytes linger(const Error& error);

 protected:
  friend class ConnectionHandshake;

  ConnectionState(WorkerState& worker, std::uint64_t id, Handler& handler)
      : worker_(worker),
        domain_(worker.domain_state),
        ref_{worker.mailbox, &worker, id},
        handler_(&handler) {}

  [[nodiscard]] std::uint64_t own_features() const {
    return wire::kPauses | wire::kAtomics | (options_.end_on_any_failure ? 0 : wire::kDenials);
  }
  void set_deadline(std::chrono::milliseconds length);
  void end(Errc status, std::optional<Error> error = {}, Phase next = Phase::kEnding);
  /// Returns false, after ending the connection, if a page of `payload` is missing.
  bool can_read(std::span<const Slice> payload);
  Posted send_guarded_frame(WorkId id, const Frame& frame);

  WorkerState& worker_;
  DomainState& domain_;
  const ConnectionRef ref_;
  Handler* handler_;
  // The link may use these three, so they are declared before it.
  std::vector<std::byte> own_data_;
  std::string reason_;
  std::unique_ptr<PskAuthenticator> authenticator_;  // Null with no key.
  std::unique_ptr<Link> link_;  // It outlives the parts, which hold its imports and exports.

  Phase phase_ = Phase::kConnecting;
  bool writable_ = false;
  bool scheduled_ = false;
  bool closing_ = false;
  bool keeps_messages_ = false;
  LinkLimits limits_;
  std::size_t inline_bytes_ = 0;
  EndpointOptions options_;
  PeerInfo peer_;
  std::shared_ptr<RequestState> request_;  // While the user has yet to answer.

  TimePoint deadline_ = TimePoint::max();  // For the handshake, the close or the lingering.
  Duration deadline_length_ = Duration::max();
  Errc status_ = Errc::kOk;  // What unfinished operations complete with after the end.
  std::optional<Error> error_;
};

}  // namespace farblock::fabric::detail
