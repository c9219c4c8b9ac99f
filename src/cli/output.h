// Prints a command's output.
#pragma once

#include <fmt/format.h>

#include <cstdio>
#include <utility>

#include "service/json.h"

namespace farblock::cli {

using service::Json;

/// Unlike fmt::print, this does not throw on a write error. run_program() reports such errors.
template <typename... Args>
void print_out(fmt::format_string<Args...> text, Args&&... args) {
  std::fputs(fmt::format(text, std::forward<Args>(args)...).c_str(), stdout);
}

}  // namespace farblock::cli
