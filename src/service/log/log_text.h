// Making any bytes fit to be shown.
#pragma once

#include <string>
#include <string_view>

namespace farblock::service {

/// Valid UTF-8 that stays on one line and cannot steer a terminal. Other bytes become \xNN.
std::string one_line(std::string_view text);

}  // namespace farblock::service
