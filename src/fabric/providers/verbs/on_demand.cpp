#include "fabric/providers/verbs/on_demand.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "os/bytes.h"
#include "os/file.h"
#include "os/memory/mapping.h"

namespace farblock::fabric::verbs {

bool has_huge_pages(int fd) {
  struct statfs system {};
  // The kernel assumes the size that one page table spans, and arm64 also has smaller huge pages.
  const std::size_t min_bytes = os::page_bytes() / sizeof(std::uint64_t) * os::page_bytes();
  return fd >= 0 && fstatfs(fd, &system) == 0 && system.f_type == HUGETLBFS_MAGIC &&
         static_cast<std::size_t>(system.f_bsize) >= min_bytes;
}

bool may_prefetch(int fd) {
  if (fd < 0) return true;
  // Pages of a file on a disk would all become dirty. And of a file that we could not open for
  // writing, mincore() says that every page is in RAM.
  return os::filesystem_type(fd) == TMPFS_MAGIC &&
         faccessat(fd, "", W_OK, AT_EMPTY_PATH | AT_EACCESS) == 0;
}

bool prefetch(const ibv_mr& region, std::span<std::byte> part, bool all) {
  const std::size_t page_bytes = os::page_bytes();
  const auto start = reinterpret_cast<std::uintptr_t>(part.data());
  const std::uintptr_t end = start + part.size();
  const std::uintptr_t first_page = round_down(start, page_bytes);
  std::vector<unsigned char> in_ram(round_up(end - first_page, page_bytes) / page_bytes, 1);
  if (!all && mincore(reinterpret_cast<void*>(first_page), end - first_page, in_ram.data()) != 0) {
    return false;
  }
  std::vector<ibv_sge> runs;
  for (std::size_t page = 0; page < in_ram.size(); ++page) {
    if ((in_ram[page] & 1) == 0) continue;
    const std::uintptr_t from = std::max(first_page + page * page_bytes, start);
    const std::uintptr_t to = std::min(first_page + (page + 1) * page_bytes, end);
    if (runs.empty() || runs.back().addr + runs.back().length != from) {
      runs.push_back({from, 0, region.lkey});
    }
    runs.back().length += static_cast<std::uint32_t>(to - from);
  }
  // PREFETCH_NO_FAULT would find nothing: another process's pages are not in our page tables yet.
  return runs.empty() ||
         ibv_advise_mr(region.pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, IBV_ADVISE_MR_FLAG_FLUSH,
                       runs.data(), static_cast<std::uint32_t>(runs.size())) == 0;
}

}  // namespace farblock::fabric::verbs
