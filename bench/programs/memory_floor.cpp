// The floor under `shm`. `copy`: one core copies from random places. `round-trip`: another core
// asks for each copy through one cache line, and is answered through a second. `wake-up`: the
// asker sleeps on an eventfd for its answer, as a virtio client does; both may be on one core.
#include <sched.h>
#include <sys/eventfd.h>

#include <atomic>
#include <cstring>
#include <thread>

#include "floor.h"
#include "os/thread/waiter.h"

namespace farblock::bench {
namespace {

class Copier {
 public:
  explicit Copier(const FloorArguments& arguments)
      : volume_(random_memory(arguments.volume_bytes)),
        buffers_(random_memory(arguments.depth * arguments.io_bytes)),
        io_bytes_(arguments.io_bytes),
        units_(arguments.volume_bytes / arguments.io_bytes) {}

  std::uint64_t copy_one() {
    std::memcpy(buffers_.data() + at_bytes_, volume_.data() + random_.below(units_) * io_bytes_,
                io_bytes_);
    asm volatile("" ::: "memory");  // Nobody reads the copy.
    at_bytes_ = at_bytes_ + io_bytes_ == buffers_.size() ? 0 : at_bytes_ + io_bytes_;
    return ++copies_;
  }

 private:
  os::Mapping volume_;
  os::Mapping buffers_;
  std::size_t io_bytes_;
  std::size_t units_;
  tools::Random random_{1};
  std::size_t at_bytes_ = 0;
  std::uint64_t copies_ = 0;
};

struct alignas(kFalseSharingBytes) Line {
  std::atomic<std::uint64_t> count = 0;
};

template <typename Answer, typename Await>
void measure_exchanges(const FloorArguments& arguments, Copier& copier, Answer answer,
                       Await await) {
  constexpr std::uint64_t kStop = UINT64_MAX;
  const bool shares_a_core = arguments.server_cpu == arguments.client_cpu;
  Line asked;
  const std::jthread server([&] {
    must(os::pin_this_thread(arguments.server_cpu));
    std::uint64_t done = 0;
    for (std::uint64_t wanted = 0; wanted != kStop;
         wanted = asked.count.load(std::memory_order_acquire)) {
      if (wanted != done) {
        done = copier.copy_one();
        answer(done);
      } else if (shares_a_core) {
        sched_yield();
      } else {
        os::relax_cpu();
      }
    }
  });
  must(os::pin_this_thread(arguments.client_cpu));
  measure(arguments.duration, [&, count = std::uint64_t{0}]() mutable {
    asked.count.store(++count, std::memory_order_release);
    await(count);
    return count;
  });
  asked.count = kStop;
}

void measure_round_trips(const FloorArguments& arguments, Copier& copier) {
  Line answered;
  measure_exchanges(
      arguments, copier,
      [&](std::uint64_t count) { answered.count.store(count, std::memory_order_release); },
      [&](std::uint64_t count) {
        while (answered.count.load(std::memory_order_acquire) != count) os::relax_cpu();
      });
}

void measure_wake_ups(const FloorArguments& arguments, Copier& copier) {
  const os::Fd doorbell(eventfd(0, 0));
  measure_exchanges(
      arguments, copier, [&](std::uint64_t) { eventfd_write(doorbell.get(), 1); },
      [&](std::uint64_t) {
        eventfd_t rings = 0;
        if (eventfd_read(doorbell.get(), &rings) != 0) die("cannot read an eventfd");
      });
}

}  // namespace
}  // namespace farblock::bench

int main(int argc, char** argv) {
  using namespace farblock::bench;
  const FloorArguments arguments(argc, argv, {"copy", "round-trip", "wake-up"});
  must(farblock::os::pin_this_thread(arguments.server_cpu));
  Copier copier(arguments);
  if (arguments.mode == "copy") {
    measure(arguments.duration, [&] { return copier.copy_one(); });
  } else if (arguments.mode == "round-trip") {
    measure_round_trips(arguments, copier);
  } else {
    measure_wake_ups(arguments, copier);
  }
}
