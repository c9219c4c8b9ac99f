#include "export/staging/staging_reserves.h"

#include "os/error.h"

namespace farblock::exports {

Result<> StagingReserves::start(os::Loop& loop) {
  auto timer = os::TimerFd::create();
  FARBLOCK_TRY(timer);
  return loop.watch(*this, timer_.emplace(std::move(*timer)).fd());
}

void StagingReserves::wait(Client& client, std::size_t size_bytes) {
  client.awaited_bytes = size_bytes;
  waiting_.add(client.entry);
  start_timer();
}

void StagingReserves::grant(const std::shared_ptr<StagingQuota>& quota) {
  Result<StagingPool> reserve =
      holders_.size() < kMaxReserves
          ? StagingPool::create(BuddyAllocator::create(BuddyAllocator::kMaxBlockBytes, 1),
                                register_memory_)
          : fail(Errc::kNoResources, "all {} reserves are in use", kMaxReserves);
  if (reserve) {
    holders_.push_back(quota);
    quota->set_reserve(std::move(*reserve));
    return on_granted_();
  }
  if (std::exchange(warned_, true)) return;
  log(log_, LogLevel::kWarning, "requests wait for staging memory that slow sessions hold: {}",
      reserve.error().message);
}

bool StagingReserves::poll() {
  if (!due_ || os::now() < *due_) return false;
  due_.reset();
  std::erase_if(holders_, [](const auto& quota) {
    return quota.use_count() == 1 || quota->free_reserve_after(kTicksUntilIdle);
  });
  waiting_.for_each([this](Client& client) {
    if (std::exchange(client.overdue, true) && client.quota->needs_reserve(client.awaited_bytes)) {
      grant(client.quota);
    }
  });
  if (common_.can_trim()) common_.allocator.trim_after(kTicksUntilIdle);
  if (!waiting_.empty() || !holders_.empty() || common_.can_trim()) {
    start_timer();
  } else {
    timer_->stop();
    warned_ = false;
  }
  return false;
}

}  // namespace farblock::exports
