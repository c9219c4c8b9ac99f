// What the examples share: ending the program at the first failure.
#pragma once

#include <farblock/fabric.h>

#include <cstdio>
#include <cstdlib>

[[noreturn]] inline void die(std::string_view message) {
  std::fprintf(stderr, "%.*s\n", static_cast<int>(message.size()), message.data());
  std::_Exit(1);
}

inline void must(farblock::Errc code) {
  if (code != farblock::Errc::kOk) die(farblock::describe(code));
}

template <typename T>
T must(farblock::Result<T> result) {
  if (!result) die(result.error().message);
  if constexpr (!std::is_void_v<T>) return std::move(*result);
}

/// Tells whoever started a server where to connect; a port of 0 has been replaced by now.
inline void announce(const std::string& address) {
  std::printf("ready %s\n", address.c_str());
  std::fflush(stdout);
}
