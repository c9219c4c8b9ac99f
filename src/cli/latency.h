// Latencies as the commands print them.
#pragma once

#include <string>

#include "cli/output.h"
#include "tools/hdr_histogram.h"

namespace farblock::cli {

/// Returns the object for "latency_us": min, mean, p50, p99, p999 and max.
Json latency_json(const tools::HdrHistogram& latencies);

/// Returns "min 1.2  mean 3.4  …", in microseconds.
std::string latency_text(const tools::HdrHistogram& latencies);

}  // namespace farblock::cli
