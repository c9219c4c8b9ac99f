// Tells the operator how NVMe hosts reach each volume, whenever that changes.
#pragma once

#include <mutex>
#include <string>

#include "service/status.h"
#include "target/target.h"

namespace farblock::service {

/// Stands in for the target wherever volumes and access are changed, so that it also sees a volume
/// that opens late. Thread: any.
class NvmeAnnouncer final : public target::VolumeHost {
 public:
  /// Logs the `nvme connect` commands of the volumes that are served already.
  NvmeAnnouncer(target::Target& target, bool has_keys, LogCallback sink);

  Result<> add_volume(target::NamedVolume volume) override;
  Result<> remove_volume(const std::string& name, Duration timeout) override;
  void set_limits(const std::string& name, block::Limits limits) override {
    target_.set_limits(name, limits);
  }
  [[nodiscard]] target::Status status() override { return target_.status(); }
  Result<> set_access(const target::AccessConfig& access);

  /// With the NQNs of the pool's volumes that are in `status`. Those are not logged.
  [[nodiscard]] NvmeStatus nvme_status(const target::Status& status = {}) const;

 private:
  // Once the constructor has returned, these two need the mutex.
  void note_added(const std::string& volume, std::uint32_t block_size_bytes);
  void announce_if_changed(const std::string& volume);

  target::Target& target_;
  LogCallback sink_;
  mutable std::mutex mutex_;
  NvmeStatus status_;
};

}  // namespace farblock::service
