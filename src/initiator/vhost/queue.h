// A Queue on a vhost-user-blk server: one virtqueue, and the replay and deadlines of its requests.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "initiator/recovery/slot_list.h"
#include "initiator/vhost/memory.h"
#include "virtio/ring/driver_ring.h"

namespace farblock::initiator {

class VhostQueue final : public QueueBackend {
 public:
  static Result<std::unique_ptr<VhostQueue>> open(std::shared_ptr<VhostLink> link,
                                                  std::uint32_t depth,
                                                  std::uint32_t block_size_bytes);
  ~VhostQueue() override;

  Errc start(const IoRequest& request) override;
  void submit() override;
  std::size_t poll(std::span<IoCompletion> out) override;
  [[nodiscard]] int fd() const override { return shared_->call.fd(); }
  bool arm() override;
  std::size_t fail_inherited(std::span<IoCompletion> out) override;

  /// Blocks. Empty if the device has none. Not while other requests are under way.
  Result<std::string> read_serial();

 private:
  enum class State : std::uint8_t { kIdle, kWaiting, kAtDevice };
  struct Piece {
    const VhostMemory* memory;
    std::uint64_t offset_bytes;
    std::uint32_t size_bytes;
  };
  /// One request, which may take the device several steps. Any step can be sent again.
  struct Slot {
    std::uint64_t tag = 0;
    std::uint64_t offset_bytes = 0;  // With the next: what is left of the request.
    std::uint64_t left_bytes = 0;
    TimePoint since;  // The first tick that saw it; zero until then.
    FlushTicket ticket{};
    virtio::blk::Type type{};  // Of the present step.
    std::uint16_t piece_count = 0;
    Errc status = Errc::kOk;
    State state = State::kIdle;
    bool unmap = false;
    bool forced = false;  // A flush follows, for forced unit access.
  };

  VhostQueue(std::shared_ptr<VhostLink> link, std::shared_ptr<VhostRing> shared,
             std::uint32_t block_size_bytes);

  // Requests.
  [[nodiscard]] std::span<Piece> pieces_of(std::uint16_t id) const;
  [[nodiscard]] std::uint64_t address_of(const void* in_frame) const;
  [[nodiscard]] std::uint64_t step_bytes(const Slot& slot) const;
  [[nodiscard]] Errc verdict(const IoRequest& request) const;
  void begin_flush(std::uint16_t id);
  void send(std::uint16_t id);
  std::uint16_t describe_data(std::uint16_t id);
  void describe_chain(std::uint16_t id, virtio::blk::Type type, std::uint16_t data_descriptors);
  void take_answers();
  void end_step(std::uint16_t id, Errc status);
  void finish(std::uint16_t id, Errc status);
  IoCompletion wait_for_one();

  // Outages; in vhost_queue_outage.cpp.
  void catch_up();
  void rewind();
  void fail_hopeless();
  bool take_back(std::uint16_t id);

  std::shared_ptr<VhostLink> link_;
  std::shared_ptr<VhostRing> shared_;
  virtio::DriverRing ring_;
  std::uint32_t block_size_bytes_;
  std::uint64_t news_ = 0;
  bool may_send_ = false;
  bool armed_ = true;
  CacheEpoch epoch_{};
  std::vector<Slot> slots_;
  std::unique_ptr<Piece[]> pieces_;  // kMaxSegments for each slot, touched as far as they are used.
  SlotList<std::uint16_t> free_;
  SlotList<std::uint16_t> finished_;
};

}  // namespace farblock::initiator
