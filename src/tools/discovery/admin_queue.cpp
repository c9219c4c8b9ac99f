#include "tools/discovery/admin_queue.h"

#include <poll.h>

#include <algorithm>

#include "os/error.h"
#include "protocol/nvme/tcp_pdu.h"

namespace farblock::tools {
namespace {

// The farthest that a PDU's data can start from its beginning.
constexpr std::size_t kMaxDataOffsetBytes = 255;
constexpr std::uint8_t kUsesSgl = 0x40;  // In a command's flags.

Failure not_nvme() {
  return fail(Errc::kProtocol,
              "it does not answer as an NVMe/TCP controller must; if the port is one of farblock's "
              "own, write tcp://");
}

Failure lost_connection() {
  return fail(Errc::kDisconnected,
              "it has closed the connection; its log may say why, and if the port is one of "
              "farblock's own, write tcp://");
}

template <WireStruct T>
std::optional<T> header_of(Bytes pdu, nvme::tcp::PduType type) {
  const auto header = take<T>(pdu);
  return header && header->common.type == type ? header : std::nullopt;
}

}  // namespace

Result<NvmeAdminQueue> NvmeAdminQueue::open(const os::IpAddress& target, Duration timeout) {
  os::Fd fd(socket(target.family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!fd) return fail_errno("cannot make a socket");
  NvmeAdminQueue queue(std::move(fd), timeout);
  queue.deadline_ = after(os::now(), timeout);
  FARBLOCK_TRY(queue.connect(target));
  FARBLOCK_TRY(queue.initialize());
  return queue;
}

Result<> NvmeAdminQueue::connect(const os::IpAddress& target) {
  int problem = ::connect(socket_.get(), target.get(), target.size()) == 0 ? 0 : errno;
  if (problem == EINPROGRESS) {
    FARBLOCK_TRY(wait_for(POLLOUT));
    socklen_t size = sizeof(problem);
    getsockopt(socket_.get(), SOL_SOCKET, SO_ERROR, &problem, &size);
  }
  if (problem == ECONNREFUSED) {
    return fail(Errc::kRefused,
                "nothing listens there; start the target with --listen nvme+tcp://{}",
                target.to_string());
  }
  return problem == 0 ? Result<>() : fail(errno_error(problem));
}

Result<> NvmeAdminQueue::initialize() {
  using nvme::tcp::InitPdu;
  using nvme::tcp::PduType;
  FARBLOCK_TRY(
      send_all(bytes_of(InitPdu{{PduType::kInitRequest, 0, sizeof(InitPdu), 0, sizeof(InitPdu)}})));
  const auto pdu = receive_pdu(sizeof(InitPdu));
  FARBLOCK_TRY(pdu);
  const auto response = header_of<InitPdu>(*pdu, PduType::kInitResponse);
  if (!response || response->version != 0 || response->digests != 0) return not_nvme();
  alignment_bytes_ = (response->alignment + std::size_t{1}) * 4;
  return alignment_bytes_ <= nvme::tcp::kMaxAlignmentBytes ? Result<>() : not_nvme();
}

Result<nvme::Completion> NvmeAdminQueue::execute(nvme::Command command, Bytes data,
                                                 std::span<std::byte> room) {
  using nvme::tcp::PduType;
  deadline_ = after(os::now(), timeout_);
  command.flags = kUsesSgl;
  command.id = ++last_id_;
  const std::uint64_t type = data.empty() ? nvme::Sgl::kTransport : nvme::Sgl::kInCapsule;
  command.sgl = {0, type << 56 | std::max(data.size(), room.size())};
  FARBLOCK_TRY(send_capsule(command, data));
  for (std::size_t filled = 0;;) {
    const auto pdu = receive_pdu(kMaxDataOffsetBytes + room.size());
    FARBLOCK_TRY(pdu);
    if (const auto response = header_of<nvme::tcp::ResponsePdu>(*pdu, PduType::kResponse)) {
      const nvme::Completion& done = response->completion;
      const bool lacks_data = done.status() == nvme::Status::kSuccess && filled != room.size();
      if (done.command_id != last_id_ || lacks_data) return not_nvme();
      return done;
    }
    const auto part = header_of<nvme::tcp::DataPdu>(*pdu, PduType::kControllerData);
    if (!part || part->command_id != last_id_ || part->offset_bytes != filled ||
        part->length_bytes == 0 || !within(filled, part->length_bytes, room.size()) ||
        !within(part->common.data_offset_bytes, part->length_bytes, pdu->size())) {
      return not_nvme();
    }
    std::copy_n(pdu->begin() + part->common.data_offset_bytes, part->length_bytes.get(),
                room.subspan(filled).begin());
    filled += part->length_bytes;
    if ((part->common.flags & nvme::tcp::kSuccess) == 0) continue;
    if (filled != room.size()) return not_nvme();
    return nvme::Completion{};
  }
}

Result<> NvmeAdminQueue::send_capsule(const nvme::Command& command, Bytes data) {
  using nvme::tcp::CommandPdu;
  const std::size_t start = data.empty() ? 0 : round_up(sizeof(CommandPdu), alignment_bytes_);
  std::vector<std::byte> pdu(std::max(sizeof(CommandPdu), start + data.size()));
  const CommandPdu header{
      {nvme::tcp::PduType::kCommand, 0, sizeof(CommandPdu), static_cast<std::uint8_t>(start),
       static_cast<std::uint32_t>(pdu.size())},
      command};
  std::ranges::copy(bytes_of(header), pdu.begin());
  std::ranges::copy(data, std::span(pdu).subspan(start).begin());
  return send_all(pdu);
}

Result<std::vector<std::byte>> NvmeAdminQueue::receive_pdu(std::size_t max_bytes) {
  using nvme::tcp::CommonHeader;
  std::vector<std::byte> pdu(sizeof(CommonHeader));
  FARBLOCK_TRY(receive_all(pdu));
  Bytes front = pdu;
  const CommonHeader common = take<CommonHeader>(front).value_or(CommonHeader{});
  if (common.type == nvme::tcp::PduType::kControllerTermination) return lost_connection();
  if (common.pdu_bytes < sizeof(CommonHeader) || common.pdu_bytes > max_bytes) return not_nvme();
  pdu.resize(common.pdu_bytes);
  FARBLOCK_TRY(receive_all(std::span(pdu).subspan(sizeof(CommonHeader))));
  return pdu;
}

Result<> NvmeAdminQueue::wait_for(short events) {
  pollfd ready{socket_.get(), events, 0};
  while (os::now() < deadline_) {
    const Duration left = std::min<Duration>(deadline_ - os::now(), std::chrono::seconds(1));
    const auto left_ms = std::chrono::ceil<std::chrono::milliseconds>(left).count();
    if (poll(&ready, 1, std::max(0, static_cast<int>(left_ms))) > 0) return {};
  }
  return fail(Errc::kTimedOut, "the target did not answer within {:g} s", in_seconds(timeout_));
}

Result<> NvmeAdminQueue::send_all(Bytes bytes) {
  while (!bytes.empty()) {
    FARBLOCK_TRY(wait_for(POLLOUT));
    const ssize_t sent = send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN && errno != EINTR) return lost_connection();
    if (sent > 0) bytes = bytes.subspan(sent);
  }
  return {};
}

Result<> NvmeAdminQueue::receive_all(std::span<std::byte> room) {
  while (!room.empty()) {
    FARBLOCK_TRY(wait_for(POLLIN));
    const ssize_t got = recv(socket_.get(), room.data(), room.size(), 0);
    if (got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR)) return lost_connection();
    if (got > 0) room = room.subspan(got);
  }
  return {};
}

}  // namespace farblock::tools
