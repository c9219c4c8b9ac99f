// The poll group's functions are here too, so that the calls for each event can be inlined.
#include "target/nvmf/rdma/connection.h"

#include "os/error.h"
#include "protocol/nvme/connect.h"
#include "protocol/nvme/status_text.h"
#include "target/domain_regions.h"

namespace farblock::target::nvmf::rdma {
namespace {

constexpr std::size_t kMaxUnsentReplyBytes = 2 * nvme::kMaxTransferBytes;

}  // namespace

RdmaPollGroup::~RdmaPollGroup() {
  server.context.loop.unwatch(worker_->fd());
  server.context.loop.forget(*this);
}

bool RdmaPollGroup::poll() {
  const api::Worker::Polled polled = worker_->poll();
  for (const api::Event& event : polled.events) {
    static_cast<RdmaConnection*>(event.owner)->on_event(event);
  }
  if (polled.worked) worker_->recycle();
  const bool advanced = server.advance();
  to_submit.drain([](RdmaConnection& connection) { connection.submit(); });
  return polled.worked || advanced;
}

RdmaConnection::RdmaConnection(RdmaPollGroup& group, std::uint16_t port_id,
                               std::unique_ptr<api::Request> request,
                               nvme::rdma::QueueRequest wanted)
    : Connection(group.server, {port_id, TransportType::kRdma, request->local, request->peer, {}}),
      group_(group),
      wanted_(wanted),
      isolated_(request->isolated),
      channel_(group.worker().adopt(std::move(request), *this)) {}

Result<> RdmaConnection::start() {
  const nvme::rdma::AcceptData answer{.receives = static_cast<std::uint16_t>(wanted_.entries)};
  api::AcceptOptions options = Sender::options_for(wanted_.entries, isolated_);
  options.private_data = bytes_of(answer);
  group_.wake();
  FARBLOCK_TRY(assign(accepted_, channel_->accept(options)));
  sender_.emplace(*channel_, accepted_);
  log(server().context.log, LogLevel::kDebug, "nvme+rdma connection with {}, queue {}: {}",
      info().peer.to_string(), wanted_.queue_id, channel_->describe());
  return {};
}

std::unique_ptr<IoPath> RdmaConnection::create_io(const IoGrant& grant,
                                                  std::shared_ptr<exports::StagingQuota> staging) {
  // A copied piece has whole blocks, and is applied only when it has arrived.
  const std::uint32_t block_bytes = grant.queue.volume->volume->info().block_size_bytes;
  tears_blocks_ = !isolated_ && block_bytes > accepted_.packet_bytes;
  auto queue = std::make_unique<IoQueue<RdmaConnection>>(*this, grant, std::move(staging));
  queue_ = queue.get();
  return queue;
}

inline void RdmaConnection::on_event(const api::Event& event) {
  if (event.kind == api::Event::Kind::kClosed) return on_channel_closed();
  if (is_closing()) return;
  if (event.kind == api::Event::Kind::kReceived) return on_capsule({event.data, event.value});
  if (event.kind == api::Event::Kind::kFailed) return on_channel_failed();
  sender_->complete(event.value, [this](Token token) { on_done(token); });
  if (sender_->wants_submit()) submit_soon();
}

inline void RdmaConnection::on_capsule(Bytes message) {
  const std::optional<nvme::rdma::Capsule> capsule = nvme::rdma::parse_capsule(message);
  if (!capsule) return close_for_violation("it has sent a capsule that is shorter than a command");
  ++commands_;
  commands_with_data_ += capsule->data.empty() ? 0 : 1;
  if (queue_ == nullptr || !nvme::is_read_or_write(capsule->command)) [[unlikely]] {
    return on_other_command(*capsule);
  }
  queue_->start(capsule->command, capsule->data, capsule->status);
}

[[gnu::noinline]] void RdmaConnection::on_other_command(const nvme::rdma::Capsule& capsule) {
  const nvme::Command& command = capsule.command;
  nvme::Status status = capsule.status;
  if (status == nvme::Status::kSuccess && capsule.needs_fetch() &&
      command.sgl.length_bytes() > nvme::kMaxParameterBytes) {
    status = nvme::error(NVME_SC_SGL_INVALID_DATA);
  }
  if (status != nvme::Status::kSuccess) {
    return refuse(command, {.status = status}, nvme::explain(status));
  }
  if (nvme::Connect::is(command) && !check_connect(command)) return;
  static_assert(nvme::kMaxInCapsuleBytes <= nvme::kMaxParameterBytes);
  if (!capsule.needs_fetch()) return on_command(command, capsule.data);
  if (gathering_.size() == wanted_.entries) {
    return close_for_violation("it has more commands in flight than its queue holds");
  }
  gathering_.push_back({command, std::vector<std::byte>(command.sgl.length_bytes())});
  sender_->copy({.is_read = true,
                 .local = gathering_.back().data,
                 .sgl = command.sgl,
                 .token = {.kind = Token::Kind::kParameters}});
  submit_soon();
}

bool RdmaConnection::check_connect(const nvme::Command& command) {
  const nvme::Connect connect(command);
  const bool same_queue = connect.queue_id == wanted_.queue_id;
  if (same_queue && connect.entries <= wanted_.entries) return true;
  refuse(command,
         nvme::invalid_parameter(same_queue ? nvme::ConnectField::kQueueSize
                                            : nvme::ConnectField::kQueueId),
         fmt::format("it connects queue {} with {} entries, but asked for queue {} with {}",
                     connect.queue_id, connect.entries, wanted_.queue_id, wanted_.entries));
  return false;
}

void RdmaConnection::refuse(const nvme::Command& command, const nvme::Reply& reply,
                            std::string_view why) {
  if (group_.logged_faults.admit(os::now())) {
    log(server().context.log, LogLevel::kWarning, "refused command {:#04x} of {}: {}",
        command.opcode, info().peer.to_string(), why);
  }
  send_reply(command, completion_for(command.id, reply.status, reply.result), {});
}

void RdmaConnection::send_reply(const nvme::Command& command, const nvme::Completion& completion,
                                std::vector<std::byte> data) {
  if (sender_->waiting_count() > wanted_.entries ||
      sender_->waiting_bytes() > kMaxUnsentReplyBytes) {
    return close_for_violation("it sends commands, and does not take their responses");
  }
  const std::span<std::byte> local(data);
  sender_->copy(
      {.local = local, .sgl = command.sgl, .completion = completion, .storage = std::move(data)});
  submit_soon();
}

void RdmaConnection::submit_soon() {
  group_.to_submit.add(to_submit_);
  group_.wake();
}

inline std::uint32_t RdmaConnection::key_of(const Request& request) const {
  constexpr auto kIndex = static_cast<std::size_t>(TransportType::kRdma);
  const auto& memory = *static_cast<const DomainRegions&>(*request.local).nvme[kIndex];
  return static_cast<const PinnedMemory&>(memory).registration->local_keys[accepted_.device];
}

inline bool RdmaConnection::send_data(Request& request) {
  // An isolated channel sends the data together with the completion.
  if (!isolated_) sender_->write(request.data(), key_of(request), request.sgl);
  return true;
}

inline bool RdmaConnection::fetch_data(Request& request) {
  if (!sender_->has_room()) return false;
  const Token token{reinterpret_cast<std::uintptr_t>(&request), Token::Kind::kRequest};
  if (isolated_) [[unlikely]] {
    sender_->copy({.is_read = true, .local = request.data(), .sgl = request.sgl, .token = token});
  } else {
    sender_->read(request.data(), key_of(request), request.sgl, token);
  }
  return true;
}

inline void RdmaConnection::send_completion(Request& request, const nvme::Completion& completion) {
  const bool is_staged = request.buffer != exports::StagingQuota::kNoBuffer;
  const Token token{static_cast<std::uint64_t>(request.buffer),
                    is_staged ? Token::Kind::kStagingBuffer : Token::Kind::kNone};
  if (isolated_ && request.operation == block::Op::kRead && request.result == Errc::kOk)
      [[unlikely]] {
    return sender_->copy(
        {.local = request.data(), .sgl = request.sgl, .completion = completion, .token = token});
  }
  sender_->respond(completion, request.sgl, token);
}

inline void RdmaConnection::on_done(Token token) {
  if (token.kind == Token::Kind::kRequest) {
    queue_->on_data_fetched(*reinterpret_cast<Request*>(token.value));
  } else if (token.kind == Token::Kind::kStagingBuffer) {
    queue_->free_buffer(exports::StagingQuota::Handle{token.value});
  } else {
    on_parameters_gathered();
  }
}

[[gnu::noinline]] void RdmaConnection::on_parameters_gathered() {
  const Gathering gathered = std::move(gathering_.front());
  gathering_.pop_front();
  on_command(gathered.command, gathered.data);
}

[[gnu::noinline]] void RdmaConnection::on_channel_failed() {
  const Error failure = channel_->failure();
  if (failure.code == Errc::kDisconnected) return close(failure.message);
  close_for_violation(failure.message);
}

void RdmaConnection::abort() {
  to_submit_.unlink();
  if (sender_) {
    sender_->submit();
  } else {
    channel_->reject(bytes_of(nvme::rdma::RejectData(nvme::rdma::RejectStatus::kNoResources)));
  }
  // A refused host should learn the status. But someone may wait for an I/O queue's fence.
  channel_->close(queue_ == nullptr);
  group_.wake();
}

[[gnu::noinline]] void RdmaConnection::on_channel_closed() {
  to_submit_.unlink();
  if (sender_) {
    sender_->abandon([this](Token token) {
      if (token.kind == Token::Kind::kStagingBuffer) on_done(token);
    });
    const SendCounts& counts = sender_->counts();
    log(server().context.log, LogLevel::kDebug,
        "nvme+rdma connection with {} has ended: queue={} commands={} in_capsule={} "
        "work_requests={} doorbells={} signalled={} writes={} reads={} invalidations={} "
        "copied_bytes={}",
        info().peer.to_string(), wanted_.queue_id, commands_, commands_with_data_,
        counts.work_requests, counts.doorbells, counts.signalled, counts.writes, counts.reads,
        counts.invalidations, counts.copied_bytes);
  }
  on_transport_closed();
}

}  // namespace farblock::target::nvmf::rdma
