// Keeps UCX within the locked-memory limit. With an RDMA device it pins its buffers as it needs
// them, and if it cannot, it retries for ever. So room is reserved beforehand.
#pragma once

#include <cstdint>
#include <istream>
#include <utility>

#include "fabric/providers/ucx/ucp/context.h"
#include "farblock/result.h"

namespace farblock::fabric::ucx {

/// Returns how often UCX registers each range with each device, and so how often the kernel counts
/// it: twice with PCIe relaxed ordering, because it keeps a strictly ordered rkey as well.
/// `relaxed_ordering` is the user's setting, or null; `cpuinfo` has the text of /proc/cpuinfo.
unsigned registrations_per_range(const char* relaxed_ordering, std::istream& cpuinfo);

/// Holds a share of the process's limit until it is destroyed. Thread: any.
class MemlockReservation {
 public:
  /// Reserves `size_bytes` for each registration with each RDMA port of `context`, if it has any.
  /// Errors: kNoResources, with the limit and the remedy.
  static Result<MemlockReservation> take(const Context& context, std::uint64_t size_bytes);
  /// Reserves room for the buffers of one UCP worker.
  static Result<MemlockReservation> for_worker(const Context& context);

  MemlockReservation() = default;
  MemlockReservation(MemlockReservation&& other) noexcept
      : size_bytes_(std::exchange(other.size_bytes_, 0)) {}
  MemlockReservation& operator=(MemlockReservation&& other) noexcept {
    std::swap(size_bytes_, other.size_bytes_);
    return *this;
  }
  ~MemlockReservation();

 private:
  std::uint64_t size_bytes_ = 0;
};

}  // namespace farblock::fabric::ucx
