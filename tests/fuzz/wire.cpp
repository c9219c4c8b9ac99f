// Relaying, and the ways to tamper.
#include "fuzz/wire.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include "fabric/providers/shm/layout.h"
#include "fabric/setup/address.h"
#include "fuzz/shared_file.h"
#include "os/random.h"

namespace farblock::fuzz {
namespace {

namespace shm = fabric::shm;

constexpr std::size_t kRememberedPackets = 32;
constexpr std::size_t kHeadBytes = 48;  // Of the longest frames that have fields.

// It ends with a reset, or thousands of connections a second would use up the machine's ports.
os::Fd abrupt(os::Fd socket) {
  const linger none{1, 0};
  const int on = 1;
  setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &none, sizeof(none));
  setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  return socket;
}

os::Fd tcp_socket() { return abrupt(os::Fd(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0))); }

os::IpAddress on_loopback(std::uint16_t port) { return must(os::parse_ip("127.0.0.1", port)); }

shm::Side& side_of(const os::Mapping& shared, Input& input) {
  auto& layout = *reinterpret_cast<shm::Layout*>(shared.data());
  return input.flip() ? layout.acceptor : layout.connector;
}

// The last record that was written, or a cell shortly before it.
shm::Cell& recent_record(shm::Side& side, std::size_t cells_before) {
  std::size_t index = shm::kRingCells - 1;
  while (index > 0 && (side.outgoing.cells[index].word & 0xfff00000U) != 1U << 31) --index;
  return side.outgoing.cells[index - std::min(index, cells_before)];
}

template <typename T>
std::span<std::byte> memory_of(T& object) {
  return {reinterpret_cast<std::byte*>(&object), sizeof(T)};
}

}  // namespace

Wire::Wire(const std::string& listener_address) {
  const fabric::Address listener = must(fabric::Address::parse(listener_address));
  listener_path_ = listener.path;
  listener_port_ = listener.port;
  if (!listener_path_.empty()) {
    const std::string path = fmt::format("@farblock-fuzz-{:x}", os::random_id());
    shm_proxy_.emplace(must(os::UnixListener::open(path, SOCK_SEQPACKET)));
    address_ = "shm:" + path;
    return;
  }
  tcp_proxy_ = tcp_socket();
  os::IpAddress own = on_loopback(0);
  socklen_t size = own.size();
  require(bind(tcp_proxy_.get(), own.get(), size) == 0 && listen(tcp_proxy_.get(), 1) == 0 &&
              getsockname(tcp_proxy_.get(), reinterpret_cast<sockaddr*>(&own.storage), &size) == 0,
          "loopback has a free port");
  address_ = "tcp://" + own.to_string();
}

void Wire::accept() {
  if (accepted_) return;
  ends_[0].socket = must(os::accept_connection(shm_proxy_ ? shm_proxy_->fd() : tcp_proxy_.get()));
  accepted_ = static_cast<bool>(ends_[0].socket);
  if (!accepted_) return;
  if (shm_proxy_) {
    ends_[1].socket = must(os::connect_unix(listener_path_, SOCK_SEQPACKET));
    return;
  }
  ends_[1].socket = tcp_socket();
  const os::IpAddress listener = on_loopback(listener_port_);
  require(
      connect(ends_[1].socket.get(), listener.get(), listener.size()) == 0 || errno == EINPROGRESS,
      "the listener can be reached");
}

bool Wire::collect(End& from) {
  static Buffer room(1 << 16);
  accept();
  const std::size_t before = from.sent.size();
  while (from.socket && !from.hung_up) {
    Packet packet;
    const auto count = os::receive_with_fds(from.socket.get(), room, packet.fds);
    from.hung_up = !count;
    if (!count || *count == 0) break;
    packet.bytes = Buffer(room.data(), room.data() + *count);
    if (!packet.fds.empty() && shared_.data() == nullptr) {
      shared_ = must(os::Mapping::of_file(packet.fds[0].get(), 0, sizeof(shm::Layout),
                                          os::Protection::kReadWrite));
    }
    if (history_.size() < kRememberedPackets) history_.push_back(packet.bytes);
    from.sent.push_back(std::move(packet));
  }
  return from.sent.size() != before;
}

bool Wire::pass_on(End& from, std::size_t most_packets) {
  os::Fd& to = opposite(from).socket;
  bool moved = false;
  for (; to && most_packets > 0 && !from.sent.empty(); --most_packets) {
    Packet& packet = from.sent.front();
    std::vector<int> fds;
    for (const os::Fd& fd : packet.fds) fds.push_back(fd.get());
    const auto count = os::send_with_fds(to.get(), packet.bytes, fds);
    if (!count && count.error().code == Errc::kQueueFull) return moved;
    moved = true;
    if (count && *count < packet.bytes.size()) {
      packet.bytes.erase(packet.bytes.begin(), packet.bytes.begin() + *count);
    } else {
      from.sent.pop_front();
    }
  }
  if (!to || !from.hung_up || !from.sent.empty()) return moved;
  if (shm_proxy_) {
    shutdown(to.get(), SHUT_WR);
  } else {
    to.reset();
  }
  return moved;
}

