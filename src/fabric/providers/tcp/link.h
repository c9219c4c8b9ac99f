// One tcp connection, and what the links of a worker share.
#pragma once

#include "fabric/provider.h"
#include "fabric/providers/host.h"
#include "fabric/providers/socket_listener.h"
#include "fabric/providers/tcp/receiver.h"
#include "fabric/providers/tcp/sender.h"
#include "os/intrusive_list.h"
#include "os/memory/mapping.h"
#include "os/process/fork.h"

namespace farblock::fabric::tcp {

class TcpLink;

/// A few busy links are `polled`: every poll reads their sockets. They are out of the epoll set,
/// where each arriving packet would cost a wake-up call.
struct PollGroup {
  static constexpr unsigned kMaxPolled = 4;

  net::SocketSet sockets;
  os::Mapping receive_buffer;
  Counters& counters;
  net::ScratchPool scratch_pool;
  net::SplicePipePool pipes;
  os::IntrusiveList<TcpLink> polled;
  os::IntrusiveList<TcpLink> unsent;     ///< These have frames for the next submit().
  os::IntrusiveList<TcpLink> to_report;  ///< These have events for the core.
  unsigned polled_count = 0;
  std::uint64_t sleeps = 0;
};

class TcpLink final : public Link, private net::SocketSet::Member {
 public:
  enum class State : std::uint8_t { kConnecting, kHandshaking, kOpen, kFailed, kClosed };

  /// `state` is kConnecting, or kOpen for a stream that is connected.
  TcpLink(PollGroup& group, net::Stream stream, State state, LinkEvents& events);
  ~TcpLink() override { stop(); }

  [[nodiscard]] LinkLimits limits() const override {
    return {.frame_payload_bytes = kFramePayloadBytes, .placed_payload_bytes = kPlacedPayloadBytes};
  }
  [[nodiscard]] std::string peer_name() const override { return stream_.peer().to_string(); }
  [[nodiscard]] std::optional<os::IpAddress> local_address() const override {
    return local_address_of(stream_.fd());
  }
  [[nodiscard]] bool authenticates() const override { return true; }
  Posted send(WorkId id, const Frame& frame) override;
  void drop_work() override;
  void close() override;

  void submit() {
    if (!blocked_) flush();
  }
  void report();
  /// This and the next two are only for a polled link. Returns whether anything happened.
  bool poll();
  /// Returns whether it has moved no byte since the last call.
  bool was_idle() { return !std::exchange(worked_, false); }
  /// Puts the socket back into the epoll set. Returns false if that made the link fail.
  bool stop_polling();

 private:
  void on_ready(std::uint32_t events) override;
  void finish_connecting();
  void continue_handshake();
  void open();
  void report_finished();
  bool receive();
  void flush();
  void start_polling_if_busy();
  void watch();
  void fail(Error error);
  void stop();

  PollGroup& group_;
  LinkEvents& events_;
  net::Stream stream_;
  std::optional<os::ForkHook> fork_hook_{os::close_in_child(stream_.fd())};
  State state_;
  bool established_ = false;    // It has been open.
  bool owes_writable_ = false;  // A post has returned kBusy.
  bool blocked_ = false;        // The socket took less than we had.
  bool worked_ = false;
  int send_error_ = 0;         // Reported once all that has arrived is delivered.
  unsigned events_awake_ = 0;  // Socket events since the worker last slept.
  std::uint64_t sleeps_ = 0;   // PollGroup::sleeps at the last of those.
  os::IntrusiveList<TcpLink>::Entry polled_{this};
  os::IntrusiveList<TcpLink>::Entry unsent_{this};
  os::IntrusiveList<TcpLink>::Entry to_report_{this};
  Sender sender_;
  Receiver receiver_;
};

}  // namespace farblock::fabric::tcp
