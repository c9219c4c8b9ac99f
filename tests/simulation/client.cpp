// Driving the initiator as its Session does, and checking what becomes of requests and buffers.
#include "simulation/client.h"

#include <algorithm>
#include <cstring>

#include "simulation/server.h"

namespace farblock::simulation {
namespace {

using initiator::native::IoQueue;

constexpr std::chrono::milliseconds kIoTimeout = 1s;
// Deadlines are looked at now and then.
constexpr Duration kLatestEnd = kIoTimeout + 250ms;
// Of a queue whose requests have no deadline.
constexpr Duration kMinStallTimeout = 30s;
constexpr std::uint32_t kMaxQueueDepth = 6;
constexpr std::size_t kMaxQueues = 2;
// More than can be in use, so that each lies idle for a while.
constexpr std::size_t kBuffers = 2 * kMaxQueues * kMaxQueueDepth;
constexpr std::size_t kBufferBytes = kMaxRequestBlocks * kBlockBytes;
constexpr std::size_t kRegionBytes = kBuffers / kRegions * kBufferBytes;
constexpr int kPoison = 0xee;

std::unique_ptr<fabric::Worker> worker_in(const fabric::Domain& domain) {
  return fabric::Worker::create(domain).value();
}

}  // namespace

Client::Client(Network& network, Model& model, Guest& guest, Role role, bool force)
    : world_(network.world),
      network_(network),
      model_(model),
      guest_(guest),
      application_(guest.application),
      role_(role),
      process_(world_),
      memory_(kBuffers * kBufferBytes),
      buffers_(kBuffers) {
  world_.trace("{} starts{}", application_.name, force ? ", with force" : "");
  std::memset(memory_.data(), kPoison, memory_.size());
  initiator::SessionConfig config{
      .addresses = {{"tcp", kTargetAddress, ""}},
      .disk = {.writable = role != Role::kReader,
               .force = force,
               .name = guest.name,
               .control_timeout = kControlTimeout,
               .io_timeout = application_.has_deadline ? kIoTimeout : 0ms,
               .log =
                   [this, trace = world_.log_of(application_.name)](LogLevel level,
                                                                    std::string_view line) {
                     if (trace) trace(level, line);
                     check_log(line);
                   }},
      .session = {.claim_at_once = role != Role::kBridge, .wait_for_target = !world_.one_in(4)},
      .instance = world_.draw()};
  stack_ = std::make_unique<ClientStack>(std::move(config), network.open_domain(process_));
  for (std::uint32_t i = 0; i < kRegions; ++i) {
    SimMemory& memory = stack_->memories[i];
    memory.bytes = std::span(memory_).subspan(i * kRegionBytes, kRegionBytes);
    memory.region =
        stack_->domain.register_memory(memory.bytes, {fabric::Access::kReadWrite}).value();
    memory.descriptor = memory.region.remote().serialize();
    memory.index = i;
    memory.serial = i + 1;
  }
  process_.add_thread([this] { return run_session(); });
  for (std::size_t count = 1 + world_.below(kMaxQueues); count > 0; --count) {
    IoQueue& queue = *stack_->queues.emplace_back(std::make_unique<IoQueue>(
        initiator::native::QueueContext{nullptr, stack_->config.disk, stack_->state,
                                        stack_->flush_tracker},
        worker_in(stack_->domain), 1 + world_.below(kMaxQueueDepth)));
    process_.add_thread([this, &queue] { return run_queue(queue); });
  }
  process_.stir();
}

void Client::kill() {
  if (!stack_) return;
  world_.trace("{} is gone", application_.name);
  process_.kill();
  network_.sever(process_, true);
  for (const Buffer& buffer : buffers_) {
    if (buffer.io == nullptr) continue;
    model_.orphan(*buffer.io);
    guest_.note_request_ended();
  }
  // The target cannot tell a successor from a saved state that is restored a second time.
  if (guest_.history.has_migrated()) application_.may_lose_claim = true;
  // A killed process runs no destructor, so these must leave no trace.
  const initiator::ResumeState as_it_died = guest_.resume;
  stack_.reset();
  guest_.resume = as_it_died;
}

void Client::request(std::size_t count) {
  wanted_ += count;
  process_.stir();
}

bool Client::done() const {
  if (claim_.phase() == Phase::kOpening && role_ == Role::kWriter) return true;
  if (claim_.stopping() && !ended_) return false;
  return in_flight_ == 0 && (ended_ || (wanted_ == 0 && claim_.phase() == Phase::kWorking));
}

bool Client::knows_size(std::uint64_t size_bytes) const {
  return stack_->state.path().session == 0 || stack_->state.volume().size_bytes == size_bytes;
}

bool Client::run_session() {
  const std::uint64_t version = stack_->state.path_version();
  const bool worked = stack_->worker->poll();
  stack_->control.advance(world_.now());
  const initiator::ActivePath path = stack_->state.path();
  if (std::exchange(session_, path.session) != path.session && session_ != 0) {
    attached_at_ = world_.now();
  }
  // On its way to another host, a guest has a session on each.
  if (session_ != 0 && !guest_.has_left && !guest_.is_arriving()) {
    model_.attached(application_, session_);
  }
  if (path.ended != Errc::kOk) {
    const bool is_another = path.ended == Errc::kDataLost && model_.counts.restored_volumes != 0;
    if (path.ended == Errc::kFenced && claim_.phase() != Phase::kClosing)
      model_.fenced(application_);
    if (path.ended != Errc::kFenced && !is_another && claim_.phase() != Phase::kOpening &&
        claim_.phase() != Phase::kClosing) {
      world_.violate("{} gave up: {}", application_.name, stack_->state.cause().message);
    }
    ended_ = true;
  } else if (claim_.phase() != Phase::kOpening || path.session != 0) {
    claim_.advance(*stack_, in_flight_ == 0);
    if (role_ == Role::kReader) take_marks();
  }
  check_deadlines();
  return worked || version != stack_->state.path_version();
}

// A reader takes one mark after another, as long as it has requests to make.
void Client::take_marks() {
  if (!mark_wanted_) {
    if (wanted_ == 0) return;
    mark_wanted_ = {stack_->state.request_mark(), model_.landed()};
    return process_.stir();
  }
  const auto mark = stack_->state.await_mark(mark_wanted_->id, {});
  if (!mark) return;
  if (last_mark_ && block::written_between(*last_mark_, *mark) == block::Written::kNo) {
    ++model_.counts.unwritten_spans;
    if (mark_wanted_->landed != landed_by_last_mark_) {
      world_.violate("{} was told that nothing was written between two marks", application_.name);
    }
  }
  last_mark_ = *mark;
  landed_by_last_mark_ = model_.landed();
  mark_wanted_.reset();
}

void Client::check_log(std::string_view line) {
  if (line.find("had no answer") != std::string_view::npos && !application_.has_deadline &&
      world_.now() - attached_at_ < kMinStallTimeout - 2s) {
    world_.violate("{} took a new session for a stalled one", application_.name);
  }
}

bool Client::run_queue(IoQueue& queue) {
  std::array<IoCompletion, kMaxQueueDepth> completions;
  const std::size_t count = queue.poll(completions);
  for (const IoCompletion& completion : std::span(completions).first(count)) finish(completion);
  const bool starts = claim_.admits_requests() && wanted_ != 0 && !ended_;
  const bool started = starts && start_request(queue);
  queue.submit();
  return started || count != 0;
}

std::span<std::byte> Client::bytes_of(std::size_t buffer) {
  return std::span(memory_).subspan(buffer * kBufferBytes, kBufferBytes);
}

std::vector<Segment> Client::cut(std::size_t buffer, std::size_t size_bytes) {
  const SimMemory& memory = stack_->memories[buffer * kBufferBytes / kRegionBytes];
  std::uint64_t at = buffer * kBufferBytes % kRegionBytes;
  std::vector<Segment> segments;
  for (std::size_t left = world_.one_in(16) ? protocol::kHeaderSegments + 1 : 1 + world_.below(2);
       left > 0; --left) {
    const std::size_t length = left == 1 ? size_bytes : world_.below(size_bytes / left * 2);
    segments.push_back({&memory, at, static_cast<std::uint32_t>(length)});
    at += length;
    size_bytes -= length;
  }
  return segments;
}

bool Client::start_request(IoQueue& queue) {
  while (buffers_[next_buffer_].io != nullptr) next_buffer_ = (next_buffer_ + 1) % kBuffers;
  const std::size_t buffer = next_buffer_;
  Io chosen = choose_request(world_, application_, claim_.may_write());
  chosen.id = model_.next_id();
  const std::size_t size_bytes = chosen.blocks * kBlockBytes;
  const bool moves = chosen.kind == block::Op::kRead || chosen.kind == block::Op::kWrite;
  const std::vector<Segment> segments = moves ? cut(buffer, size_bytes) : std::vector<Segment>();
  check_idle(buffer);
  for (std::size_t i = 0; chosen.kind == block::Op::kWrite && i < chosen.blocks; ++i) {
    Model::fill(chosen, chosen.first_block + i, bytes_of(buffer).subspan(i * kBlockBytes));
  }
  const Errc started = queue.start(
      {chosen.kind,
       {.force_unit_access = chosen.force_unit_access},
       chosen.first_block * kBlockBytes,
       size_bytes + (chosen.kind == block::Op::kWriteZeroes ? chosen.id * kBlockBytes : 0),
       segments,
       chosen.id});
  if (started != Errc::kOk) {
    std::memset(bytes_of(buffer).data(), kPoison, kBufferBytes);
    return false;
  }
  buffers_[buffer] = {&model_.begin(chosen), world_.now()};
  --wanted_;
  ++in_flight_;
  return true;
}

void Client::finish(const IoCompletion& completion) {
  if (completion.tag == ClaimDriver::kLastFlush)
    return claim_.finish_pause(*stack_, completion.status);
  guest_.note_request_ended();
  const auto buffer = std::find_if(buffers_.begin(), buffers_.end(), [&](const Buffer& each) {
    return each.io != nullptr && each.io->id == completion.tag;
  });
  if (buffer == buffers_.end()) return world_.violate("#{} ended twice", completion.tag);
  const std::span<std::byte> bytes = bytes_of(buffer - buffers_.begin());
  if (buffer->io->kind == block::Op::kRead && completion.status == Errc::kOk)
    guest_.has_read = true;
  model_.end(*std::exchange(buffer->io, nullptr), completion.status, bytes);
  std::memset(bytes.data(), kPoison, bytes.size());
  --in_flight_;
}

void Client::check_idle(std::size_t buffer) {
  const std::byte* const bytes = bytes_of(buffer).data();
  if (bytes[0] == std::byte{kPoison} && std::memcmp(bytes, bytes + 1, kBufferBytes - 1) == 0)
    return;
  world_.violate("{}'s buffer {} was written after its request had ended", application_.name,
                 buffer);
}

void Client::check_idle_buffers() {
  for (std::size_t buffer = 0; buffer < kBuffers; ++buffer) {
    if (buffers_[buffer].io == nullptr) check_idle(buffer);
  }
}

void Client::check_deadlines() {
  // On shm a request outlasts its deadline while the target has borrowed its memory.
  if (in_flight_ == 0 || !application_.has_deadline || network_.transport == Transport::kShm)
    return;
  for (const Buffer& buffer : buffers_) {
    if (buffer.io == nullptr) continue;
    if (world_.now() - std::max(buffer.since, process_.resumed_at()) > kLatestEnd) {
      world_.violate("{}'s #{} is past its deadline", application_.name, buffer.io->id);
    }
  }
}

}  // namespace farblock::simulation
