// Latencies as the commands print them.
#pragma once

#include <string>

#include "cli/output.h"
#include "tools/histogram.h"

namespace farblock::cli {

/// The value of a "latency_us" key: min, mean, p50, p99, p999 and max.
Json latency_json(const tools::Histogram& latencies);

/// "min 1.2  mean 3.4  …", in microseconds.
std::string latency_text(const tools::Histogram& latencies);

}  // namespace farblock::cli
