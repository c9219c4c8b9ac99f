// Memory that can be lengthened while others use it, because its address stays.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <span>

#include "farblock/result.h"

namespace farblock::volume {

/// Private and zeroed, taken from the system as it is touched. The room to grow is only addresses.
class GrowingMemory {
 public:
  static Result<std::unique_ptr<GrowingMemory>> create(std::size_t size_bytes);
  GrowingMemory(const GrowingMemory&) = delete;
  GrowingMemory& operator=(const GrowingMemory&) = delete;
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
