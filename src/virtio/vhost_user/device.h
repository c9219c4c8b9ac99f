// The interface through which a vhost-user back end drives a virtio device.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "virtio/ring/device_ring.h"

namespace farblock::virtio {

/// Thread: the back end's. Every call may block.
class Device {
 public:
  virtual ~Device() = default;

  /// The features of this kind of device. The back end adds those of the rings.
  [[nodiscard]] virtual std::uint64_t offered_features() const = 0;
  virtual void set_features(std::uint64_t features) = 0;
  virtual void set_protocol_features(std::uint64_t /*features*/) {}
  virtual std::vector<std::byte> config() = 0;
  /// The range lies within config(). During a migration it may include read-only fields.
  virtual Result<> write_config(std::uint32_t offset_bytes, Bytes bytes, bool migration) = 0;
  /// Called before the first ring starts, or after suspend(). `region` is null after a reset.
  virtual void set_in_flight(std::shared_ptr<InFlightRegion> region) = 0;

  virtual Result<> add_memory(const GuestRegion& region, int fd, std::uint64_t fd_offset_bytes) = 0;
  /// Called only while no ring runs.
  virtual Result<> remove_memory(std::uint32_t slot) = 0;

  /// Called before each start_ring(), for every ring that is set up and not yet running.
  /// `guest_address` locates the descriptor table. `ring` is valid only during the call.
  virtual void expect_ring(std::uint32_t /*index*/, const Ring& /*ring*/,
                           std::uint64_t /*guest_address*/) {}
  virtual Result<> start_ring(RingSetup setup) = 0;
  virtual Result<> update_ring(std::uint32_t index, RingResources resources) = 0;
  /// Waits for the ring's requests, unless guest memory is damaged. Returns where to resume.
  virtual std::uint16_t halt_ring(std::uint32_t index) = 0;
  /// Called when the front end has stopped or disabled the last of its rings.
  virtual void suspend() = 0;
};

}  // namespace farblock::virtio
