#include "net/rdma/server/pooled_receives.h"

#include <algorithm>

#include "os/bytes.h"
#include "os/error.h"

namespace farblock::net::rdma {

Result<std::unique_ptr<PooledReceives>> PooledReceives::create(const ProtectionDomain& pd,
                                                               std::uint32_t message_bytes) {
  const std::uint32_t max_buffers = capacity_on(*pd.device, kMaxBuffers);
  if (pd.device->is_iwarp() || max_buffers <= kBaseBuffers) return nullptr;
  return std::make_unique<PooledReceives>(pd, max_buffers, message_bytes);
}

Result<> PooledReceives::join(std::uint32_t receives) {
  ++channels_;
  receives_ += receives;
  Result<> grown = grow();
  if (!grown) leave(receives);
  return grown;
}

Result<> PooledReceives::grow() {
  if (get() == nullptr) FARBLOCK_TRY(open());
  const auto needed = std::min<std::uint32_t>(
      round_up(std::min(receives_, kBaseBuffers + channels_), kGrowthBuffers), capacity());
  if (needed <= pool.size()) return {};
  FARBLOCK_TRY(pool.grow(needed - pool.size()));
  const int error = pool.post(get());
  if (error == 0) return {};
  broken = true;
  return fail(errno_error(error), "cannot post shared receives");
}

void PooledReceives::leave(std::uint32_t receives) {
  receives_ -= receives;
  if (--channels_ == 0) close();
}

}  // namespace farblock::net::rdma
