// Memory that can grow while other threads use it, because its address does not change.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <span>

#include "farblock/result.h"

namespace farblock::volume {

/// The memory is private, zeroed, and allocated when first touched. Room to grow takes none.
class GrowingMemory {
 public:
  static Result<std::unique_ptr<GrowingMemory>> create(std::size_t size_bytes);
  ~GrowingMemory();

  /// Thread: any.
  [[nodiscard]] std::span<std::byte> bytes() const { return room_.first(size_bytes_); }
  /// Thread: one at a time. Errors: kNoSpace.
  Result<> grow(std::size_t size_bytes);

 private:
  explicit GrowingMemory(std::span<std::byte> room) : room_(room) {}

  const std::span<std::byte> room_;
  std::atomic<std::size_t> size_bytes_{0};
};

}  // namespace farblock::volume
