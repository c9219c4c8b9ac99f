// Keeps UCX within the locked-memory limit. With an RDMA device it pins its buffers as it comes to
// need them, and if it cannot, it tries again for ever. So room is claimed beforehand.
#pragma once

#include <cstdint>
#include <istream>
#include <utility>

#include "fabric/providers/ucx/context.h"
#include "farblock/result.h"

namespace farblock::fabric::ucx {

/// How often UCX registers each range with each device, and so how often the kernel counts it:
/// twice where it uses PCIe relaxed ordering, since it keeps a strictly ordered key as well.
/// `relaxed_ordering` is the user's setting, or null; `cpuinfo` has the text of /proc/cpuinfo.
unsigned registrations_per_range(const char* relaxed_ordering, std::istream& cpuinfo);

/// A share of the process's limit, until it is destroyed. Thread: any.
class PinClaim {
 public:
  /// Of `size_bytes` for each registration with each RDMA port of `context`, which may have none.
  /// Errors: kNoResources, with the limit and the remedy.
  static Result<PinClaim> take(const Context& context, std::uint64_t size_bytes);
  /// For the buffers of one UCP worker.
  static Result<PinClaim> for_worker(const Context& context);

  PinClaim() = default;
  PinClaim(PinClaim&& other) noexcept : size_bytes_(std::exchange(other.size_bytes_, 0)) {}
  PinClaim& operator=(PinClaim&& other) noexcept {
    std::swap(size_bytes_, other.size_bytes_);
    return *this;
  }
  ~PinClaim();

 private:
  std::uint64_t size_bytes_ = 0;
};

}  // namespace farblock::fabric::ucx
