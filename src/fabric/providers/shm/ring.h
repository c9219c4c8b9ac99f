// The two ends of a ring of frames. The reader polls the very cell that the next frame arrives in,
// so a small frame costs one transfer of one cache line.
#pragma once

#include <algorithm>
#include <cstring>

#include "fabric/providers/shm/layout.h"

namespace farblock::fabric::shm {

/// A record's first word, which is stored last. The frame's head follows it, then its payload.
struct RecordHeader {
  std::uint32_t sequence;
  std::uint16_t head_bytes;
  std::uint16_t payload_bytes;

  /// Is never zero, and differs from the previous lap's.
  static std::uint32_t sequence_at(std::uint64_t position) {
    return static_cast<std::uint32_t>(position) | 1U << 31;
  }

  /// A large payload starts on a cache line, where it is copied faster.
  [[nodiscard]] std::size_t payload_offset_bytes() const {
    const std::size_t end = sizeof(RecordHeader) + head_bytes;
    return payload_bytes > 4 * kCellBytes ? round_up(end, kCellBytes) : round_up(end, 8);
  }

  /// Returns how far a record that starts at cell `index` moves the position.
  [[nodiscard]] std::size_t step_cells(std::size_t index) const {
    return std::min<std::size_t>(
        round_up(payload_offset_bytes() + payload_bytes, kCellBytes) / kCellBytes,
        kRingCells - index);
  }
};

/// Counts cells from the start of the link.
struct RingPosition {
  std::uint64_t total = 0;
  std::size_t index = 0;

  void advance(std::size_t cells) {
    total += cells;
    index = index + cells == kRingCells ? 0 : index + cells;
  }
};

class RingWriter {
 public:
  explicit RingWriter(Ring& ring) : ring_(ring) {}

  /// Whether any frame would fit.
  bool has_room() { return fits(kMaxRecordCells); }

  /// Returns false if there is no room.
  bool write(const Frame& frame) {
    const RecordHeader header{RecordHeader::sequence_at(position_.total),
                              static_cast<std::uint16_t>(frame.head.size() + frame.body.size()),
                              static_cast<std::uint16_t>(frame.payload_bytes)};
    const std::size_t cells = header.step_cells(position_.index);
    if (!fits(cells)) return false;
    Cell& first = ring_.cells[position_.index];
    std::fill_n(&holds_data_[position_.index + 1], cells - 1, true);
    position_.advance(cells);
    // Data of the last lap could pass for the next header.
    if (std::exchange(holds_data_[position_.index], false)) {
      ring_.cells[position_.index].word.store(0, std::memory_order_relaxed);
    }
    // Back to front, so that the line which the reader polls is taken from it only once.
    auto* record = reinterpret_cast<std::byte*>(&first);
    std::byte* out = record + header.payload_offset_bytes();
    for (const Slice& slice : frame.payload) out = put(out, {slice.data, slice.size_bytes});
    put(record + sizeof(header) + frame.head.size(), frame.body);
    put(record + sizeof(header), frame.head);
    first.word.store(std::bit_cast<std::uint64_t>(header), std::memory_order_release);
    return true;
  }

 private:
  static std::byte* put(std::byte* out, Bytes bytes) {
    if (!bytes.empty()) std::memcpy(out, bytes.data(), bytes.size());
    return out + bytes.size();
  }

  // One more cell must be free, for the next header. A peer that lies only spoils its own frames.
  bool fits(std::size_t cells) {
    if (position_.total + cells - consumed_ < kRingCells) return true;
    consumed_ = ring_.consumed.load(std::memory_order_acquire);
    return position_.total + cells - consumed_ < kRingCells;
  }

  Ring& ring_;
  RingPosition position_;
  std::uint64_t consumed_ = 0;
  std::array<bool, kRingCells + 1> holds_data_{};  // A cell's word is not a header.
};

class RingReader {
 public:
  enum class Outcome : std::uint8_t { kEmpty, kFrame, kCorrupt };

  explicit RingReader(Ring& ring) : ring_(ring) {}

  [[nodiscard]] bool empty() const {
    return next_header().sequence != RecordHeader::sequence_at(position_.total);
  }

  /// Passes the next frame to `events`, without copying it.
  Outcome read(LinkEvents& events) {
    const RecordHeader header = next_header();
    if (header.sequence != RecordHeader::sequence_at(position_.total)) return Outcome::kEmpty;
    if (header.head_bytes > kMaxFrameHeadBytes || header.payload_bytes > kFramePayloadBytes) {
      return Outcome::kCorrupt;
    }
    const Cell* first = &ring_.cells[position_.index];
    const std::size_t cells = header.step_cells(position_.index);
    position_.advance(cells);
    for (std::size_t i = 1; i < std::min(cells, kPrefetchCells); ++i) __builtin_prefetch(first + i);
    __builtin_prefetch(&ring_.cells[position_.index]);
    const auto* record = reinterpret_cast<const std::byte*>(first);
    events.on_frame({record + sizeof(header), header.head_bytes},
                    {record + header.payload_offset_bytes(), header.payload_bytes});
    return Outcome::kFrame;
  }

  /// Tells the writer how much has been consumed, once that is enough. Returns whether it did.
  bool publish() {
    if (position_.total - published_ < kPublishCells) return false;
    published_ = position_.total;
    ring_.consumed.store(published_, std::memory_order_release);
    return true;
  }

 private:
  static constexpr std::size_t kPrefetchCells = 8;
  static constexpr std::size_t kPublishCells = kRingCells / 8;
  static_assert(kPublishCells + kMaxRecordCells < kRingCells, "an empty ring must have room");

  [[nodiscard]] RecordHeader next_header() const {
    return std::bit_cast<RecordHeader>(
        ring_.cells[position_.index].word.load(std::memory_order_acquire));
  }

  Ring& ring_;
  RingPosition position_;
  std::uint64_t published_ = 0;
};

}  // namespace farblock::fabric::shm
