#include "target/nvmf/tcp/connection.h"

#include <bit>

#include "fabric/providers/tcp/wire.h"
#include "target/nvmf/auth/tls_handshake.h"

namespace farblock::target::nvmf::tcp {
namespace {

// After this much, the worker's other connections get a turn.
constexpr std::size_t kReceivedBytesPerPoll = 1 * kMiB;
constexpr int kReceivesPerPoll = 16;

// farblock's own clients show the first line of a foreign protocol to their user.
constexpr std::string_view kLineForNativeClient = "this port is for NVMe/TCP\r\n";

}  // namespace

TcpConnection::TcpConnection(Server& server, ConnectionInfo info, net::Stream stream)
    : Connection(server, std::move(info)),
      group_(static_cast<TcpPollGroup&>(server.poll_group(TransportType::kTcp))),
      stream_(std::move(stream)),
      sender_(stream_, group_.scratch_pool, group_.pipes, group_.outboxes),
      receiver_(*this, group_.receive_buffer.data()) {}

Result<> TcpConnection::start() {
  // A host need not send keep-alive commands, and never does on an I/O queue.
  stream_.fail_after_silence(server().settings.silence_timeout);
  return group_.sockets.watch(*this, stream_.fd(), EPOLLIN);
}

std::unique_ptr<IoPath> TcpConnection::create_io(const IoGrant& grant,
                                                 std::shared_ptr<exports::StagingQuota> staging) {
  sender_.buffer.set_staging(staging);
  auto queue = std::make_unique<IoQueue<TcpConnection>>(*this, grant, std::move(staging));
  queue_ = queue.get();
  transfers_.allow_writes(queue->depth());
  return queue;
}

// The socket's events.

void TcpConnection::on_ready(std::uint32_t events) {
  if (state_ == State::kAwaitsFirstByte) look_at_first_bytes();
  if (state_ == State::kHandshaking) return continue_handshake();
  if (state_ != State::kOpen) return;
  if ((events & EPOLLOUT) != 0) flush();
  if ((events & ~EPOLLOUT) != 0) receive();
  if (state_ == State::kOpen && group_.busy.becomes_polled(busy_)) {
    group_.sockets.forget(*this, stream_.fd());
  }
}

void TcpConnection::look_at_first_bytes() {
  std::array<char, 32> first{};
  const net::IoResult io =
      net::io_result_of(recv(stream_.fd(), first.data(), first.size(), MSG_PEEK));
  if (io.error != 0) return close(net::stream_error(io.error).message);
  if (io.size_bytes == 0) return;
  if (first[0] == SSL3_RT_HANDSHAKE) return start_tls();
  state_ = State::kOpen;
  if (static_cast<nvme::tcp::PduType>(first[0]) <= nvme::tcp::PduType::kReadyToTransfer) return;
  const std::string_view text(first.data(), io.size_bytes);
  if (text.starts_with(fabric::tcp::kGreeting.substr(0, fabric::tcp::kGreeting.find('/')))) {
    sender_.queue_text(kLineForNativeClient);
    return close_for_violation(
        "it is a farblock client, and this port is for NVMe hosts; give the client the address of "
        "a tcp:// listener");
  }
  sender_.queue_termination({nvme::tcp::FatalStatus::kInvalidHeaderField}, bytes_of_text(text));
  close_for_violation(
      fmt::format("it does not speak NVMe/TCP: it began with '{}'; check its address and port",
                  printable(text.substr(0, text.find('\r')))));
}

void TcpConnection::start_tls() {
  auto handshake =
      make_tls_handshake(group_.keys, [this](TlsPeer peer) { on_secured(std::move(peer)); });
  stream_.secure(
      std::make_unique<net::Tls>(stream_.fd(), std::move(handshake), group_.scratch_pool));
  state_ = State::kHandshaking;
}

void TcpConnection::continue_handshake() {
  const Result<bool> ended = stream_.handshake();
  if (!ended) {
    server().count_refusal(ended.error().code);
    return close_for_violation(ended.error().message);
  }
  if (!*ended) return watch();
  state_ = State::kOpen;
  flush();
  receive();
}

bool TcpConnection::poll() {
  const std::size_t unsent_bytes = sender_.buffer.unsent_bytes();
  if (sender_.buffer.is_blocked()) flush();
  const bool sent = sender_.buffer.unsent_bytes() != unsent_bytes;
  return receive() || sent;
}

bool TcpConnection::receive() {
  batch_commands_ = 0;
  std::size_t total_bytes = 0;
  for (int count = 0; count < kReceivesPerPoll && total_bytes < kReceivedBytesPerPoll; ++count) {
    if (receiver_.is_stopped()) return true;
    Receiver::ReadPlan plan = receiver_.plan_read();
    const net::IoResult io = stream_.receive(std::span(plan.iovecs).first(plan.count));
    if (io.error != 0) close(net::stream_error(io.error).message);
    if (io.size_bytes == 0) break;
    total_bytes += io.size_bytes;
    receiver_.consume(io.size_bytes);
    // A plain socket has been emptied. TLS stops at the end of what one system call brought.
    if (io.size_bytes < plan.size_bytes && (!stream_.is_secure() || plan.count == 1)) break;
  }
  if (stream_.holds_input()) group_.visit_later(to_visit_);
  if (total_bytes == 0) return false;
  submit();
  return true;
}

void TcpConnection::submit() {
  if (!sender_.buffer.is_blocked()) sender_.flush();
  // Closing here would pull the queue from under its executor.
  if (sender_.buffer.error() != 0 && state_ == State::kOpen) group_.visit_later(to_visit_);
  if (sender_.buffer.has_freed_staging()) group_.advance_again();
  watch();
}

void TcpConnection::flush() {
  if (sender_.buffer.is_blocked()) sender_.flush();
  submit();
}

void TcpConnection::watch() {
  if (busy_.is_polled() || state_ == State::kClosing) return;
  const bool blocked = sender_.buffer.is_blocked() || stream_.holds_output();
  const Result<> watched =
      group_.sockets.watch(*this, stream_.fd(), blocked ? EPOLLIN | EPOLLOUT : EPOLLIN);
  if (watched) return;
  sender_.buffer.fail(ENOMEM);
  group_.visit_later(to_visit_);
}

bool TcpConnection::watch_again() {
  watch();
  return !to_visit_.linked();
}

void TcpConnection::visit() {
  if (state_ == State::kClosing) return finish_closing();
  if (const int error = sender_.buffer.error()) return close(net::stream_error(error).message);
  receive();
}

void TcpConnection::abort() {
  state_ = State::kClosing;
  receiver_.stop();
  group_.visit_later(to_visit_);
}

void TcpConnection::finish_closing() {
  sender_.flush();
  sender_.buffer.drop();
  group_.busy.remove(busy_);
  group_.sockets.forget(*this, stream_.fd());
  // Closing with unread bytes would reset the connection, and discard the PDU that says why.
  recv(stream_.fd(), group_.receive_buffer.data(), Receiver::kSharedBufferBytes, 0);
  stream_.close();
  on_transport_closed();
}

// The host's PDUs.

void TcpConnection::on_initialized(const nvme::tcp::Format& format) {
  sender_.queue_init_response(format);
}

void TcpConnection::on_capsule(const nvme::Command& command, Bytes data, bool intact) {
  sender_.outbox.on_command(command.id);
  const nvme::tcp::CommandData found = intact ? nvme::tcp::find_data(command, data)
                                              : nvme::tcp::CommandData{nvme::tcp::kDamagedData};
  if (queue_ != nullptr && nvme::is_read_or_write(command)) [[likely]] {
    queue_->start(command, found.in_capsule, found.status);
    // The disk starts on the first writes of a batch while we copy the data of the others.
    if (std::has_single_bit(++batch_commands_)) server().context.submit_to_volumes();
    return;
  }
  take_other_command(command, found);
}

void TcpConnection::take_other_command(const nvme::Command& command,
                                       const nvme::tcp::CommandData& data) {
  if (data.status != nvme::Status::kSuccess) return refuse(command, data.status);
  if (!data.needs_transfer) return on_command(command, data.in_capsule);
  if (command.sgl.length_bytes() > nvme::kMaxParameterBytes) {
    return refuse(command, nvme::error(NVME_SC_SGL_INVALID_DATA));
  }
  if (!transfers_.add_parameters(command)) {
    return close_for_violation("it has more commands in flight than a queue holds");
  }
  ask_for_parameters();
}

void TcpConnection::ask_for_parameters() {
  if (const nvme::Command* command = transfers_.begin_parameters()) {
    sender_.queue_ready_to_transfer(command->id, Transfers::kParameterTag,
                                    command->sgl.length_bytes());
    check_backlog();
  }
}

bool TcpConnection::fetch_data(Request& write) {
  const std::uint16_t tag = Transfers::tag_of_write(queue_->index_of(write));
  if (!sender_.send_ready_to_transfer(write.id, tag, write.length_bytes)) return false;
  transfers_.begin_write(tag, write);
  return true;
}

nvme::tcp::Checked<std::byte*> TcpConnection::place_data(const nvme::tcp::DataPdu& pdu,
                                                         std::uint32_t data_bytes) {
  return transfers_.place(pdu, data_bytes);
}

void TcpConnection::on_data(const nvme::tcp::DataPdu& pdu, bool intact) {
  const auto transfer = transfers_.finish(pdu, intact);
  if (!transfer) return;
  if (transfer->write != nullptr) {
    return transfer->intact ? queue_->on_data_fetched(*transfer->write)
                            : queue_->fail_transfer(*transfer->write, nvme::tcp::kDamagedData);
  }
  const Transfers::Parameters parameters = transfers_.take_parameters();
  ask_for_parameters();
  if (!transfer->intact) return refuse(parameters.command, nvme::tcp::kDamagedData);
  on_command(parameters.command, parameters.data);
}

void TcpConnection::on_terminated(const nvme::tcp::TerminationPdu& pdu) {
  close_for_violation(fmt::format("it has sent a termination request, with fatal error status {}",
                                  pdu.status.get()));
}

void TcpConnection::on_fault(const nvme::tcp::Fault& fault, Bytes header) {
  sender_.queue_termination(fault, header);
  close_for_violation(fault.why);
}

// The answers.

void TcpConnection::send_completion(Request& request, const nvme::Completion& completion) {
  if (request.buffer != exports::StagingQuota::kNoBuffer) queue_->free_buffer(request.buffer);
  const bool data_has_completed_it =
      !tells_head() && request.operation == block::Op::kRead && request.result == Errc::kOk;
  if (!data_has_completed_it) sender_.send_response(completion);
}

void TcpConnection::send_reply(const nvme::Command& command, const nvme::Completion& completion,
                               std::vector<std::byte> data) {
  if (completion.status() != nvme::Status::kSuccess) data.clear();
  const bool data_completes_it = !tells_head() && !data.empty() && completion.result == 0;
  sender_.queue_data(command.id, data, data_completes_it);
  if (!data_completes_it) sender_.queue_response(completion);
  submit();
  check_backlog();
}

void TcpConnection::refuse(const nvme::Command& command, nvme::Status status) {
  log(server().context.log, LogLevel::kWarning,
      "an NVMe command with opcode {:#04x} of {} failed: {}", command.opcode,
      info().peer.to_string(), nvme::explain(status));
  send_reply(command, completion_for(command.id, status), {});
}

void TcpConnection::check_backlog() {
  if (sender_.is_overrun()) close_for_violation("it sends commands, and does not read the answers");
}

}  // namespace farblock::target::nvmf::tcp
