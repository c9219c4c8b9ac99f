// Printing text. fmt::print would throw where a stream is closed or full.
#pragma once

#include <fmt/format.h>

#include <cstdio>
#include <utility>

namespace farblock::cli {

/// A failure to write shows in the exit status.
template <typename... Args>
void print_out(fmt::format_string<Args...> text, Args&&... args) {
  std::fputs(fmt::format(text, std::forward<Args>(args)...).c_str(), stdout);
}

}  // namespace farblock::cli
