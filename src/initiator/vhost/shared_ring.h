// One virtqueue of a vhost: disk, which its queue shares with the session's strand.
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

namespace farblock::initiator::vhost {

/// The memory in which the server finds a request. The ring's descriptor of the same index points
/// to `table`.
struct alignas(64) RequestFrame {
  static constexpr std::uint32_t kMaxSegments = 126;

  virtio::blk::Header header;
  virtio::blk::Range range;
  virtio::blk::Status status;
  /// The request is a flush that has timed out. The server does not use this field.
  std::atomic<bool> abandoned_flush;
  alignas(16) std::array<virtio::Descriptor, kMaxSegments + 2> table;
  std::array<char, virtio::blk::kSerialBytes> serial;
};

/// A ring outlives its queue for as long as a server may use it.
struct SharedRing {
  enum class State : std::uint8_t {
    kRunning,
    kDown,     ///< No server has the ring. The session gives it to the next one.
    kEditing,  ///< Down, and kept from the next server while the queue edits it.
    kBroken,   ///< Down, and nothing records what was in flight, so the queue must replay.
  };

  /// Whether the server has answered all that it was offered.
  [[nodiscard]] bool drained() const {
    return ring.used_index().load() == ring.available_index().load();
  }
  bool change(State from, State to) { return state.compare_exchange_strong(from, to); }

  os::Mapping memory;  ///< The frames, and then the ring.
  std::span<RequestFrame> frames;
  virtio::Ring ring;
  os::EventFd kick;
  os::EventFd call;
  virtio::FrontEnd::StartedRing started{};

  std::atomic<State> state{State::kDown};
  std::atomic<CacheEpoch> epoch{};  ///< Of the server that has it, or last had it.
  /// The server still has requests that have timed out.
  std::atomic<bool> blocking{false};
  /// Its queue may be asleep with requests pending.
  std::atomic<bool> sleeping{false};
  bool retired = false;  ///< Its queue is gone. Guarded by the session's lock.
};

}  // namespace farblock::initiator::vhost
