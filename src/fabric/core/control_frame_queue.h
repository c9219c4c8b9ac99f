// Queues the core's own frames, such as answers and credits, in order while the link is busy.
#pragma once

#include <array>

#include "fabric/core/connection_state.h"

namespace farblock::fabric::detail {

/// Memory that stays valid while a link or the queue retains it. Its address is its WorkId.
class PinnedPayload {
 public:
  virtual void retain() = 0;
  virtual void release() = 0;
  [[nodiscard]] virtual std::span<const Slice> slices() const = 0;

  WorkId work_id() { return WorkId{reinterpret_cast<std::uintptr_t>(this)}; }

 protected:
  ~PinnedPayload() = default;
};

/// The WorkId of work whose completion nobody waits for.
inline constexpr WorkId kNoWork{0};

class ControlFrameQueue {
 public:
  explicit ControlFrameQueue(ConnectionState& connection) : connection_(connection) {}

  /// Copies `fields`. `payload` must stay valid until the peer has it or the link has drained.
  void send(const wire::Prefix& prefix, Bytes fields = {}, Bytes payload = {});
  /// Ends the connection, and tells the peer why.
  void refuse(const Error& error);
  /// Sends a range of `source` as a run of frames that all have `prefix`.
  void stream(const wire::Prefix& prefix, PinnedPayload& source, std::uint64_t offset_bytes,
              std::uint64_t size_bytes, bool placed, bool allows_look_ahead = false);

  [[nodiscard]] bool holds(Bytes payload);
  /// Whether the next frame is part of a stream, which other work may overtake.
  [[nodiscard]] bool streaming() { return !waiting_.empty() && waiting_.front().source != nullptr; }
  void resume();
  void clear();

 private:
  struct Item {
    wire::Prefix prefix;
    std::array<std::byte, sizeof(wire::Greeting)> fields;
    std::size_t fields_bytes;
    Slice payload;
    PinnedPayload* source;
    std::uint64_t offset_bytes;
    std::uint64_t left_bytes;
    std::size_t chunk_bytes;
    bool allows_look_ahead;
  };

  void push(Item item);
  bool try_send(Item& item);

  ConnectionState& connection_;
  Fifo<Item> waiting_;
};

}  // namespace farblock::fabric::detail
