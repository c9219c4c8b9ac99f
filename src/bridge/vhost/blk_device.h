// The virtio block device that one client sees: its features, its configuration and its rings.
#pragma once

#include <bitset>
#include <memory>
#include <optional>
#include <vector>

#include "bridge/claim_controller.h"
#include "bridge/vhost/guest_history.h"
#include "bridge/vhost/ring_poller.h"
#include "bridge/vhost/write_cache.h"
#include "virtio/vhost_user/device.h"
#include "virtio/vhost_user/messages.h"

namespace farblock::bridge::vhost {

/// A front end that keeps an in-flight region, and takes flushes or can migrate, is a running
/// system: it gets the claim when its device starts. Any other gets it at its first write, so that
/// one which only reads needs none. It keeps the claim until it leaves. Thread: the disk's.
class BlkDevice final : public virtio::Device {
 public:
  /// Rings are assigned to `workers` in turn.
  BlkDevice(std::unique_ptr<DiskAttachment> attachment, const std::vector<Worker*>& workers);

  [[nodiscard]] std::uint64_t offered_features() const override;
  void set_features(std::uint64_t features) override;
  void set_protocol_features(std::uint64_t features) override;
  std::vector<std::byte> config() override;
  Result<> write_config(std::uint32_t offset_bytes, Bytes bytes, bool migration) override;
  void set_in_flight(std::shared_ptr<virtio::InFlightRegion> region) override;
  Result<> add_memory(const virtio::GuestRegion& region, int fd,
                      std::uint64_t fd_offset_bytes) override;
  Result<> remove_memory(std::uint32_t slot) override { return attachment_->remove_memory(slot); }
  void expect_ring(std::uint32_t index, const virtio::Ring& ring,
                   std::uint64_t guest_address) override;
  Result<> start_ring(virtio::RingSetup setup) override;
  Result<> update_ring(std::uint32_t index, virtio::RingResources resources) override;
  std::uint16_t halt_ring(std::uint32_t index) override;
  void suspend() override;

  /// Advances the claim, and reacts to what the workers have seen. It never blocks for long. Call
  /// it when the attachment's event_fd() is readable, and after next_timeout().
  void advance();
  [[nodiscard]] Duration next_timeout() const;
  /// Returns whether the volume's size has changed since the last call.
  bool take_resize();
  /// Halts the rings, flushes, and logs what each worker did. Call it before the destructor.
  Result<> finish();

 private:
  /// Lies in the in-flight region, and so outlives the process. A release may only append fields,
  /// and finds zeros in those that its predecessor did not know.
  struct PersistentState {
    initiator::ResumeState resume;
    std::uint64_t identity;
    std::uint64_t told_size_bytes;  // The size that the front end has last read.
    WriteCache::Mode cache;
    std::uint8_t paused;  // The front end has stopped its rings, and has not written since.
    std::uint64_t name_id;
    GuestHistory::PersistentState history;
  };
  struct WorkerBinding {
    Worker* worker;
    std::unique_ptr<RingPoller> poller;
    os::PollCounts polls_before;
    std::uint64_t operations = 0;
    fabric::Counters counters;
  };

  using Access = ClaimController::Access;

  [[nodiscard]] bool is_running_system() const;
  [[nodiscard]] initiator::AttachOptions attach_options_for(Access access) const;
  [[nodiscard]] bool negotiated(std::uint64_t feature) const { return (features_ & feature) != 0; }
  WorkerBinding& binding_of(std::uint32_t ring) { return bindings_[ring % usable_workers_]; }
  ClaimController::Request make_claim_request(Access access);
  void update_history(bool has_claim);
  void start();
  Result<> stop(Access afterwards);
  Result<> open_poller(WorkerBinding& binding);
  void persist() const;
  void publish_policy();

  // These three outlive the session, which writes to the resume state.
  std::shared_ptr<virtio::InFlightRegion> in_flight_;
  PersistentState own_state_{};  // Used if the front end keeps no region.
  PersistentState* state_ = &own_state_;
  std::unique_ptr<DiskAttachment> attachment_;
  std::vector<WorkerBinding> bindings_;
  std::size_t usable_workers_;
  ForwarderGroup forwarders_;
  ClaimController claim_;
  std::vector<std::uint32_t> running_;
  std::uint64_t features_ = 0;
  WriteCache cache_;
  std::uint64_t announced_size_bytes_;
  std::uint64_t told_size_bytes_;
  bool config_was_read_ = false;
  // The rings that only this device, or the bridge that it has replaced, has served.
  std::bitset<virtio::vhost::kMaxRings> own_rings_;
  GuestHistory history_;
  bool can_migrate_ = false;
  bool has_run_ = false;    // A ring has run in this process.
  bool was_reset_ = false;  // The device was reset since a ring last ran.
  // While the disk's count of reads equals this, the guest is known to have read nothing.
  std::optional<std::uint64_t> reads_before_;
  bool started_ = false;
};

}  // namespace farblock::bridge::vhost
