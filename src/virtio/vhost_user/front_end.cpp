#include "virtio/vhost_user/front_end.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "os/socket/socket.h"
#include "os/text/units.h"

namespace farblock::virtio {
namespace {

using vhost::Header;
using vhost::Request;

constexpr std::uint64_t kWantedProtocol = vhost::kProtocolQueues | vhost::kProtocolReplyAck |
                                          vhost::kProtocolBackChannel | vhost::kProtocolConfig |
                                          vhost::kProtocolInFlight | vhost::kProtocolMemorySlots;
constexpr std::uint64_t kAddressSpacingBytes = 2 * kMiB;

template <WireStruct T>
Result<T> payload_as(const Result<vhost::Message>& reply) {
  FARBLOCK_TRY(reply);
  if (auto value = payload_of<T>(*reply)) return value;
  return fail(Errc::kProtocol, "the answer to {} is too short", name_of(reply->header.request));
}

}  // namespace

Result<std::unique_ptr<FrontEnd>> FrontEnd::connect(Options options) {
  std::unique_ptr<FrontEnd> front_end(new FrontEnd(std::move(options)));
  FARBLOCK_TRY(front_end->handshake());
  return front_end;
}

Result<> FrontEnd::handshake() {
  auto socket = os::connect_unix(folder_.resolve(options_.socket), SOCK_STREAM);
  FARBLOCK_TRY(socket);
  fork_hook_.reset();
  socket_ = std::move(*socket);
  fork_hook_.emplace(os::close_in_child(socket_.get()));
  usable_ = true;
  reader_ = {};
  protocol_features_ = 0;

  const auto offered = query_number(Request::kGetFeatures);
  if (!offered && offered.error().code == Errc::kDisconnected) {
    return fail(
        Errc::kRefused,
        "the server hung up: it has another client, or cannot open its volume; see its log");
  }
  FARBLOCK_TRY(offered);
  if ((*offered & vhost::kFeatureProtocol) == 0) {
    return fail(Errc::kUnsupported, "the server has no protocol features, so its size is unknown");
  }
  if ((features_ & ~*offered) != 0) {
    return fail(Errc::kUnsupported, "the server has come back with fewer features");
  }
  const bool first = features_ == 0;
  if (first) features_ = *offered & (options_.wanted_features | vhost::kFeatureProtocol);
  FARBLOCK_TRY(send_request(Request::kSetOwner));
  FARBLOCK_TRY(negotiate_protocol());
  FARBLOCK_TRY(send_request(Request::kSetFeatures, bytes_of(features_)));
  if (has(vhost::kProtocolBackChannel)) FARBLOCK_TRY(open_back_channel());
  // A server that comes back is treated as the first one was.
  if (first ? has(vhost::kProtocolInFlight) : tracks_requests()) FARBLOCK_TRY(track_in_flight());
  return {};
}

Result<> FrontEnd::negotiate_protocol() {
  const auto offered = query_number(Request::kGetProtocolFeatures);
  FARBLOCK_TRY(offered);
  const std::uint64_t agreed = *offered & kWantedProtocol;
  if ((agreed & vhost::kProtocolConfig) == 0) {
    return fail(Errc::kUnsupported, "the server has no configuration space, so it is not a disk");
  }
  FARBLOCK_TRY(send_request(Request::kSetProtocolFeatures, bytes_of(agreed)));
  protocol_features_ = agreed;
  if (has(vhost::kProtocolQueues)) {
    const auto count = query_number(Request::kGetQueueNum);
    FARBLOCK_TRY(count);
    ring_count_ = std::clamp<std::uint64_t>(*count, 1, options_.max_rings);
  }
  if (!has(vhost::kProtocolMemorySlots)) return {};
  return assign(memory_slots_, query_number(Request::kGetMaxMemSlots));
}

Result<> FrontEnd::open_back_channel() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return fail_errno("cannot create a socket pair");
  }
  back_channel_.reset(ends[0]);
  notice_reader_ = {};
  const os::Fd theirs(ends[1]);
  return send_request(Request::kSetBackendReqFd, {}, std::array{theirs.get()});
}

