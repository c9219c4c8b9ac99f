// A Queue on a vhost-user-blk server: one virtqueue, and the memory that its requests name.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "initiator/backend.h"
#include "initiator/vhost_link.h"
#include "os/mapping.h"
#include "virtio/driver_ring.h"

namespace farblock::initiator {

class VhostMemory final : public Memory {
 public:
  static Result<std::shared_ptr<VhostMemory>> allocate(std::shared_ptr<VhostLink> link,
                                                       std::size_t size_bytes);
  static Result<std::shared_ptr<VhostMemory>> borrow(std::shared_ptr<VhostLink> link,
                                                     std::span<std::byte> memory, int fd,
                                                     std::uint64_t fd_offset_bytes);
  ~VhostMemory() override { unshare(); }

  Result<> release() override {
    unshare();
    return {};
  }
  [[nodiscard]] std::uint64_t address() const { return address_; }
  [[nodiscard]] bool borrowed() const { return !fd_; }

 private:
  void unshare();

  std::shared_ptr<VhostLink> link_;
  os::Fd fd_;
  os::Mapping mapping_;
  std::uint64_t address_ = 0;
};

class VhostQueue final : public QueueBackend {
 public:
  static constexpr std::uint32_t kMaxSegments = 126;

  static Result<std::unique_ptr<VhostQueue>> open(std::shared_ptr<VhostLink> link,
                                                  std::uint32_t depth,
                                                  std::uint32_t block_size_bytes);
  ~VhostQueue() override;

  Errc start(const IoRequest& request) override;
  void submit() override;
  std::size_t poll(std::span<IoCompletion> out) override;
  [[nodiscard]] int fd() const override { return call_.fd(); }
  bool arm() override;

  /// Blocks. Empty if the device has none. Not while other requests are under way.
  Result<std::string> read_serial();

 private:
  struct Frame;
  /// One request, which may take the device several steps.
  struct Slot {
    std::uint64_t tag = 0;
    std::uint64_t offset_bytes = 0;  // With the next: what is left of a discard or write-zeroes.
    std::uint64_t left_bytes = 0;
    virtio::blk::Type type{};
    Errc status = Errc::kOk;
    bool unmap = false;
    bool flush_after = false;
    bool borrows = false;
    bool at_device = false;
  };

  VhostQueue(std::shared_ptr<VhostLink> link, os::Mapping memory, const virtio::Ring& ring,
             std::uint32_t depth, std::uint32_t block_size_bytes, os::EventFd kick,
             os::EventFd call);

  [[nodiscard]] Frame& frame(std::uint16_t id) const;
  [[nodiscard]] std::uint64_t address_of(const void* in_frame) const;
  [[nodiscard]] Errc verdict(const IoRequest& request) const;
  void send_transfer(std::uint16_t id, const IoRequest& request);
  void send_next_step(std::uint16_t id);
  void send(std::uint16_t id, virtio::blk::Type type, std::uint64_t offset_bytes,
            std::uint16_t data_descriptors);
  void take_answers();
  void finish(std::uint16_t id, Errc status);
  [[nodiscard]] bool must_fail(const Slot& slot) const;
  IoCompletion wait_for_one();

  std::shared_ptr<VhostLink> link_;
  os::Mapping memory_;  // The frames, and then the ring.
  virtio::DriverRing ring_;
  std::uint32_t block_size_bytes_;
  os::EventFd kick_;
  os::EventFd call_;
  std::optional<virtio::FrontEnd::StartedRing> started_;
  bool armed_ = true;
  std::vector<Slot> slots_;
  std::vector<std::uint16_t> free_;
  std::vector<std::uint16_t> finished_;
};

}  // namespace farblock::initiator
