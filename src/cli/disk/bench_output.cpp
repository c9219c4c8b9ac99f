// The results of `farblock bench`, as text and as JSON.
#include "cli/disk/bench_output.h"

#include "cli/latency.h"
#include "cli/output.h"
#include "os/text/units.h"

namespace farblock::cli {
namespace {

double ratio(std::uint64_t part, double whole) {
  return whole > 0 ? static_cast<double>(part) / whole : 0;
}

double hit_rate(const os::PollCounts& polls) {
  return ratio(polls.hits, static_cast<double>(polls.hits + polls.misses));
}

std::uint64_t operations_of(const tools::BenchCounts& counts) {
  return counts.reads + counts.writes;
}

std::uint64_t errors_of(const tools::BenchFindings& findings) {
  return findings.failures + findings.mismatches;
}

}  // namespace

void print_bench_text(const tools::BenchOptions& options, std::string_view pattern,
                      const tools::BenchReport& report) {
  const tools::BenchCounts& total = report.total;
  const double seconds = in_seconds(report.elapsed);
  print_out("{} of {} over {}, depth {}, {} queue{}{}\n", pattern,
            format_size(report.io_size_bytes), report.transport, options.depth, options.queues,
            options.queues == 1 ? "" : "s",
            options.rate == 0 ? "" : fmt::format(", paced at {} a second", options.rate));
  print_out("operations     {} in {:.3f} s\n", operations_of(total), seconds);
  print_out("IOPS           {:.0f}\n", ratio(operations_of(total), seconds));
  print_out("bandwidth      {}/s\n",
            format_size(static_cast<std::uint64_t>(ratio(total.bytes, seconds))));
  print_out("latency, us    {}\n", latency_text(total.latencies));
  print_out("poll hit rate  {:.1f}% ({} hits, {} misses)\n", 100 * hit_rate(total.polls),
            total.polls.hits, total.polls.misses);
  if (report.verified) {
    print_out(
        "verified       {} checked, {} with nothing to check against, {} mismatches; seed {}\n",
        format_size(report.findings.checked_bytes), format_size(report.findings.unchecked_bytes),
        report.findings.mismatches, report.seed);
  }
  print_out("errors         {}\n", errors_of(report.findings));
}

void print_bench_json(const tools::BenchOptions& options, std::string_view pattern,
                      const tools::BenchReport& report) {
  const tools::BenchCounts& total = report.total;
  const double seconds = in_seconds(report.elapsed);
  Json queues = Json::array();
  for (const tools::BenchCounts& queue : report.queues) {
    queues.push(Json::object({{"cpu", queue.cpu},
                              {"operations", operations_of(queue)},
                              {"poll_hits", queue.polls.hits},
                              {"poll_misses", queue.polls.misses}}));
  }
  Json json = Json::object({{"transport", report.transport},
                            {"pattern", pattern},
                            {"io_size_bytes", report.io_size_bytes},
                            {"depth", options.depth},
                            {"seed", report.seed},
                            {"seconds", seconds},
                            {"operations", operations_of(total)},
                            {"reads", total.reads},
                            {"writes", total.writes},
                            {"submits", total.submits},
                            {"iops", ratio(operations_of(total), seconds)},
                            {"bytes_per_second", ratio(total.bytes, seconds)},
                            {"errors", errors_of(report.findings)},
                            {"latency_us", latency_json(total.latencies)},
                            {"poll_hit_rate", hit_rate(total.polls)},
                            {"queues", queues}});
  if (options.rate != 0) json.set("rate", options.rate);
  if (report.verified) {
    json.set("verify", Json::object({{"checked_bytes", report.findings.checked_bytes},
                                     {"unchecked_bytes", report.findings.unchecked_bytes},
                                     {"mismatches", report.findings.mismatches}}));
  }
  json.print();
}

}  // namespace farblock::cli
