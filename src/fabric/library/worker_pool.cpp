// Making a pool's connections: connecting, listening and accepting from any thread.
#include <deque>

#include "fabric/library/pool_thread.h"
#include "os/error.h"
#include "os/process/misuse.h"

namespace farblock::fabric {
namespace detail {

class PoolState {
 public:
  const std::shared_ptr<PoolThread>& next_thread() { return threads[turn_++ % threads.size()]; }

  [[nodiscard]] const std::shared_ptr<PoolThread>& thread_of(const Worker& worker) const {
    return *std::ranges::find(threads, &worker, [](const auto& each) { return &each->worker(); });
  }

  [[nodiscard]] bool inherited() const { return threads.front()->inherited(); }

  std::vector<std::shared_ptr<PoolThread>> threads;

 private:
  std::atomic<std::size_t> turn_{0};
};

class PoolListenerState {
 public:
  explicit PoolListenerState(std::shared_ptr<PoolState> pool) : pool_(std::move(pool)) {}

  ~PoolListenerState() {
    pool_->threads.front()->call([this] { listener_.reset(); });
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
    ListenOptions options{.on_request = [this](Request request) { enqueue(std::move(request)); },
                          .place = [this]() -> Worker& { return pool_->next_thread()->worker(); },
                          .keys = keys};
    PoolThread& thread = *pool_->threads.front();
    Result<> listening;
    thread.call([&] {
      Worker& worker = thread.worker();
      listening =
          assign(listener_, where.empty() ? worker.listen(options) : worker.listen(where, options));
    });
    if (listening) address = listener_->address();
    return listening;
  }

  Result<std::unique_ptr<PoolConnection>> accept(Duration timeout, const EndpointOptions& options) {
    if (inherited()) return fail(os::inherited_error("PoolListener"));
    const TimePoint deadline = after(os::now(), timeout);
    while (std::optional<Waiting> waiting = dequeue(deadline)) {
      auto connection = PoolConnection::open(pool_->thread_of(*waiting->worker), [&](Handler& to) {
        return std::exchange(waiting->request, nullptr)->accept(to, options);
      });
      // Any other failure is that peer's alone: it has left, or its deadline has passed.
      if (connection || connection.error().code == Errc::kInvalidArgument) return connection;
    }
    return fail(Errc::kTimedOut, "no peer connected to {} in {} s", address, in_seconds(timeout));
  }

  [[nodiscard]] bool inherited() const { return pool_->inherited(); }

  std::string address;

 private:
  static constexpr std::size_t kMaxWaiting = 1024;

  struct Waiting {
    const Worker* worker;
    std::unique_ptr<Request> request;  // Used and destroyed on the thread of `worker` only.
  };

  void enqueue(Request request) {
    const std::lock_guard lock(mutex_);
    if (waiting_.size() == kMaxWaiting) {
      return request.reject("too many peers are waiting to be accepted", Errc::kBusy);
    }
    const Worker* worker = &request.worker();
    waiting_.push_back({worker, std::make_unique<Request>(std::move(request))});
    arrived_.notify_one();
  }

  std::optional<Waiting> dequeue(TimePoint deadline) {
    std::unique_lock lock(mutex_);
    if (!arrived_.wait_until(lock, deadline, [this] { return !waiting_.empty(); })) return {};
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
  auto connection = os::not_moved_from(state_, "a PoolListener").accept(timeout, options);
  FARBLOCK_TRY(connection);
  return SharedEndpoint(std::move(*connection));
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
  const std::shared_ptr<detail::PoolThread>& thread = state_->next_thread();
  auto connection = detail::PoolConnection::open(thread, [&](Handler& handler) {
    return thread->worker().connect(address, handler, options);
  });
  FARBLOCK_TRY(connection);
  return SharedEndpoint(std::move(*connection));
}

Result<PoolListener> WorkerPool::listen(std::string_view address, const KeyRing& keys) const {
  if (state_->inherited()) return fail(os::inherited_error("WorkerPool"));
  auto state = std::make_unique<detail::PoolListenerState>(state_);
  FARBLOCK_TRY(state->listen(address, keys));
  return PoolListener(std::move(state));
}

}  // namespace farblock::fabric
