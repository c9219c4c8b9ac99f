// A served volume's size and counts.
#include "target/served.h"

#include <algorithm>

#include "fabric/core/zero_copy_send.h"
#include "os/error.h"
#include "target/share.h"

namespace farblock::target {
namespace {

std::uint64_t next_volume_id() {
  static std::atomic<std::uint64_t> last{0};
  return ++last;
}

}  // namespace

ExportedVolume::ExportedVolume(Setup setup)
    : id(next_volume_id()),
      name(std::move(setup.name)),
      volume(std::move(setup.volume)),
      state_file(std::move(setup.state_file)),
      first_state(std::move(setup.first_state)),
      domains_(std::move(setup.domains)),
      tallies_(setup.workers) {}

Result<std::shared_ptr<ExportedVolume>> ExportedVolume::create(Setup setup) {
  auto served = std::make_shared<ExportedVolume>(std::move(setup));
  if (served->state_file) served->state_file->reserve();
  FARBLOCK_TRY(served->catch_up());
  return served;
}

Result<> ExportedVolume::catch_up() {
  const std::lock_guard lock(growing_);
  Extent grown{volume->size_bytes()};
  if (!extents_.empty() && grown.size_bytes <= extents_.back().size_bytes) return {};
  const std::span<std::byte> memory = volume->memory();
  for (const fabric::Domain& domain : domains_) {
    if (memory.empty()) break;
    if (pins_pages(domain)) volume->keep_pages();
    auto region = domain.register_memory(memory);
    FARBLOCK_TRY(region);
    fabric::allow_zero_copy_send(*region);  // The read is still in flight for its initiator.
    grown.regions.push_back(std::move(*region));
    grown.size_bytes = std::min<std::uint64_t>(grown.size_bytes, memory.size());
  }
  extent_.store(&extents_.emplace_back(std::move(grown)), std::memory_order_release);
  return {};
}

block::IoCounts ExportedVolume::counts() const {
  block::IoCounts total;
  for (const block::IoStats& each : tallies_) each.add_to(total);
  return total;
}

}  // namespace farblock::target
