// A set of a volume's units: the ranges of one size in which a snapshot saves it.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "export/snapshot/range.h"

namespace farblock::exports::snapshots {

/// A bitmap whose empty and full parts take no memory. A range that is passed in must lie within
/// the volume, and counts for every unit that it touches. Thread: one at a time.
class UnitSet {
 public:
  /// The smallest unit, from `min_bytes` up to 1 MiB, with which the set never exceeds 8 MiB. Above
  /// 64 TiB there is none, and the set grows with the volume.
  static std::uint64_t unit_for(std::uint64_t size_bytes, std::uint64_t min_bytes);

  /// `unit_bytes` is a power of two. The last unit may be shorter.
  UnitSet(std::uint64_t size_bytes, std::uint64_t unit_bytes);

  void insert(Range range);
  /// These return the first run of such units, cut to `range`. If there is none, they return the
  /// empty range at its end.
  [[nodiscard]] Range first_present(Range range) const { return first_run(range, true); }
  [[nodiscard]] Range first_absent(Range range) const { return first_run(range, false); }

 private:
  static constexpr std::uint64_t kLeafUnits = 32768;

  struct Leaf {
    std::uint32_t count = 0;
    std::unique_ptr<std::array<std::uint64_t, kLeafUnits / 64>> words;  // Null if empty or full.
  };

  static void insert(Leaf& leaf, std::uint64_t first, std::uint64_t end);
  [[nodiscard]] Range first_run(Range range, bool present) const;
  [[nodiscard]] std::uint64_t find(std::uint64_t unit, std::uint64_t end, bool present) const;

  const unsigned shift_;
  std::vector<Leaf> leaves_;
};

}  // namespace farblock::exports::snapshots
