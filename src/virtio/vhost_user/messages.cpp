#include "virtio/vhost_user/messages.h"

#include "os/socket/socket.h"

namespace farblock::virtio::vhost {
namespace {

constexpr std::uint32_t kMaxPayloadBytes = 4096;

Result<> check(const Header& header) {
  if ((header.flags & Header::kVersionMask) != Header::kVersion) {
    return fail(Errc::kProtocol, "a message has flags {:#x}, and so is not vhost-user version 1",
                header.flags);
  }
  if (header.size_bytes > kMaxPayloadBytes) {
    return fail(Errc::kProtocol, "{} claims {} bytes, and no message has more than {}",
                name_of(header.request), header.size_bytes, kMaxPayloadBytes);
  }
  return {};
}

}  // namespace

std::string name_of(Request request) {
  switch (request) {
    case Request::kGetFeatures: return "GET_FEATURES";
    case Request::kSetFeatures: return "SET_FEATURES";
    case Request::kSetOwner: return "SET_OWNER";
    case Request::kResetOwner: return "RESET_OWNER";
    case Request::kSetMemTable: return "SET_MEM_TABLE";
    case Request::kSetLogBase: return "SET_LOG_BASE";
    case Request::kSetLogFd: return "SET_LOG_FD";
    case Request::kSetVringNum: return "SET_VRING_NUM";
    case Request::kSetVringAddr: return "SET_VRING_ADDR";
    case Request::kSetVringBase: return "SET_VRING_BASE";
    case Request::kGetVringBase: return "GET_VRING_BASE";
    case Request::kSetVringKick: return "SET_VRING_KICK";
    case Request::kSetVringCall: return "SET_VRING_CALL";
    case Request::kSetVringErr: return "SET_VRING_ERR";
    case Request::kGetProtocolFeatures: return "GET_PROTOCOL_FEATURES";
    case Request::kSetProtocolFeatures: return "SET_PROTOCOL_FEATURES";
    case Request::kGetQueueNum: return "GET_QUEUE_NUM";
    case Request::kSetVringEnable: return "SET_VRING_ENABLE";
    case Request::kSetBackendReqFd: return "SET_BACKEND_REQ_FD";
    case Request::kGetConfig: return "GET_CONFIG";
    case Request::kSetConfig: return "SET_CONFIG";
    case Request::kGetInflightFd: return "GET_INFLIGHT_FD";
    case Request::kSetInflightFd: return "SET_INFLIGHT_FD";
    case Request::kResetDevice: return "RESET_DEVICE";
    case Request::kGetMaxMemSlots: return "GET_MAX_MEM_SLOTS";
    case Request::kAddMemReg: return "ADD_MEM_REG";
    case Request::kRemMemReg: return "REM_MEM_REG";
  }
  return fmt::format("request {}", static_cast<std::uint32_t>(request));
}

// Reads no further than the message's end, so that descriptors stay with their own message.
Result<std::optional<Message>> MessageReader::read(int socket) {
  while (received_bytes_ < sizeof(Header) + message_.payload.size()) {
    const bool in_header = received_bytes_ < sizeof(Header);
    const std::span<std::byte> room =
        in_header ? std::as_writable_bytes(std::span(&message_.header, 1)).subspan(received_bytes_)
                  : std::span(message_.payload).subspan(received_bytes_ - sizeof(Header));
    const auto count = os::receive_with_fds(socket, room, message_.fds);
    FARBLOCK_TRY(count);
    if (message_.fds.size() > kMaxMessageFds) {
      return fail(Errc::kProtocol, "a message carries more than {} descriptors", kMaxMessageFds);
    }
    if (*count == 0) return std::optional<Message>();
    received_bytes_ += *count;
    if (received_bytes_ == sizeof(Header)) {
      FARBLOCK_TRY(check(message_.header));
      message_.payload.resize(message_.header.size_bytes);
    }
  }
  received_bytes_ = 0;
  return std::optional(std::exchange(message_, {}));
}

Result<> send(int socket, Request request, std::uint32_t flags, Bytes payload,
              std::span<const int> fds) {
  const Header header{request, flags | Header::kVersion,
                      static_cast<std::uint32_t>(payload.size())};
  std::vector<std::byte> whole(sizeof(header));
  std::memcpy(whole.data(), &header, sizeof(header));
  append(whole, payload);
  const auto sent = os::send_with_fds(socket, whole, fds);
  FARBLOCK_TRY(sent);
  if (*sent != whole.size()) return fail(Errc::kQueueFull, "the peer is not reading");
  return {};
}

}  // namespace farblock::virtio::vhost
