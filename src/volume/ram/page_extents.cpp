// See the kernel's Documentation/admin-guide/mm/pagemap.rst.
#include "volume/ram/page_extents.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "block/extent_builder.h"
#include "os/memory/mapping.h"

namespace farblock::volume {
namespace {

// The ioctl PAGEMAP_SCAN, which Linux and its headers have since 6.7.
struct PageScan {
  static constexpr std::uint64_t kPresent = 1 << 3;
  static constexpr std::uint64_t kSwapped = 1 << 4;
  static constexpr std::uint64_t kZeroPage = 1 << 5;

  struct Region {
    std::uint64_t start;
    std::uint64_t end;
    std::uint64_t categories;
  };

  std::uint64_t size_bytes = sizeof(PageScan);
  std::uint64_t flags = 0;
  std::uint64_t start = 0;
  std::uint64_t end = 0;
  std::uint64_t stopped_at = 0;
  std::uint64_t regions = 0;
  std::uint64_t max_regions = 0;
  std::uint64_t max_pages = 0;
  // A page that has only been read is mapped to the kernel's page of zeros.
  std::uint64_t inverted = kZeroPage;
  std::uint64_t all_of = kZeroPage;
  std::uint64_t any_of = kPresent | kSwapped;
  std::uint64_t reported = 0;
};
static_assert(sizeof(PageScan) == 96);

constexpr std::uint64_t kPagesInAScan = 256 * 1024;
constexpr std::uint64_t kPagesInARead = 16 * 1024;

}  // namespace

std::optional<PageExtents> PageExtents::open() {
  PageExtents pages(os::Fd(::open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC)));
  // An emulator or a sandbox may answer for other addresses, or with zeros.
  const volatile char touched = 1;
  const std::uint64_t page =
      round_down(reinterpret_cast<std::uintptr_t>(&touched), os::page_bytes());
  const auto found = pages.read(page, page + os::page_bytes());
  if (!found || found->data.empty()) return std::nullopt;
  return pages;
}

std::optional<block::ExtentMap> PageExtents::find(Bytes memory, std::uint64_t offset_bytes) const {
  const auto base = reinterpret_cast<std::uintptr_t>(memory.data());
  const std::uint64_t start = base + round_down(offset_bytes, os::page_bytes());
  const std::uint64_t end = base + round_up(memory.size(), os::page_bytes());
  auto map = scan(start, std::min(end, start + kPagesInAScan * os::page_bytes()));
  if (!map) map = read(start, std::min(end, start + kPagesInARead * os::page_bytes()));
  if (!map) return std::nullopt;
  for (block::Extent& extent : map->data) extent.offset_bytes -= base;
  map->end_bytes -= base;
  return map;
}

std::optional<block::ExtentMap> PageExtents::scan(std::uint64_t start, std::uint64_t end) const {
  std::array<PageScan::Region, 256> regions{};
  PageScan request{.start = start,
                   .end = end,
                   .regions = reinterpret_cast<std::uintptr_t>(regions.data()),
                   .max_regions = regions.size()};
  const int count = ioctl(fd_.get(), _IOWR('f', 16, PageScan), &request);
  if (count < 0 || request.stopped_at <= start) return std::nullopt;
  block::ExtentMap map{.end_bytes = request.stopped_at};
  for (const PageScan::Region& region : std::span(regions).first(count)) {
    map.data.push_back({region.start, region.end - region.start});
  }
  return map;
}

std::optional<block::ExtentMap> PageExtents::read(std::uint64_t start, std::uint64_t end) const {
  constexpr std::uint64_t kPresentOrSwapped = std::uint64_t{3} << 62;
  const std::size_t page_bytes = os::page_bytes();
  std::vector<std::uint64_t> entries((end - start) / page_bytes);
  const std::size_t wanted = std::span(entries).size_bytes();
  const auto position = static_cast<off_t>(start / page_bytes * sizeof(std::uint64_t));
  if (std::cmp_not_equal(pread(fd_.get(), entries.data(), wanted, position), wanted)) {
    return std::nullopt;
  }
  block::ExtentBuilder map({start, end - start}, page_bytes, entries.size());
  for (const std::uint64_t entry : entries) {
    if ((entry & kPresentOrSwapped) != 0) map.add_data(start, start + page_bytes);
    start += page_bytes;
  }
  map.add_zeros_until(end);
  return map.take();
}

}  // namespace farblock::volume
