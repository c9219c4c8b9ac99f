#include "export/exported_volume.h"

#include <algorithm>

#include "export/stall/volume_watch.h"
#include "os/error.h"

namespace farblock::exports {
namespace {

std::uint64_t next_volume_id() {
  static std::atomic<std::uint64_t> last{0};
  return ++last;
}

}  // namespace

ExportedVolume::ExportedVolume(Setup setup, std::shared_ptr<StateFile> file)
    : id(next_volume_id()),
      name(std::move(setup.name)),
      volume(std::move(setup.volume)),
      state_file(std::move(file)),
      first_state(std::move(setup.first_state)),
      state_folder(std::move(setup.state_folder)),
      watch(std::make_shared<VolumeWatch>(name)),
      register_memory_(std::move(setup.register_memory)),
      stats_(setup.workers) {
  limiter.set(setup.limits);
}

Result<std::shared_ptr<ExportedVolume>> ExportedVolume::create(Setup setup) {
  const volume::Info& info = setup.volume->info();
  std::shared_ptr<StateFile> file;
  if (!setup.state_folder.empty() && !info.is_ram && !info.read_only &&
      setup.volume->cluster_lock() == nullptr) {
    file = std::make_shared<StateFile>(state_path(setup.state_folder, info.identity));
    FARBLOCK_TRY(assign(setup.first_state, file->load()));
    // If this fails, so does the table's save, which says why and is tried again.
    setup.volume->watch_syncs(
        [file, before = setup.first_state.failed_syncs](std::uint64_t failed) {
          static_cast<void>(file->note_failed_syncs(before + failed));
        });
    file->reserve();
  }
  auto exported = std::make_shared<ExportedVolume>(std::move(setup), std::move(file));
  FARBLOCK_TRY(exported->update_size());
  return exported;
}

Result<> ExportedVolume::update_size() {
  const std::lock_guard lock(growing_);
  SizeSnapshot grown{volume->size_bytes()};
  if (!snapshots_.empty() && grown.size_bytes <= snapshots_.back().size_bytes) return {};
  if (const std::span<std::byte> memory = volume->direct_access().memory;
      register_memory_ && !memory.empty()) {
    auto registration = register_memory_(memory, volume.get());
    FARBLOCK_TRY(registration);
    grown = {std::min<std::uint64_t>(grown.size_bytes, memory.size()), std::move(*registration)};
  }
  size_.store(&snapshots_.emplace_back(std::move(grown)), std::memory_order_release);
  return {};
}

block::IoCounts ExportedVolume::counts() const {
  block::IoCounts total;
  for (const block::IoStats& each : stats_) each.add_to(total);
  return total;
}

void ExportedVolume::describe_traffic(VolumeStatus& status) const {
  watch->describe(status, os::now());
  status.limits = limiter.limits();
  status.delayed = limiter.delayed();
}

}  // namespace farblock::exports
