// Serves a guest's ring as the bridge does, short of the disk, and checks what the ring hands out.
#pragma once

#include <utility>
#include <vector>

#include "fuzz/input.h"
#include "virtio/ring/device_ring.h"

namespace farblock::fuzz {

class RingServer {
 public:
  explicit RingServer(const virtio::RingSetup& setup);

  /// Takes a few chains, and uses their memory.
  void take();
  /// Completes one of them, or all, and publishes that.
  void complete_one(Input& input);
  void complete_all();
  /// Ends its requests; the position to go on from.
  std::uint16_t halt();

  virtio::DeviceRing ring;

 private:
  const std::uint32_t size_;
  std::vector<std::uint16_t> taken_;
};

}  // namespace farblock::fuzz
