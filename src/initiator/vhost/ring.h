// One virtqueue of a vhost: disk, as its queue and the link's thread share it.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <span>

#include "initiator/recovery/flush_tracker.h"
#include "os/fd.h"
#include "os/memory/mapping.h"
#include "virtio/blk/blk.h"
#include "virtio/vhost_user/front_end.h"

namespace farblock::initiator {

/// What the server sees of one request. The ring's descriptor of the same number points to `table`.
struct alignas(64) VhostFrame {
  static constexpr std::uint32_t kMaxSegments = 126;

  virtio::blk::Header header;
  virtio::blk::Range range;
  virtio::blk::Status status;
  /// Not for the server: this is a flush whose answer nobody waits for any more.
  std::atomic<bool> abandoned_flush;
  alignas(16) std::array<virtio::Descriptor, kMaxSegments + 2> table;
  std::array<char, virtio::blk::kSerialBytes> serial;
};

/// It outlives its queue for as long as a server may use it.
struct VhostRing {
  enum class State : std::uint8_t {
    kRunning,
    kDown,     ///< No server has it. The link gives it to the next one.
    kEditing,  ///< Down, and the queue keeps it so for a moment.
    kBroken,   ///< Down, and no server can tell what was under way: the queue must rewind it.
  };

  /// Whether the server has answered all that it was offered.
  [[nodiscard]] bool drained() const {
    return ring.used_index().load() == ring.available_index().load();
  }
  bool change(State from, State to) { return state.compare_exchange_strong(from, to); }

  os::Mapping memory;  ///< The frames, and then the ring.
  std::span<VhostFrame> frames;
  virtio::Ring ring;
  os::EventFd kick;
  os::EventFd call;
  virtio::FrontEnd::StartedRing started{};

  std::atomic<State> state{State::kDown};
  std::atomic<CacheEpoch> epoch{};  ///< Of the server that has it, or last had it.
  /// The server still has requests that have timed out.
  std::atomic<bool> stale{false};
  /// Its queue may be asleep with requests pending.
  std::atomic<bool> waits{false};
  bool retired = false;  ///< Its queue is gone. Under the link's lock.
};

}  // namespace farblock::initiator
