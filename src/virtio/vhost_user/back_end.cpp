// Dispatches a front end's messages, and handles those about features and configuration.
#include "virtio/vhost_user/back_end.h"

#include "virtio/vhost_user/message_parts.h"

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

// For these, a refusal in the form of an acknowledgement would be taken for the answer.
bool has_own_answer(Request request) {
  return request == Request::kGetVringBase || request == Request::kGetInflightFd ||
         request == Request::kSetLogBase;
}

Result<std::uint64_t> features_in(const Message& message, std::uint64_t offered) {
  auto features = payload_of<std::uint64_t>(message);
  if (features && (*features & ~offered) != 0) {
    return fail(Errc::kUnsupported, "features {:#x} were not offered", *features & ~offered);
  }
  return features;
}

// The bytes that follow the range.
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
  return in_flight_ && protocol_features_ == 0 && files_.empty();
}

Result<> BackEnd::serve() {
  if (missed_reconnect() && !suspended() && os::now() - last_message_ >= kStartIsOverAfter &&
      !os::wait_readable(socket_, {})) {
    return fail(Errc::kProtocol,
                "it has overlooked a restart of its disk's server, as QEMU before 9.1 does while "
                "its guest is paused; unless it reconnects by itself now, start it again");
  }
  if (memory_in_flux_until_ && os::now() >= *memory_in_flux_until_ &&
      !os::wait_readable(socket_, {})) {
    memory_in_flux_until_.reset();
    FARBLOCK_TRY(apply_all());
  }
  FARBLOCK_TRY(start_kicked_rings());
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
      ((protocol_features_ & vhost::kProtocolReplyAck) != 0 || missed_reconnect())) {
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
    case Request::kSetFeatures: return set_features(message);
    case Request::kSetProtocolFeatures: return set_protocol_features(message);
    case Request::kGetConfig: return get_config(message);
    case Request::kSetConfig: return set_config(message);
    case Request::kResetDevice: reset(); return {};
    case Request::kSetMemTable: return set_memory_table(message);
    case Request::kAddMemReg: return add_region(message);
    case Request::kRemMemReg: return remove_region(message);
    case Request::kSetLogBase: return set_log(message);
    case Request::kGetInflightFd: return get_in_flight(message);
    case Request::kSetInflightFd: return set_in_flight(message);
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

Result<> BackEnd::reply_number(const Message& to, std::uint64_t number) {
  return reply(to, bytes_of(number));
}

std::uint64_t BackEnd::offered_features() const {
  return device_.offered_features() | kTransportFeatures;
}

Result<> BackEnd::set_features(const Message& message) {
  const auto features = features_in(message, offered_features());
  FARBLOCK_TRY(features);
  features_ = *features;
  device_.set_features(features_);
  if ((features_ & vhost::kFeatureProtocol) == 0) {
    for (RingState& ring : rings_) ring.enabled = true;
  }
  return apply_all();
}

Result<> BackEnd::set_protocol_features(const Message& message) {
  const auto features = features_in(message, kProtocolFeatures);
  FARBLOCK_TRY(features);
  protocol_features_ = *features;
  device_.set_protocol_features(protocol_features_);
  return {};
}

Result<> BackEnd::get_config(const Message& message) {
  const auto range = payload_of<vhost::ConfigRange>(message);
  FARBLOCK_TRY(range);
  const std::vector<std::byte> config = device_.config();
  std::vector<std::byte> answer;  // Empty means refused.
  const auto asked = config_bytes(message, *range, config.size());
  if (asked) {
    vhost::append(answer, bytes_of(*range));
    vhost::append(answer, Bytes(config).subspan(range->offset_bytes, range->size_bytes));
  }
  FARBLOCK_TRY(reply(message, answer));
  FARBLOCK_TRY(asked);
  return {};
}

Result<> BackEnd::set_config(const Message& message) {
  const auto range = payload_of<vhost::ConfigRange>(message);
  FARBLOCK_TRY(range);
  const auto bytes = config_bytes(message, *range, device_.config().size());
  FARBLOCK_TRY(bytes);
  return device_.write_config(range->offset_bytes, *bytes,
                              range->flags == vhost::ConfigRange::kMigration);
}

// Memory and the call and error descriptors stay: QEMU does not send all of them again.
void BackEnd::reset() {
  halt_all();
  for (RingState& ring : rings_) ring = {.call = ring.call, .error = ring.error};
  suspend_if_stopped();
  features_ = 0;
  device_.set_features(0);
  in_flight_.reset();
  device_.set_in_flight(nullptr);
}

bool BackEnd::announce_config_change() {
  if (suspended()) return false;
  if (!back_channel_ || (protocol_features_ & vhost::kProtocolConfig) == 0) return true;
  if (const auto sent = vhost::send(back_channel_.get(), vhost::kConfigChanged, 0); !sent) {
    log(log_, LogLevel::kWarning, "cannot tell the client of the change: {}", sent.error().message);
    back_channel_.reset();
  }
  return true;
}

}  // namespace farblock::virtio
