// Carrying packets, and the faults that befall them.
#include "simulation/network.h"

#include <algorithm>

namespace farblock::simulation {
namespace {

constexpr Duration kHop = 40us;

}  // namespace

void Socket::raise(Event event) {
  events.push_back(std::move(event));
  if (process != nullptr) process->stir();
}

Network::Network(World& of, Transport kind)
    : world(of),
      transport(kind),
      never_readable(os::EventFd::create().value()),
      window_packets_(of.one_in(3) ? 2 : 64) {}

Socket& Network::new_connection(Process& process) {
  Socket& near = sockets_.emplace_back();
  Socket& far = sockets_.emplace_back();
  near.process = &process;
  near.peer = &far;
  far.peer = &near;
  if (world.one_in(32) && world.now() < world.healed_at()) near.stalled_until = world.healed_at();
  return near;
}

void Network::refuse(Socket& far) {
  far.closed = true;
  fail_peer(far, Errc::kRefused);
}

Socket& Network::connect(Process& process) {
  Socket& near = new_connection(process);
  transmit(near, [this, &far = *near.peer] { listener ? listener(far) : refuse(far); });
  return near;
}

Socket& Network::connect(Process& process, std::function<Process*()> accept) {
  Socket& near = new_connection(process);
  transmit(near, [this, &far = *near.peer, take = std::move(accept)] {
    far.process = take();
    if (far.process == nullptr) refuse(far);
  });
  return near;
}

bool Network::has_room(Socket& from) const {
  if (from.closed) return false;
  if (from.outgoing.size() < window_packets_) return true;
  from.wants_room = true;
  return false;
}

void Network::transmit(Socket& from, Socket::Packet packet) {
  from.outgoing.push_back(std::move(packet));
  if (std::exchange(from.moving, true)) return;
  world.in(world.latency(kHop), [this, &from] { deliver(from); });
}

void Network::deliver(Socket& from) {
  Socket& to = *from.peer;
  TimePoint clear_at = std::max(from.stalled_until, host_down_until);
  for (const Process* process : {from.process, to.process}) {
    if (process != nullptr) clear_at = std::max(clear_at, process->partitioned_until);
  }
  const bool clear = world.now() >= clear_at;
  for (std::size_t burst = 1 + world.below(4); clear && burst > 0 && !from.outgoing.empty();
       --burst) {
    const Socket::Packet packet = std::move(from.outgoing.front());
    from.outgoing.pop_front();
    if (!to.closed) {
      packet();
    } else if (!from.closed) {
      fail_peer(to, Errc::kDisconnected);
    }
  }
  if (clear && !from.closed && std::exchange(from.wants_room, false)) {
    from.raise([](fabric::LinkEvents& sink) { sink.on_writable(); });
  }
  from.moving = !from.outgoing.empty();
  if (!from.moving) return;
  world.at(std::max(clear_at, world.now()) + world.latency(kHop), [this, &from] { deliver(from); });
}

void Network::fail_peer(Socket& from, Errc code) {
  transmit(from, [&to = *from.peer, code] {
    to.closed = true;
    to.raise([code](fabric::LinkEvents& sink) { sink.on_failed({code, "the peer is gone"}); });
  });
}

void Network::close(Socket& socket, bool tells_peer) {
  if (std::exchange(socket.closed, true)) return;
  // What was sent may still arrive, however late; or its tail is dropped.
  if (world.one_in(4)) socket.outgoing.resize(world.below(socket.outgoing.size() + 1));
  if (tells_peer) fail_peer(socket, Errc::kDisconnected);
}

void Network::fail_here(Socket& socket, bool tells_peer) {
  close(socket, tells_peer);
  socket.events.clear();
  socket.raise([](fabric::LinkEvents& sink) { sink.on_failed({Errc::kDisconnected, "it broke"}); });
}

Socket* Network::pick_open() {
  std::vector<Socket*> open;
  for (Socket& socket : sockets_) {
    if (!socket.closed && socket.process != nullptr) open.push_back(&socket);
  }
  return open.empty() ? nullptr : open[world.below(open.size())];
}

void Network::stall_one() {
  if (Socket* socket = pick_open()) socket->stalled_until = world.outage();
}

void Network::break_one() {
  if (Socket* socket = pick_open()) fail_here(*socket, world.one_in(2));
}

void Network::sever(const Process& process, bool tells_peers) {
  for (Socket& socket : sockets_) {
    if (socket.process == &process) fail_here(socket, tells_peers);
  }
}

}  // namespace farblock::simulation
