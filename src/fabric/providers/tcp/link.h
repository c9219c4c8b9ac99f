// One tcp connection, and what the links of a worker share.
#pragma once

#include "fabric/provider.h"
#include "fabric/providers/host.h"
#include "fabric/providers/socket_listener.h"
#include "fabric/providers/tcp/receiver.h"
#include "fabric/providers/tcp/sender.h"
#include "net/busy_sockets.h"
#include "os/intrusive_list.h"
#include "os/memory/mapping.h"
#include "os/process/fork.h"

namespace farblock::fabric::tcp {

class TcpLink;

struct PollGroup {
  net::SocketSet sockets;
  os::Mapping receive_buffer;
  Counters& counters;
  net::ScratchPool scratch_pool;
  net::SplicePipePool pipes;
  net::BusySockets<TcpLink> busy;
  os::IntrusiveList<TcpLink> unsent;     ///< These have frames for the next submit().
  os::IntrusiveList<TcpLink> to_report;  ///< These have events for the core.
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
  // For net::BusySockets, which describes them.
  bool poll();
  bool watch_again();

 private:
  void on_ready(std::uint32_t events) override;
  void finish_connecting();
  void continue_handshake();
  void open();
  void report_finished();
  bool receive();
  void flush();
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
  int send_error_ = 0;          // Reported once all that has arrived is delivered.
  net::BusySockets<TcpLink>::Entry busy_{*this};
  os::IntrusiveList<TcpLink>::Entry unsent_{this};
  os::IntrusiveList<TcpLink>::Entry to_report_{this};
  Sender sender_;
  Receiver receiver_;
};

}  // namespace farblock::fabric::tcp
