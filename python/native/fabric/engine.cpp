#include "engine.h"

#include <pthread.h>

#include <algorithm>
#include <csignal>
#include <system_error>
#include <thread>
#include <utility>

#include "process.h"

namespace farblock::fabric::python {
namespace {

// How long a domain that closes gives its connections to finish, and then to end once aborted.
constexpr Duration kTimeToFinish = std::chrono::seconds(1);
constexpr Duration kTimeToAbort = std::chrono::seconds(1);

// The engines whose threads run. It is never destroyed, and a child of fork() makes its own.
struct Running {
  const Running* parents = nullptr;  // Kept reachable, for leak checkers.
  const farblock::python::ProcessMark process{};
  std::mutex mutex{};
  std::condition_variable changed{};
  std::unordered_set<Engine*> engines{};
};

Running& running() {
  static std::atomic<Running*> present{nullptr};
  Running* found = present;
  if (found != nullptr && !found->process.inherited()) return *found;
  auto made = std::unique_ptr<Running>(new Running{.parents = found});
  return present.compare_exchange_strong(found, made.get()) ? *made.release() : *found;
}

// Signals should reach Python's threads, whose system calls they are meant to interrupt.
void block_signals() {
  sigset_t signals;
  sigfillset(&signals);
  for (const int fault : {SIGBUS, SIGFPE, SIGILL, SIGSEGV}) sigdelset(&signals, fault);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

}  // namespace

Result<std::shared_ptr<Engine>> Engine::start(const Domain& domain) {
  auto worker = Worker::create(domain);
  if (!worker) return tl::make_unexpected(worker.error());
  auto engine = std::make_shared<Engine>(domain, std::move(*worker));
  if (!engine->driver.has_descriptors()) {
    return tl::make_unexpected(
        Error{Errc::kNoResources, "there is no file descriptor for a domain; raise `ulimit -n`"});
  }
  Running& all = running();
  const std::lock_guard lock(all.mutex);
  try {
    std::thread([engine, &all]() mutable {
      block_signals();
      pthread_setname_np(pthread_self(), "farblock fabric");
      engine->run();
      const std::lock_guard ending(all.mutex);
      all.engines.erase(engine.get());
      engine = nullptr;  // Before the exit goes on to unload the provider.
      all.changed.notify_all();
    }).detach();
  } catch (const std::system_error&) {
    return tl::make_unexpected(
        Error{Errc::kNoResources, "cannot start a domain's thread; raise `ulimit -u`"});
  }
  all.engines.insert(engine.get());
  return engine;
}

void Engine::close_all() {
  Running& all = running();
  std::unique_lock lock(all.mutex);
  for (Engine* engine : all.engines) engine->close();
  all.changed.wait_for(lock, kTimeToFinish + kTimeToAbort, [&] { return all.engines.empty(); });
}

void Engine::run() {
  driver.serve();
  driver.call([this] {
    closing_ = true;
    while (!acceptors.empty()) std::shared_ptr(*acceptors.begin())->close();
    for (const auto& connection : connections) connection->close();
  });
  const auto all_closed = [this] { return connections.empty(); };
  if (!driver.poll_until(all_closed, Clock::now() + kTimeToFinish)) {
    driver.call([this] {
      for (const auto& connection : connections) connection->abort(connection->explain_end());
    });
    if (!driver.poll_until(all_closed, Clock::now() + kTimeToAbort)) {
      // A peer has stopped in mid-access. Only the tasks that it holds up need to wait for it.
      driver.call([this] { finish_closers(); });
      driver.poll_until(all_closed, Clock::time_point::max());
    }
  }
  driver.call([this] {
    driver.destroy_worker();
    finish_closers();
  });
}

std::optional<Error> Engine::refusal() const {
  if (!closing_) return std::nullopt;
  return Error{Errc::kInvalidArgument, "the domain has been closed"};
}

void Engine::report_closed_to(std::shared_ptr<Task> closer) {
  closers_.push_back(std::move(closer));
  if (closed_) finish_closers();
}

void Engine::finish_closers() {
  closed_ = true;
  for (const std::shared_ptr<Task>& closer : std::exchange(closers_, {})) closer->finish();
}

Result<std::string> Acceptor::listen(const std::string& address, ListenOptions options) {
  if (const std::optional<Error> refusal = engine_.refusal()) return tl::make_unexpected(*refusal);
  options.on_request = [weak = weak_from_this()](Request request) {
    if (const auto self = weak.lock(); self && self->listener_)
      self->on_request(std::move(request));
  };
  Worker& worker = *engine_.driver.worker();
  Result<Listener> made = address.empty() ? worker.listen(std::move(options))
                                          : worker.listen(address, std::move(options));
  if (!made) return tl::make_unexpected(made.error());
  listener_ = std::move(*made);
  engine_.acceptors.insert(shared_from_this());
  return listener_->address();
}

void Acceptor::on_request(Request request) {
  if (ready_.size() >= backlog_) {
    // A program that only serves its regions never calls accept(), and its clients come and go.
    const auto ended = std::ranges::find(ready_, nullptr, &Connection::endpoint);
    if (ended == ready_.end()) return request.reject("the listener's backlog is full", Errc::kBusy);
    ready_.erase(ended);
  }
  auto connection = std::make_shared<Connection>(settings_.max_message_bytes);
  const Result<Endpoint*> accepted = request.accept(*connection, settings_.with_private_data());
  if (!accepted) return;  // The client has left.
  connection->attach(**accepted, engine_.connections, nullptr);
  ready_.push_back(std::move(connection));
  hand_out();
}

void Acceptor::hand_out() {
  for (; !ready_.empty() && !waiting_.empty(); ready_.pop_front(), waiting_.pop_front()) {
    waiting_.front()->connection = std::move(ready_.front());
    waiting_.front()->finish();
  }
}

void Acceptor::close() {
  listener_.reset();
  for (const auto& connection : std::exchange(ready_, {})) connection->close();
  for (const auto& accept : std::exchange(waiting_, {})) {
    accept->finish(
        Error{Errc::kCancelled, "the listener or its domain was closed during the call"});
  }
  engine_.acceptors.erase(shared_from_this());
}

void Accept::start() {
  if (!acceptor_->listener_) {
    return finish(Error{Errc::kInvalidArgument, "the listener or its domain has been closed"});
  }
  acceptor_->waiting_.push_back(shared(this));
  acceptor_->hand_out();
}

void Accept::cancel() {
  std::erase(acceptor_->waiting_, shared(this));
  finish_cancelled();
  if (!connection) return;
  if (!acceptor_->listener_) return std::exchange(connection, nullptr)->close();
  acceptor_->ready_.push_front(std::move(connection));
  acceptor_->hand_out();
}

void Connect::start() {
  if (const std::optional<Error> refusal = engine_.refusal()) return finish(refusal);
  options_.endpoint = settings_.with_private_data();
  const Result<Endpoint*> begun = engine_.driver.worker()->connect(address_, *connection, options_);
  if (!begun) return finish(begun.error());
  connection->attach(**begun, engine_.connections, shared_from_this());
}

void Connect::cancel() {
  finish_cancelled();
  connection->close();
}

}  // namespace farblock::fabric::python
