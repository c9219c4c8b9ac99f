// The object behind an Endpoint: it owns the parts of one connection, and routes frames to them.
#pragma once

#include "fabric/core/receive_matcher.h"
#include "fabric/core/send_queue.h"
#include "fabric/memory/region_exports.h"
#include "fabric/setup/connection_handshake.h"

namespace farblock::fabric::detail {

/// Errors: kInvalidArgument.
Result<> check(const EndpointOptions& options);
/// Errors: kInvalidArgument, also for an address of another provider than the domain's.
Result<Address> parse_for(const Domain& domain, std::string_view address);

/// Thread: its worker's. It calls the handler from service() and from the link's events, and never
/// from a call that the user makes.
class Connection final : public ConnectionState, private LinkEvents {
 public:
  Connection(WorkerState& worker, std::uint64_t id);

  /// Sets the handler and the options. A client calls it before the handshake starts.
  void configure(Handler& handler, const EndpointOptions& options);
  /// Answers the Request. Returns false if the listener has closed.
  bool accept(Handler& handler, const EndpointOptions& options);

  /// Ends the connection with no more calls to its handler.
  void abandon();
  /// Ends the connection if one of its operations uses memory that may have been freed.
  void end_if_memory_is_abandoned();
  /// In a child of fork(): reports the end to the handler, and leaves the link alone.
  void end_in_child();

  /// For a SharedEndpoint: operations take effect in order, and on_closed() waits for no receive.
  void serve_pool();

  /// Does the work of schedule(). Returns false when the connection is over and can be destroyed.
  bool service();
  /// Enforces the deadlines, and returns the length of the shortest.
  Duration tick(TimePoint now);

  ControlFrameQueue control_frames{*this};
  RkeyCache rkeys{*this, control_frames};
  RegionExports exports{*this, control_frames};
  ReceiveMatcher matcher{*this, control_frames, rkeys};
  SendQueue send_queue{*this, control_frames, rkeys};
  ConnectionHandshake handshake{*this, control_frames, *this};

 private:
  friend class fabric::Endpoint;

  enum class LinkState : std::uint8_t { kInUse, kClosed, kDrained };

  void on_frame(Bytes head, Bytes payload) override;
  std::byte* payload_destination(Bytes head, std::size_t payload_bytes) override;
  std::optional<std::span<std::byte>> look_ahead(Bytes head, std::size_t payload_bytes) override;
  void on_immediate(std::uint32_t immediate, std::size_t size_bytes) override;
  void on_done(WorkId id) override;
  void on_writable() override;
  void on_failed(Error error) override;
  void on_drained() override;
  PskAuthenticator* authenticator() override { return authenticator_.get(); }

  void open();
  // These two return false if the frame is malformed.
  bool dispatch(const wire::Prefix& prefix, Bytes fields, Bytes payload);
  [[gnu::cold]] bool on_handshake_frame(const wire::Prefix& prefix, Bytes fields, Bytes payload);
  void on_peer_failure(Errc code, Bytes reason);
  void report_connected();
  void resume();
  void check_timeouts(TimePoint now);
  void stop_keeping_messages();
  bool waits_for_receives();
  void fail_operations();
  void finish();

  LinkState link_state_ = LinkState::kInUse;
  bool control_frames_yielded_ = false;  // At the last on_writable(), operations went first.
  bool connect_unreported_ = false;      // The handler has yet to get on_connected().
  bool end_reported_ = false;            // No operation succeeds after this.
  bool serves_pool_ = false;
  std::uint64_t frames_received_ = 0;
  ProgressTimer silence_;
  std::optional<TimePoint> pinged_;
};

}  // namespace farblock::fabric::detail
