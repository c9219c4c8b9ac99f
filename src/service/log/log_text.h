// Makes arbitrary bytes safe to print.
#pragma once

#include <string>
#include <string_view>

namespace farblock::service {

/// Returns valid UTF-8 with no line break or control character. Other bytes become \xNN.
std::string one_line(std::string_view text);

}  // namespace farblock::service
