// Reads or writes batches of scattered pages on a Queue, one batch at a time, from allocated
// memory. programs/disk_batches.py does the same from Python. Prints the pages, and the seconds.
//
//   bench_disk_batches ADDRESS read|write PAGE_BYTES PAGES SECONDS
#include <chrono>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "farblock/disk.h"
#include "must.h"

using namespace farblock;
using bench::die;
using bench::must;

int main(int argc, char** argv) {
  if (argc != 6) die("usage: bench_disk_batches ADDRESS read|write PAGE_BYTES PAGES SECONDS");
  const bool writes = std::string(argv[2]) == "write";
  const std::uint64_t page_bytes = std::stoull(argv[3]);
  const auto pages = static_cast<std::uint32_t>(std::stoul(argv[4]));
  const std::chrono::duration<double> duration(std::stod(argv[5]));

  Disk disk = must(Disk::open(argv[1], {.writable = writes}));
  const Buffer buffer = must(disk.allocate(pages * page_bytes));
  std::memset(buffer.data(), 1, buffer.size_bytes());
  Queue queue = must(disk.open_queue(pages));

  constexpr std::size_t kBatches = 1024;
  std::mt19937_64 random(std::random_device{}());
  std::vector<std::uint64_t> offsets(kBatches * pages);
  const std::uint64_t volume_pages = disk.info().size_bytes / page_bytes;
  for (std::uint64_t& offset : offsets) offset = random() % volume_pages * page_bytes;

  std::vector<IoCompletion> completions(pages);
  const auto start = std::chrono::steady_clock::now();
  std::chrono::duration<double> elapsed{};
  std::uint64_t batches = 0;
  for (; elapsed < duration; ++batches) {
    for (std::uint32_t page = 0; page < pages; ++page) {
      const std::uint64_t offset = offsets[batches % kBatches * pages + page];
      const Segment segment = buffer.segment(page * page_bytes, page_bytes);
      const Errc started =
          writes ? queue.write(offset, segment, page) : queue.read(offset, segment, page);
      if (started != Errc::kOk) die(describe(started));
    }
    for (std::size_t left = pages; left != 0;) {
      const std::size_t count = queue.wait(completions, std::chrono::seconds(1));
      for (const IoCompletion& done : std::span(completions).first(count)) {
        if (done.status != Errc::kOk) die(describe(done.status));
      }
      left -= count;
    }
    elapsed = std::chrono::steady_clock::now() - start;
  }
  fmt::print("{} {}\n", batches * pages, elapsed.count());
}
