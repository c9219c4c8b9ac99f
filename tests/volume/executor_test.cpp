// How a BlockingExecutor takes requests from workers.
#include <condition_variable>
#include <thread>

#include "rig.h"
#include "volume/blocking_executor.h"

namespace farblock::volume {
namespace {

// Gives every request to an executor, and completes it after `observe`.
class ExecutorVolume final : public Volume {
 public:
  ExecutorVolume(std::size_t max_threads, BlockingExecutor::Idle idle,
                 BlockingExecutor::Job observe)
      : executor_(
            test::must(BlockingExecutor::shared_pool()), max_threads,
            [observe = std::move(observe)](RequestList requests) {
              observe(requests);
              while (Request* request = requests.try_pop()) {
                request->channel->post_completion(*request, Errc::kOk);
              }
            },
            idle) {}

  [[nodiscard]] const Info& info() const override { return info_; }
  void execute(Request& request) override { executor_.add_to_batch(request); }

 private:
  const Info info_{.size_bytes = kMiB};
  BlockingExecutor executor_;
};

std::vector<Request> start_flushes(rig::Driver& driver, std::size_t count) {
  std::vector<Request> requests(count, {.operation = block::Op::kFlush});
  for (Request& request : requests) driver.start(driver.volume(), request);
  return requests;
}

TEST(BlockingExecutor, what_a_worker_starts_between_two_polls_is_one_job) {
  int jobs = 0;
  rig::Driver driver(std::make_shared<ExecutorVolume>(
      BlockingExecutor::kBatched, BlockingExecutor::Idle::kSleeps, [&](RequestList) { ++jobs; }));
  for (const Request& request : start_flushes(driver, 20)) EXPECT_EQ(&driver.next(), &request);
  EXPECT_EQ(jobs, 1);
}

TEST(BlockingExecutor, jobs_of_several_workers_never_overlap_and_keep_each_workers_order) {
  for (const auto idle : {BlockingExecutor::Idle::kSleeps, BlockingExecutor::Idle::kPolls}) {
    std::atomic<int> running{0};
    const auto volume =
        std::make_shared<ExecutorVolume>(BlockingExecutor::kBatched, idle, [&](RequestList) {
          EXPECT_EQ(++running, 1);
          std::this_thread::yield();
          --running;
        });
    std::array<std::jthread, 3> workers;
    for (std::jthread& worker : workers) {
      worker = std::jthread([&] {
        rig::Driver driver(volume);
        for (std::size_t round = 0; round < 100; ++round) {
          for (const Request& request : start_flushes(driver, 1 + round % 8)) {
            EXPECT_EQ(&driver.next(), &request);
          }
        }
      });
    }
  }
}

TEST(BlockingExecutor, one_wake_up_starts_as_many_parallel_jobs_as_are_allowed) {
  constexpr std::size_t kLimit = BlockingExecutor::kParallel;
  std::mutex mutex;
  std::condition_variable changed;
  std::size_t begun = 0;
  rig::Driver driver(
      std::make_shared<ExecutorVolume>(kLimit, BlockingExecutor::Idle::kSleeps, [&](RequestList) {
        std::unique_lock lock(mutex);
        // No job ends until all of its round have begun.
        const std::size_t round_end = (begun++ / kLimit + 1) * kLimit;
        changed.notify_all();
        EXPECT_TRUE(
            changed.wait_for(lock, std::chrono::seconds(20), [&] { return begun >= round_end; }));
      }));
  // First with threads from the pool, and then with those that have stayed.
  for (int round = 0; round < 2; ++round) {
    const std::vector<Request> requests = start_flushes(driver, kLimit);
    while (driver.in_flight() != 0) EXPECT_OK(driver.next().result);
  }
}

}  // namespace
}  // namespace farblock::volume
