#include "local/io_queue.h"

#include <algorithm>

#include "os/error.h"
#include "protocol/native/io.h"

namespace farblock::local {

using State = QueuedRequest::State;

IoQueue::IoQueue(Context context, std::uint32_t depth)
    : QueueBackend(depth, protocol::kMaxSegments),
      context_(std::move(context)),
      requests_(buffers, depth, context_.options.io_timeout),
      segment_lists_(new iovec[std::size_t{depth} * protocol::kMaxSegments]) {}

IoQueue::~IoQueue() {
  FARBLOCK_ASSERT(poller_ == nullptr);
  if (drained_.valid()) drained_.wait();
}

Result<> IoQueue::join(os::Loop& loop, os::Poller& poller) {
  const auto found = std::ranges::find_if(context_.workers,
                                          [&](const auto& each) { return &each->loop() == &loop; });
  if (found == context_.workers.end()) {
    return fail(Errc::kInvalidArgument, "a local queue must run on one of its host's workers");
  }
  worker_ = found->get();
  FARBLOCK_TRY(assign(number_, worker_->add(*this)));
  poller_ = &poller;
  context_.state.add(*this, SIZE_MAX);  // The session table limits the executors.
  wake_poller();
  return {};
}

void IoQueue::leave(os::Loop& /*loop*/) {
  context_.state.remove(*this);
  worker_->remove(number_);
  poller_ = nullptr;
  // A write that is still in flight must not land after a later one.
  if (has_sent_requests())
    fail_session({Errc::kCancelled, "a queue was closed with requests in flight"});
  if (Executor* executor = std::exchange(executor_, nullptr)) executor->close();
  if (has_sent_requests()) drained_ = on_drained_.emplace().get_future();
  // Nobody will see these failures, so the next flush must fail in their place.
  for (const QueuedRequest& request : requests_.slots()) {
    if (!request.failed_flush) continue;
    context_.flush_tracker.note_loss();
    ++failed_flushes_;
  }
  report_failed_flushes();
}

Errc IoQueue::start(const initiator::IoRequest& request) {
  if (requests_.full()) return Errc::kQueueFull;
  if (context_.state.change_count() != change_count_) sync_session_state();
  QueuedRequest& queued = requests_.acquire(request);
  queued.op = request.op;
  queued.options = request.options;
  queued.offset_bytes = request.offset_bytes;
  queued.size_bytes = request.size_bytes;
  iovec* next =
      request.segments.size() <= 1
          ? &queued.only_segment
          : &segment_lists_[(&queued - requests_.slots().data()) * protocol::kMaxSegments];
  queued.segments = {next, request.segments.size()};
  for (const Segment& segment : request.segments) {
    *next++ = {segment.memory->bytes.data() + segment.offset_bytes, segment.size_bytes};
  }
  if (request.op == block::Op::kFlush) queued.flush_id = context_.flush_tracker.begin_flush();

  if (executor_ == nullptr || requests_.has_waiting()) {
    requests_.defer(queued);
  } else {
    executor_->start(queued);
  }
  return Errc::kOk;
}

// Follows the session's state, and starts or fails the requests that wait.
[[gnu::always_inline]] inline void IoQueue::advance() {
  if (context_.state.change_count() != change_count_) sync_session_state();
  if (!requests_.has_waiting()) return;
  if (path_.ended != Errc::kOk) return fail_expired();
  if (executor_ != nullptr) {
    requests_.send_waiting([this](QueuedRequest& request) {
      executor_->start(request);
      return true;
    });
    worker_->submit();
  } else if (path_.session != 0 && !awaits_executor_) {
    awaits_executor_ = true;
    executor_path_ = path_;
    worker_->request_executor(number_, path_.session);
  }
}

void IoQueue::submit() {
  advance();
  worker_->submit();
}

std::size_t IoQueue::poll(std::span<IoCompletion> out) {
  report_failed_flushes();
  advance();
  return requests_.take_completions(out, [this](QueuedRequest& request) {
    if (request.failed_flush) [[unlikely]] {
      request.failed_flush = false;
      ++failed_flushes_;
    }
  });
}

bool IoQueue::arm() {
  report_failed_flushes();
  advance();
  slept_with_requests_.store(requests_.pending(), std::memory_order_relaxed);
  return !requests_.has_completions();
}

void IoQueue::on_admitted(Executor& executor) {
  awaits_executor_ = false;
  if (path_.session == executor.session()) {
    executor_ = &executor;
  } else {
    executor.close();
  }
  wake_poller();
}

void IoQueue::on_refused(const Error& cause) {
  awaits_executor_ = false;
  fail_session(cause);
}

void IoQueue::on_response(QueuedRequest& request, Errc status, std::uint64_t failed_syncs) {
  initiator::FlushTracker& tracker = context_.flush_tracker;
  if (request.op == block::Op::kFlush) {
    status = tracker.end_flush(request.flush_id, status, executor_path_.epoch, failed_syncs);
    request.failed_flush = status != Errc::kOk;
  } else if (request.op != block::Op::kRead && status == Errc::kOk &&
             !request.options.force_unit_access) {
    tracker.note_write(executor_path_.epoch, failed_syncs);
  }
  requests_.complete(request, status);
  wake_poller();
}

void IoQueue::on_closed() {
  if (std::exchange(executor_, nullptr) != nullptr) {
    fail_session({Errc::kDisconnected, "its queue was closed"});
  }
  // The executor keeps a borrowed request until the volume has ended it.
  for (QueuedRequest& request : requests_.slots()) {
    if (request.state == State::kSent && !request.borrowed) take_back(request);
  }
}

void IoQueue::take_back(QueuedRequest& request) {
  request.executed->queued = nullptr;
  // On a shared volume a write may have landed, and another writer may have overwritten it since.
  if (executor_path_.shared && block::changes_volume(request.op)) {
    requests_.complete(request, requests_.expired(request) ? Errc::kTimedOut : Errc::kDisconnected);
  } else {
    requests_.defer(request);
  }
  wake_poller();
  if (on_drained_ && !has_sent_requests()) std::exchange(on_drained_, std::nullopt)->set_value();
}

[[gnu::noinline]] void IoQueue::sync_session_state() {
  const initiator::SessionState& state = context_.state;
  change_count_ = state.change_count();
  if (const std::uint64_t version = state.path_version(); version != path_version_) {
    path_version_ = version;
    path_ = state.path();
    if (executor_ != nullptr && path_.session != executor_->session()) {
      std::exchange(executor_, nullptr)->close();
    }
  }
  if (const TimePoint now = state.time(); now != requests_.time()) check_deadlines(now);
}

void IoQueue::check_deadlines(TimePoint now) {
  requests_.tick(now);
  if (!requests_.pending()) return;
  const auto is_overdue = [this](const QueuedRequest& request) {
    return request.state == State::kSent && requests_.expired(request);
  };
  if (executor_ != nullptr && std::ranges::any_of(requests_.slots(), is_overdue)) {
    fail_session(make_error(Errc::kTimedOut, "a request had no answer for {:g} s",
                            in_seconds(context_.options.io_timeout)));
  }
  fail_expired();
}

[[gnu::noinline]] void IoQueue::fail_expired() {
  const std::size_t count = requests_.fail_waiting(path_.ended);
  if (count != 0 && path_.ended == Errc::kOk) context_.state.log_timeouts(count, context_.options);
}

// Only the fence of a new attach proves that no request of the old executor can land.
void IoQueue::fail_session(Error cause) {
  context_.state.fail_session(executor_path_.session, std::move(cause));
  if (Executor* executor = std::exchange(executor_, nullptr)) executor->close();
}

void IoQueue::report_failed_flushes() {
  if (failed_flushes_ != 0) context_.flush_tracker.note_reported(std::exchange(failed_flushes_, 0));
}

bool IoQueue::has_sent_requests() const {
  return std::ranges::count(requests_.slots(), State::kSent, &QueuedRequest::state) != 0;
}

bool IoQueue::sleeps_through(TimePoint tick) const {
  return slept_with_requests_.load(std::memory_order_relaxed) && requests_.time() != tick;
}

}  // namespace farblock::local
