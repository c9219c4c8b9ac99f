// JSON output.
#pragma once

#include "service/json.h"

namespace farblock::cli {

using service::Json;

}  // namespace farblock::cli
