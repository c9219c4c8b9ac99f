#include "fabric/core/worker.h"

#include <sys/epoll.h>

#include <algorithm>

#include "fabric/core/connection.h"
#include "fabric/core/internals.h"
#include "fabric/core/worker_timer.h"
#include "fabric/setup/address.h"
#include "os/memory/placement.h"
#include "os/process/exiting.h"
#include "os/thread/waiter.h"

namespace farblock::fabric {
namespace detail {
namespace {

using std::chrono::milliseconds;

// A deadline is noticed late by at most a quarter of its length, or half a second.
constexpr int kTicksPerDeadline = 8;
constexpr Duration kMinTick = milliseconds(2);
constexpr Duration kMaxTick = milliseconds(250);
// The timer fires when even the coarse clock has reached the tick.
constexpr Duration kCoarseLag = milliseconds(10);
// A tick that is later than this means that nobody has polled the worker for a while.
constexpr Duration kLateTick = milliseconds(50);
constexpr Duration kCatchUp = milliseconds(20);
constexpr Duration kDrainAtEnd = std::chrono::seconds(1);
constexpr std::size_t kMaxPooledCopyBytes = 64 * 1024;
// A worker with more connections is assumed to be a server, which saves checking each one.
constexpr std::size_t kMaxClientConnections = 16;

}  // namespace

void ConnectionRef::post(std::function<void(Connection&)> task) const {
  mailbox->post([owner = worker, wanted = id, run = std::move(task)] {
    const auto found = owner->connections_.find(wanted);
    if (found != owner->connections_.end()) run(*found->second);
  });
}

WorkerState::WorkerState(Worker& owner, const Domain& of,
                         std::unique_ptr<ProviderWorker> provider_worker,
                         std::optional<os::Epoll> epoll, os::TimerFd timer,
                         std::shared_ptr<os::Mailbox> tasks)
    : worker(owner),
      domain(of),
      domain_state(*Internals::state(domain)),
      provider(std::move(provider_worker)),
      mailbox(std::move(tasks)),
      copies({.largest_required_pool_block = kMaxPooledCopyBytes}),
      epoll_(std::move(epoll)),
      timer_(std::move(timer)) {
  argument_store.shard = domain_state.add_worker(*this);
}

WorkerState::~WorkerState() {
  domain_state.remove_worker(*this);
  connections_.clear();
  receives.remove_if([](const SharedReceives::Receive&) { return true; });
  domain_state.free_dropped_regions();
}

bool WorkerState::admit_slowly() {
  if (!caller.admit_slowly()) return false;
  os::watch_for_exit();
  if (memory_abandoned_.exchange(false)) end_uses_of_abandoned_memory();
  return true;
}

void WorkerState::hold_exception() {
  std::exception_ptr caught = std::current_exception();
  if (!caught) throw;  // The thread is being cancelled, which cannot wait.
  if (!held_) held_ = std::move(caught);
}

void WorkerState::throw_held() { std::rethrow_exception(std::exchange(held_, nullptr)); }

void WorkerState::on_abandoned_memory() {
  // From a handler, the rest of this poll would come before the next call's check.
  if (caller.is_this_thread() && caller.is_in(os::CallerCheck::kPoll)) {
    return end_uses_of_abandoned_memory();
  }
  memory_abandoned_ = true;
  caller.interrupt();
}

bool WorkerState::may_touch_abandoned_memory() const {
  return memory_abandoned_ && !caller.is_this_thread() &&
         (caller.is_in(os::CallerCheck::kPoll) || caller.is_in(os::CallerCheck::kPost));
}

void WorkerState::end_uses_of_abandoned_memory() {
  for (const auto& [id, connection] : connections_) connection->end_if_memory_is_abandoned();
  const auto abandoned = [](const auto& receive) { return receive.arguments.is_abandoned(); };
  if (const std::size_t removed = receives.remove_if(abandoned); removed != 0) {
    log(domain_state.log, LogLevel::kError,
        "cancelled {} of a worker's receives: their Region was destroyed; destroy it only after "
        "withdraw() has said kOk",
        removed);
  }
}

bool WorkerState::end_connections_in_child() {
  // A thread that was in mid-call is not in the child, and has left its work half done.
  if (caller.is_in(os::CallerCheck::kPoll) || caller.is_in(os::CallerCheck::kPost) ||
      std::exchange(ended_in_child_, true)) {
    return false;
  }
  for (const auto& [id, connection] : connections_) connection->end_in_child();
  if (held_) throw_held();
  return !connections_.empty();
}

void WorkerState::shut_down() {
  held_ = nullptr;
  while (!listeners.empty()) listeners.back()->close();
  mailbox->close();
  for (const auto& [id, connection] : connections_) connection->abandon();
  const TimePoint deadline = os::now() + kDrainAtEnd;
  while (!connections_.empty() && os::now() < deadline) worker.wait(deadline - os::now());
}

Connection& WorkerState::add_connection() {
  const std::uint64_t id = ++last_id_;
  return *connections_.emplace(id, std::make_unique<Connection>(*this, id)).first->second;
}

void WorkerState::expect_deadline(Duration length) {
  const Duration period = std::clamp(length / kTicksPerDeadline, kMinTick, kMaxTick);
  next_tick_ = std::min(next_tick_, provider->now() + period);
}

void WorkerState::close_timer() {
  FARBLOCK_ASSERT(timer_set_for_ == TimePoint::max());
  timer_.reset();
}

void WorkerState::tick(TimePoint now) {
  if (std::exchange(timer_set_for_, TimePoint::max()) != TimePoint::max()) timer_->stop();
  // Answers that arrived while nobody polled get a moment to be handled before anything times out.
  catching_up_ = !catching_up_ && now - next_tick_ > kLateTick;
  next_tick_ = catching_up_ ? now + kCatchUp : TimePoint::max();
  if (catching_up_) return;
  domain_state.free_dropped_regions();
  Duration shortest = Duration::max();
  for (const auto& [id, connection] : connections_)
    shortest = std::min(shortest, connection->tick(now));
  if (!connections_.empty()) expect_deadline(shortest);
}

void WorkerState::service_each_due() {
  serving_.swap(due_);
  for (ConnectionState* connection : serving_) {
    if (static_cast<Connection&>(*connection).service()) continue;
    connections_.erase(connection->ref().id);
    domain_state.free_dropped_regions();
  }
  serving_.clear();
}

bool WorkerState::poll() {
  if (!admit()) return end_connections_in_child();
  if (caller.is_in(os::CallerCheck::kPoll)) {
    os::misuse("a fabric Worker", "was polled from one of its own handlers");
  }
  const os::CallerCheck::Call call(caller, os::CallerCheck::kPoll);
  bool worked = mailbox->run();
  worked |= service_due();
  provider->submit();
  worked |= provider->poll();
  if (const TimePoint now = provider->now(); now >= next_tick_) {
    worked |= service_due();  // What has just finished is not late.
    tick(now);
  } else if (!worked && due_.empty()) {
    return false;
  }
  worked |= service_due();
  provider->submit();
  if (held_) throw_held();
  return worked;
}

bool WorkerState::arm() {
  if (!admit()) return false;
  provider->submit();
  if (!due_.empty() || !mailbox->empty() || !provider->arm() || !due_.empty()) return false;
  if (timer_set_for_ != next_tick_ && timer_) {
    timer_set_for_ = next_tick_;
    timer_->start_once(next_tick_ - provider->now() + kCoarseLag);
  }
  return true;
}

bool WorkerState::awaits_answer() const {
  return connections_.size() <= kMaxClientConnections &&
         std::ranges::any_of(connections_,
                             [](const auto& entry) { return !entry.second->send_queue.empty(); });
}

}  // namespace detail

Worker::Worker() = default;

Worker::~Worker() {
  if (!state_) return;
  if (!state_->admit()) {
    os::leave_to_parent(state_);
    return;
  }
  if (state_->caller.is_in(os::CallerCheck::kPoll)) {
    // A handler has called exit(), and this is a static object. That poll will never go on.
    if (os::thread_is_exiting()) {
      os::keep_for_ever(state_.release());
      return;
    }
    os::misuse("a fabric Worker", "was destroyed from one of its own handlers");
  }
  state_->shut_down();
}

Result<std::unique_ptr<Worker>> Worker::create(const Domain& domain) {
  if (detail::Internals::state(domain)->process.inherited()) {
    return fail(os::inherited_error("Domain"));
  }
  auto provider = detail::Internals::state(domain)->provider->create_worker();
  FARBLOCK_TRY(provider);
  (*provider)->cpu = os::NumaScope::cpu();
  std::optional<os::Epoll> own_epoll;
  const os::Epoll* epoll = (*provider)->shared_epoll();
  if (epoll == nullptr) {
    FARBLOCK_TRY(assign(own_epoll, os::Epoll::create()));
    epoll = &*own_epoll;
    FARBLOCK_TRY(epoll->add((*provider)->fd(), EPOLLIN, nullptr));
  }
  auto timer = os::TimerFd::create();
  FARBLOCK_TRY(timer);
  auto mailbox = os::Mailbox::create();
  FARBLOCK_TRY(mailbox);
  for (const int fd : {timer->fd(), (*mailbox)->fd()}) {
    FARBLOCK_TRY(epoll->add(fd, EPOLLIN, nullptr));
  }
  std::unique_ptr<Worker> worker(new Worker);
  worker->state_ = std::make_unique<detail::WorkerState>(*worker, domain, std::move(*provider),
                                                         std::move(own_epoll), std::move(*timer),
                                                         std::move(*mailbox));
  return worker;
}

Result<Endpoint*> Worker::connect(std::string_view address, Handler& handler,
                                  const ConnectOptions& options) {
  if (!state_->admit()) return fail(os::inherited_error("Worker"));
  const auto parsed = detail::parse_for(domain(), address);
  FARBLOCK_TRY(parsed);
  FARBLOCK_TRY(detail::check(options.endpoint));
  std::optional<os::IpAddress> source;
  if (!options.source.empty()) FARBLOCK_TRY(assign(source, parse_source(options.source)));
  detail::Connection& connection = state_->add_connection();
  connection.configure(handler, options.endpoint);
  connection.handshake.connect(*parsed, source, options);
  return &connection;
}

Errc Worker::receive_tagged(std::uint64_t tag, std::uint64_t mask, Slices buffer,
                            std::uint64_t context) {
  if (!state_->admit()) return Errc::kDisconnected;
  const os::CallerCheck::Call call(state_->caller, os::CallerCheck::kPost);
  return state_->receives.post(tag, mask, buffer, context);
}

Errc Worker::cancel_receive(std::uint64_t context) {
  if (!state_->admit()) return Errc::kDisconnected;
  const auto matches = [context](const auto& receive) { return receive.context == context; };
  return state_->receives.remove_if(matches) != 0 ? Errc::kOk : Errc::kNotFound;
}

void Worker::submit() {
  if (state_->admit()) state_->provider->submit();
}

bool Worker::poll() { return state_->poll(); }
bool Worker::arm() { return state_->arm(); }
int Worker::fd() const { return state_->fd(); }

bool Worker::wait(std::chrono::nanoseconds timeout) {
  if (poll()) return true;
  if (timeout <= Duration::zero() || state_->caller.inherited()) return false;
  const os::CallerCheck::Call call(state_->caller, os::CallerCheck::kWait);
  return os::Waiter::of_this_thread().wait(
      state_->awaits_answer() ? os::Awaited::kAnswer : os::Awaited::kRequest, timeout,
      [this] { return poll(); },
      [this](Duration left) {
        if (arm()) os::wait_readable(fd(), left);
      });
}

void Worker::post(std::function<void()> task) {
  if (state_->caller.inherited()) return;
  state_->mailbox->post([state = state_.get(), run = std::move(task)] { state->call_user(run); });
}

const Domain& Worker::domain() const { return state_->domain; }
Counters Worker::counters() const { return state_->provider->counters; }

void close_timer(Worker& worker) { detail::Internals::state(worker)->close_timer(); }

}  // namespace farblock::fabric
