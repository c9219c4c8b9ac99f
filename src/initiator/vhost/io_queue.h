// A Queue on a vhost-user-blk server: the driver's side of one virtqueue.
#pragma once

#include <memory>
#include <string>

#include "initiator/recovery/request_table.h"
#include "initiator/vhost/shared_memory.h"
#include "virtio/ring/driver_ring.h"

namespace farblock::initiator::vhost {

/// It takes the time from its Session. Only open(), read_serial() and the destructor block.
class IoQueue final : public QueueBackend {
 public:
  static Result<std::unique_ptr<IoQueue>> open(std::shared_ptr<Session> session,
                                               std::uint32_t depth, std::uint32_t block_size_bytes);
  ~IoQueue() override;

  Errc start(const IoRequest& request) override;
  void submit() override;
  std::size_t poll(std::span<IoCompletion> out) override;
  [[nodiscard]] int fd() const override { return shared_->call.fd(); }
  bool arm() override;
  std::size_t fail_inherited(std::span<IoCompletion> out) override {
    return requests_.fail_inherited(out);
  }

  /// Returns "" if the device has no serial number. No other request may be in flight.
  Result<std::string> read_serial();

 private:
  struct DataSegment {
    const SharedMemory* memory;
    std::uint64_t offset_bytes;
    std::uint32_t size_bytes;
  };
  /// A request may take several steps, each one virtio request. Any step can be replayed.
  struct Slot : RequestSlot {
    std::uint16_t id = 0;  // The index of the slot, of its frame and of its descriptor.
    std::uint16_t segment_count = 0;
    RequestFrame* frame = nullptr;
    DataSegment* segments = nullptr;
    std::uint64_t offset_bytes = 0;  // The range that is still to be done.
    std::uint64_t left_bytes = 0;
    virtio::blk::Type type{};  // Of the present step.
    bool unmap = false;
    bool force_unit_access = false;

    [[nodiscard]] std::span<DataSegment> data() const { return {segments, segment_count}; }
  };

  IoQueue(std::shared_ptr<Session> session, std::shared_ptr<SharedRing> shared,
          std::uint32_t block_size_bytes);

  [[nodiscard]] std::uint64_t address_of(const void* in_frame) const;
  [[nodiscard]] std::uint64_t step_bytes(const Slot& slot) const;
  [[nodiscard]] Errc check(const IoRequest& request) const;
  void begin_flush(Slot& slot);
  bool try_send(Slot& slot);
  void send(Slot& slot);
  std::uint16_t describe_data(const Slot& slot);
  void describe_chain(const Slot& slot, virtio::blk::Type type, std::uint16_t data_descriptors);
  void take_used();
  void end_step(Slot& slot, Errc status);
  IoCompletion wait_for_one();

  void sync_session_state();
  void fail_expired();
  bool abandon(Slot& slot);

  std::shared_ptr<Session> session_;
  std::shared_ptr<SharedRing> shared_;
  virtio::DriverRing ring_;
  std::uint32_t block_size_bytes_;
  std::uint64_t change_count_ = 0;
  bool may_send_ = false;
  bool armed_ = true;
  CacheEpoch epoch_{};
  RequestTable<Slot> requests_;
  std::unique_ptr<DataSegment[]> segments_;  // kMaxSegments for each slot, touched only when used.
};

}  // namespace farblock::initiator::vhost
