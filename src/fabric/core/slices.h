// Lists of slices: keeping one, selecting a byte range of it, and copying into it.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <span>

#include "fabric/core/containers.h"
#include "fabric/memory/region_handle.h"
#include "farblock/fabric.h"
#include "os/bytes.h"

namespace farblock::fabric::detail {

using SliceArray = std::array<Slice, kMaxSlices>;

/// Arguments that do not fit an operation's own slot. A worker's connections share a pool of these.
struct OverflowArgs {
  SliceArray slices;
  std::array<std::byte, kMaxHeaderBytes> header;
  Shard shard{};
  std::uint32_t index = 0;
  bool in_use = false;
};

/// Where a worker's operations keep their arguments, and count their uses of regions.
struct ArgumentStore {
  Shard shard;
  Pool<OverflowArgs> overflows;
};

/// The arguments of an operation. They point into the caller's memory until keep(). From then until
/// drop(), the slices count as uses of their regions.
struct Arguments {
  Arguments() = default;
  Arguments(const Arguments&) = delete;
  Arguments& operator=(const Arguments&) = delete;
  ~Arguments() {
    if (overflow_ != nullptr) end_use(slices, overflow_->shard);
    end_use_of_one();
  }

  std::span<const Slice> slices;
  Bytes header;

  void keep(std::span<const Slice> list, ArgumentStore& store) {
    slices = list;
    if (slices.size() > 1 || !header.empty()) return keep_in_overflow(store);
    if (slices.empty()) return;
    only_ = slices.front();
    slices = {&only_, 1};
    if (only_.region != nullptr) count_use(only_, store);
  }

  /// Replaces keep() for one registered slice that only the link still needs.
  void count_use(const Slice& slice, const ArgumentStore& store) {
    count_ = &handle_of(slice)->count_for(slice, store.shard);
    count_->fetch_add(1, std::memory_order_relaxed);
  }

  void drop(ArgumentStore& store) {
    if (overflow_ != nullptr) return drop_overflow(store);
    end_use_of_one();
  }

  /// Whether the slices are in memory that may have been freed.
  [[nodiscard]] bool is_abandoned() const {
    if (overflow_ == nullptr) return count_ != nullptr && (*count_ & kAbandoned) != 0;
    return std::ranges::any_of(slices, [this](const Slice& slice) {
      return slice.region != nullptr &&
             (handle_of(slice)->count_for(slice, overflow_->shard) & kAbandoned) != 0;
    });
  }

 private:
  // Out of line, so that keep() and drop() of one slice save no registers.
  [[gnu::noinline]] void keep_in_overflow(ArgumentStore& store) {
    overflow_ = &store.overflows.acquire();
    overflow_->shard = store.shard;
    Slice* const room = overflow_->slices.data();
    slices = {room, std::copy(slices.begin(), slices.end(), room)};
    begin_use(slices, store.shard);
    if (header.empty()) return;
    std::memcpy(overflow_->header.data(), header.data(), header.size());
    header = {overflow_->header.data(), header.size()};
  }

  [[gnu::noinline]] void drop_overflow(ArgumentStore& store) {
    end_use(slices, overflow_->shard);
    store.overflows.release(*std::exchange(overflow_, nullptr));
  }

  void end_use_of_one() {
    if (count_ != nullptr) std::exchange(count_, nullptr)->fetch_sub(1, std::memory_order_release);
  }

  Slice only_;
  UseCount* count_ = nullptr;  // Used when there is no overflow.
  OverflowArgs* overflow_ = nullptr;
};

/// Returns nothing if the list is too long or too large, or if a slice has no memory or belongs to
/// a destroyed region.
inline std::optional<std::uint64_t> total_size(std::span<const Slice> slices) {
  if (slices.size() > kMaxSlices) return std::nullopt;
  std::uint64_t total_bytes = 0;
  for (const Slice& slice : slices) {
    if (!within(total_bytes, slice.size_bytes, kMaxTransferBytes)) return std::nullopt;
    if (slice.data == nullptr && slice.size_bytes != 0) return std::nullopt;
    if (slice.region != nullptr && handle_of(slice)->dropped.load(std::memory_order_relaxed)) {
      return std::nullopt;
    }
    total_bytes += slice.size_bytes;
  }
  return total_bytes;
}

/// Calls `visit` with each non-empty piece of the range, which must lie within `slices`.
template <typename Visit>
void for_each_piece(std::span<const Slice> slices, std::size_t offset_bytes, std::size_t size_bytes,
                    Visit visit) {
  for (const Slice& slice : slices) {
    if (size_bytes == 0) return;
    if (offset_bytes >= slice.size_bytes) {
      offset_bytes -= slice.size_bytes;
      continue;
    }
    const std::size_t piece_bytes = std::min(size_bytes, slice.size_bytes - offset_bytes);
    visit(Slice(slice.data + offset_bytes, piece_bytes, slice.region));
    offset_bytes = 0;
    size_bytes -= piece_bytes;
  }
}

/// The non-empty pieces that make up a byte range of a list of slices.
class SliceRange {
 public:
  SliceRange(std::span<const Slice> slices, std::size_t offset_bytes, std::size_t size_bytes) {
    std::size_t count = 0;
    for_each_piece(slices, offset_bytes, size_bytes,
                   [&](const Slice& piece) { new (&room_.slices[count++]) Slice(piece); });
    pieces_ = {room_.slices, count};
  }
  SliceRange(const SliceRange&) = delete;

  [[nodiscard]] std::span<const Slice> pieces() const { return pieces_; }

 private:
  union Room {
    Room() {}  // Left uninitialised: one is made for every transfer.
    Slice slices[kMaxSlices];
  } room_;
  std::span<const Slice> pieces_;
};

/// Copies `data` into `slices`, unless it was received there. Returns how many bytes it copied.
inline std::size_t scatter(Bytes data, std::span<const Slice> slices, std::size_t offset_bytes) {
  std::size_t copied_bytes = 0;
  for_each_piece(slices, offset_bytes, data.size(), [&](const Slice& piece) {
    if (piece.data != data.data()) {
      std::memcpy(piece.data, data.data(), piece.size_bytes);
      copied_bytes += piece.size_bytes;
    }
    data = data.subspan(piece.size_bytes);
  });
  return copied_bytes;
}

}  // namespace farblock::fabric::detail
