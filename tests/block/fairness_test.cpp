// How a worker shares its time between large requests and small ones.
#include <algorithm>
#include <condition_variable>

#include "os/thread/thread.h"
#include "rig.h"

namespace farblock::test {
namespace {

// Records the length of each request, and can hold up the worker itself.
class GatedVolume final : public volume::Layer {
 public:
  using Layer::Layer;

  void execute(volume::Request& request) override {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return lengths_.size() < limit_; });
    lengths_.push_back(request.length_bytes);
    lock.unlock();
    Layer::execute(request);
  }

  /// Forgets the requests so far, and holds up the worker after `count` more.
  void close_after(std::size_t count) {
    const std::lock_guard lock(mutex_);
    lengths_.clear();
    limit_ = count;
  }
  void open() {
    const std::lock_guard lock(mutex_);
    limit_ = SIZE_MAX;
    changed_.notify_all();
  }
  std::ptrdiff_t requests_before(std::uint64_t length_bytes) {
    const std::lock_guard lock(mutex_);
    return std::ranges::find(lengths_, length_bytes) - lengths_.begin();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::uint64_t> lengths_;
  std::size_t limit_ = SIZE_MAX;
};

// On shm, a request is in the worker's sight as soon as it has been submitted.
class Fairness : public Rig {
 protected:
  static constexpr std::uint32_t kLargeRequests = 8;

  ~Fairness() override { gate->open(); }

  Disk open_on_one_worker() {
    settings.cpus = {os::usable_cpus().back()};
    settings.listen = {"shm:" + scratch.path("t.sock")};
    settings.volumes.push_back({"v", gate});
    start_target();
    return open();
  }
  // A queue's first request takes a round trip more, for the buffer's remote key.
  Queue used_queue() {
    Queue queue = must(disk.open_queue(kLargeRequests));
    submit_small_read(queue);
    EXPECT_EQ(next(queue).status, Errc::kOk);
    return queue;
  }
  void submit_small_read(Queue& queue) {
    EXPECT_EQ(queue.read(0, buffer.segment(kLargeRequests * kMiB, kBlock), 0), Errc::kOk);
    queue.submit();
  }
  void submit_large_reads() {
    for (std::uint64_t tag = 0; tag < kLargeRequests; ++tag) {
      EXPECT_EQ(heavy.read(tag * kMiB, buffer.segment(tag * kMiB, kMiB), tag), Errc::kOk);
    }
    heavy.submit();
  }

  const std::shared_ptr<GatedVolume> gate = std::make_shared<GatedVolume>(open_volume("ram"));
  Disk disk = open_on_one_worker();
  Buffer buffer = must(disk.allocate(kLargeRequests * kMiB + kBlock));
  Queue heavy = used_queue();
  Queue light = used_queue();
};

TEST_F(Fairness, a_small_request_does_not_wait_for_another_queues_backlog) {
  gate->close_after(0);
  submit_large_reads();
  submit_small_read(light);
  gate->open();
  ASSERT_OK(next(light).status);
  EXPECT_LE(gate->requests_before(kBlock), 2);
  for (std::uint64_t tag = 0; tag < kLargeRequests; ++tag) EXPECT_EQ(next(heavy).tag, tag);
}

TEST_F(Fairness, a_large_request_is_answered_before_the_next_ones_have_run) {
  gate->close_after(2);
  submit_large_reads();
  ASSERT_OK(next(heavy).status);
  gate->open();
  for (std::uint32_t left = kLargeRequests - 1; left > 0; --left) ASSERT_OK(next(heavy).status);
}

}  // namespace
}  // namespace farblock::test
