// The batches of a perf test: ranges of one size, at random places in the memory of both ends.
#pragma once

#include <vector>

#include "farblock/fabric.h"
#include "tools/perf/perf.h"
#include "tools/perf/random_pages.h"

namespace farblock::tools {

class BatchLoad {
 public:
  /// `local` has the span's size, and `remote` at least as much. Both must outlive this.
  BatchLoad(const BatchOptions& options, std::uint64_t range_bytes, const fabric::Slice& local,
            const fabric::RemoteRegion& remote);

  /// Posts the next batch. After kQueueFull, a second call goes on with the same one.
  Errc post(fabric::Endpoint& endpoint, bool reads, fabric::Post how);

  // A check before the measurement: write fill()'s ranges, clear() them, read them, and compare.
  std::span<const fabric::BatchRange> fill();
  void clear();
  [[nodiscard]] bool holds_what_was_filled() const;

 private:
  void pick_ranges();

  const bool one_by_one_;
  const fabric::Slice local_;
  const std::size_t distinct_;  // How many ranges fit side by side.
  RandomPages pages_;
  std::vector<fabric::BatchRange> ranges_;
  std::size_t posted_ = 0;  // Of `ranges_`, when they go one by one.
};

}  // namespace farblock::tools