Result<> FrontEnd::track_in_flight() {
  if (!in_flight_fd_) {
    in_flight_.rings = static_cast<std::uint16_t>(ring_count_);
    in_flight_.ring_size = static_cast<std::uint16_t>(options_.max_ring_size);
    auto reply = exchange(Request::kGetInflightFd, 0, bytes_of(in_flight_), {}, options_.timeout);
    const auto given = payload_as<vhost::SharedArea>(reply);
    FARBLOCK_TRY(given);
    if (given->size_bytes == 0 || reply->fds.empty()) return {};
    in_flight_.area = *given;
    in_flight_fd_ = std::move(reply->fds.front());
  }
  return send_request(Request::kSetInflightFd, bytes_of(in_flight_),
                      std::array{in_flight_fd_.get()});
}

// Our end stays open for reading: only the back end's close shows that it has stopped using memory.
void FrontEnd::hang_up() {
  usable_ = false;
  shutdown(socket_.get(), SHUT_WR);
}

Result<> FrontEnd::reconnect() {
  FARBLOCK_TRY(handshake());
  for (const auto& entry : memory_) FARBLOCK_TRY(send_region(entry.second));
  return {};
}

Result<> FrontEnd::resume_ring(std::uint32_t index) { return send_ring(index, rings_.at(index)); }

bool FrontEnd::take_notices() {
  bool changed = false;
  while (back_channel_) {
    const auto notice = notice_reader_.read(back_channel_.get());
    if (!notice) back_channel_.reset();
    if (!notice || !*notice) break;
    const Header& header = (*notice)->header;
    const std::uint64_t refused = header.request == vhost::kConfigChanged ? 0 : 1;
    changed = changed || refused == 0;
    if ((header.flags & Header::kNeedReply) != 0 &&
        !vhost::send(back_channel_.get(), header.request, Header::kReply, bytes_of(refused))) {
      back_channel_.reset();
    }
  }
  return changed;
}

Result<> FrontEnd::read_config(std::span<std::byte> out) {
  const vhost::ConfigRange range{.size_bytes = static_cast<std::uint32_t>(out.size())};
  std::vector<std::byte> payload(sizeof(range) + out.size());
  std::memcpy(payload.data(), &range, sizeof(range));
  const auto reply = exchange(Request::kGetConfig, 0, payload, {}, options_.timeout);
  FARBLOCK_TRY(reply);
  if (reply->payload.size() != payload.size()) {
    return fail(Errc::kUnsupported, "the server will not give a disk's configuration");
  }
  std::copy(reply->payload.begin() + sizeof(range), reply->payload.end(), out.begin());
  return {};
}

Result<std::uint64_t> FrontEnd::share(int fd, std::uint64_t fd_offset_bytes,
                                      std::uint64_t size_bytes) {
  if (memory_.size() >= memory_slots_) {
    return fail(Errc::kNoResources,
                "the server takes only {} buffers and queues at once; use fewer, larger buffers",
                memory_slots_);
  }
  auto copy = os::Fd::duplicate(fd);
  FARBLOCK_TRY(copy);
  // Addresses are ours to choose. A gap keeps an overrun from reaching the next buffer.
  const std::uint64_t address = next_address_ + kAddressSpacingBytes;
  next_address_ = address + round_up(size_bytes, kAddressSpacingBytes);
  memory_[address] = {{address, size_bytes, address, fd_offset_bytes}, std::move(*copy)};
  const auto sent = send_region(memory_[address]);
  if (!sent) memory_.erase(address);
  FARBLOCK_TRY(sent);
  return address;
}

Result<> FrontEnd::unshare(std::uint64_t address) {
  const auto entry = memory_.extract(address);
  if (entry.empty()) return {};
  if (!has(vhost::kProtocolMemorySlots)) return send_table();
  return send_request(Request::kRemMemReg, bytes_of(vhost::SingleRegion{0, entry.mapped().region}));
}

Result<> FrontEnd::send_region(const SharedRegion& shared) {
  if (!has(vhost::kProtocolMemorySlots)) return send_table();
  return send_request(Request::kAddMemReg, bytes_of(vhost::SingleRegion{0, shared.region}),
                      std::array{shared.fd.get()});
}

Result<> FrontEnd::send_table() {
  if (memory_.size() > vhost::kMaxTableRegions) {
    return fail(Errc::kUnsupported, "the server has come back with fewer memory slots");
  }
  std::vector<std::byte> payload;
  std::vector<int> fds;
  vhost::append(payload, bytes_of(vhost::TableHead{static_cast<std::uint32_t>(memory_.size()), 0}));
  for (const auto& entry : memory_) {
    vhost::append(payload, bytes_of(entry.second.region));
    fds.push_back(entry.second.fd.get());
  }
  return send_request(Request::kSetMemTable, payload, fds);
}

