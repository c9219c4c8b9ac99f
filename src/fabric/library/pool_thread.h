// A pool's worker with its thread, and the connections that other threads use through it.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>

#include "farblock/fabric_pool.h"
#include "os/intrusive_list.h"
#include "os/process/fork.h"
#include "os/thread/loop.h"

namespace farblock::fabric::detail {

/// Thread: any but its own, unless a call says otherwise.
class Lane final : private os::Poller {
 public:
  static Result<std::shared_ptr<Lane>> start(const Domain& domain, std::optional<unsigned> cpu);
  Lane(std::unique_ptr<Worker> worker, os::EventFd bell)
      : worker_(std::move(worker)), bell_(std::move(bell)) {}

  /// Queues `call` for its connection. Lock-free, with a system call only if the lane sleeps.
  void submit(Pending& call);
  /// Runs `task` on the lane's thread, after all calls submitted so far, and waits for it.
  void call(os::Task task);
  /// The lane's thread: calls the connection's retry() when the worker has done something.
  void retry_later(os::IntrusiveList<PoolConnection>::Entry& connection) {
    backlogged_.add(connection);
  }
  /// To be used on the lane's thread only.
  [[nodiscard]] Worker& worker() const { return *worker_; }
  /// Whether this is a child of fork(), which does not have the lane's thread.
  [[nodiscard]] bool inherited() const { return process_.inherited(); }

 private:
  bool poll() override;
  bool arm() override;
  [[nodiscard]] bool awaits_answer() const override;
  bool take_calls();

  os::ProcessMark process_;
  std::unique_ptr<Worker> worker_;
  os::EventFd bell_;
  std::atomic<Pending*> inbox_{nullptr};  // Newest first.
  std::atomic<bool> asleep_{false};
  bool armed_ = false;
  os::IntrusiveList<PoolConnection> backlogged_;
  std::unique_ptr<os::LoopThread> thread_;  // Last, so that it ends first.
};

/// The state behind a SharedEndpoint. Thread: any but its lane's, unless a call says otherwise.
class PoolConnection final : public Handler {
 public:
  using Begin = std::function<Result<Endpoint*>(Handler&)>;

  /// Runs `begin` on the lane, and waits until its endpoint is connected.
  static Result<std::unique_ptr<PoolConnection>> open(std::shared_ptr<Lane> lane,
                                                      const Begin& begin);
  explicit PoolConnection(std::shared_ptr<Lane> lane) : lane_(std::move(lane)) {}
  ~PoolConnection() override;

  [[nodiscard]] Lane& lane() const { return *lane_; }
  [[nodiscard]] bool inherited() const { return lane_->inherited(); }
  /// The lane's thread: posts `call`, now or when there is a slot.
  void start(Pending& call);
  /// The lane's thread: posts the calls for which there are slots now.
  void retry() { drain(operations_); }
  void cancel(Pending& receive);
  void end(bool graceful);
  [[nodiscard]] std::optional<Error> error();

  // Set before open() returns.
  std::vector<std::byte> peer_data;
  std::uint64_t peer_instance = 0;
  std::uint64_t client_id = 0;
  std::string peer_address;
  std::string local_address;
  std::string key_name;

 private:
  /// Calls that wait for a slot, oldest first.
  struct Backlog {
    Pending* first = nullptr;
    Pending** end = &first;
  };

  /// A message that had found no receive when the peer closed.
  struct Leftover {
    bool tagged;
    std::uint64_t tag;
    std::vector<std::byte> payload;
  };

  /// The failure of an operation whose call had ended. Whose it was is not known, and one thread
  /// must not use up another's warning, so each is told once.
  class Loss {
   public:
    void note(Errc status);
    /// kOk if there is none, or `thread` has been told.
    [[nodiscard]] Errc news_for(const void* thread) const;
    void mark_told(const void* thread);

   private:
    Errc status_ = Errc::kOk;
    std::vector<const void*> told_;
  };

  void on_connected(Endpoint& endpoint) override;
  void on_completion(Endpoint& endpoint, const Completion& completion) override;
  void on_error(Endpoint& endpoint, const Error& error) override;
  void on_closed(Endpoint& endpoint) override;
  void drain(Backlog& backlog);
  void note_loss(Operation operation, Errc status);
  Errc report_loss(const Pending& call);
  void end_after_close(Pending& call);

  std::shared_ptr<Lane> lane_;
  Endpoint* endpoint_ = nullptr;  // The lane's alone, like the backlogs. Null once it is closed.
  Backlog operations_;
  Backlog receives_;
  os::IntrusiveList<PoolConnection>::Entry backlogged_{this};
  std::deque<Leftover> leftovers_;
  bool ended_by_us_ = false;
  Loss any_loss_;               // Told by a flush.
  Loss read_loss_;              // Told by a flush or a read.
  std::uint64_t refusals_ = 0;  // Of silent calls, which the endpoint then knows nothing of.

  std::mutex mutex_;
  std::condition_variable changed_;
  bool connected_ = false;
  bool closed_ = false;
  std::optional<Error> error_;
};

}  // namespace farblock::fabric::detail
