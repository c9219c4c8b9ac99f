#include "fabric/providers/ucx/ucp/memlock_reservation.h"

#include <strings.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <fstream>
#include <string>

#include "fabric/providers/host.h"
#include "os/error.h"
#include "os/text/units.h"

namespace farblock::fabric::ucx {
namespace {

// By default a worker's RC transport pins 48 MiB, and its UD transport has queues of the same size.
constexpr std::uint64_t kWorkerPinBytes = 96 * kMiB;

std::atomic<std::uint64_t> reserved_bytes{0};

// The kernel is asked, because CAP_IPC_LOCK lifts the limit only outside a user namespace. A
// mapping with no rights gets no pages.
bool may_lock(std::uint64_t size_bytes) {
  void* const probe =
      mmap(nullptr, size_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_LOCKED, -1, 0);
  if (probe == MAP_FAILED) return false;
  munmap(probe, size_bytes);
  return true;
}

// UCX's choice (ucs_cpu_prefer_relaxed_order): AMD's Zen servers and, in 1.13, Fujitsu's A64FX. Its
// list of models grows with each version, so every Zen processor counts here.
bool prefers_relaxed_ordering(std::istream& cpuinfo) {
  constexpr long kFirstZenFamily = 0x17;
  bool amd = false;
  for (std::string line; std::getline(cpuinfo, line) && !line.empty();) {
    if (line.starts_with("CPU implementer")) return line.ends_with("0x46");
    if (line.starts_with("vendor_id")) amd = line.ends_with("AuthenticAMD");
    if (line.starts_with("cpu family")) {
      return amd && std::strtol(&line[line.find(':') + 1], nullptr, 10) >= kFirstZenFamily;
    }
  }
  return false;
}

unsigned registrations_here() {
  const char* setting = std::getenv("UCX_IB_PCI_RELAXED_ORDERING");
  std::ifstream cpuinfo("/proc/cpuinfo");
  return registrations_per_range(
      setting != nullptr ? setting : std::getenv("UCX_PCI_RELAXED_ORDERING"), cpuinfo);
}

}  // namespace

unsigned registrations_per_range(const char* relaxed_ordering, std::istream& cpuinfo) {
  if (relaxed_ordering == nullptr || strcasecmp(relaxed_ordering, "auto") == 0) {
    return prefers_relaxed_ordering(cpuinfo) ? 2 : 1;
  }
  for (const char* off : {"off", "no", "n", "0"}) {
    if (strcasecmp(relaxed_ordering, off) == 0) return 1;
  }
  return 2;
}

Result<MemlockReservation> MemlockReservation::take(const Context& context,
                                                    std::uint64_t size_bytes) {
  MemlockReservation reservation;
  const std::uint64_t limit = memlock_limit_bytes();
  if (context.count_rdma_ports() == 0 || limit == RLIM_INFINITY) return reservation;
  reservation.size_bytes_ = size_bytes * context.count_rdma_ports() * registrations_here();
  const std::uint64_t needed_bytes = reserved_bytes += reservation.size_bytes_;
  if (reservation.size_bytes_ == 0 || needed_bytes <= limit || may_lock(needed_bytes)) {
    return reservation;
  }
  return fail(
      Errc::kNoResources,
      "the locked-memory limit is {}, and with RDMA UCX needs at least {}; raise it with "
      "`ulimit -l`, or LimitMEMLOCK= in the systemd unit, or do without RDMA by UCX_TLS=tcp",
      format_size(limit), format_size(needed_bytes));
}

Result<MemlockReservation> MemlockReservation::for_worker(const Context& context) {
  return take(context, kWorkerPinBytes);
}

MemlockReservation::~MemlockReservation() { reserved_bytes -= size_bytes_; }

}  // namespace farblock::fabric::ucx
