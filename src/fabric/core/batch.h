// The ranges of one batch: checked, copied, and handed out in the order in which they move.
#pragma once

#include <span>
#include <vector>

#include "fabric/core/strict_order.h"
#include "fabric/memory/rkey_cache.h"

namespace farblock::fabric::detail {

/// It lives in a Pool, and allocates only for a list that is longer than all it has had before.
class Batch {
 public:
  /// Consecutive ranges in one region of the peer's, which all move in the same way.
  struct Run {
    RemoteRegion::Key region;
    CachedRkey* rkey;
    std::uint64_t end_bytes;  ///< None of its ranges goes beyond this offset.
    std::uint32_t next;       ///< The first range that has not been started.
    std::uint32_t end;
    bool usable_locally;  ///< See Registration::usable_locally.

    [[nodiscard]] bool is_direct() const { return usable_locally && rkey->direct != nullptr; }
  };

  Batch() = default;
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;
  ~Batch() { end_uses(); }

  /// Checks `list` as far as its descriptors allow, and copies it. Empty ranges are left out, and
  /// neighbours are joined. After an error, it holds nothing that needs release().
  Errc assign(std::span<const BatchRange> list, Access wanted, const DomainState& domain);
  /// These two hold the remote keys, and the local regions of assign()'s list, until release().
  void acquire_rkeys(RkeyCache& rkeys);
  void begin_uses(std::span<const BatchRange> list, Shard shard);
  void release(RkeyCache& rkeys);

  [[nodiscard]] std::uint64_t size_bytes() const { return size_bytes_; }
  /// Whether a range is in memory that may have been freed.
  [[nodiscard]] bool is_abandoned() const;
  /// Covers all that the batch can write to.
  [[nodiscard]] StrictOrder::Write extent() const;

  /// Call it once all remote keys are known, before any range starts.
  void begin();
  [[nodiscard]] bool has_begun() const { return has_begun_; }
  /// Those with ranges that have not been started.
  [[nodiscard]] std::span<Run> runs_left() { return std::span(runs_).subspan(next_run_); }
  void end_run() { ++next_run_; }
  [[nodiscard]] std::span<const BatchRange> ranges_left(const Run& run) const {
    return {&ranges_[run.next], run.end - run.next};
  }

  /// Records that the owner has been asked for this range's bytes.
  void await(std::uint32_t range);
  /// The part of a range that the owner has yet to send. `range` may come from the peer.
  [[nodiscard]] std::span<std::byte> awaited(std::uint32_t range) const {
    return range < awaited_.size() ? awaited_[range] : std::span<std::byte>();
  }
  [[nodiscard]] bool awaits_all_of(std::uint32_t range) const {
    return !awaited(range).empty() && awaited(range).data() == ranges_[range].local.data;
  }
  void note_arrival(std::uint32_t range, std::size_t size_bytes) {
    awaited_[range] = awaited_[range].subspan(size_bytes);
  }

  std::uint64_t framed_bytes = 0;  ///< Of a range whose write has been started in frames.

  // For Pool.
  std::uint32_t index = 0;
  bool in_use = false;

 private:
  void end_uses();

  std::vector<BatchRange> ranges_;  // Their `region` is not used: the caller may have freed it.
  std::vector<Run> runs_;
  std::vector<UseCount*> uses_;
  std::vector<std::span<std::byte>> awaited_;  // For each range. Empty until one is awaited.
  std::uint64_t size_bytes_ = 0;
  std::size_t next_run_ = 0;
  bool has_begun_ = false;
};

}  // namespace farblock::fabric::detail
