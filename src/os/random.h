// Unpredictable numbers, from the kernel.
#pragma once

#include <sys/random.h>

#include <cstdint>

#include "os/error.h"

namespace farblock::os {

/// Never zero, so that zero can mean "none".
inline std::uint64_t random_id() {
  std::uint64_t value = 0;
  while (value == 0) {
    const ssize_t got = getrandom(&value, sizeof(value), 0);
    FARBLOCK_ASSERT(got == sizeof(value) || errno == EINTR);
  }
  return value;
}

}  // namespace farblock::os
