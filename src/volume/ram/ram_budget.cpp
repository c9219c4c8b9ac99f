#include "volume/ram/ram_budget.h"

#include <algorithm>
#include <mutex>

#include "os/error.h"
#include "os/host.h"
#include "os/process/cgroup.h"
#include "os/text/units.h"

namespace farblock::volume {
namespace {

std::mutex ram_total_mutex;
std::uint64_t ram_total_bytes = 0;

}  // namespace

Result<> check_ram_fits(std::uint64_t total_bytes) {
  const std::uint64_t machine_bytes = os::host_memory_bytes();
  if (machine_bytes == 0) return fail_errno("cannot learn the size of the machine's memory");
  const std::uint64_t limit_bytes =
      std::min(machine_bytes, os::cgroup_memory_limit_bytes().value_or(machine_bytes));
  // For the target's own buffers, and for the volumes' page tables.
  const std::uint64_t headroom_bytes = std::min(limit_bytes / 4, 128 * kMiB) + limit_bytes / 256;
  const std::uint64_t room_bytes = limit_bytes - headroom_bytes;
  if (total_bytes <= room_bytes) return {};
  return fail(Errc::kNoSpace,
              "RAM volumes of {} in all do not fit: {} {} of memory, of which they may take {} at "
              "most; make them smaller, or use file: volumes",
              format_size(total_bytes),
              limit_bytes == machine_bytes ? "the machine has" : "the daemon's cgroup allows",
              format_size(limit_bytes), format_size(room_bytes));
}

Result<> RamReservation::resize(std::uint64_t size_bytes) {
  const std::lock_guard lock(ram_total_mutex);
  const std::uint64_t others_bytes = ram_total_bytes - size_bytes_;
  if (size_bytes > size_bytes_) {
    FARBLOCK_TRY(check_ram_fits(others_bytes + std::min(size_bytes, UINT64_MAX - others_bytes)));
  }
  size_bytes_ = size_bytes;
  ram_total_bytes = others_bytes + size_bytes;
  return {};
}

}  // namespace farblock::volume
