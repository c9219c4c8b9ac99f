// Feeding the bridge's own GuestHistory and names.
#include "simulation/guest.h"

#include "bridge/names.h"

namespace farblock::simulation {
namespace {

constexpr Duration kWaitForSource = 10s;

// Neighbours differ only in their boot, or only in their socket's folder.
std::string name_on(std::uint64_t host) {
  const bridge::SocketOrigin origin{.machine_id = "cloned",
                                    .boot_id = std::to_string(host / 2),
                                    .folder_inode = host % 2,
                                    .path = "/run/disk.sock"};
  return fmt::format("bridge-{:x}", bridge::name_id(origin));
}

}  // namespace

Guest::Guest(Application& running, std::uint64_t host, std::uint64_t ring_address)
    : application(running), name(name_on(host)), ring_address_(ring_address) {
  history.store_in(kept_, true);
}

Guest::Guest(Application& running, std::uint64_t host, const Guest& source)
    : Guest(running, host, source.ring_address_) {
  position_ = source.position_;
  is_foreign_ = position_ != 0;
  paused = true;
  // One that has had no answer yet knows nothing of the disk, and arrives as a new guest.
  if (!is_foreign_) application.tenure = 0;
}

void Guest::start_ring() {
  alignas(2) std::array<std::byte, virtio::Ring::used_bytes(1)> used{};
  const virtio::Ring ring{.used = used.data(), .size = 1};
  ring.used_index().store(position_);
  started_at_ = position_;
  history.note_start(0, ring, ring_address_, std::exchange(is_foreign_, false));
}

initiator::AttachOptions Guest::attach_options(initiator::AttachOptions::Access access) const {
  initiator::AttachOptions options = history.attach_options(access);
  options.marks_reads = access == initiator::AttachOptions::Access::kWrite;
  if (options.marks_reads && history.has_migrated()) options.migrated = kWaitForSource;
  return options;
}

// A real ring's index has 65,536 values. A run is short, so guests are given ranges of their own,
// or clones would meet at one position far more often than real ones do.
void Guest::note_request_ended() {
  constexpr std::uint16_t kRange = 512;
  if (position_ == 0 || application.is_restored) {
    position_ = static_cast<std::uint16_t>(application.number * kRange);
    application.is_restored = false;
  }
  ++position_;
}

}  // namespace farblock::simulation