bool Wire::pump() {
  bool moved = false;
  for (End& end : ends_) {
    moved |= collect(end);
    moved |= pass_on(end, SIZE_MAX);
  }
  return moved;
}

Wire::Packet Wire::invent(Input& input) {
  if (!shm_proxy_) {
    const Bytes bytes = input.bytes(input.byte());
    return {{bytes.begin(), bytes.end()}};
  }
  const auto kind = input.one_of({shm::ControlMessage::kRegion, shm::ControlMessage::kDoorbell,
                                  shm::ControlMessage::kHello, shm::ControlMessage::kProof});
  Packet packet{
      input.usually(joined(shm::ControlMessage{kind, static_cast<std::uint32_t>(input.below(4))}))};
  for (std::size_t count = input.usually(1) % 17; count > 0; --count) {
    const std::size_t size_bytes = 1 + input.usually(sizeof(shm::Layout)) % (1 << 20);
    switch (input.below(3)) {
      case 0: packet.fds.push_back(must(os::create_sealed_memory("fuzz", size_bytes))); break;
      case 1: packet.fds.push_back(SharedFile(size_bytes).fd); break;
      default: packet.fds.push_back(must(os::Fd::duplicate(must(os::EventFd::create()).fd())));
    }
  }
  return packet;
}

void Wire::tamper(Input& input) {
  End& end = input.among(ends_);
  collect(end);
  const std::size_t how = input.below(shm_proxy_ ? 16 : 8);
  if (how == 0) {
    end.sent.push_front(invent(input));
  } else if (how == 1 && !history_.empty()) {
    end.sent.push_front({input.among(history_)});
  } else if (how == 2) {
    end.hung_up |= input.rarely();
  } else if (how == 8) {
    replay_ring(input);
  } else if (how > 8) {
    scribble(input);
  } else if (!end.sent.empty()) {
    Buffer& bytes = end.sent.front().bytes;
    if (how == 3) {
      end.sent.pop_front();
    } else if (how == 4) {
      input.damage(
          std::span(bytes).first(std::min(bytes.size(), std::size_t{16} << input.below(8))));
    } else if (!shm_proxy_ && bytes.size() > 1) {
      const auto cut =
          bytes.begin() + 1 + input.below(std::min<std::size_t>(bytes.size() - 1, 256));
      Buffer front(bytes.begin(), cut);
      bytes.erase(bytes.begin(), cut);
      end.sent.push_front({std::move(front)});
    }
  }
  pass_on(end, 1);
}

void Wire::damage_latest(std::size_t sender, Input& input) {
  End& end = ends_[sender];
  collect(end);
  if (shared_.data() != nullptr) {
    auto& layout = *reinterpret_cast<shm::Layout*>(shared_.data());
    shm::Cell& cell = recent_record(sender == 0 ? layout.connector : layout.acceptor, 0);
    input.damage(memory_of(cell).first(kHeadBytes));
  } else if (!end.sent.empty()) {
    Buffer& bytes = end.sent.front().bytes;
    input.damage(std::span(bytes).first(std::min(bytes.size(), kHeadBytes)));
  }
}

void Wire::scribble(Input& input) {
  if (shared_.data() == nullptr) return;
  shm::Side& side = side_of(shared_, input);
  switch (input.below(8)) {
    case 0: return input.damage(memory_of(side).first(8));
    case 1: return input.damage(memory_of(side.grants[input.below(4)]));
    case 2: return input.damage(memory_of(side.outgoing.consumed));
    default:
      shm::Cell& cell = recent_record(side, input.below(4));
      input.damage(memory_of(cell).first(input.flip() ? kHeadBytes : sizeof(cell.word)));
  }
}

void Wire::replay_ring(Input& input) {
  const os::Mapping& source = shared_before_.data() != nullptr ? shared_before_ : shared_;
  if (shared_.data() == nullptr) return;
  void* const to = side_of(shared_, input).outgoing.cells.data();
  const void* const from = side_of(source, input).outgoing.cells.data();
  std::memmove(to, from, shm::kCellBytes * (1 + input.below(16)));
}

void Wire::cut() {
  accept();
  ends_ = {};
  accepted_ = false;
  shared_before_ = std::exchange(shared_, {});
}

}  // namespace farblock::fuzz
