// One of a target's worker threads: its connections, and its ways to the fabric and the volumes.
#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "export/connection_id.h"
#include "export/exported_volume.h"
#include "farblock/fabric.h"
#include "os/thread/loop.h"
#include "protocol/native/control.h"
#include "target/connection_limiter.h"
#include "target/lender.h"
#include "target/share.h"
#include "target/target.h"
#include "volume/io_channel.h"

namespace farblock::target {

using exports::ConnectionId;

class ControlLink;
class QueueLink;
class Registry;
class Worker;

/// Has an event applied to the registry, later, on its own thread. Events keep their order.
using TellRegistry = std::function<void(std::function<void(Registry&)>)>;

/// A worker's part of one fabric domain.
struct Port final : os::Poller {
  bool poll() override;
  bool arm() override { return fabric->arm(); }

  Worker* owner = nullptr;
  std::size_t domain_index = 0;
  std::unique_ptr<fabric::Worker> fabric;
};

/// Thread: its own, unless a call says otherwise.
class Worker final : private os::Poller {
 public:
  struct Setup {
    std::size_t index;
    os::LoopOptions thread;
    std::size_t staging_bytes;
    // These three outlive the worker.
    std::span<const fabric::Domain> domains;
    const Settings& settings;
    Gate& gate;
    TellRegistry tell;
  };

  /// Any thread.
  static Result<std::unique_ptr<Worker>> start(Setup setup);
  /// One with no thread, whose caller drives it with turn(). `loop` must outlive it.
  static Result<std::unique_ptr<Worker>> create(Setup setup, os::Loop& loop);
  /// Runs the loop's tasks and polls each source once; whether there was any work.
  bool turn();
  ~Worker() override;
  /// Any other thread. Closes its queues, waits for the volumes' I/O and ends the thread.
  void stop();

  /// Any thread.
  [[nodiscard]] os::LoopThread& thread() const { return *thread_; }
  [[nodiscard]] fabric::Worker& fabric(std::size_t domain) const { return *ports_[domain].fabric; }
  [[nodiscard]] unsigned queue_count() const { return queue_count_.load(); }
  /// Any other thread. Once the future is ready, status() is no older than this call.
  std::future<void> refresh_status();
  [[nodiscard]] WorkerStatus status() const;

  // For the listeners.
  /// `loopback_port` is the listener's, if it is one.
  void on_request(fabric::Request request, const std::optional<os::IpAddress>& loopback_port = {});
  /// Whether such a port lets in other users that have no key. If not, their sessions end.
  void admit_other_users(bool admitted);
  /// After its fabric workers were used from outside their polls.
  void wake_ports();

  // From the registry and the target; see Registry::Effects.
  void reply(ConnectionId link, const protocol::Control& reply);
  void hang_up(ConnectionId link);
  void admit(ConnectionId link, Result<exports::QueueGrant> admission);
  /// With no session, those of all.
  void close_queues(std::optional<std::uint64_t> session);
  /// Each queue closes once it has answered the requests that it has taken.
  void drain();
  void log_totals(LogLevel level = LogLevel::kDebug) const;

  // For its links.
  [[nodiscard]] const Settings& settings() const { return settings_; }
  void tell(std::function<void(Registry&)> event) const { tell_(std::move(event)); }
  Staging& staging() { return pool_->staging; }
  Lender& lender() { return lender_; }
  void start_on_volume(volume::Volume& volume, volume::Request& request);
  void submit_to_volumes();
  /// Has QueueLink::advance() called after each poll, for as long as it is busy.
  void activate(QueueLink& link) { active_.push_back(&link); }
  /// After a post to one of the port's endpoints.
  void wake(Port& port) { loop_->wake(port); }
  void count_operation() { ++operations_; }
  /// Destroys it later.
  void retire(ConnectionId link);

 private:
  friend struct Port;
  struct Applicant {
    fabric::Request request;
    std::uint32_t depth;
    Gate::Pass pass;
  };

  Worker(Setup& setup, std::unique_ptr<Pool> pool, std::unique_ptr<volume::IoChannel> volumes);
  static Result<std::unique_ptr<Worker>> assemble(Setup& setup);
  Result<> open_port(const fabric::Domain& domain, Port& port);
  Result<> watch_sources();
  Port& port_of(const fabric::Request& request);
  Result<> take_in(fabric::Request& request, bool of_other_user);
  void refuse(fabric::Request& request, const Error& cause);
  std::shared_ptr<Share> share_of(std::uint64_t session) const;

  // As the source for the volumes.
  bool poll() override;
  bool arm() override { return volumes_->arm(); }
  [[nodiscard]] bool awaits_answer() const override { return volumes_->in_flight() != 0; }
  bool advance();

  const std::size_t index_;
  const Settings& settings_;
  const TellRegistry tell_;
  Gate& gate_;
  const std::unique_ptr<Pool> pool_;
  std::map<ConnectionId, std::unique_ptr<ControlLink>> controls_;
  std::map<ConnectionId, std::unique_ptr<QueueLink>> queues_;
  std::map<ConnectionId, Applicant> applicants_;  // Queues that await the registry's word.
  std::set<ConnectionId> other_users_;            // Of `controls_`.
  std::vector<QueueLink*> active_;
  Lender lender_;
  mutable std::mutex status_mutex_;
  WorkerStatus status_;  // As of the last refresh_status().
  std::uint64_t last_link_ = 0;
  std::uint64_t operations_ = 0;
  bool unsubmitted_ = false;  // To the volumes.
  bool draining_ = false;
  bool admits_other_users_ = false;
  std::atomic<unsigned> queue_count_{0};
  os::Loop* loop_ = nullptr;  // Still valid while thread_ is being destroyed.

  // These go first, in reverse: they point into the above.
  std::vector<Port> ports_;
  std::unique_ptr<volume::IoChannel> volumes_;
  std::unique_ptr<os::LoopThread> thread_;
};

}  // namespace farblock::target
