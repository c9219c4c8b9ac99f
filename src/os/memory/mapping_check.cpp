#include "os/memory/mapping_check.h"

#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <array>
#include <cinttypes>
#include <cstdio>
#include <memory>
#include <vector>

#include "os/error.h"

namespace farblock::os {
namespace {

struct MappedArea {
  std::uintptr_t start = 0;
  std::uintptr_t end = 0;
  std::uint64_t offset_bytes = 0;
  std::array<char, 5> rights{};          // Such as "rw-s".
  std::pair<dev_t, std::uint64_t> file;  // The device and the inode.
};

Result<std::vector<MappedArea>> areas_under(Bytes memory) {
  const std::unique_ptr<FILE, int (*)(FILE*)> maps(fopen("/proc/self/maps", "re"), fclose);
  if (!maps) {
    return fail(Errc::kUnsupported, "cannot read /proc/self/maps: {}", errno_error(errno).message);
  }
  const auto start = reinterpret_cast<std::uintptr_t>(memory.data());
  std::vector<MappedArea> areas;
  MappedArea area;
  unsigned major_number = 0;
  unsigned minor_number = 0;
  while (fscanf(maps.get(), "%" SCNxPTR "-%" SCNxPTR " %4s %" SCNx64 " %x:%x %" SCNu64 "%*[^\n]",
                &area.start, &area.end, area.rights.data(), &area.offset_bytes, &major_number,
                &minor_number, &area.file.second) == 7 &&
         area.start < start + memory.size()) {
    area.file.first = makedev(major_number, minor_number);
    if (area.end > start) areas.push_back(area);
  }
  return areas;
}

bool is_area_of(const MappedArea& area, int fd, const struct stat& status) {
  if (area.file.first == status.st_dev && area.file.second == status.st_ino) return true;
  // On btrfs and overlayfs the list has other numbers than fstat(), so see what it says of `fd`.
  const auto probe = Mapping::of_file(fd, 0, 1, Protection::kRead);
  if (!probe) return false;
  const auto listed = areas_under(probe->bytes());
  return listed && !listed->empty() && listed->front().file == area.file;
}

}  // namespace

bool is_accessible(Bytes memory, Protection protection) {
  const auto areas = areas_under(memory);
  if (!areas) return true;
  auto next = reinterpret_cast<std::uintptr_t>(memory.data());
  const std::uintptr_t end = next + memory.size();
  for (const MappedArea& area : *areas) {
    const bool allowed =
        area.rights[0] == 'r' && (protection == Protection::kRead || area.rights[1] == 'w');
    if (area.start > next || !allowed) break;
    next = area.end;
  }
  return next >= end;
}

Result<> check_maps_file(Bytes memory, int fd, std::uint64_t offset_bytes) {
  struct stat status {};
  if (fstat(fd, &status) != 0) {
    return fail(Errc::kInvalidArgument, "descriptor {} is not open", fd);
  }
  const auto areas = areas_under(memory);
  FARBLOCK_TRY(areas);
  const auto start = reinterpret_cast<std::uintptr_t>(memory.data());
  std::uintptr_t next = start;
  for (const MappedArea& area : *areas) {
    if (area.start > next) break;
    if (area.rights[3] != 's') {
      return fail(Errc::kInvalidArgument, "the memory is private; map it with MAP_SHARED");
    }
    if (!is_area_of(area, fd, status)) {
      return fail(Errc::kInvalidArgument, "the memory maps another file than descriptor {}", fd);
    }
    const std::uint64_t actual_bytes = area.offset_bytes + (next - area.start);
    if (const std::uint64_t stated_bytes = offset_bytes + (next - start);
        actual_bytes != stated_bytes) {
      return fail(Errc::kInvalidArgument,
                  "the memory maps offset {} of its file, not {}; correct fd_offset_bytes",
                  actual_bytes, stated_bytes);
    }
    next = area.end;
  }
  if (next >= start + memory.size()) return {};
  return fail(Errc::kInvalidArgument, "part of the memory is not mapped");
}

}  // namespace farblock::os
