#include "net/rdma/device/memory.h"

#include <cinttypes>
#include <cstdio>
#include <fstream>

#include "net/host.h"
#include "os/bytes.h"
#include "os/error.h"
#include "os/text/units.h"

namespace farblock::net::rdma {
namespace {

std::uint64_t pinned_bytes() {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    std::uint64_t kibibytes = 0;
    if (std::sscanf(line.c_str(), "VmPin: %" SCNu64, &kibibytes) == 1) return kibibytes * kKiB;
  }
  return 0;
}

}  // namespace

Result<ProtectionDomain> ProtectionDomain::open_single(Device& device, std::size_t index) {
  Owned<ibv_pd> handle(ibv_alloc_pd(device.context()));
  if (!handle) return fail_errno("cannot create a protection domain on {}", device.name());
  return ProtectionDomain{&device, std::move(handle), index};
}

Result<ProtectionDomain> ProtectionDomain::open(Device& device, std::size_t index) {
  Result<ProtectionDomain> pd = open_single(device, index);
  if (!pd || device.obeys_access_flags()) return pd;
  Result<ProtectionDomain> empty = open_single(device, index);
  FARBLOCK_TRY(empty);
  pd->isolated = std::make_unique<ProtectionDomain>(std::move(*empty));
  return pd;
}

Error pinning_error(std::string_view action, const Device& device, std::size_t size_bytes,
                    int number) {
  const std::uint64_t limit = memlock_limit_bytes();
  const std::uint64_t needed_bytes = pinned_bytes() + round_up(size_bytes, os::page_bytes());
  if ((number == ENOMEM || number == EPERM) && needed_bytes + os::page_bytes() > limit) {
    return make_error(Errc::kNoResources,
                      "cannot {} with {}: the locked-memory limit is {}, and at least {} is "
                      "needed; raise it with `ulimit -l`, or LimitMEMLOCK= in the systemd unit",
                      action, device.name(), format_size(limit), format_size(needed_bytes));
  }
  const Error cause = errno_error(number);
  return make_error(cause.code, "cannot {} with {}: {}", action, device.name(), cause.message);
}

Result<> check_region_size(const Device& device, std::size_t size_bytes) {
  if (size_bytes > device.limits().max_mr_size) {
    return fail(Errc::kNoResources, "cannot register {} with {}, which takes at most {} at once",
                format_size(size_bytes), device.name(), format_size(device.limits().max_mr_size));
  }
  return {};
}

Result<Owned<ibv_mr>> pin(const ProtectionDomain& pd, std::span<std::byte> memory,
                          unsigned access) {
  FARBLOCK_TRY(check_region_size(*pd.device, memory.size()));
  Owned<ibv_mr> region(ibv_reg_mr(pd.handle.get(), memory.data(), memory.size(), access));
  if (region) return region;
  const int number = errno;
  return fail(pinning_error(fmt::format("register {}", format_size(memory.size())), *pd.device,
                            memory.size(), number));
}

Result<PinnedBuffer> PinnedBuffer::create(const ProtectionDomain& pd, std::size_t size_bytes,
                                          int access) {
  PinnedBuffer buffer;
  FARBLOCK_TRY(assign(buffer.memory_, os::Mapping::anonymous(size_bytes)));
  buffer.region_.reset(ibv_reg_mr(pd.handle.get(), buffer.data(), size_bytes, access));
  if (!buffer.region_) {
    const int number = errno;
    return fail(pinning_error(fmt::format("register {} of buffers", format_size(size_bytes)),
                              *pd.device, size_bytes, number));
  }
  return buffer;
}

}  // namespace farblock::net::rdma
