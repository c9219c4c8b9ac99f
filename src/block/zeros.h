// Recognises data that a copy can leave out.
#pragma once

#include <cstring>

#include "os/bytes.h"

namespace farblock::block {

inline bool is_all_zeros(Bytes data) {
  return data.empty() || (data[0] == std::byte{0} &&
                          std::memcmp(data.data(), data.data() + 1, data.size() - 1) == 0);
}

}  // namespace farblock::block
