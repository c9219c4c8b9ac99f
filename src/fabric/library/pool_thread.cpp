#include "fabric/library/pool_thread.h"

#include "fabric/core/connection.h"
#include "fabric/core/internals.h"
#include "os/error.h"

namespace farblock::fabric::detail {

Result<std::shared_ptr<PoolThread>> PoolThread::start(const Domain& domain,
                                                      std::optional<unsigned> cpu) {
  auto worker = Worker::create(domain);
  FARBLOCK_TRY(worker);
  auto doorbell = os::EventFd::create();
  FARBLOCK_TRY(doorbell);
  const std::shared_ptr<PoolThread> thread(new PoolThread(std::move(*worker), std::move(*doorbell)),
                                           [](PoolThread* unused) {
                                             std::unique_ptr<PoolThread> owner(unused);
                                             os::leave_if_inherited(owner);
                                           });
  FARBLOCK_TRY(assign(thread->loop_thread_, os::LoopThread::start("fb-pool", {cpu})));
  Result<> watched;
  thread->call([&] {
    watched = thread->loop_thread_->loop().watch(*thread, thread->worker_->fd());
    if (watched)
      watched = thread->loop_thread_->loop().watch_edges(*thread, thread->doorbell_.fd());
  });
  FARBLOCK_TRY(watched);
  return thread;
}

void PoolThread::submit(Pending& call) {
  call.next_ = submitted_.load(std::memory_order_relaxed);
  while (!submitted_.compare_exchange_weak(call.next_, &call)) {
  }
  // With arm(): either it sees the call, or we see that it sleeps.
  if (asleep_.load() && asleep_.exchange(false)) doorbell_.signal();
}

void PoolThread::call(os::Task task) {
  loop_thread_->call([&] {
    take_calls();
    task();
    loop_thread_->loop().wake(*this);
  });
}

bool PoolThread::take_calls() {
  if (submitted_.load(std::memory_order_relaxed) == nullptr) return false;
  Pending* oldest = nullptr;
  for (Pending* call = submitted_.exchange(nullptr); call != nullptr;) {
    Pending* older = std::exchange(call->next_, oldest);
    oldest = std::exchange(call, older);
  }
  while (oldest != nullptr) {
    Pending& call = *std::exchange(oldest, oldest->next_);
    call.connection_.start(call);
  }
  return true;
}

bool PoolThread::poll() {
  if (std::exchange(armed_, false)) asleep_ = false;
  const bool took = take_calls();
  const bool worked = worker_->poll();
  // Silent operations give their slots back with no completion.
  if (worked) backlogged_.drain([](PoolConnection& connection) { connection.retry(); });
  return worked || took;
}

bool PoolThread::arm() {
  armed_ = true;
  asleep_ = true;
  return submitted_.load() == nullptr && worker_->arm();
}

bool PoolThread::awaits_answer() const { return Internals::state(*worker_)->awaits_answer(); }

Result<std::unique_ptr<PoolConnection>> PoolConnection::open(std::shared_ptr<PoolThread> thread,
                                                             const Begin& begin) {
  if (thread->inherited()) return fail(os::inherited_error("WorkerPool"));
  auto connection = std::make_unique<PoolConnection>(std::move(thread));
  PoolConnection& self = *connection;
  self.pool_thread_->call([&] {
    const auto endpoint = begin(self);
    if (endpoint) {
      self.endpoint_ = *endpoint;
      static_cast<Connection*>(*endpoint)->serve_pool();
    } else {
      self.error_ = endpoint.error();
      self.closed_ = true;
    }
  });
  std::unique_lock lock(self.mutex_);
  self.changed_.wait(lock, [&] { return self.connected_ || self.closed_; });
  if (self.connected_) return connection;
  return fail(self.error_.value_or(Error{Errc::kDisconnected, "the peer closed the connection"}));
}

PoolConnection::~PoolConnection() {
  end(true);
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return closed_; });
}

void PoolConnection::start(Pending& call) {
  Backlog& backlog = call.arguments_.operation == Operation::kReceive ? receives_ : operations_;
  backlog.push(call);
  drain(backlog);
}

void PoolConnection::drain(Backlog& backlog) {
  while (!backlog.empty()) {
    Pending* const call = &backlog.front();
    if (endpoint_ == nullptr) {
      end_after_close(backlog.pop());
      continue;
    }
    if (call->arguments_.operation == Operation::kAtomicWrite) {
      // It must not land after a failed write. This is no new failure, or threads never recover.
      if (const Errc lost = any_failure_.unreported_to(call->thread_); lost != Errc::kOk) {
        backlog.pop().refuse(lost);
        continue;
      }
    }
    call->refusals_before_ = refusals_;
    // A silent call ends here, so a report of its failure must not lead back to it.
    Post how = call->how_;
    how.context = how.silent ? 0 : reinterpret_cast<std::uintptr_t>(call);
    const Errc posted = call->arguments_.post(
        *endpoint_, std::span(call->slices_.data(), call->slice_count_), call->arguments_, how);
    // A receive that comes too late waits for on_closed(), which may leave it a message.
    if (posted == Errc::kQueueFull || (posted == Errc::kDisconnected && &backlog == &receives_)) {
      if (&backlog == &operations_) pool_thread_->retry_later(backlogged_);
      return;
    }
    backlog.pop();
    if (posted != Errc::kOk && how.silent) {
      ++refusals_;
      note_silent_failure(call->arguments_.operation, posted);
    }
    if (posted != Errc::kOk || how.silent) call->refuse(posted);
  }
}

