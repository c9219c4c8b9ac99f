// Keeps the process's RAM volumes within the memory that it can have. They take it only as they are
// written, so the kernel would refuse nothing at first, and kill the process later.
#pragma once

#include <cstdint>

#include "farblock/result.h"

namespace farblock::volume {

/// Errors: kNoSpace, with the sizes, if RAM volumes of `total_bytes` in all do not fit.
Result<> check_ram_fits(std::uint64_t total_bytes);

/// One volume's part of the total. Thread: one at a time for each.
class RamReservation {
 public:
  RamReservation() = default;
  RamReservation(const RamReservation&) = delete;
  RamReservation& operator=(const RamReservation&) = delete;
  ~RamReservation() { static_cast<void>(resize(0)); }

  /// Errors: those of check_ram_fits(), only if it grows.
  Result<> resize(std::uint64_t size_bytes);

 private:
  std::uint64_t size_bytes_ = 0;
};

}  // namespace farblock::volume
