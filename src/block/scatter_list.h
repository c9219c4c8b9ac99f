// The data of a request, as a list of pieces in a client's memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>

#include "os/bytes.h"

namespace farblock::block {

/// A contiguous piece that lies within one of the client's memory regions.
struct ScatterEntry {
  std::byte* data;
  std::uint64_t guest_address;
  std::uint32_t size_bytes;
  std::uint32_t slot;  ///< Identifies the region.
};

/// A view of entries that it does not own. Each access consumes bytes from the front.
class ScatterList {
 public:
  static constexpr std::size_t kMaxEntries = 2048;

  ScatterList() = default;
  ScatterList(const ScatterEntry* first, std::uint64_t size_bytes)
      : next_(first), size_bytes_(size_bytes) {}

  [[nodiscard]] std::uint64_t size_bytes() const { return size_bytes_; }
  [[nodiscard]] bool empty() const { return size_bytes_ == 0; }
  void drop_last_byte() { --size_bytes_; }

  /// Consumes the next contiguous piece, of up to `limit_bytes`. The list must not be empty.
  ScatterEntry take_piece(std::uint64_t limit_bytes = UINT64_MAX) {
    const std::uint32_t rest = next_->size_bytes - used_bytes_;
    const auto count =
        static_cast<std::uint32_t>(std::min({std::uint64_t{rest}, size_bytes_, limit_bytes}));
    const ScatterEntry piece{next_->data + used_bytes_, next_->guest_address + used_bytes_, count,
                             next_->slot};
    size_bytes_ -= count;
    used_bytes_ = count == rest ? 0 : used_bytes_ + count;
    if (count == rest) ++next_;
    return piece;
  }

  /// Fills `out`. Returns false, and consumes nothing, if the list is too short.
  bool read(std::span<std::byte> out) {
    if (out.size() > size_bytes_) return false;
    while (!out.empty()) {
      const ScatterEntry piece = take_piece(out.size());
      std::memcpy(out.data(), piece.data, piece.size_bytes);
      out = out.subspan(piece.size_bytes);
    }
    return true;
  }

  /// Copies as many of `bytes` as fit, and returns their number.
  std::size_t write(Bytes bytes) {
    std::size_t done = 0;
    while (done < bytes.size() && !empty()) {
      const ScatterEntry piece = take_piece(bytes.size() - done);
      std::memcpy(piece.data, bytes.data() + done, piece.size_bytes);
      done += piece.size_bytes;
    }
    return done;
  }

 private:
  const ScatterEntry* next_ = nullptr;
  std::uint32_t used_bytes_ = 0;  // Already consumed from *next_.
  std::uint64_t size_bytes_ = 0;
};

}  // namespace farblock::block
