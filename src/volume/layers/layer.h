// The base of a volume that wraps another.
#pragma once

#include "volume/volume.h"

namespace farblock::volume {

/// Passes every call on to the volume below, except those that give another way to its bytes, so
/// that execute() sees all I/O. A layer that needs a request's result starts a request of its own
/// on lower().
class Layer : public Volume {
 public:
  explicit Layer(std::shared_ptr<Volume> lower) : lower_(std::move(lower)) {}

  [[nodiscard]] const Info& info() const override { return lower_->info(); }
  [[nodiscard]] std::uint64_t size_bytes() const override { return lower_->size_bytes(); }
  Result<> grow(std::uint64_t size_bytes) override { return lower_->grow(size_bytes); }
  [[nodiscard]] ClusterLock* cluster_lock() override { return lower_->cluster_lock(); }
  void keep_pages() override { lower_->keep_pages(); }
  [[nodiscard]] std::uint64_t failed_syncs() const override { return lower_->failed_syncs(); }
  void watch_syncs(const std::function<void(std::uint64_t)>& on_failure) override {
    lower_->watch_syncs(on_failure);
  }
  void set_in_use(bool in_use) override { lower_->set_in_use(in_use); }
  [[nodiscard]] std::optional<Damage> damage() const override { return lower_->damage(); }
  [[nodiscard]] std::uint64_t outside_changes() const override { return lower_->outside_changes(); }
  Result<block::ExtentMap> extents(block::Extent range, std::size_t max_extents) override {
    return lower_->extents(range, max_extents);
  }
  [[nodiscard]] std::optional<std::uint64_t> used_bytes() override { return lower_->used_bytes(); }
  [[nodiscard]] std::optional<std::uint64_t> free_bytes() override { return lower_->free_bytes(); }
  [[nodiscard]] std::string storage_name() const override { return lower_->storage_name(); }
  void execute(Request& request) override {
    request.volume = lower_.get();
    lower_->execute(request);
  }

 protected:
  [[nodiscard]] Volume& lower() const { return *lower_; }

 private:
  const std::shared_ptr<Volume> lower_;
};

}  // namespace farblock::volume
