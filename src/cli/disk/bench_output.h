// The results of `farblock bench`, as text and as JSON.
#pragma once

#include <string_view>

#include "tools/bench/bench.h"

namespace farblock::cli {

void print_bench_text(const tools::BenchOptions& options, std::string_view pattern,
                      const tools::BenchReport& report);
void print_bench_json(const tools::BenchOptions& options, std::string_view pattern,
                      const tools::BenchReport& report);

}  // namespace farblock::cli
