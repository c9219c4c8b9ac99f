// The state behind a Worker: its connections, its poll and its timer.
#pragma once

#include <exception>
#include <memory>
#include <memory_resource>
#include <optional>
#include <unordered_map>
#include <vector>

#include "fabric/core/shared_receives.h"
#include "fabric/core/slices.h"
#include "fabric/memory/domain.h"
#include "os/fd.h"
#include "os/process/misuse.h"

namespace farblock::fabric::detail {

class WorkerState {
 public:
  WorkerState(Worker& owner, const Domain& of, std::unique_ptr<ProviderWorker> provider_worker,
              std::optional<os::Epoll> epoll, os::TimerFd timer,
              std::shared_ptr<os::Mailbox> tasks);
  ~WorkerState();

  /// Called first in each of the user's calls. False in a child of fork(); see os::CallerCheck.
  [[nodiscard]] bool admit() { return __builtin_expect(caller.is_usual(), 1) || admit_slowly(); }
  /// Any thread: ends, before any more I/O, the operations whose memory may have been freed.
  void on_abandoned_memory();
  /// Any thread: whether another thread is in a call that began before on_abandoned_memory().
  [[nodiscard]] bool may_touch_abandoned_memory() const;

  /// Runs a handler or a task. An exception from it would leave a batch half done, so it is held
  /// until the poll has ended.
  template <typename Body>
  [[gnu::always_inline]] void call_user(const Body& body) {
    try {
      body();
    } catch (...) {
      hold_exception();
    }
  }

  bool poll();
  bool arm();
  [[nodiscard]] int fd() const { return epoll_ ? epoll_->fd() : provider->fd(); }
  /// Whether an operation other than a receive is under way.
  [[nodiscard]] bool awaits_answer() const;

  Connection& add_connection();
  /// Makes poll() call Connection::service().
  void schedule(ConnectionState& connection) { due_.push_back(&connection); }
  /// Brings the next tick forward, so that a deadline of this length is noticed in time.
  void expect_deadline(Duration length);
  /// See fabric/core/worker_timer.h.
  void close_timer();

  Result<Listener> listen(ProviderAddress address, ListenOptions options);
  /// Ends all connections, and waits a moment for them to drain.
  void shut_down();

  os::CallerCheck caller{"a fabric Worker or one of its endpoints"};
  Worker& worker;
  const Domain domain;
  DomainState& domain_state;
  const std::unique_ptr<ProviderWorker> provider;
  const std::shared_ptr<os::Mailbox> mailbox;
  ArgumentStore argument_store;
  SharedReceives receives{argument_store};
  std::vector<std::byte> discarded;               ///< Where writes to withdrawn regions go.
  std::pmr::unsynchronized_pool_resource copies;  ///< For unexpected messages.
  std::vector<ListenerState*> listeners;

 private:
  friend struct ConnectionRef;
  [[gnu::cold]] bool admit_slowly();
  [[gnu::cold]] void hold_exception();
  [[gnu::cold, noreturn]] void throw_held();
  void end_uses_of_abandoned_memory();
  bool end_connections_in_child();
  [[gnu::always_inline]] bool service_due() {
    if (due_.empty()) return false;
    service_each_due();
    return true;
  }
  void service_each_due();
  void tick(TimePoint now);

  std::optional<os::Epoll> epoll_;  // Unless the provider has one to share.
  std::optional<os::TimerFd> timer_;
  std::unordered_map<std::uint64_t, std::unique_ptr<Connection>> connections_;
  std::vector<ConnectionState*> due_;
  std::vector<ConnectionState*> serving_;
  std::uint64_t last_id_ = 0;
  TimePoint next_tick_ = TimePoint::max();
  TimePoint timer_set_for_ = TimePoint::max();
  std::exception_ptr held_;
  bool catching_up_ = false;
  bool ended_in_child_ = false;
  std::atomic<bool> memory_abandoned_{false};
};

}  // namespace farblock::fabric::detail
