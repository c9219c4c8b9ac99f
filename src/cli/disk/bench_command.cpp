// `farblock bench`: its own flags, those of DOCA's storage initiator, and its results.
#include <algorithm>
#include <csignal>
#include <string_view>

#include "cli/commands.h"
#include "cli/latency.h"
#include "cli/output.h"
#include "cli/tool_flags.h"
#include "os/process/folders.h"
#include "os/text/units.h"
#include "tools/bench/bench.h"

namespace farblock::cli {
namespace {

using tools::Pattern;

enum class Strategy : std::uint8_t { kRead, kWrite, kReadOnlyValidity, kReadWriteValidity };

constexpr std::uint32_t kMaxQueues = 1024;
constexpr std::uint32_t kDocaDepth = 64;
constexpr std::uint64_t kDocaOperations = 1'000'000;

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

std::vector<std::pair<std::string, Pattern>> patterns() {
  return {{"read", Pattern::kRead},
          {"write", Pattern::kWrite},
          {"randread", Pattern::kRandomRead},
          {"randwrite", Pattern::kRandomWrite},
          {"randrw", Pattern::kRandomReadWrite}};
}

struct BenchFlags {
  tools::BenchOptions bench;
  std::optional<Pattern> pattern;
  std::optional<std::uint32_t> depth;
  std::optional<std::uint32_t> queues;
  std::optional<Strategy> strategy;
  std::optional<std::uint64_t> operations_per_queue;
  std::string channel;
  bool json = false;
};

Result<> refuse_both(bool both, std::string_view one, std::string_view other) {
  if (!both) return {};
  return fail(Errc::kInvalidArgument, "give {} or {}, not both", one, other);
}

Result<> refuse_conflicts(const BenchFlags& flags) {
  const tools::BenchOptions& bench = flags.bench;
  FARBLOCK_TRY(refuse_both(bench.rate != 0 && bench.batch_size != 0, "--rate", "--batch-size"));
  FARBLOCK_TRY(refuse_both(flags.pattern && flags.strategy, "--pattern", "--execution-strategy"));
  FARBLOCK_TRY(
      refuse_both(bench.io_size_bytes && bench.blocks_per_io, "--io-size", "--blocks-per-io"));
  FARBLOCK_TRY(refuse_both(bench.operations && flags.operations_per_queue, "--operations",
                           "--run-limit-operation-count"));
  return refuse_both(!bench.address.empty() && !flags.channel.empty(), "an address",
                     "--command-channel-name");
}

Result<> apply_strategy(Strategy strategy, tools::BenchOptions& bench) {
  if (strategy == Strategy::kReadOnlyValidity && bench.content_path.empty()) {
    return fail(Errc::kInvalidArgument,
                "read_only_data_validity_test needs --storage-plain-content FILE to compare with");
  }
  const bool reads = strategy == Strategy::kRead || strategy == Strategy::kReadOnlyValidity;
  bench.pattern = reads ? Pattern::kRead : Pattern::kWrite;
  if (!bench.io_size_bytes) bench.blocks_per_io = bench.blocks_per_io.value_or(1);
  if (strategy == Strategy::kReadOnlyValidity || strategy == Strategy::kReadWriteValidity) {
    bench.verify = true;
  } else if (!bench.duration && !bench.operations) {
    bench.operations = kDocaOperations * bench.queues;
  }
  return {};
}

Result<tools::BenchOptions> resolve_options(const BenchFlags& flags) {
  FARBLOCK_TRY(refuse_conflicts(flags));
  tools::BenchOptions bench = flags.bench;
  bench.pattern = flags.pattern.value_or(bench.pattern);
  bench.depth = flags.depth.value_or(flags.strategy ? kDocaDepth : bench.depth);
  bench.queues = flags.queues.value_or(std::max<std::size_t>(bench.cpus.size(), 1));
  if (flags.operations_per_queue) bench.operations = *flags.operations_per_queue * bench.queues;
  if (flags.strategy) {
    FARBLOCK_TRY(apply_strategy(*flags.strategy, bench));
  } else if (!bench.duration && !bench.operations) {
    bench.duration = std::chrono::seconds(5);
  }
  if (bench.batch_size > bench.depth) {
    return fail(Errc::kInvalidArgument, "--batch-size {} is above the depth; give 1 to {}",
                bench.batch_size, bench.depth);
  }
  if (bench.address.empty()) {
    const auto socket = os::channel_socket(flags.channel);
    FARBLOCK_TRY(socket);
    bench.address = "vhost:" + *socket;
  }
  // The first signal ends the run with its results; a second one ends the process.
  bench.interrupted = catch_stop_signals(SA_RESETHAND);
  return bench;
}

Result<> check_report(const tools::BenchOptions& options, const tools::BenchReport& report) {
  const tools::BenchFindings& found = report.findings;
  if (errors_of(found) > 0) {
    return fail(Errc::kIo, "{}: {} (failed requests: {}, mismatches: {})", options.address,
                found.first_problem, found.failures, found.mismatches);
  }
  if (*options.interrupted) return fail(Errc::kCancelled, "interrupted");
  if (report.verified && found.checked_bytes == 0) {
    log(options.disk.log, LogLevel::kWarning,
        "nothing could be verified; stamp the volume first with --pattern write --verify");
  }
  return {};
}

Result<> run_bench(const BenchFlags& flags) {
  const auto options = resolve_options(flags);
  FARBLOCK_TRY(options);
  const auto report = tools::bench(*options);
  if (!report && flags.bench.address.empty() && flags.channel.empty()) {
    return fail(report.error(), "no ADDRESS was given, so the default channel was used");
  }
  FARBLOCK_TRY(report);
  for (const auto& [name, pattern] : patterns()) {
    if (pattern != options->pattern) continue;
    (flags.json ? print_bench_json : print_bench_text)(*options, name, *report);
  }
  return check_report(*options, *report);
}

void add_own_flags(Command& command, BenchFlags& flags) {
  tools::BenchOptions& bench = flags.bench;
  command.argument("ADDRESS", bench.address, "The disk (the channel doca_storage_comch)");
  command.choice("pattern", flags.pattern, "What to do (randread)", patterns());
  command.size("io-size", bench.io_size_bytes, "Of each request (4KiB)", 512, 1U << 30);
  auto& depth =
      command.count("depth", flags.depth, "Requests in flight on each queue (32)", 1, 65536);
  depth.aliases = "--transaction-count,--task-count";
  command.count("queues", flags.queues, "Each has a thread (one for each --cpu, or 1)", 1,
                kMaxQueues);
  command.count("cpu", bench.cpus, "Pin a queue's thread to this core; may be repeated");
  command.count("batch-size", bench.batch_size, "Requests for each submit (all that are ready)", 1);
  command.count("rate", bench.rate, "Requests a second, over all queues (as many as possible)", 1);
  command.seconds("seconds", bench.duration, "How long to run (5)");
  command.count("operations", bench.operations, "End after this many, over all queues", 1);
  command.toggle("verify", bench.verify, "Stamp what is written and check what is read");
  command.count("seed", bench.seed, "For the offsets and the stamps (random)");
  command.toggle("overwrite", bench.overwrite,
                 "Allow writes to a volume that is not ram, is shared, or is taken by --force");
  command.toggle("json", flags.json, "Print JSON");
  add_io_flags(command, bench.disk);
  add_connection_flags(command, bench.disk);
}

void add_doca_flags(Command& command, BenchFlags& flags) {
  command.group("As in DOCA's storage initiator");
  command.choice("execution-strategy", flags.strategy, "In place of --pattern",
                 {{"read_throughput_test", Strategy::kRead},
                  {"write_throughput_test", Strategy::kWrite},
                  {"read_only_data_validity_test", Strategy::kReadOnlyValidity},
                  {"read_write_data_validity_test", Strategy::kReadWriteValidity}});
  command.text("storage-plain-content", flags.bench.content_path, "FILE",
               "What reads must match, and what writes write");
  command.count("run-limit-operation-count", flags.operations_per_queue,
                "End after this many operations on each queue", 1, UINT64_MAX / kMaxQueues);
  command.count("blocks-per-io", flags.bench.blocks_per_io, "The I/O size, in blocks", 1);
  command.text("command-channel-name", flags.channel, "NAME",
               "In place of ADDRESS: a bridge's socket in the runtime folder");
}

}  // namespace

void add_bench(Command& program) {
  Command& command = program.subcommand("bench", "Measure a disk, and verify its data");
  auto& flags = command.keep<BenchFlags>();
  add_own_flags(command, flags);
  add_doca_flags(command, flags);
  command.footer = kAddressForms;
  command.action = [&flags] { return run_bench(flags); };
}

}  // namespace farblock::cli
