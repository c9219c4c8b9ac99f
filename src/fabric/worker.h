// What stands behind a Worker and its listeners.
#pragma once

#include <memory>
#include <memory_resource>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "fabric/domain.h"
#include "fabric/lobby.h"
#include "fabric/slices.h"
#include "os/fd.h"

namespace farblock::fabric::detail {

struct ListenerState {
  explicit ListenerState(ListenOptions given)
      : options(std::move(given)), lobby(options.max_unauthenticated) {}

  /// Takes no more connections, and has the pending ones rejected.
  void close();

  const ListenOptions options;
  Lobby lobby;
  std::string address;
  WorkerState* worker = nullptr;  ///< Null once it is closed.
  std::unique_ptr<ProviderListener> provider;
  /// Other workers hold this while they call `on_request`, so that no call outlives the Listener.
  std::recursive_mutex mutex;
  std::atomic<bool> closed = false;
};

class WorkerState {
 public:
  WorkerState(Worker& owner, Domain of, std::unique_ptr<ProviderWorker> driver,
              std::optional<os::Epoll> epoll, os::TimerFd timer,
              std::shared_ptr<os::Mailbox> letters);
  ~WorkerState();

  bool poll();
  bool arm();
  [[nodiscard]] int fd() const { return epoll_ ? epoll_->fd() : provider->fd(); }
  /// Whether an operation other than a receive is under way.
  [[nodiscard]] bool awaits_answer() const;

  Connection& add_connection();
  [[nodiscard]] Connection* find(std::uint64_t id) const;
  /// Has Connection::service() called from poll().
  void schedule(Connection& connection) { due_.push_back(&connection); }
  /// Has the deadlines looked at soon enough for one of this length.
  void expect_deadline(Duration length);

  Result<Listener> listen(Place place, ListenOptions options);
  /// Ends all connections, and waits a moment for them to drain.
  void shut_down();

  Worker& worker;
  const Domain domain;
  DomainState& domain_state;
  const std::unique_ptr<ProviderWorker> provider;
  const std::shared_ptr<os::Mailbox> mailbox;
  Pool<Spill> spills;
  std::pmr::unsynchronized_pool_resource copies;  ///< Of unexpected messages.
  std::vector<ListenerState*> listeners;

 private:
  bool service_due();
  void tick(TimePoint now);

  std::optional<os::Epoll> epoll_;  // Unless the provider has one to share.
  os::TimerFd timer_;
  std::unordered_map<std::uint64_t, std::unique_ptr<Connection>> connections_;
  std::vector<Connection*> due_;
  std::vector<Connection*> serving_;
  std::uint64_t last_id_ = 0;
  TimePoint next_tick_ = TimePoint::max();
  TimePoint timer_set_for_ = TimePoint::max();
  bool catching_up_ = false;
};

}  // namespace farblock::fabric::detail
