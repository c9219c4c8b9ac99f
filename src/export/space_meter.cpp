#include "export/space_meter.h"

#include <future>

#include "os/thread/thread.h"

namespace farblock::exports {
namespace {

constexpr Duration kWaitForSpace = std::chrono::milliseconds(250);
// A cluster is asked again only after this many times as long as it took to answer.
constexpr int kRestFactor = 20;
constexpr Duration kLongestRest = std::chrono::seconds(10);

}  // namespace

void SpaceMeter::stop() {
  const std::lock_guard lock(measuring_);
  volume_ = nullptr;
}

void SpaceMeter::measure() {
  const std::unique_lock lock(measuring_, std::try_to_lock);
  const TimePoint start = os::now();
  if (!lock || volume_ == nullptr || start < next_at_) return;
  used_bytes_ = volume_->used_bytes().value_or(kUnknown);
  free_bytes_ = volume_->free_bytes().value_or(kUnknown);
  if (volume_->cluster_lock() == nullptr) return;
  const Duration took = os::now() - start;
  next_at_ = start + took + std::min(took * kRestFactor, kLongestRest);
}

void measure_space(SpaceMeters meters) {
  if (meters.empty()) return;
  std::promise<void> measured;
  const std::future<void> done = measured.get_future();
  const Result<> started =
      os::run_in_background([all = std::move(meters), promise = std::move(measured)]() mutable {
        for (const auto& meter : all) meter->measure();
        promise.set_value();
      });
  if (started) done.wait_for(kWaitForSpace);
}

}  // namespace farblock::exports
