// Making a pool's connections: connecting, listening and accepting from any thread.
#include <deque>

#include "fabric/library/pool_connection.h"
#include "fabric/library/pool_state.h"
#include "os/error.h"
#include "os/process/misuse.h"

namespace farblock::fabric {
namespace detail {

Result<Listener> PoolState::listen(std::string_view address, const KeyRing& keys,
                                   std::function<void(Request)> on_request) {
  if (inherited()) return fail(os::inherited_error("WorkerPool"));
  const ListenOptions options{.on_request = std::move(on_request),
                              .place = [this]() -> Worker& { return next_thread()->worker(); },
                              .keys = keys};
  std::optional<Result<Listener>> listener;
  threads.front()->call([&] {
    Worker& worker = threads.front()->worker();
    listener.emplace(address.empty() ? worker.listen(options) : worker.listen(address, options));
  });
  return std::move(*listener);
}

Result<SharedEndpoint> PoolState::connect(std::string_view address,
                                          const std::shared_ptr<PoolHandler>& handler,
                                          ConnectOptions options) {
  const std::shared_ptr<PoolThread>& thread = next_thread();
  Worker& worker = thread->worker();
  return PoolConnection::open(thread, handler, options.endpoint,
                              [&](Handler& to, const EndpointOptions& with) {
                                options.endpoint = with;
                                return worker.connect(address, to, options);
                              });
}

void PoolState::close(std::optional<Listener>& listener) const {
  threads.front()->call([&] { listener.reset(); });
}

class PoolListenerState {
 public:
  explicit PoolListenerState(std::shared_ptr<PoolState> pool) : pool_(std::move(pool)) {}

  ~PoolListenerState() {
    pool_->close(listener_);
    // Each thread finishes any on_request that it had begun, and rejects the requests that it has.
    for (const auto& thread : pool_->threads) {
      thread->call([&] {
        const std::lock_guard lock(mutex_);
        for (Waiting& waiting : waiting_) {
          if (waiting.worker == &thread->worker()) waiting.request.reset();
        }
      });
    }
  }

  Result<> listen(std::string_view where, const KeyRing& keys) {
    const auto on_request = [this](Request request) { enqueue(std::move(request)); };
    FARBLOCK_TRY(assign(listener_, pool_->listen(where, keys, on_request)));
    address = listener_->address();
    return {};
  }

  Result<SharedEndpoint> accept(Duration timeout, const std::shared_ptr<PoolHandler>& handler,
                                const EndpointOptions& options) {
    if (inherited()) return fail(os::inherited_error("PoolListener"));
    const TimePoint deadline = after(os::now(), timeout);
    while (std::optional<Waiting> waiting = dequeue(deadline)) {
      auto connection =
          PoolConnection::open(pool_->thread_of(*waiting->worker), handler, options,
                               [&](Handler& to, const EndpointOptions& with) {
                                 return std::exchange(waiting->request, nullptr)->accept(to, with);
                               });
      // Any other failure is that peer's alone: it has left, or its deadline has passed.
      if (connection || connection.error().code == Errc::kInvalidArgument) return connection;
    }
    return fail(Errc::kTimedOut, "no peer connected to {} in {} s", address, in_seconds(timeout));
  }

  [[nodiscard]] bool inherited() const { return pool_->inherited(); }

  std::string address;

 private:
  struct Waiting {
    const Worker* worker;
    std::unique_ptr<Request> request;  // Used and destroyed on the thread of `worker` only.
  };

  void enqueue(Request request) {
    const std::lock_guard lock(mutex_);
    if (waiting_.size() == kMaxWaitingRequests) {
      return request.reject("too many peers are waiting to be accepted", Errc::kBusy);
    }
    const Worker* worker = &request.worker();
    waiting_.push_back({worker, std::make_unique<Request>(std::move(request))});
    arrived_.notify_one();
  }

  std::optional<Waiting> dequeue(TimePoint deadline) {
    std::unique_lock lock(mutex_);
    if (!PoolThread::wait(
            lock, arrived_, [this] { return !waiting_.empty(); }, deadline))
      return {};
    Waiting oldest = std::move(waiting_.front());
    waiting_.pop_front();
    return oldest;
  }

  std::shared_ptr<PoolState> pool_;
  std::optional<Listener> listener_;  // On the first thread's worker.
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<Waiting> waiting_;
};

}  // namespace detail

PoolListener::PoolListener(std::unique_ptr<detail::PoolListenerState> state)
    : state_(std::move(state)) {}
PoolListener::PoolListener(PoolListener&&) noexcept = default;

PoolListener& PoolListener::operator=(PoolListener&& other) noexcept {
  return os::move_assign(*this, other, &PoolListener::state_);
}

PoolListener::~PoolListener() { os::leave_if_inherited(state_); }

const std::string& PoolListener::address() const {
  return os::not_moved_from(state_, "a PoolListener").address;
}

Result<SharedEndpoint> PoolListener::accept(std::chrono::nanoseconds timeout,
                                            const EndpointOptions& options) const {
  return os::not_moved_from(state_, "a PoolListener").accept(timeout, nullptr, options);
}

Result<SharedEndpoint> PoolListener::accept_with_handler(
    std::chrono::nanoseconds timeout, const std::shared_ptr<PoolHandler>& handler,
    const EndpointOptions& options) const {
  if (!handler) return fail(Errc::kInvalidArgument, "the handler is null; for none, use accept()");
  return os::not_moved_from(state_, "a PoolListener").accept(timeout, handler, options);
}

Result<WorkerPool> WorkerPool::create(const Domain& domain, const WorkerPoolOptions& options) {
  const bool pinned = !options.cpus.empty();
  const std::size_t count = pinned ? options.cpus.size() : options.workers;
  if (count == 0) return fail(Errc::kInvalidArgument, "a pool needs at least one worker");
  WorkerPool pool;
  pool.state_ = std::make_shared<detail::PoolState>();
  for (std::size_t index = 0; index < count; ++index) {
    const auto cpu = pinned ? std::optional(options.cpus[index]) : std::nullopt;
    FARBLOCK_TRY(
        assign(pool.state_->threads.emplace_back(), detail::PoolThread::start(domain, cpu)));
  }
  return pool;
}

Result<SharedEndpoint> WorkerPool::connect(std::string_view address,
                                           const ConnectOptions& options) const {
  return state_->connect(address, nullptr, options);
}

Result<SharedEndpoint> WorkerPool::connect_with_handler(std::string_view address,
                                                        const std::shared_ptr<PoolHandler>& handler,
                                                        const ConnectOptions& options) const {
  if (!handler) return fail(Errc::kInvalidArgument, "the handler is null; for none, use connect()");
  return state_->connect(address, handler, options);
}

Result<PoolListener> WorkerPool::listen(std::string_view address, const KeyRing& keys) const {
  if (state_->inherited()) return fail(os::inherited_error("WorkerPool"));
  auto state = std::make_unique<detail::PoolListenerState>(state_);
  FARBLOCK_TRY(state->listen(address, keys));
  return PoolListener(std::move(state));
}

}  // namespace farblock::fabric
