// Writes a volume at random for a while, and goes on while it has a snapshot of it taken. Prints
// JSON with the writer's rate before and during the snapshot, and its longest latency during it.
//
// bench_snapshot_writer ADDRESS SECONDS IO_BYTES DEPTH: the snapshot is named "moment".
#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <future>
#include <random>
#include <vector>

#include "farblock/disk.h"
#include "farblock/volumes.h"
#include "must.h"
#include "os/clock.h"
#include "os/error.h"

namespace {

using namespace farblock;
using namespace farblock::bench;

struct Phase {
  double seconds = 0;
  double iops = 0;
  Duration longest{};
};

class Writer {
 public:
  Writer(const std::string& address, std::uint32_t io_bytes, std::uint32_t depth)
      : io_bytes_(io_bytes),
        disk_(must(Disk::open(address, {.writable = true}))),
        places_(disk_.info().size_bytes / io_bytes),
        buffer_(must(disk_.allocate(std::size_t{io_bytes} * depth))),
        queue_(must(disk_.open_queue(depth))),
        began_(depth) {
    std::memset(buffer_.data(), 0x5a, buffer_.size_bytes());
  }

  /// Keeps the queue full until `ends(now)`, and then empties it.
  template <typename Ends>
  Phase run(Ends ends) {
    const TimePoint began = os::now();
    for (std::uint64_t tag = 0; tag < began_.size(); ++tag) start(tag, began);
    Phase phase;
    std::uint64_t writes = 0;
    std::array<IoCompletion, 128> done;
    for (std::size_t in_flight = began_.size(); in_flight > 0;) {
      const std::size_t count = queue_.wait(done, std::chrono::seconds(60));
      if (count == 0) die("a write hangs");
      const TimePoint now = os::now();
      const bool goes_on = !ends(now);
      for (const IoCompletion& each : std::span(done).first(count)) {
        if (each.status != Errc::kOk) die(describe(each.status));
        phase.longest = std::max(phase.longest, now - began_[each.tag]);
        if (goes_on) start(each.tag, now);
      }
      writes += count;
      if (!goes_on) in_flight -= count;
    }
    phase.seconds = in_seconds(os::now() - began);
    phase.iops = static_cast<double>(writes) / phase.seconds;
    return phase;
  }

 private:
  void start(std::uint64_t tag, TimePoint now) {
    began_[tag] = now;
    const Errc started = queue_.write(random_() % places_ * io_bytes_,
                                      buffer_.segment(tag * io_bytes_, io_bytes_), tag);
    if (started != Errc::kOk) die(describe(started));
  }

  const std::uint32_t io_bytes_;
  Disk disk_;
  const std::uint64_t places_;
  Buffer buffer_;
  Queue queue_;
  std::vector<TimePoint> began_;
  std::mt19937_64 random_{1};
};

}  // namespace

int main(int count, char** arguments) {
  if (count != 5) die("usage: bench_snapshot_writer ADDRESS SECONDS IO_BYTES DEPTH");
  const std::string address = arguments[1];
  const auto time = std::chrono::duration<double>(std::strtod(arguments[2], nullptr));
  Writer writer(address, std::strtoul(arguments[3], nullptr, 10),
                std::strtoul(arguments[4], nullptr, 10));
  const auto for_a_while = [&] {
    return [until = os::now() + time / 2](TimePoint now) { return now >= until; };
  };
  writer.run(for_a_while());  // Warms up.
  const Phase before = writer.run(for_a_while());

  std::atomic<bool> taken{false};
  auto snapshot = std::async(std::launch::async, [&] {
    must(snapshot_volume({address}, "moment"));
    taken = true;
  });
  const Phase during = writer.run([&](TimePoint) { return taken.load(); });
  fmt::print(R"({{"iops_before":{},"iops":{},"longest_before_ms":{},"longest_ms":{},"seconds":{}}})"
             "\n",
             before.iops, during.iops, 1000 * in_seconds(before.longest),
             1000 * in_seconds(during.longest), during.seconds);
}
