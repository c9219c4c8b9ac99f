// Simulated connections: reliable and ordered while they last, but slow, stalled or cut at will.
#pragma once

#include <deque>
#include <functional>
#include <span>

#include "fabric/provider.h"
#include "os/fd.h"
#include "simulation/world.h"

namespace farblock::simulation {

/// Which real provider the links behave like.
enum class Transport : std::uint8_t {
  kTcp,   ///< Frames only.
  kRdma,  ///< Reads and writes travel, and need no thread at their far end.
  kShm,   ///< Reads and writes are copies, and the peer's memory can be borrowed.
};

/// One end of a connection.
struct Socket {
  /// Runs on arrival, unless the far end has closed.
  using Packet = std::function<void()>;
  using Event = std::function<void(fabric::LinkEvents&)>;

  /// For its link's next poll.
  void raise(Event event);

  Process* process = nullptr;  ///< Null until a listener has it.
  Socket* peer = nullptr;
  std::deque<Packet> outgoing;
  std::deque<Event> events;
  TimePoint stalled_until;
  std::size_t holds = 0;  ///< The peer's, on memory that this end has exported.
  bool moving = false;
  bool wants_room = false;
  bool closed = false;
};

class Network {
 public:
  Network(World& of, Transport kind);

  /// For the fabric of one process. There is one place to listen at, whatever its address.
  fabric::Domain open_domain(Process& process);

  /// Holds up one direction of a connection.
  void stall_one();
  /// Breaks a connection at one end. The other may not learn of that until it sends.
  void break_one();
  /// Ends a process's connections. A host that lost power tells nobody.
  void sever(const Process& process, bool tells_peers);

  // For the provider.
  Socket& connect(Process& process);
  /// For another kind of listener. `accept` returns its process, or null to refuse.
  Socket& connect(Process& process, std::function<Process*()> accept);
  void transmit(Socket& from, Socket::Packet packet);
  /// False if `from` takes nothing now; unless it has closed, on_writable() follows.
  bool has_room(Socket& from) const;
  void close(Socket& socket, bool tells_peer = true);

  World& world;
  const Transport transport;
  const os::EventFd never_readable;
  std::function<void(Socket&)> listener;
  /// Until then, connecting is met with silence and not refused.
  TimePoint host_down_until;
  /// Exported memory; a key is an index.
  std::vector<std::span<std::byte>> exports;

 private:
  Socket& new_connection(Process& process);
  void refuse(Socket& far);
  void deliver(Socket& from);
  void fail_peer(Socket& from, Errc code);
  void fail_here(Socket& socket, bool tells_peer);
  Socket* pick_open();

  const std::size_t window_packets_;
  std::deque<Socket> sockets_;
};

}  // namespace farblock::simulation