void PoolConnection::end_after_close(Pending& call) {
  const Pending::Arguments& wanted = call.arguments_;
  const auto found = std::ranges::find_if(unreceived_, [&](const UnreceivedMessage& left) {
    return left.tagged == wanted.tagged && ((left.tag ^ wanted.value) & wanted.mask) == 0;
  });
  if (wanted.operation != Operation::kReceive || found == unreceived_.end() || ended_by_us_)
    return call.refuse(Errc::kDisconnected);
  const std::span<const Slice> buffer(call.slices_.data(), call.slice_count_);
  const std::optional<std::uint64_t> room_bytes = total_size(buffer);
  if (!room_bytes) return call.refuse(Errc::kInvalidArgument);
  const UnreceivedMessage message = std::move(*found);
  unreceived_.erase(found);
  const std::size_t size_bytes = message.payload.size();
  scatter(Bytes(message.payload).first(std::min(size_bytes, *room_bytes)), buffer, 0);
  call.finish({Operation::kReceive, size_bytes > *room_bytes ? Errc::kTruncated : Errc::kOk, 0,
               size_bytes, message.tag});
}

void PoolConnection::cancel(Pending& receive) {
  pool_thread_->call([&] {
    if (receives_.remove(receive)) return receive.refuse(Errc::kCancelled);
    // One that is not found has been matched, and ends by itself.
    if (endpoint_ != nullptr) {
      (void)endpoint_->cancel_receive(reinterpret_cast<std::uintptr_t>(&receive));
    }
  });
}

void PoolConnection::end(bool graceful) {
  if (inherited()) return;
  pool_thread_->call([&] {
    ended_by_us_ = true;
    if (endpoint_ == nullptr) return;
    graceful ? endpoint_->close() : endpoint_->abort();
  });
}

std::optional<Error> PoolConnection::error() {
  if (inherited()) return os::inherited_error("SharedEndpoint");
  const std::lock_guard lock(mutex_);
  return error_;
}

void PoolConnection::on_connected(Endpoint& endpoint) {
  const std::lock_guard lock(mutex_);
  peer = static_cast<Connection&>(endpoint).peer();
  connected_ = true;
  changed_.notify_all();
}

void PoolConnection::note_silent_failure(Operation operation, Errc status) {
  any_failure_ = {status, {}};
  if (operation == Operation::kRead) read_failure_ = {status, {}};
}

// Returns the earlier silent failure that this flush or read must report, if any.
Errc PoolConnection::report_silent_failure(const Pending& call) {
  SilentFailure& failure =
      call.arguments_.operation == Operation::kFlush ? any_failure_ : read_failure_;
  const Errc status = failure.unreported_to(call.thread_);
  // A call that was posted before a refusal leaves the failure for the next call to report too.
  if (status != Errc::kOk && call.refusals_before_ == refusals_) {
    failure.mark_reported(call.thread_);
    read_failure_.mark_reported(call.thread_);
  }
  return status;
}

void PoolConnection::on_completion(Endpoint& /*endpoint*/, const Completion& completion) {
  auto* const call = reinterpret_cast<Pending*>(completion.context);
  const bool flush = completion.operation == Operation::kFlush;
  if (call == nullptr || (flush && completion.status != Errc::kOk)) {
    note_silent_failure(completion.operation, completion.status);
  }
  if (call != nullptr) {
    Completion outcome = completion;
    if (flush || completion.operation == Operation::kRead) {
      const Errc lost = report_silent_failure(*call);
      if (outcome.status == Errc::kOk) outcome.status = lost;
    }
    call->finish(outcome);
  }
  drain(completion.operation == Operation::kReceive ? receives_ : operations_);
}

void PoolConnection::on_error(Endpoint& /*endpoint*/, const Error& error) {
  const std::lock_guard lock(mutex_);
  error_ = error;
}

void PoolConnection::on_closed(Endpoint& endpoint) {
  endpoint_ = nullptr;
  backlogged_.unlink();
  // Another thread cannot be sure to post its receive in time, as a handler can.
  const auto keep = [this](bool tagged, const ReceiveMatcher::Arrival& arrival) {
    if (arrival.offer) return;
    unreceived_.push_back({tagged, arrival.tag, {arrival.payload.begin(), arrival.payload.end()}});
  };
  if (!error()) static_cast<Connection&>(endpoint).matcher.for_each_unexpected(keep);
  drain(operations_);
  drain(receives_);
  const std::lock_guard lock(mutex_);
  closed_ = true;
  changed_.notify_all();
}

}  // namespace farblock::fabric::detail
