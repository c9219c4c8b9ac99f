// The memory that a front end shares: the guest's regions, the dirty log and the in-flight region.
#pragma once

#include <sys/types.h>

#include <functional>
#include <memory>
#include <vector>

#include "virtio/vhost_user/device.h"
#include "virtio/vhost_user/messages.h"

namespace farblock::virtio {

/// Owns the mappings, and tells the device about each change. Thread: the back end's.
class MemoryTable {
 public:
  /// `halt_rings` is called before a region is unmapped. The caller restarts the rings afterwards.
  MemoryTable(Device& device, std::function<void()> halt_rings)
      : device_(device), halt_rings_(std::move(halt_rings)) {}

  [[nodiscard]] const GuestMemory& guest() const { return guest_; }
  [[nodiscard]] bool has_regions() const { return !files_.empty(); }
  /// Both are null until the front end sends one.
  [[nodiscard]] const std::shared_ptr<const DirtyLog>& dirty_log() const { return dirty_log_; }
  [[nodiscard]] const InFlightRegion* in_flight() const { return in_flight_.get(); }
  /// Errors: kProtocol if a page of any shared memory was found missing.
  [[nodiscard]] Result<> check() const;
  /// Whether the peer of `socket` has mapped a shared file privately at `user_address`, so that
  /// its writes never reach the file. False if /proc does not tell.
  [[nodiscard]] bool is_mapped_privately(int socket, std::uint64_t user_address) const;

  Result<> map(const vhost::Region& region, int fd);
  [[nodiscard]] Result<std::uint32_t> slot_of(vhost::Region region) const;
  Result<> unmap(std::uint32_t slot);
  /// Replaces all regions. Unchanged ones keep their registration, and cause no halt.
  Result<> replace(std::span<const vhost::Region> regions, std::span<const os::Fd> fds);

  Result<> set_dirty_log(const vhost::SharedArea& area, const vhost::Message& message);
  void mark_all_dirty() const;
  Result<> set_in_flight(const vhost::InFlightArea& area, const vhost::Message& message);
  void drop_in_flight();

 private:
  struct SharedFile {
    vhost::Region region;
    dev_t device;
    ino_t inode;
    std::uint32_t slot;
  };

  Device& device_;
  std::function<void()> halt_rings_;
  GuestMemory guest_;
  std::vector<SharedFile> files_;
  std::shared_ptr<const DirtyLog> dirty_log_;
  std::shared_ptr<InFlightRegion> in_flight_;
};

}  // namespace farblock::virtio
