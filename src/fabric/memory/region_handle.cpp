#include "fabric/memory/region_handle.h"

#include <deque>
#include <mutex>

#include "os/process/fork.h"

namespace farblock::fabric::detail {
namespace {

// A handle is reused only after this many others (under 1 MiB). Even then a stale slice passes only
// if the handle's new region has the same address.
constexpr std::size_t kUnusedHandles = 16384;

struct HandlePool {
  std::mutex mutex;
  std::deque<RegionHandle> all;
  std::deque<RegionHandle*> unused;  // Oldest first.
};

}  // namespace

RegionHandle& RegionHandle::acquire() {
  auto& pool = os::per_process<HandlePool>();
  const std::lock_guard lock(pool.mutex);
  if (pool.unused.size() <= kUnusedHandles) return pool.all.emplace_back();
  RegionHandle& handle = *pool.unused.front();
  pool.unused.pop_front();
  return handle;
}

void RegionHandle::release(RegionHandle& handle) {
  handle.domain = nullptr;
  handle.dropped = true;
  auto& pool = os::per_process<HandlePool>();
  const std::lock_guard lock(pool.mutex);
  pool.unused.push_back(&handle);
}

RegionHandle& RegionHandle::none() {
  // Never destroyed: workers on other threads may outlive main().
  static auto* const handle = new RegionHandle;
  return *handle;
}

}  // namespace farblock::fabric::detail
