// Ends a benchmark's program at its first failure.
#pragma once

#include <fmt/format.h>

#include <cstdlib>
#include <string_view>
#include <type_traits>

#include "farblock/result.h"

namespace farblock::bench {

[[noreturn]] inline void die(std::string_view why) {
  fmt::print(stderr, "{}\n", why);
  std::_Exit(1);
}

template <typename T>
T must(Result<T> result) {
  if (!result) die(result.error().message);
  if constexpr (!std::is_void_v<T>) return std::move(*result);
}

}  // namespace farblock::bench
