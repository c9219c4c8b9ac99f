// The owner's side of one-sided operations: it tracks the regions that this peer may use, and
// carries out the operations that arrive as frames. It checks the rkey, bounds and rights.
#pragma once

#include <memory>
#include <unordered_map>

#include "fabric/core/control_frame_queue.h"
#include "fabric/memory/domain.h"
#include "os/intrusive_list.h"

namespace farblock::fabric::detail {

class RegionExports {
 public:
  RegionExports(ConnectionState& connection, ControlFrameQueue& control_frames)
      : connection_(connection), control_frames_(control_frames) {}

  /// Returns false if the frame is malformed.
  bool on_frame(const wire::Prefix& prefix, Bytes fields, Bytes payload);
  /// Where the payload of a kWrite belongs. Null if the write is not allowed.
  std::byte* payload_destination(Bytes fields, std::size_t payload_bytes);
  /// The same for a later kWrite, valid until the present one has arrived. It reports no error: a
  /// write that is not allowed gets no answer, and fails in its turn.
  std::optional<std::span<std::byte>> look_ahead(Bytes fields, std::size_t payload_bytes);

  /// Whether the write that an immediate belongs to has been dropped.
  [[nodiscard]] bool has_dropped_write_to(std::uint64_t region_id);

  /// Whether an access of the peer's is under way in memory that may be gone.
  [[nodiscard]] bool uses_abandoned_memory() const;

  /// Asks the peer to drop its rkey.
  void revoke(std::uint64_t region_id);
  [[nodiscard]] bool syncing() const { return !syncs_.empty(); }
  /// Call it only after the link has drained.
  void clear();

 private:
  /// The peer's access to one region. While it is retained, the region cannot finish withdrawing.
  struct Grant final : PinnedPayload {
    Grant(RegionExports& exports, std::shared_ptr<RegionState> granted,
          std::unique_ptr<Export> direct);
    ~Grant();
    bool enter();
    void retain() override { ++users; }
    void release() override;
    [[nodiscard]] std::span<const Slice> slices() const override { return {&whole, 1}; }

    RegionExports& owner;
    std::shared_ptr<RegionState> region;
    std::unique_ptr<Export> exported;
    Slice whole;
    Grant* next_ahead = nullptr;
    Shard shard;
    std::uint32_t users = 0;
    bool revoked = false;
    bool dropped = false;
    bool is_ahead = false;  // It is in `ahead_`.
  };

  struct Sync {
    std::uint32_t token = 0;
    std::shared_ptr<RegionState> region;
    wire::Range range{};
  };

  Grant* find(std::uint64_t region_id);
  /// Returns the grant, retained. Otherwise returns null and ends the connection, except for a
  /// withdrawn region if the connection has wire::kDenials.
  Grant* enter(const wire::Range& range, Access wanted);
  /// Erases the grant as soon as it is no longer retained.
  void drop(Grant& grant);
  void erase(const Grant& grant);
  void end_placing();
  bool on_ask(Bytes fields);
  bool on_dropped(Bytes fields);
  bool on_write(const wire::Prefix& prefix, Bytes fields, Bytes payload);
  bool on_read(const wire::Prefix& prefix, Bytes fields);
  bool on_atomic(const wire::Prefix& prefix, Bytes fields);
  bool on_sync(const wire::Prefix& prefix, Bytes fields);
  void deny(std::uint32_t token);
  void start_sync();
  /// With no outcome, the region was withdrawn first.
  void finish_sync(const std::optional<Result<>>& outcome);

  ConnectionState& connection_;
  ControlFrameQueue& control_frames_;
  std::unordered_map<std::uint64_t, Grant> grants_;
  Grant* last_ = nullptr;
  Grant* placing_ = nullptr;  // Retained for a payload that is still arriving.
  // Retained along with `placing_`, for the payloads behind it.
  os::IntrusiveFifo<Grant, &Grant::next_ahead> ahead_;
  Fifo<Sync> syncs_;            // The first is running.
  bool dropped_write_ = false;  // Since the last flush; the next one reports it.
};

}  // namespace farblock::fabric::detail
