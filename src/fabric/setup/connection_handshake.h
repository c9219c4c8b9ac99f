// Establishing a connection: reaching the peer, authentication, and the exchange of greetings.
#pragma once

#include "fabric/core/control_frame_queue.h"
#include "fabric/setup/address.h"
#include "fabric/setup/listener.h"

namespace farblock::fabric::detail {

/// Creates the link and fills in the PeerInfo. A client starts with connect() and is done at
/// kWelcomed. A listener starts with adopt(), which leads to a Request and then to accept(). Any
/// failure ends the connection. Thread: the worker's.
class ConnectionHandshake {
 public:
  enum class Outcome : std::uint8_t { kMalformed, kHandled, kWelcomed };

  ConnectionHandshake(ConnectionState& connection, ControlFrameQueue& control_frames,
                      LinkEvents& events)
      : connection_(connection), control_frames_(control_frames), events_(events) {}
  ConnectionHandshake(const ConnectionHandshake&) = delete;
  ~ConnectionHandshake() { leave_backlog(); }

  Outcome on_frame(const wire::Prefix& prefix, Bytes fields, Bytes payload);
  void send_greeting(wire::Type type);
  void on_timeout();

  // The client's side. It tries each address of the host in turn.
  void connect(const Address& address, const std::optional<os::IpAddress>& source,
               const ConnectOptions& options);
  /// Gives up the present link, and returns true, if there is another address to try.
  bool try_next_address();
  /// Whether a link has been given up. Call dial_next() when it has drained.
  [[nodiscard]] bool redialing() const { return redialing_; }
  void dial_next();
  /// Gives up an address that has had its share of the timeout. Returns the length of that share.
  Duration tick(TimePoint now);
  /// If the user gave a host name, the address of it that was tried last.
  [[nodiscard]] const std::optional<os::IpAddress>& resolved_ip() const { return resolved_ip_; }

  // The listener's side.
  void adopt(std::unique_ptr<Incoming> incoming, std::shared_ptr<ListenerState> listener);
  /// Returns false if the listener has closed.
  bool accept();
  bool refuse_if_listener_closed();
  /// Ends the connection at once, unless it has got as far as a Request.
  void evict(const std::string& why);
  /// Calls ListenOptions::on_turned_away if the connection has ended before its Request.
  void report_if_turned_away();

 private:
  struct Dial {
    std::vector<ProviderAddress> addresses;  // Still to try; the next one is last.
    std::optional<os::IpAddress> source;
    std::string resolving;  // The host's name, until its addresses are known.
    // This many of `addresses` have been tried without an answer. They are tried again last.
    std::size_t unanswered = 0;
    // While others are untried: the present address's share of the timeout, and when that ends.
    Duration share = Duration::max();
    TimePoint give_up_at = TimePoint::max();
  };

  void dial(const Result<std::vector<os::IpAddress>>& ips);
  void on_proof(Bytes message);
  void apply(const ProofOutcome& outcome);
  /// Called when a greeting arrives. Returns false after ending the connection.
  bool admits_peer();
  void make_request();
  void leave_backlog();
  void fail(const Error& error) { connection_.fail(error.code, error.message); }

  ConnectionState& connection_;
  ControlFrameQueue& control_frames_;
  LinkEvents& events_;
  Dial dial_;
  bool redialing_ = false;
  std::optional<os::IpAddress> resolved_ip_;
  std::shared_ptr<ListenerState> listener_;  // Until accept().
  std::uint64_t backlog_id_ = 0;             // Zero when not in the listener's backlog.
};

}  // namespace farblock::fabric::detail
