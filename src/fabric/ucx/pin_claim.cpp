// Adds up the claims, and compares them with the limit.
#include "fabric/ucx/pin_claim.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include <atomic>

#include "fabric/ucx/context.h"
#include "os/error.h"
#include "os/units.h"

namespace farblock::fabric::ucx {
namespace {

// By default a worker's RC transport pins 48 MiB, and its UD transport has queues of the same size.
constexpr std::uint64_t kWorkerPinBytes = 96 * kMiB;

std::atomic<std::uint64_t> claimed_bytes{0};

// The kernel is asked, because CAP_IPC_LOCK lifts the limit only outside a user namespace. A
// mapping with no rights gets no pages.
bool may_lock(std::uint64_t size_bytes) {
  void* const probe =
      mmap(nullptr, size_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_LOCKED, -1, 0);
  if (probe == MAP_FAILED) return false;
  munmap(probe, size_bytes);
  return true;
}

}  // namespace

Result<PinClaim> PinClaim::take(ucp_context_h context, std::uint64_t size_bytes) {
  PinClaim claim;
  rlimit limit{};
  if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return claim;
  claim.size_bytes_ = size_bytes * count_rdma_ports(context);
  const std::uint64_t needed_bytes = claimed_bytes += claim.size_bytes_;
  if (claim.size_bytes_ == 0 || needed_bytes <= limit.rlim_cur || may_lock(needed_bytes)) {
    return claim;
  }
  return fail(
      Errc::kNoResources,
      "the locked-memory limit is {}, and with RDMA UCX needs at least {}; raise it with "
      "`ulimit -l`, or LimitMEMLOCK= in the systemd unit, or do without RDMA by UCX_TLS=tcp",
      format_size(limit.rlim_cur), format_size(needed_bytes));
}

Result<PinClaim> PinClaim::for_worker(ucp_context_h context) {
  return take(context, kWorkerPinBytes);
}

PinClaim::~PinClaim() { claimed_bytes -= size_bytes_; }

}  // namespace farblock::fabric::ucx
