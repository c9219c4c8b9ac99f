// PoolServer: accepting peers on a pool's own threads, and owning their connections.
#include <unordered_set>

#include "fabric/core/connection.h"
#include "fabric/core/internals.h"
#include "fabric/library/pool_connection.h"
#include "fabric/library/pool_state.h"
#include "os/process/misuse.h"

namespace farblock::fabric {
namespace detail {

/// The part of a server that the pool's threads share, and that can outlive it. Thread: any.
class PoolAcceptor : public std::enable_shared_from_this<PoolAcceptor> {
 public:
  using Connections = std::vector<std::shared_ptr<PoolConnection>>;

  explicit PoolAcceptor(ServeOptions options)
      : on_request_(std::move(options.on_request)),
        private_data_(options.endpoint.private_data.begin(), options.endpoint.private_data.end()),
        options_(options.endpoint) {
    options_.private_data = private_data_;
  }

  /// From a worker's poll, in which the user's code may not run.
  void enqueue(Request request) {
    if (queued_.fetch_add(1) >= kMaxWaitingRequests) {
      --queued_;
      return request.reject("too many peers are waiting to be accepted", Errc::kBusy);
    }
    PoolThread::current()->run_later(
        [self = shared_from_this(), taken = std::move(request)]() mutable { self->answer(taken); });
  }

  /// Accepts no more peers, and returns the connections that still have their handlers.
  Connections close() {
    decltype(on_request_) unused;  // Destroyed without the lock.
    std::unique_lock lock(mutex_);
    closed_ = true;
    if (PoolThread::current() == nullptr) answered_.wait(lock, [this] { return answering_ == 0; });
    if (answering_ == 0) unused.swap(on_request_);
    Connections open;
    for (PoolConnection* connection : connections_) open.push_back(connection->shared_from_this());
    return open;
  }

 private:
  static constexpr std::string_view kClosing = "the server is closing";

  void answer(Request& request) {
    --queued_;
    {
      const std::lock_guard lock(mutex_);
      if (closed_) return request.reject(kClosing);
      ++answering_;
    }
    if (const Result<> accepted = ask_and_accept(request); !accepted) {
      request.reject(accepted.error().message, accepted.error().code);
    }
    const std::lock_guard lock(mutex_);
    if (--answering_ == 0) answered_.notify_all();
  }

  Result<> ask_and_accept(Request& request) {
    PoolThread& thread = *PoolThread::current();
    Result<std::shared_ptr<PoolHandler>> handler;
    const auto thrown = thread.call_user([&] { handler = on_request_(request); });
    FARBLOCK_TRY(handler);
    if (!*handler) {
      log(Internals::state(thread.worker().domain())->log, LogLevel::kError,
          "turned away {}: on_request {}", request.peer_address(),
          thrown ? "threw an exception: " + *thrown : "gave a null handler");
      return fail(Errc::kRefused, "the server failed to set up the connection; see its log");
    }
    const std::lock_guard lock(mutex_);
    if (closed_) return fail(Errc::kRefused, "{}", kClosing);
    const auto connection = std::make_shared<PoolConnection>(thread.shared_from_this());
    FARBLOCK_TRY(connection->begin(*handler, options_, [&](Handler& to, const auto& with) {
      return request.accept(to, with);
    }));
    connections_.insert(connection.get());
    connection->after_handler = [self = shared_from_this(), ended = connection.get()] {
      const std::lock_guard erasing(self->mutex_);
      self->connections_.erase(ended);
    };
    return {};
  }

  decltype(ServeOptions::on_request) on_request_;
  const std::vector<std::byte> private_data_;
  EndpointOptions options_;
  std::atomic<std::size_t> queued_{0};

  std::mutex mutex_;
  std::condition_variable answered_;
  std::size_t answering_ = 0;  // Calls of on_request_ that are under way.
  bool closed_ = false;
  std::unordered_set<PoolConnection*> connections_;  // Each is kept by its inbox.
};

class PoolServerState {
 public:
  PoolServerState(std::shared_ptr<PoolState> pool, std::shared_ptr<PoolAcceptor> acceptor,
                  Listener listener)
      : address(listener.address()),
        pool_(std::move(pool)),
        acceptor_(std::move(acceptor)),
        listener_(std::move(listener)) {}

  ~PoolServerState() {
    pool_->close(listener_);
    const PoolAcceptor::Connections open = acceptor_->close();
    for (const auto& connection : open) connection->end(true);
    for (const auto& connection : open) connection->wait_for_end();
    // A connection that has just ended by itself may not yet have let go of its thread.
    for (const auto& thread : pool_->threads) thread->call([] {});
  }

  [[nodiscard]] bool inherited() const { return pool_->inherited(); }

  const std::string address;

 private:
  const std::shared_ptr<PoolState> pool_;
  const std::shared_ptr<PoolAcceptor> acceptor_;
  std::optional<Listener> listener_;
};

}  // namespace detail

PoolServer::PoolServer(std::unique_ptr<detail::PoolServerState> state) : state_(std::move(state)) {}
PoolServer::PoolServer(PoolServer&&) noexcept = default;

PoolServer& PoolServer::operator=(PoolServer&& other) noexcept {
  return os::move_assign(*this, other, &PoolServer::state_);
}

PoolServer::~PoolServer() { os::leave_if_inherited(state_); }

const std::string& PoolServer::address() const {
  return os::not_moved_from(state_, "a PoolServer").address;
}

Result<PoolServer> WorkerPool::serve(std::string_view address, ServeOptions options) const {
  if (!options.on_request) return fail(Errc::kInvalidArgument, "a server needs on_request");
  FARBLOCK_TRY(detail::check(options.endpoint));
  const KeyRing keys = options.keys;
  auto acceptor = std::make_shared<detail::PoolAcceptor>(std::move(options));
  auto listener = state_->listen(
      address, keys, [to = acceptor.get()](Request request) { to->enqueue(std::move(request)); });
  FARBLOCK_TRY(listener);
  return PoolServer(
      std::make_unique<detail::PoolServerState>(state_, std::move(acceptor), std::move(*listener)));
}

}  // namespace farblock::fabric
