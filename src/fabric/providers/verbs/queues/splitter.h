// Cuts a list of slices into work requests that fit a device. No I/O here.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>

#include "farblock/fabric_memory.h"

namespace farblock::fabric::verbs {

class Splitter {
 public:
  /// Copies the list, which has at most kMaxSlices.
  void start(std::span<const Slice> slices) {
    std::copy(slices.begin(), slices.end(), slices_.begin());
    first_ = 0;
    end_ = slices.size();
  }

  [[nodiscard]] bool done() const { return first_ == end_; }
  /// What is left of the first slice.
  [[nodiscard]] const Slice& front() const { return slices_[first_]; }

  /// Calls `visit` with each Slice of the next request. Returns how many bytes they hold.
  template <typename Visit>
  std::size_t next(std::size_t max_slices, std::size_t max_bytes, Visit visit) {
    std::size_t taken_bytes = 0;
    for (std::size_t count = 0; count < max_slices && taken_bytes < max_bytes && !done(); ++count) {
      Slice& rest = slices_[first_];
      const std::size_t size_bytes = std::min(rest.size_bytes, max_bytes - taken_bytes);
      visit(Slice(rest.data, size_bytes, rest.region));
      taken_bytes += size_bytes;
      rest.data += size_bytes;
      rest.size_bytes -= size_bytes;
      if (rest.size_bytes == 0) ++first_;
    }
    return taken_bytes;
  }

 private:
  std::array<Slice, kMaxSlices> slices_;
  std::size_t first_ = 0;
  std::size_t end_ = 0;
};

}  // namespace farblock::fabric::verbs
