#include "virtio/vhost_user/back_end.h"

#include <algorithm>
#include <array>

namespace farblock::virtio {
namespace {

using vhost::Header;
using vhost::Message;
using vhost::Request;

constexpr std::uint64_t kTransportFeatures = kFeatureVersion1 | kFeatureAnyLayout |
                                             kFeatureIndirect | kFeatureEventIndex |
                                             vhost::kFeatureProtocol | vhost::kFeatureLogAll;
constexpr std::uint64_t kProtocolFeatures = vhost::kProtocolQueues | vhost::kProtocolSharedLog |
                                            vhost::kProtocolReplyAck | vhost::kProtocolBackChannel |
                                            vhost::kProtocolConfig | vhost::kProtocolInFlight |
                                            vhost::kProtocolReset | vhost::kProtocolMemorySlots;

// A front end that has sent nothing for so long has finished starting its device.
constexpr Duration kStartIsOverAfter = std::chrono::seconds(1);

// For these requests, the front end would mistake a negative acknowledgement for the answer.
bool has_own_answer(Request request) {
  return request == Request::kGetVringBase || request == Request::kGetInflightFd ||
         request == Request::kSetLogBase;
}

template <WireStruct T>
Result<T> ring_payload_of(const Message& message) {
  auto given = payload_of<T>(message);
  if (!given || given->index < vhost::kMaxRings) return given;
  return fail(Errc::kInvalidArgument, "there is no ring {}; there are {}", given->index,
              vhost::kMaxRings);
}

// Returns the bytes that follow the range in the message.
Result<Bytes> config_bytes(const Message& message, const vhost::ConfigRange& range,
                           std::size_t config_size_bytes) {
  const Bytes bytes = Bytes(message.payload).subspan(sizeof(range));
  if (!within(range.offset_bytes, range.size_bytes, config_size_bytes)) {
    return fail(Errc::kOutOfRange, "{} bytes at offset {} lie outside the {} of the configuration",
                range.size_bytes, range.offset_bytes, config_size_bytes);
  }
  if (bytes.size() < range.size_bytes) {
    return fail(Errc::kProtocol, "it names {} bytes, and has {}", range.size_bytes, bytes.size());
  }
  return bytes.first(range.size_bytes);
}

}  // namespace

// QEMU from 7.2 to 9.0 overlooks a hang-up while its device is stopped, as a paused guest's is. It
// uses the next connection as if it were the old one, with no negotiation and no memory. From 8.2
// on it does notice a hang-up once the device has started, and then sets everything up anew.
bool BackEnd::missed_reconnect() const {
  return memory_.in_flight() != nullptr && features_.protocol == 0 && !memory_.has_regions();
}

Result<> BackEnd::serve() {
  if (missed_reconnect() && !rings_.suspended() && os::now() - last_message_ >= kStartIsOverAfter &&
      !os::wait_readable(socket_, {})) {
    return fail(Errc::kProtocol,
                "it has overlooked a restart of its disk's server, as QEMU before 9.1 does while "
                "its guest is paused; unless it reconnects by itself now, start it again");
  }
  FARBLOCK_TRY(rings_.advance());
  auto next = reader_.read(socket_);
  FARBLOCK_TRY(next);
  if (!*next) return {};
  Message& message = **next;
  const Request request = message.header.request;

  replied_ = false;
  Result<> outcome = handle(message);
  last_message_ = os::now();
  if (!outcome) outcome = fail(outcome.error(), "{} failed", name_of(request));
  if (!replied_ && !has_own_answer(request) && (message.header.flags & Header::kNeedReply) != 0 &&
      ((features_.protocol & vhost::kProtocolReplyAck) != 0 || missed_reconnect())) {
    FARBLOCK_TRY(reply_number(message, outcome ? 0 : 1));
  }
  if (outcome || !replied_ || outcome.error().code == Errc::kProtocol) return outcome;
  log(log_, LogLevel::kWarning, "{}", outcome.error().message);
  return {};
}

Result<> BackEnd::handle(Message& message) {
  switch (message.header.request) {
    case Request::kGetFeatures: return reply_number(message, offered_features());
    case Request::kGetProtocolFeatures: return reply_number(message, kProtocolFeatures);
    case Request::kGetQueueNum: return reply_number(message, vhost::kMaxRings);
    case Request::kGetMaxMemSlots: return reply_number(message, kMemorySlots);
    case Request::kSetFeatures:
    case Request::kSetProtocolFeatures: return set_features(message);
    case Request::kGetConfig:
    case Request::kSetConfig: return access_config(message);
    case Request::kResetDevice:
      rings_.reset();
      features_.device = 0;
      device_.set_features(0);
      memory_.drop_in_flight();
      return {};
    case Request::kSetMemTable: return set_memory_table(message);
    case Request::kAddMemReg:
    case Request::kRemMemReg: return change_region(message);
    case Request::kSetLogBase: return set_dirty_log(message);
    case Request::kGetInflightFd:
    case Request::kSetInflightFd: return share_in_flight(message);
    case Request::kSetVringNum:
    case Request::kSetVringBase:
    case Request::kSetVringEnable: return set_ring_state(message);
    case Request::kSetVringAddr: return set_ring_addresses(message);
    case Request::kSetVringKick:
    case Request::kSetVringCall:
    case Request::kSetVringErr: return set_ring_fd(message);
    case Request::kGetVringBase: return stop_ring(message);
    case Request::kSetBackendReqFd:
      FARBLOCK_TRY(expect_fds(message, 1));
      back_channel_ = std::move(message.fds.front());
      return {};
    // The specification lets a back end do nothing for these.
    case Request::kSetOwner:
    case Request::kResetOwner:
    case Request::kSetLogFd: return {};
  }
  return fail(Errc::kProtocol, "it is unknown, or belongs to a feature that was not offered");
}

Result<> BackEnd::reply(const Message& to, Bytes payload, std::span<const int> fds) {
  FARBLOCK_TRY(vhost::send(socket_, to.header.request, Header::kReply, payload, fds));
  replied_ = true;
  return {};
}

std::uint64_t BackEnd::offered_features() const {
  return device_.offered_features() | kTransportFeatures;
}

Result<> BackEnd::set_features(const Message& message) {
  const auto features = payload_of<std::uint64_t>(message);
  FARBLOCK_TRY(features);
  const bool of_protocol = message.header.request == Request::kSetProtocolFeatures;
  const std::uint64_t unknown = *features & ~(of_protocol ? kProtocolFeatures : offered_features());
  if (unknown != 0) return fail(Errc::kUnsupported, "features {:#x} were not offered", unknown);
  if (of_protocol) {
    features_.protocol = *features;
    device_.set_protocol_features(*features);
    return {};
  }
  features_.device = *features;
  device_.set_features(*features);
  if ((*features & vhost::kFeatureProtocol) == 0) rings_.enable_all();
  return rings_.apply_all();
}

Result<> BackEnd::access_config(const Message& message) {
  const auto range = payload_of<vhost::ConfigRange>(message);
  FARBLOCK_TRY(range);
  const std::vector<std::byte> config = device_.config();
  const auto bytes = config_bytes(message, *range, config.size());
  if (message.header.request == Request::kSetConfig) {
    FARBLOCK_TRY(bytes);
    return device_.write_config(range->offset_bytes, *bytes,
                                range->flags == vhost::ConfigRange::kMigration);
  }
  std::vector<std::byte> answer;  // An empty answer is a refusal.
  if (bytes) {
    vhost::append(answer, bytes_of(*range));
    vhost::append(answer, Bytes(config).subspan(range->offset_bytes, range->size_bytes));
  }
  FARBLOCK_TRY(reply(message, answer));
  FARBLOCK_TRY(bytes);
  return {};
}

Result<> BackEnd::set_memory_table(const Message& message) {
  const auto head = payload_of<vhost::TableHead>(message);
  FARBLOCK_TRY(head);
  FARBLOCK_TRY(expect_fds(message, head->count));
  std::vector<vhost::Region> regions;
  for (Bytes list = Bytes(message.payload).subspan(sizeof(*head)); regions.size() < head->count;) {
    const auto region = take<vhost::Region>(list);
    if (!region) return fail(Errc::kProtocol, "it describes fewer than {} regions", head->count);
    regions.push_back(*region);
  }
  auto replaced = memory_.replace(regions, message.fds);
  FARBLOCK_TRY(rings_.apply_all());
  return replaced;
}

Result<> BackEnd::change_region(const Message& message) {
  const auto single = payload_of<vhost::SingleRegion>(message);
  FARBLOCK_TRY(single);
  if (message.header.request == Request::kAddMemReg) {
    FARBLOCK_TRY(expect_fds(message, 1));
    FARBLOCK_TRY(memory_.map(single->region, message.fds.front().get()));
    return rings_.apply_all();
  }
  const auto slot = memory_.slot_of(single->region);
  FARBLOCK_TRY(slot);
  auto unmapped = memory_.unmap(*slot);
  rings_.await_memory();
  FARBLOCK_TRY(rings_.apply_all());
  return unmapped;
}

Result<> BackEnd::set_dirty_log(const Message& message) {
  const auto area = payload_of<vhost::SharedArea>(message);
  FARBLOCK_TRY(area);
  FARBLOCK_TRY(memory_.set_dirty_log(*area, message));
  FARBLOCK_TRY(rings_.apply_dirty_log());
  return reply(message, bytes_of(*area));  // QEMU takes any answer, and rust-vmm only this one.
}

// GET_INFLIGHT_FD asks for a new region, and SET_INFLIGHT_FD hands one back for use.
Result<> BackEnd::share_in_flight(Message& message) {
  const std::size_t size_bytes = std::min(message.payload.size(), sizeof(vhost::InFlightArea));
  if (size_bytes == offsetof(vhost::InFlightArea, padding)) {
    message.payload.resize(sizeof(vhost::InFlightArea));
  }
  auto given = payload_of<vhost::InFlightArea>(message);
  FARBLOCK_TRY(given);
  if (given->rings > vhost::kMaxRings || given->ring_size > kMaxRingSize) {
    return fail(Errc::kInvalidArgument, "it asks for {} rings of size {}; the most is {} of {}",
                given->rings, given->ring_size, vhost::kMaxRings, kMaxRingSize);
  }
  if (message.header.request == Request::kSetInflightFd) {
    if (rings_.suspended()) return memory_.set_in_flight(*given, message);
    return fail(Errc::kInvalidArgument, "it came while rings run; expected GET_VRING_BASE first");
  }
  given->area = {InFlightRegion::bytes_for(given->rings, given->ring_size), 0};
  const auto fd = os::create_sealed_memory("farblock-in-flight", given->area.size_bytes);
  FARBLOCK_TRY(fd);
  return reply(message, bytes_of(*given).first(size_bytes), std::array{fd->get()});
}

Result<> BackEnd::set_ring_state(const Message& message) {
  const auto given = ring_payload_of<vhost::RingState>(message);
  FARBLOCK_TRY(given);
  FARBLOCK_TRY(rings_.set_state(message.header.request, *given));
  auto applied = rings_.apply(given->index);
  rings_.suspend_if_stopped();
  return applied;
}

Result<> BackEnd::set_ring_addresses(const Message& message) {
  const auto given = ring_payload_of<vhost::RingAddresses>(message);
  FARBLOCK_TRY(given);
  rings_.set_addresses(*given);
  return rings_.apply(given->index);
}

Result<> BackEnd::set_ring_fd(Message& message) {
  const auto given = payload_of<std::uint64_t>(message);
  FARBLOCK_TRY(given);
  const auto index = static_cast<std::uint32_t>(*given % vhost::kMaxRings);
  std::shared_ptr<const os::Fd> fd;
  if ((*given & vhost::kNoFd) == 0) {
    FARBLOCK_TRY(expect_fds(message, 1));
    FARBLOCK_TRY(os::check_eventfd(message.fds.front().get()));
    fd = std::make_shared<const os::Fd>(std::move(message.fds.front()));
  }
  const Request request = message.header.request;
  FARBLOCK_TRY(rings_.set_fd(request, index, std::move(fd)));
  if (request == Request::kSetVringKick && rings_.is_unshared(index) && !missed_reconnect()) {
    log(log_, LogLevel::kError,
        "ring {} cannot start: it is not in memory that the client has shared. Give QEMU "
        "-object memory-backend-memfd,id=ram,size=SIZE,share=on -machine memory-backend=ram",
        index);
  }
  return rings_.apply(index);
}

Result<> BackEnd::stop_ring(const Message& message) {
  const auto given = ring_payload_of<vhost::RingState>(message);
  FARBLOCK_TRY(given);
  const vhost::RingState stopped{given->index, rings_.stop(given->index)};
  FARBLOCK_TRY(memory_.check());  // With damaged memory, the ring's requests are left unfinished.
  return reply(message, bytes_of(stopped));
}

bool BackEnd::announce_config_change() {
  if (rings_.suspended()) return false;
  if (!back_channel_ || (features_.protocol & vhost::kProtocolConfig) == 0) return true;
  if (const auto sent = vhost::send(back_channel_.get(), vhost::kConfigChanged, 0); !sent) {
    log(log_, LogLevel::kWarning, "cannot tell the client of the change: {}", sent.error().message);
    back_channel_.reset();
  }
  return true;
}

}  // namespace farblock::virtio
