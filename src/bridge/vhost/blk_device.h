// A virtio block device that a volume serves: its features, its claim, and the relays of its rings.
#pragma once

#include <bitset>
#include <memory>
#include <optional>
#include <vector>

#include "bridge/io_forwarder.h"
#include "bridge/vhost/guest_history.h"
#include "bridge/write_cache.h"
#include "virtio/vhost_user/back_end.h"

namespace farblock::bridge {

/// A front end that keeps an in-flight region, and takes flushes or can migrate, is a running
/// system, and gets the writer's claim when its device starts. Any other gets it at its first
/// write, so that one which only reads needs none. The claim is kept until the front end leaves.
/// Without it, reads are served and writes fail. Thread: the disk's.
class BlkDevice final : public virtio::Device {
 public:
  BlkDevice(std::unique_ptr<Backing> backing, const std::vector<Worker*>& workers);

  [[nodiscard]] std::uint64_t offered_features() const override;
  void set_features(std::uint64_t features) override;
  void set_protocol_features(std::uint64_t features) override;
  std::vector<std::byte> config() override;
  Result<> write_config(std::uint32_t offset_bytes, Bytes bytes, bool migration) override;
  void set_in_flight(std::shared_ptr<virtio::InFlightRegion> region) override;
  Result<> add_memory(const virtio::GuestRegion& region, int fd,
                      std::uint64_t fd_offset_bytes) override;
  Result<> remove_memory(std::uint32_t slot) override { return backing_->remove_memory(slot); }
  void expect_ring(std::uint32_t index, const virtio::Ring& ring,
                   std::uint64_t guest_address) override;
  Result<> start_ring(virtio::RingSetup setup) override;
  Result<> relink_ring(std::uint32_t index, virtio::RingLinks links) override;
  std::uint16_t halt_ring(std::uint32_t index) override;
  void suspend() override;

  /// Follows the claim, and what the relays have seen. It waits for no target for long. Call it
  /// when the backing has news, twice a second, and after look_again_after().
  void advance();
  [[nodiscard]] Duration look_again_after() const { return backing_->look_again_after(); }
  /// Whether the volume's size has changed since this was last asked.
  bool take_resize();
  /// Must come before the destructor. Halts the rings, suspends, and logs what each worker did.
  Result<> finish();
  [[nodiscard]] const LogCallback& log_sink() const { return backing_->plan().options.log; }

 private:
  /// What outlives the process, in the in-flight region. A release may only append to it, and
  /// finds zeros in what its predecessor did not know.
  struct Kept {
    initiator::ResumeState resume;
    std::uint64_t identity;
    std::uint64_t told_size_bytes;  // What the front end has last read.
    WriteCache::Mode cache;
    std::uint8_t paused;  // The front end has stopped its rings, and has not written since.
    std::uint64_t name_id;
    GuestHistory::Kept history;
  };
  enum class ClaimStep : std::uint8_t { kNone, kDraining, kAsking };
  /// This disk's part of one worker.
  struct Lane {
    Worker* worker;
    std::unique_ptr<Relay> relay;
    os::PollCounts polls_before;
    std::uint64_t operations = 0;
    fabric::Counters counters;
  };

  using Access = initiator::AttachOptions::Access;

  [[nodiscard]] bool is_running_system() const;
  [[nodiscard]] initiator::AttachOptions attach_options_for(Access access) const;
  [[nodiscard]] bool negotiated(std::uint64_t feature) const { return (features_ & feature) != 0; }
  Lane& lane_of(std::uint32_t ring) { return lanes_[ring % usable_lanes_]; }
  void start();
  Result<> stop(Access afterwards);
  Result<> open_relay(Lane& lane);
  Result<> give_bounce_buffer(Worker* worker, Relay& relay);
  static void close_relay(Lane& lane);
  void note_ring(const virtio::RingSetup& setup);
  void drain_for_claim(Access access);
  void advance_claim();
  void begin_claim(Access access);
  void keep() const;
  void spread_rules();
  /// Whether `test` holds for any relay; it runs on the relay's worker.
  template <typename Test>
  bool any_relay(const Test& test);
  void await_news();
  void report(const Lane& lane) const;

  // These outlive the session, which writes to them.
  std::shared_ptr<virtio::InFlightRegion> in_flight_;
  Kept own_kept_{};  // For a front end that keeps no region.
  Kept* kept_ = &own_kept_;
  std::unique_ptr<Backing> backing_;
  std::vector<Lane> lanes_;
  std::size_t usable_lanes_;
  std::vector<std::uint32_t> running_;
  std::uint64_t features_ = 0;
  WriteCache cache_;
  std::uint64_t announced_size_bytes_;
  std::uint64_t told_size_bytes_;
  bool config_was_read_ = false;
  // The rings whose past is this device's or its predecessor's.
  std::bitset<virtio::vhost::kMaxRings> own_rings_;
  GuestHistory history_;
  bool can_migrate_ = false;
  bool has_run_ = false;    // A ring has, in this process.
  bool was_reset_ = false;  // Since a ring last ran.
  // The disk's count of reads, as long as it shows that this guest has read nothing.
  std::optional<std::uint64_t> reads_before_;
  Access asked_for_ = Access::kRead;
  std::uint64_t asked_at_ = 0;  // The rings' position in that claim.
  ClaimStep claim_step_ = ClaimStep::kNone;
  std::string claim_refusal_;  // As last logged.
  Rules rules_;
  bool started_ = false;
};

}  // namespace farblock::bridge
