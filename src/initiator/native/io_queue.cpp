#include "initiator/native/io_queue.h"

#include <algorithm>
#include <array>

#include "fabric/core/worker_timer.h"
#include "fabric/setup/providers.h"
#include "initiator/address.h"
#include "os/error.h"
#include "os/fd.h"
#include "os/memory/bus_guard.h"
#include "os/text/units.h"

namespace farblock::initiator::native {
namespace {

// Even if requests wait without limit, a connection that has silently died must be replaced.
constexpr Duration kFirstStallTimeout = std::chrono::seconds(30);
// Room on the endpoint for the messages that bind regions.
constexpr std::uint32_t kSpareDepth = 16;
// This many writes of the usual size, with their headers, fill one TCP packet of the largest size.
constexpr std::size_t kPageWriteBytes = 4 * kKiB;
constexpr std::size_t kPageWritesPerPacket = 15;
constexpr Duration kMaxSleep = std::chrono::milliseconds(100);
constexpr std::size_t kDescriptorsToConnect = 4;
// Each use of a slot adds this to its request id.
constexpr std::uint32_t kIdStep = 1 << 16;
static_assert(protocol::kMaxDepth <= kIdStep);

struct Header {
  protocol::Request request;
  std::array<protocol::Segment, protocol::kHeaderSegments> segments;
};
static_assert(sizeof(Header) <= fabric::kMaxHeaderBytes);
static_assert(protocol::kHeaderSegments <= fabric::kMaxSlices);

}  // namespace

Result<std::unique_ptr<IoQueue>> IoQueue::open(QueueContext context, const fabric::Domain& domain,
                                               std::uint32_t depth) {
  auto worker = fabric::Worker::create(domain);
  FARBLOCK_TRY(worker);
  fabric::close_timer(**worker);  // The session's ticks wake a queue that has requests.
  SessionState& state = context.state;
  auto queue = std::make_unique<IoQueue>(std::move(context), std::move(*worker), depth);
  if (const std::uint32_t limit = state.volume().max_queues; !state.add(*queue, limit)) {
    return fail(Errc::kNoResources, "this disk allows {} queues; close one first", limit);
  }
  const auto lock = queue->lock_worker();
  queue->sync_session_state();
  queue->opening_ = true;
  queue->connect();
  while (queue->phase_ == Phase::kConnecting) queue->sleep_until(TimePoint::max());
  queue->opening_ = false;
  if (const auto& failure = queue->open_failure_) return fail(*failure);
  return queue;
}

IoQueue::IoQueue(QueueContext context, std::unique_ptr<fabric::Worker> worker, std::uint32_t depth)
    : QueueBackend(depth, protocol::kMaxSegments),
      context_(std::move(context)),
      requests_(buffers, depth, context_.options.io_timeout),
      segment_lists_(new protocol::Segment[std::size_t{depth} * protocol::kMaxSegments]),
      stall_timeout_(kFirstStallTimeout),
      shares_worker_(fabric::capabilities_of(worker->domain().scheme()).withdrawal_needs_polling),
      worker_(std::move(worker)) {
  for (std::uint32_t index = 0; index < depth; ++index) requests_.slots()[index].request.id = index;
}

IoQueue::~IoQueue() {
  {
    const auto lock = lock_worker();
    requests_.fail_waiting(Errc::kCancelled);
    const TimePoint deadline = after(os::now(), context_.options.control_timeout);
    const auto awaits_responses = [this] { return phase_ == Phase::kUp && requests_.pending(); };
    while (awaits_responses() && os::now() < deadline) sleep_until(deadline);
    // A write that is still in flight must not land after a later one.
    if (awaits_responses()) {
      fail_session(
          {Errc::kTimedOut, "a queue was closed with requests that the target did not answer"});
    }
    disconnect();
    // The target may be touching a request's memory. Only an ended session stops waiting for that.
    while (phase_ != Phase::kClosed &&
           (os::now() < deadline || (requests_.pending() && path_.ended == Errc::kOk))) {
      sleep_until(TimePoint::max());
    }
  }
  // Until here another thread's poll_for_deregistration() could complete requests.
  context_.state.remove(*this);
  // Nobody will see these failures, so the next flush must fail in their place.
  for (const Slot& slot : requests_.slots()) {
    if (!slot.failed_flush) continue;
    context_.flush_tracker.note_loss();
    ++failed_flushes_;
  }
  report_failed_flushes();
}

[[gnu::always_inline]] inline std::span<protocol::Segment> IoQueue::segments_of(Slot& slot) {
  const std::size_t count = slot.request.segment_count;
  if (count <= 1) return {&slot.only_segment, count};
  return {&segment_lists_[std::size_t{slot.request.id % kIdStep} * protocol::kMaxSegments], count};
}

Errc IoQueue::start(const IoRequest& request) {
  const auto lock = lock_worker();
  if (requests_.full()) return Errc::kQueueFull;
  if (context_.state.change_count() != change_count_) sync_session_state();
  Slot& slot = requests_.acquire(request);

  using protocol::Request;
  const auto flags = static_cast<std::uint8_t>(
      (request.options.force_unit_access ? Request::kForceUnitAccess : 0) |
      (request.options.unmap ? Request::kUnmap : 0));
  slot.request = {.opcode = request.op,
                  .flags = flags,
                  .segment_count = static_cast<std::uint16_t>(request.segments.size()),
                  .id = slot.request.id + kIdStep,
                  .offset_bytes = request.offset_bytes,
                  .length_bytes = request.size_bytes};
  protocol::Segment* next = segments_of(slot).data();
  for (const Segment& segment : request.segments) *next++ = regions_.add(segment);
  if (request.op == block::Op::kFlush) slot.flush_id = context_.flush_tracker.begin_flush();

  if (phase_ != Phase::kUp || requests_.has_waiting() || !send(slot)) requests_.defer(slot);
  return Errc::kOk;
}

bool IoQueue::send(Slot& slot) {
  const std::span<const protocol::Segment> segments = segments_of(slot);
  for (const protocol::Segment& segment : segments) {
    if (!regions_.is_bound(segment.region) && !regions_.bind(segment.region, *endpoint_))
      return false;
  }
  Header header;
  header.request = slot.request;
  const auto post = [&](std::size_t header_segments, fabric::Slices payload) {
    const Bytes bytes = bytes_of(header).first(sizeof(protocol::Request) +
                                               header_segments * sizeof(protocol::Segment));
    if (endpoint_->send_active(bytes, payload, {.silent = true}) != Errc::kOk) return false;
    slot.state = Slot::State::kSent;
    return true;
  };
  if (segments.size() > protocol::kHeaderSegments) {
    return post(0, fabric::Slice(segments.data(), segments.size_bytes()));
  }
  for (std::size_t i = 0; i < segments.size(); ++i) header.segments[i] = segments[i];
  if (slot.request.opcode != block::Op::kWrite ||
      !inline_writes_.inlines(slot.request.length_bytes, requests_.pending_count())) {
    return post(segments.size(), {});
  }
  const auto slice_of = [this](const protocol::Segment& segment) {
    return fabric::Slice(regions_.data(segment), segment.length_bytes);
  };
  // The usual write has one segment, and avoids initializing the array below.
  if (segments.size() == 1 && slot.request.length_bytes != 0) return post(1, slice_of(segments[0]));
  std::array<fabric::Slice, protocol::kHeaderSegments> data;
  std::size_t count = 0;
  for (const protocol::Segment& segment : segments) {
    if (segment.length_bytes != 0) data[count++] = slice_of(segment);
  }
  return post(segments.size(), std::span(data).first(count));
}

bool IoQueue::send_waiting() {
  return phase_ == Phase::kUp && requests_.send_waiting([this](Slot& slot) { return send(slot); });
}

void IoQueue::on_message(fabric::Endpoint& /*endpoint*/, fabric::Message& message) {
  // After an abort, only on_closed() proves that nothing can touch a request's memory.
  if (phase_ != Phase::kUp) return;
  Bytes header = message.header();
  const auto response = take<protocol::Response>(header);
  if (!response) [[unlikely]] {
    if (header.size() != sizeof(protocol::WaitNotice)) {
      return fail_session({Errc::kProtocol, "the target sent a malformed response"});
    }
    context_.state.count_wait_notice();
    return requests_.restart_deadlines();
  }
  const std::size_t index = response->id % kIdStep;
  if (index >= requests_.slots().size()) return;
  Slot& slot = requests_.slots()[index];
  if (slot.state != Slot::State::kSent || slot.request.id != response->id) return;  // A late one.

  Errc status = response->status == 0 ? Errc::kOk : errc_from_wire(response->status);
  if (slot.request.opcode == block::Op::kFlush) {
    status = context_.flush_tracker.end_flush(slot.flush_id, status, endpoint_path_.epoch,
                                              response->failed_syncs);
    slot.failed_flush = status != Errc::kOk;
  } else if (slot.request.opcode != block::Op::kRead && status == Errc::kOk &&
             (slot.request.flags & protocol::Request::kForceUnitAccess) == 0) {
    context_.flush_tracker.note_write(endpoint_path_.epoch, response->failed_syncs);
  }
  requests_.complete(slot, status);
}

// Follows the session's state, and sends or fails the requests that wait.
[[gnu::always_inline]] inline void IoQueue::advance() {
  if (context_.state.change_count() != change_count_) sync_session_state();
  if (!requests_.has_waiting()) return;
  if (path_.ended != Errc::kOk) return fail_expired();
  if (phase_ == Phase::kClosed) connect();
  if (send_waiting()) worker_->submit();
}

void IoQueue::submit() {
  const auto lock = lock_worker();
  advance();
  worker_->submit();
}

// A busy caller answers each completed write with a new one. If it got a few more than fill whole
// packets, it would send one that is nearly empty, and costs half as much as a full one. So those
// few wait for its next poll, where later completions join them.
std::size_t IoQueue::completions_to_hand_over(std::size_t room) const {
  std::size_t seen = 0;
  const std::size_t writes = requests_.count_completions_while([&](const Slot& slot) {
    return ++seen <= room && slot.request.opcode == block::Op::kWrite &&
           slot.request.length_bytes == kPageWriteBytes;
  });
  const std::size_t over = writes % kPageWritesPerPacket;
  const bool holds_back = writes == seen && writes > over && over < kPageWritesPerPacket / 2;
  return holds_back ? writes - over : room;
}

std::size_t IoQueue::poll(std::span<IoCompletion> out) {
  const auto lock = lock_worker();
  report_failed_flushes();
  worker_->poll();
  advance();
  if (is_stream_) out = out.first(completions_to_hand_over(out.size()));
  return requests_.take_completions(out, [this](Slot& slot) {
    if (slot.failed_flush) [[unlikely]] {
      slot.failed_flush = false;
      ++failed_flushes_;
    }
  });
}

bool IoQueue::arm() {
  const auto lock = lock_worker();
  report_failed_flushes();
  advance();
  slept_connecting_.store(phase_ == Phase::kConnecting, std::memory_order_relaxed);
  slept_with_requests_.store(requests_.pending(), std::memory_order_relaxed);
  // Arming submits, which may make room for a waiting request.
  return !requests_.has_completions() && worker_->arm() && !send_waiting();
}

fabric::Counters IoQueue::counters() const {
  const auto lock = lock_worker();
  return worker_->counters();
}

[[gnu::noinline]] void IoQueue::sync_session_state() {
  const SessionState& state = context_.state;
  change_count_ = state.change_count();
  if (const std::uint64_t version = state.path_version(); version != path_version_) {
    path_version_ = version;
    path_ = state.path();
    if (path_.session != endpoint_path_.session) disconnect();
  }
  if (const TimePoint now = state.time(); now != requests_.time()) check_deadlines(now);
}

void IoQueue::check_deadlines(TimePoint now) {
  requests_.tick(now);
  if (phase_ == Phase::kUp && up_since_ == TimePoint()) up_since_ = now;
  const Duration timeout = context_.options.io_timeout;
  const bool limited = timeout != Duration::zero();
  Duration oldest{};
  Duration stall{};
  for (const Slot& slot : requests_.pending() ? requests_.slots() : std::span<Slot>()) {
    if (slot.state != Slot::State::kWaiting && slot.state != Slot::State::kSent) continue;
    oldest = std::max(oldest, now - slot.since);
    if (slot.state != Slot::State::kSent || phase_ != Phase::kUp) continue;
    // The wait for a target counts towards a deadline, but is not a stall of this connection.
    stall = std::max(stall, now - (limited ? slot.since : std::max(slot.since, up_since_)));
  }
  if (const Duration limit = limited ? timeout : stall_timeout_; stall > limit) {
    fail_session(
        make_error(Errc::kTimedOut, "a request had no answer for {:g} s", in_seconds(limit)));
    // Doubling lets a request that really takes this long succeed in the end.
    if (!limited) stall_timeout_ *= 2;
  } else if (oldest <= kFirstStallTimeout) {
    stall_timeout_ = kFirstStallTimeout;
  }
  fail_expired();
}

[[gnu::noinline]] void IoQueue::fail_expired() {
  const std::size_t count = requests_.fail_waiting(path_.ended);
  if (count != 0 && path_.ended == Errc::kOk) context_.state.log_timeouts(count, context_.options);
}

Errc IoQueue::check_replay(Slot& slot) {
  // A request with a missing page ends its connection, and would end the next one too.
  for (const protocol::Segment& segment : segments_of(slot)) {
    const Bytes memory(regions_.data(segment), segment.length_bytes);
    if (os::pages_present(memory, slot.request.opcode == block::Op::kRead)) continue;
    log(context_.options.log, LogLevel::kError,
        "a request failed, because a page of the client's memory is missing: {}",
        os::why_missing(memory.data()));
    return Errc::kIo;
  }
  // On a shared volume a write may have landed, and another writer may have overwritten it since.
  if (!endpoint_path_.shared || !block::changes_volume(slot.request.opcode)) return Errc::kOk;
  return requests_.expired(slot) ? Errc::kTimedOut : Errc::kDisconnected;
}

void IoQueue::connect() {
  if (path_.session == 0) return;
  protocol::Hello hello;
  hello.role = static_cast<std::uint16_t>(protocol::Role::kQueue);
  hello.features = protocol::kFeatureWaitNotices;
  hello.session = path_.session;
  hello.depth = static_cast<std::uint32_t>(requests_.slots().size());
  fabric::ConnectOptions options;
  options.timeout = context_.options.control_timeout;
  options.key = path_.key;
  options.endpoint.private_data = bytes_of(hello);
  options.endpoint.depth = hello.depth + kSpareDepth;
  endpoint_path_ = path_;
  const std::string target =
      context_.folder != nullptr ? resolve_target(path_.target, *context_.folder) : path_.target;
  const auto endpoint = worker_->connect(target, *this, options);
  if (!endpoint) return fail_connection(endpoint.error());
  endpoint_ = *endpoint;
  phase_ = Phase::kConnecting;
}

void IoQueue::on_connected(fabric::Endpoint& endpoint) {
  if (phase_ != Phase::kConnecting) return;
  phase_ = Phase::kUp;
  up_since_ = {};
  inline_writes_ = {endpoint.limits(),
                    fabric::capabilities_of(worker_->domain().scheme()).uses_device};
  is_stream_ = !endpoint.limits().one_sided;
  regions_.unbind_all();
}

// open() fails if the process lacks descriptors, since reattaching would not help. The cause's code
// does not show that: a busy target also refuses with kNoResources, and UCX reports kIo.
void IoQueue::fail_connection(const Error& cause) {
  if (!opening_ || phase_ == Phase::kUp) return fail_session(cause);
  const Result<> spare = os::check_spare_descriptors(kDescriptorsToConnect);
  if (spare) return fail_session(cause);
  open_failure_ = fail(spare.error(), "cannot connect a queue").value();
  disconnect();
}

// All queues reconnect: only the fence of a new attach proves that no sent request can land.
void IoQueue::fail_session(Error cause) {
  context_.state.fail_session(endpoint_path_.session, std::move(cause));
  disconnect();
}

void IoQueue::disconnect() {
  if (phase_ == Phase::kClosed || phase_ == Phase::kClosing) return;
  phase_ = Phase::kClosing;
  endpoint_->abort();
}

void IoQueue::on_error(fabric::Endpoint& /*endpoint*/, const Error& error) {
  if (phase_ != Phase::kClosing) fail_connection(error);
}

void IoQueue::on_closed(fabric::Endpoint& /*endpoint*/) {
  if (std::exchange(phase_, Phase::kClosed) != Phase::kClosing) {
    fail_session({Errc::kDisconnected, "the target closed a queue"});
  }
  endpoint_ = nullptr;
  requests_.replay_sent([this](Slot& slot) { return check_replay(slot); });
  fail_expired();
}

void IoQueue::sleep_until(TimePoint deadline) {
  worker_->wait(std::clamp(deadline - os::now(), Duration::zero(), kMaxSleep));
  if (context_.state.change_count() != change_count_) sync_session_state();
}

void IoQueue::wake() {
  worker_->post([] {});
}

// Only a poll notices that a connect has timed out, so a queue that connects misses no tick.
bool IoQueue::sleeps_through(TimePoint tick) const {
  return slept_with_requests_.load(std::memory_order_relaxed) &&
         (requests_.time() != tick || slept_connecting_.load(std::memory_order_relaxed));
}

void IoQueue::poll_for_deregistration() {
  if (!shares_worker_) return;
  const std::unique_lock lock(worker_mutex_, std::try_to_lock);
  if (!lock) return;
  worker_->poll();
  wake();  // The queue's thread may be asleep, and that poll has disarmed the worker.
}

}  // namespace farblock::initiator::native
