// Finds the chunks that have no hole, and copies from them.
#include "volume/file/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "os/memory/cache.h"
#include "os/text/units.h"
#include "volume/segment_cursor.h"

namespace farblock::volume {
namespace {

constexpr std::uint64_t kMappedChunkBytes = 1 * kMiB;
constexpr std::size_t kMinPageBytes = 4 * kKiB;
// Many files beyond this could use up the process's addresses.
constexpr std::uint64_t kMaxMappedBytes = 256 * kGiB;
// The lowest bit of a chunk's state. The others change at each forget(), so that an examination
// that overlaps it is void.
constexpr std::uint8_t kWhole = 1;
// Examining and mapping a chunk costs as much as dozens of reads, so it is done only at this read.
// The count wraps around, so a chunk with a hole is examined again later.
constexpr std::uint8_t kExamineAtRead = 16;

// mincore() reports every page as present unless the caller owns the file or may write it.
bool may_ask_for_holes(int fd) {
  struct stat status {};
  return (fcntl(fd, F_GETFL) & O_ACCMODE) == O_RDWR ||
         (fstat(fd, &status) == 0 && status.st_uid == geteuid());
}

std::atomic_ref<std::uint8_t> byte_of(const os::Mapping& table, std::uint64_t chunk) {
  return std::atomic_ref(reinterpret_cast<std::uint8_t*>(table.data())[chunk]);
}

}  // namespace

std::unique_ptr<MappedFile> MappedFile::create(int fd, std::uint64_t size_bytes) {
  const std::uint64_t chunks = std::min(size_bytes, kMaxMappedBytes) / kMappedChunkBytes;
  if (chunks == 0 || !may_ask_for_holes(fd)) return nullptr;
  auto file = os::Mapping::of_peer(fd, 0, chunks * kMappedChunkBytes, os::Protection::kRead);
  auto states = os::Mapping::anonymous(chunks);
  if (!file || !states) return nullptr;
  return std::unique_ptr<MappedFile>(new MappedFile(std::move(*file), std::move(*states)));
}

bool MappedFile::read(std::uint64_t offset_bytes, std::uint64_t length_bytes,
                      std::span<const iovec> segments) {
  // If someone has shortened the file, the rest of its last page reads as zeros. The next faults.
  const std::uint64_t beyond = ((offset_bytes + length_bytes - 1) | (os::page_bytes() - 1)) + 1;
  const std::uint64_t chunk = offset_bytes / kMappedChunkBytes;
  if (beyond >= file_.size() || beyond / kMappedChunkBytes != chunk || file_.damaged() ||
      !is_whole(chunk)) {
    return false;
  }
  os::prefetch_line(file_.data() + beyond);
  SegmentCursor(segments).fill_from(file_.bytes().subspan(offset_bytes, length_bytes));
  std::atomic_thread_fence(std::memory_order_acquire);
  [[maybe_unused]] const std::byte probed =
      *static_cast<volatile std::byte*>(file_.data() + beyond);
  std::atomic_thread_fence(std::memory_order_acquire);
  return !file_.damaged();
}

bool MappedFile::is_whole(std::uint64_t chunk) {
  const auto state = byte_of(states_, chunk);
  std::uint8_t seen = state.load(std::memory_order_relaxed);
  if ((seen & kWhole) != 0) return true;
  return is_due(chunk) && examine(chunk) && state.compare_exchange_strong(seen, seen | kWhole);
}

bool MappedFile::is_due(std::uint64_t chunk) {
  const Result<os::Mapping>& counts = read_counts_.own(states_.size()).bytes;
  return counts &&
         byte_of(*counts, chunk).fetch_add(1, std::memory_order_relaxed) == kExamineAtRead;
}

bool MappedFile::examine(std::uint64_t chunk) const {
  if (stopped_) return false;
  std::byte* const start = file_.data() + chunk * kMappedChunkBytes;
  std::array<unsigned char, kMappedChunkBytes / kMinPageBytes> buffer{};
  const auto pages = std::span(buffer).first(kMappedChunkBytes / os::page_bytes());
  if (mincore(start, kMappedChunkBytes, pages.data()) != 0 ||
      !std::ranges::all_of(pages, [](unsigned char page) { return (page & 1) != 0; })) {
    return false;
  }
  madvise(start, kMappedChunkBytes, MADV_POPULATE_READ);  // One call in place of many faults.
  return true;
}

std::uint64_t MappedFile::resident_until(std::uint64_t offset_bytes, std::uint64_t limit) const {
  const std::size_t page_bytes = os::page_bytes();
  const std::uint64_t end = std::min<std::uint64_t>(round_up(limit, page_bytes), file_.size());
  std::uint64_t position = round_down(offset_bytes, page_bytes);
  std::array<unsigned char, 4096> buffer{};
  // The steps grow, so that a short run costs little.
  for (std::size_t step = 16; step <= buffer.size() && position < end; step *= 4) {
    const auto pages = std::span(buffer).first(std::min(step, (end - position) / page_bytes));
    if (mincore(file_.data() + position, pages.size() * page_bytes, pages.data()) != 0) break;
    const auto gap = std::ranges::find_if(pages, [](unsigned char page) { return page % 2 == 0; });
    position += (gap - pages.begin()) * page_bytes;
    if (gap != pages.end()) break;
  }
  return position;
}

void MappedFile::stop_reading() {
  stopped_ = true;
  forget(0, file_.size());
}

void MappedFile::forget(std::uint64_t offset_bytes, std::uint64_t length_bytes) {
  const std::uint64_t end = std::min<std::uint64_t>(offset_bytes + length_bytes, file_.size());
  for (std::uint64_t chunk = offset_bytes / kMappedChunkBytes; chunk * kMappedChunkBytes < end;
       ++chunk) {
    const auto state = byte_of(states_, chunk);
    std::uint8_t seen = state.load();
    while (!state.compare_exchange_weak(seen, (seen | kWhole) + 1)) continue;
  }
}

}  // namespace farblock::volume
