// Reserves addresses, and makes the front of them usable.
#include "volume/ram/growing_memory.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>

#include "os/error.h"
#include "os/host.h"
#include "os/text/units.h"

namespace farblock::volume {
namespace {

// All of the machine's memory for each of many volumes could use up the process's addresses.
std::uint64_t room_for(std::uint64_t size_bytes) {
  constexpr std::uint64_t kFactor = 64;
  const std::uint64_t all = os::host_memory_bytes();
  rlimit addresses{};
  if (size_bytes >= all || getrlimit(RLIMIT_AS, &addresses) != 0 ||
      addresses.rlim_cur != RLIM_INFINITY) {
    return size_bytes;
  }
  return std::min(all, std::max(size_bytes * kFactor, 16 * kGiB));
}

}  // namespace

Result<std::unique_ptr<GrowingMemory>> GrowingMemory::create(std::size_t size_bytes) {
  for (const std::size_t room_bytes : {std::size_t{room_for(size_bytes)}, size_bytes}) {
    void* start = mmap(nullptr, room_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) continue;
    // A core dump would be as large as the volume, and hold its users' data.
    madvise(start, room_bytes, MADV_DONTDUMP);
    std::unique_ptr<GrowingMemory> memory(
        new GrowingMemory({static_cast<std::byte*>(start), room_bytes}));
    if (memory->grow(size_bytes)) return memory;
  }
  return fail(errno_error(ENOMEM), "cannot reserve {} of memory", format_size(size_bytes));
}

GrowingMemory::~GrowingMemory() { munmap(room_.data(), room_.size()); }

Result<> GrowingMemory::grow(std::size_t size_bytes) {
  constexpr std::size_t kHugePagesFromBytes = 4 * kMiB;
  if (size_bytes > room_.size()) {
    return fail(Errc::kNoSpace,
                "this RAM volume can grow to {} at most; for more, start it with that size",
                format_size(room_.size()));
  }
  if (mprotect(room_.data(), size_bytes, PROT_READ | PROT_WRITE) != 0) {
    return fail(Errc::kNoSpace, "the system refuses {} of memory", format_size(size_bytes));
  }
  if (size_bytes >= kHugePagesFromBytes) madvise(room_.data(), size_bytes, MADV_HUGEPAGE);
  size_bytes_ = size_bytes;
  return {};
}

}  // namespace farblock::volume