Result<FrontEnd::StartedRing> FrontEnd::start_ring(const RingConfig& config) {
  std::uint32_t index = 0;
  while (rings_.contains(index)) ++index;
  if (index >= ring_count_) {
    return fail(Errc::kNoResources, "all {} queues of the server are in use", ring_count_);
  }
  const auto address = share(config.memory_fd, 0, config.memory.size());
  FARBLOCK_TRY(address);
  const std::uint64_t former = std::exchange(ring_memory_[index], *address);
  auto sent = send_ring(index, config);
  if (const auto dropped = unshare(former); sent) sent = dropped;
  if (!sent) hang_up();  // The back end may have a part of the ring.
  FARBLOCK_TRY(sent);
  rings_[index] = config;
  return StartedRing{index, *address};
}

Result<> FrontEnd::send_ring(std::uint32_t index, const RingConfig& config) {
  const auto address_of = [&](const std::byte* part) -> std::uint64_t {
    return ring_memory_.at(index) + (part - config.memory.data());
  };
  const Ring& ring = config.ring;
  const vhost::RingAddresses addresses{.index = index,
                                       .table = address_of(ring.table),
                                       .used = address_of(ring.used),
                                       .available = address_of(ring.available)};
  const std::uint64_t which = index;
  FARBLOCK_TRY(send_request(Request::kSetVringNum, bytes_of(vhost::RingState{index, ring.size})));
  FARBLOCK_TRY(send_request(Request::kSetVringBase,
                            bytes_of(vhost::RingState{index, ring.used_index().load()})));
  FARBLOCK_TRY(send_request(Request::kSetVringAddr, bytes_of(addresses)));
  FARBLOCK_TRY(send_request(Request::kSetVringCall, bytes_of(which), std::array{config.call}));
  FARBLOCK_TRY(send_request(Request::kSetVringKick, bytes_of(which), std::array{config.kick}));
  return send_request(Request::kSetVringEnable, bytes_of(vhost::RingState{index, 1}));
}

Result<> FrontEnd::stop_ring(std::uint32_t index, Duration timeout) {
  FARBLOCK_TRY(
      exchange(Request::kGetVringBase, 0, bytes_of(vhost::RingState{index, 0}), {}, timeout));
  rings_.erase(index);
  return {};
}

Result<vhost::Message> FrontEnd::exchange(Request request, std::uint32_t flags, Bytes payload,
                                          std::span<const int> fds, Duration timeout) {
  const auto sent = vhost::send(socket_.get(), request, flags, payload, fds);
  auto reply = sent ? await_reply(request, timeout) : fail(sent.error());
  if (!reply) hang_up();
  return reply;
}

Result<vhost::Message> FrontEnd::await_reply(Request request, Duration timeout) {
  const TimePoint deadline = after(os::now(), timeout);
  while (true) {
    auto reply = reader_.read(socket_.get());
    if (!reply) return fail(reply.error(), "no answer to {}", name_of(request));
    if (*reply) {
      const Header& header = (*reply)->header;
      if (header.request == request && (header.flags & Header::kReply) != 0) {
        return std::move(**reply);
      }
      return fail(Errc::kProtocol, "received {} and expected the answer to {}",
                  name_of(header.request), name_of(request));
    }
    const Duration left = deadline - os::now();
    if (left <= Duration::zero()) {
      return fail(Errc::kTimedOut,
                  "no answer to {} within {:g} s: the server is stopped, has another client, or "
                  "waits for its target",
                  name_of(request), in_seconds(timeout));
    }
    os::wait_readable(socket_.get(), left);
  }
}

Result<std::uint64_t> FrontEnd::query_number(Request request) {
  return payload_as<std::uint64_t>(exchange(request, 0, {}, {}, options_.timeout));
}

Result<> FrontEnd::send_request(Request request, Bytes payload, std::span<const int> fds) {
  if (!has(vhost::kProtocolReplyAck)) {
    // Without acknowledgements, the reply to a later query shows that this request was handled.
    const auto sent = vhost::send(socket_.get(), request, 0, payload, fds);
    if (!sent) hang_up();
    FARBLOCK_TRY(sent);
    FARBLOCK_TRY(query_number(Request::kGetFeatures));
    return {};
  }
  const auto refused = payload_as<std::uint64_t>(
      exchange(request, Header::kNeedReply, payload, fds, options_.timeout));
  FARBLOCK_TRY(refused);
  if (*refused != 0) return fail(Errc::kIo, "the server refused {}; see its log", name_of(request));
  return {};
}

}  // namespace farblock::virtio
