// Takes virtio-blk requests from a guest's rings, and puts their results back.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "bridge/io_forwarder.h"
#include "os/rate_limiter.h"
#include "virtio/blk/request.h"
#include "virtio/ring/device_ring.h"

namespace farblock::bridge::vhost {

/// Serves all the rings that one disk has on one worker, through one forwarder. It signals the
/// attachment's event_fd() when it finds guest memory damaged, and after any progress while a ring
/// is halting or the forwarder is paused.
/// Thread: the worker's, but it is created and destroyed on the disk's.
class RingPoller final : public IoForwarder::Owner {
 public:
  RingPoller(Worker& worker, const DiskAttachment& attachment, Queue queue,
             std::uint32_t queue_depth);

  /// Joins the worker's loop. Call leave(), once it has no ring, before destroying it.
  Result<> join() { return initiator::join_loop(forwarder_.queue(), loop(), *this); }
  /// Adds its totals to the worker's, and to those given.
  void leave(std::uint64_t& operations, fabric::Counters& counters);
  IoForwarder& forwarder() { return forwarder_; }

  Result<> add_ring(virtio::RingSetup setup);
  Result<> update_ring(std::uint32_t index, virtio::RingResources resources);
  /// Stops taking requests from the ring. Once all have completed, removes the ring and returns its
  /// position. If guest memory is damaged it does so at once, and leaves them in the ring's
  /// journal.
  std::optional<std::uint16_t> halt_ring(std::uint32_t index);

  bool poll() override;
  bool arm() override;
  [[nodiscard]] bool awaits_answer() const override;
  void complete(IoForwarder::Request& request) override;
  void log_failure(const IoForwarder::Request& request, std::string_view why) override;
  /// Once this has returned true, the poller starts and publishes nothing more.
  bool memory_damaged() override { return damaged_ || (os::any_damage() && look_for_damage()); }

 private:
  struct ServedRing;
  struct GuestRequest : IoForwarder::Request {
    ServedRing* ring;
    std::byte* status_byte;
    TimePoint started;  // Set if the sampler picked this request.
    std::uint32_t written_bytes;
    virtio::blk::Type type;
  };
  struct ServedRing {
    std::uint32_t index;
    virtio::DeviceRing ring;
    std::vector<GuestRequest> requests;  // Indexed by the chain's head.
  };

  [[nodiscard]] os::Loop& loop() const { return forwarder_.worker().thread->loop(); }
  std::vector<std::unique_ptr<ServedRing>>::iterator find(std::uint32_t index);
  bool look_for_damage();
  bool take_requests();
  bool take_from(ServedRing& served);

  const DiskAttachment& attachment_;
  const std::string serial_;
  block::IoStats& stats_;
  block::LatencySampler sampler_;
  os::RateLimiter log_limiter_{20, std::chrono::seconds(10)};  // A guest must not flood the log.
  IoForwarder forwarder_;
  std::vector<std::unique_ptr<ServedRing>> rings_;
  std::size_t next_ring_ = 0;
  std::uint64_t operations_ = 0;
  std::uint64_t unfinished_bytes_ = 0;
  bool halting_ = false;
  bool damaged_ = false;
  virtio::Chain chain_;  // A blocked request still refers to it.
};

}  // namespace farblock::bridge::vhost
