// Tells the target which buffer each region index of a queue stands for.
#pragma once

#include <cstdint>
#include <vector>

#include "farblock/fabric.h"
#include "initiator/backend.h"
#include "protocol/native/io.h"

namespace farblock::initiator::native {

class RegionMemory : public Memory {
 public:
  std::uint32_t index = 0;   ///< Unique among the session's live buffers.
  std::uint64_t serial = 0;  ///< Never 0, and never reused within the session.
  fabric::RemoteRegion::Descriptor descriptor{};
};

/// A buffer's descriptor is sent once on each connection, ahead of the first request that uses it.
/// Thread: the queue's.
class RegionBindings {
 public:
  /// Records the segment's buffer, and returns the segment as a request carries it.
  [[gnu::always_inline]] protocol::Segment add(const Segment& segment) {
    const auto& memory = static_cast<const RegionMemory&>(*segment.memory);
    if (memory.index >= bindings_.size()) bindings_.resize(memory.index + 1);
    Binding& binding = bindings_[memory.index];
    if (binding.serial != memory.serial) binding = {&memory, memory.serial, false};
    return {memory.index, segment.size_bytes, segment.offset_bytes};
  }
  /// `segment` must belong to a request that has not completed.
  [[nodiscard]] std::byte* data(const protocol::Segment& segment) const {
    return bindings_[segment.region].memory->bytes.data() + segment.offset_bytes;
  }

  [[nodiscard]] bool is_bound(std::uint32_t index) const { return bindings_[index].sent; }
  /// Returns false if the endpoint has not taken the message.
  [[gnu::noinline]] bool bind(std::uint32_t index, fabric::Endpoint& endpoint) {
    Binding& binding = bindings_[index];
    const protocol::RegionBinding message{.index = index, .descriptor = binding.memory->descriptor};
    binding.sent = endpoint.send_active(bytes_of(message), {}, {.silent = true}) == Errc::kOk;
    return binding.sent;
  }
  void unbind_all() {
    for (Binding& binding : bindings_) binding.sent = false;
  }

 private:
  struct alignas(32) Binding {  // A power of two, so that indexing is a shift.
    const RegionMemory* memory = nullptr;
    std::uint64_t serial = 0;
    bool sent = false;
  };
  std::vector<Binding> bindings_;
};

}  // namespace farblock::initiator::native
