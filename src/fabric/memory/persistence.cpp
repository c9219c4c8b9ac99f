#include "fabric/memory/persistence.h"

#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fabric/memory/domain.h"
#include "os/error.h"
#include "os/file.h"

namespace farblock::fabric::detail {
namespace {

// A NIC writes to pinned pages without marking them dirty, and a sync skips clean pages.
Result<> mark_dirty(std::span<std::byte> pages) {
  if (madvise(pages.data(), pages.size(), MADV_POPULATE_WRITE) == 0) return {};
  if (errno != EINVAL) return fail_errno("cannot prepare the pages for a sync");
  // Before Linux 5.14: a store that changes nothing, even beside the NIC's.
  for (std::size_t at = 0; at < pages.size(); at += os::page_bytes()) {
    __atomic_fetch_or(reinterpret_cast<volatile unsigned char*>(&pages[at]), 0, __ATOMIC_RELAXED);
  }
  return {};
}

std::span<std::byte> pages_of(std::span<std::byte> range) {
  const std::size_t lead_bytes = reinterpret_cast<std::uintptr_t>(range.data()) % os::page_bytes();
  return {range.data() - lead_bytes, range.size() + lead_bytes};
}

Result<> sync(RegionState& region, std::uint64_t offset_bytes, std::uint64_t size_bytes) {
  if (size_bytes == 0) return {};
  if (!region.dax) {
    region.dax = DaxMapping::open(region.file.get(), region.file_offset_bytes, region.bytes.size());
  }
  if (const DaxMapping* dax = region.dax->get()) {
    const std::span<std::byte> range = dax->bytes.subspan(offset_bytes, size_bytes);
    FARBLOCK_TRY(mark_dirty(pages_of(range)));
    dax->flush_caches(range.data(), range.size());
    return {};
  }
  const std::span<std::byte> pages = pages_of(region.bytes.subspan(offset_bytes, size_bytes));
  if (region.handle.registration->bypasses_page_tables &&
      allows(region.remote.access, Access::kWrite)) {
    FARBLOCK_TRY(mark_dirty(pages));
  }
  if (msync(pages.data(), pages.size(), MS_SYNC) != 0) return fail_errno("the sync failed");
  return {};
}

}  // namespace

bool can_persist(int fd) {
  struct stat status {};
  const std::uint32_t type = os::filesystem_type(fd);
  if (type == 0 || fstat(fd, &status) != 0) return false;
  if (S_ISBLK(status.st_mode)) return true;
  return S_ISREG(status.st_mode) && type != TMPFS_MAGIC && type != RAMFS_MAGIC &&
         type != HUGETLBFS_MAGIC;
}

Result<> persist_name(const std::string& path) {
  const os::Fd fd = os::open_folder_of(path);
  if (!fd || (fsync(fd.get()) != 0 && errno != EINVAL)) {
    return fail_errno("cannot sync the folder of {}", path);
  }
  return {};
}

Result<> persist(RegionState& region, std::uint64_t offset_bytes, std::uint64_t size_bytes) {
  const std::lock_guard lock(region.sync_mutex);
  if (region.sync_failure) return fail(*region.sync_failure, "earlier");
  auto synced = sync(region, offset_bytes, size_bytes);
  if (!synced) region.sync_failure = synced.error();
  return synced;
}

}  // namespace farblock::fabric::detail
