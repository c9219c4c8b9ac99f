#include "fabric/library/pool_connection.h"

#include "fabric/core/connection.h"
#include "os/error.h"

namespace farblock::fabric::detail {
namespace {

bool is_an_atomic(Operation operation) {
  return operation == Operation::kAtomicWrite || operation == Operation::kCompareSwap ||
         operation == Operation::kFetchAdd;
}

/// What the SharedEndpoint of connect() or accept() holds, and those of share() do not.
struct ConnectionOwner {
  explicit ConnectionOwner(std::shared_ptr<PoolConnection> owned) : connection(std::move(owned)) {}
  ConnectionOwner(const ConnectionOwner&) = delete;
  ~ConnectionOwner() {
    connection->end(true);
    connection->wait_for_end();
  }
  const std::shared_ptr<PoolConnection> connection;
};

}  // namespace

Result<SharedEndpoint> PoolConnection::open(std::shared_ptr<PoolThread> thread,
                                            const std::shared_ptr<PoolHandler>& handler,
                                            const EndpointOptions& options, const Begin& how) {
  if (thread->inherited()) return fail(os::inherited_error("WorkerPool"));
  const auto owner =
      std::make_shared<ConnectionOwner>(std::make_shared<PoolConnection>(std::move(thread)));
  PoolConnection& self = *owner->connection;
  self.pool_thread_->call([&] { (void)self.begin(handler, options, how); });
  std::unique_lock lock(self.mutex_);
  PoolThread::wait(lock, self.changed_, [&] { return self.connected_ || self.closed_; });
  if (self.connected_) return SharedEndpoint({owner, &self});
  return fail(self.error_.value_or(Error{Errc::kDisconnected, "the peer closed the connection"}));
}

Result<> PoolConnection::begin(const std::shared_ptr<PoolHandler>& handler, EndpointOptions options,
                               const Begin& how) {
  if (handler && !handler->private_data.empty()) options.private_data = handler->private_data;
  const auto endpoint = how(*this, options);
  const std::lock_guard lock(mutex_);
  if (!endpoint) {
    error_ = endpoint.error();
    closed_ = true;
    return fail(endpoint.error());
  }
  endpoint_ = *endpoint;
  core()->serve_pool();
  if (handler) inbox_ = std::make_unique<PoolInbox>(*this, handler);
  has_handler_ = handler != nullptr;
  return {};
}

SharedEndpoint PoolConnection::share() { return SharedEndpoint(shared_from_this()); }

Connection* PoolConnection::core() const { return static_cast<Connection*>(endpoint_); }

void PoolConnection::wait_for_end() {
  // A handler that waited for another could be waiting for itself.
  const bool for_handler = inbox_ && PoolThread::current() == nullptr;
  {
    std::unique_lock lock(mutex_);
    PoolThread::wait(lock, changed_, [&] { return closed_ && !(for_handler && has_handler_); });
  }
  // Lets the pool thread drop its reference first, so that the caller's is the last.
  if (for_handler) pool_thread_->call([] {});
}

void PoolConnection::on_handler_gone() {
  if (after_handler) std::exchange(after_handler, nullptr)();
  const std::lock_guard lock(mutex_);
  has_handler_ = false;
  changed_.notify_all();
}

Errc PoolConnection::send_copy(Bytes header, std::span<const Slice> payload) {
  if (inherited() || ended_.load(std::memory_order_relaxed)) return Errc::kDisconnected;
  const std::optional<std::uint64_t> payload_bytes = total_size(payload);
  if (!payload_bytes || header.size() > kMaxHeaderBytes) return Errc::kInvalidArgument;
  if (has_too_many_copies() && !(inbox_ && inbox_->is_in_handler())) return Errc::kQueueFull;
  std::unique_ptr<std::byte[]> bytes(new (std::nothrow) std::byte[header.size() + *payload_bytes]);
  if (!bytes) return Errc::kNoResources;
  std::byte* end = std::ranges::copy(header, bytes.get()).out;
  for (const Slice& slice : payload) end = std::copy_n(slice.data, slice.size_bytes, end);
  auto* const copy = new CopiedSend(*this, std::move(bytes), header.size(), *payload_bytes);
  unsent_bytes_.fetch_add(copy->cost_bytes, std::memory_order_relaxed);
  pool_thread_->submit(copy->call);
  return Errc::kOk;
}

void PoolConnection::on_copy_ended(std::unique_ptr<CopiedSend> copy) {
  const auto before_bytes = unsent_bytes_.fetch_sub(copy->cost_bytes, std::memory_order_relaxed);
  if (inbox_ && before_bytes > kMaxUnsentCopyBytes) inbox_->deliver_later();
}

void PoolConnection::start(Pending& call) {
  if (call.arguments_.accepts) {
    const Post how{.context = reinterpret_cast<std::uintptr_t>(&call)};
    const Errc posted = endpoint_ != nullptr ? post(call, how) : Errc::kDisconnected;
    if (posted != Errc::kOk) call.refuse(posted);
    return;
  }
  const bool receives = call.arguments_.operation == Operation::kReceive;
  if (closes_after_backlog_ && !receives) return call.refuse(Errc::kDisconnected);
  Backlog& backlog = receives ? receives_ : operations_;
  backlog.push(call);
  drain(backlog);
}

Errc PoolConnection::post(Pending& call, Post how) {
  return call.arguments_.post(*endpoint_, std::span(call.slices_.data(), call.slice_count_),
                              call.arguments_, how);
}

void PoolConnection::drain(Backlog& backlog) {
  while (!backlog.empty()) {
    Pending* const call = &backlog.front();
    if (endpoint_ == nullptr) {
      end_after_close(backlog.pop());
      continue;
    }
    if (is_an_atomic(call->arguments_.operation)) {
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
    const Errc posted = post(*call, how);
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
  if (closes_after_backlog_ && operations_.empty() && endpoint_ != nullptr) endpoint_->close();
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
    ended_.store(true, std::memory_order_relaxed);
    if (inbox_) inbox_->discard();
    if (endpoint_ == nullptr) return;
    if (!graceful) return endpoint_->abort();
    // The sender of a copy has no way to wait for it, or to learn that it was dropped.
    closes_after_backlog_ = !operations_.empty() && unsent_bytes_ != 0;
    if (!closes_after_backlog_) endpoint_->close();
  });
}

std::optional<Error> PoolConnection::error() {
  if (inherited()) return os::inherited_error("SharedEndpoint");
  const std::lock_guard lock(mutex_);
  return error_;
}

void PoolConnection::on_connected(Endpoint& endpoint) {
  if (inbox_) inbox_->on_connected();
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
  if (inbox_ && completion.context == inbox_->fetch_context()) {
    return inbox_->on_fetched(completion.status);
  }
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

void PoolConnection::on_message(Endpoint& /*endpoint*/, Message& message) {
  if (inbox_) inbox_->on_message(message);
}

void PoolConnection::on_immediate(Endpoint& /*endpoint*/, std::uint32_t immediate,
                                  std::size_t size_bytes) {
  if (inbox_) inbox_->on_immediate(immediate, size_bytes);
}

void PoolConnection::on_error(Endpoint& /*endpoint*/, const Error& error) {
  ended_.store(true, std::memory_order_relaxed);
  const std::lock_guard lock(mutex_);
  error_ = error;
}

void PoolConnection::on_closed(Endpoint& endpoint) {
  endpoint_ = nullptr;
  ended_.store(true, std::memory_order_relaxed);
  backlogged_.unlink();
  // Another thread cannot be sure to post its receive in time, as a handler can.
  const auto keep = [this](bool tagged, const ReceiveMatcher::Arrival& arrival) {
    if (arrival.offer) return;
    unreceived_.push_back({tagged, arrival.tag, {arrival.payload.begin(), arrival.payload.end()}});
  };
  if (!error()) static_cast<Connection&>(endpoint).matcher.for_each_unexpected(keep);
  drain(operations_);
  drain(receives_);
  if (inbox_) inbox_->deliver_later();
  const std::lock_guard lock(mutex_);
  closed_ = true;
  changed_.notify_all();
}

}  // namespace farblock::fabric::detail
