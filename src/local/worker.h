// What the local disks on one of the bridge's workers share: a channel to the volumes, and staging.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "export/io_context.h"
#include "target/native/server.h"

namespace farblock::local {

class Executor;
class IoQueue;

/// An exports::RegisterMemory. The processor copies the memory, so no device has to know it.
Result<std::unique_ptr<exports::MemoryRegistration>> plain_memory(std::span<std::byte> memory,
                                                                  volume::Volume* volume);

/// It owns the executors, which outlive their queues if the volume is slow to end a request.
/// Thread: the loop's, unless a call says otherwise. Destroy it after that thread has ended.
class alignas(kFalseSharingBytes) Worker final : private os::Poller {
 public:
  /// Any thread.
  static Result<std::unique_ptr<Worker>> create(std::size_t index, os::LoopThread& thread,
                                                LogCallback sink, target::PostEvent post_event,
                                                exports::StallTimer& stall_timer);
  ~Worker() override;

  // These three are for any thread.
  [[nodiscard]] os::LoopThread& thread() const { return thread_; }
  [[nodiscard]] os::Loop& loop() const { return context_.loop; }
  /// Calls IoQueue::wake_poller() soon, unless the queue has been removed by then.
  void wake_queue(std::uint64_t number);
  /// Any other thread. Waits until the volumes have ended every request.
  void await_volumes();

  // For the queues.
  /// Returns the number that stands for the queue in the other calls.
  Result<std::uint64_t> add(IoQueue& queue);
  void remove(std::uint64_t number) { queues_.erase(number); }
  /// IoQueue::on_admitted() or on_refused() follows, unless the queue has been removed by then.
  void request_executor(std::uint64_t number, std::uint64_t session);
  /// Executes what the queues have started, and answers the requests that need not wait.
  void submit();

  // For the control thread's tasks.
  void admit(std::uint64_t number, const Result<exports::QueueGrant>& grant);
  void close_executors(std::uint64_t session);

  // For the executors.
  void activate(Executor& executor) { active_.push_back(&executor); }
  void retire(Executor& executor);

 private:
  Worker(std::size_t index, os::LoopThread& thread, LogCallback sink, target::PostEvent post_event,
         exports::StallTimer& stall_timer, exports::StagingPool staging,
         std::unique_ptr<volume::IoChannel> channel);

  bool advance();
  void report_closed(std::uint64_t session) const;
  bool poll() override;
  bool arm() override;
  [[nodiscard]] bool awaits_answer() const override { return channel_->in_flight() != 0; }

  os::LoopThread& thread_;
  const LogCallback log_;
  const target::PostEvent post_event_;
  bool watched_ = false;
  std::uint64_t last_number_ = 0;
  std::map<std::uint64_t, IoQueue*> queues_;
  // Each of these may point into those above it.
  exports::StagingPool staging_;
  exports::StagingReserves reserves_;
  exports::LimitTimer limit_timer_;
  exports::IoContext context_;
  std::vector<std::unique_ptr<Executor>> executors_;
  std::vector<Executor*> active_;
  std::unique_ptr<volume::IoChannel> channel_;
};

}  // namespace farblock::local
