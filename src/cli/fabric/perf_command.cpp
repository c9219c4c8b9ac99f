// `farblock perf`: its server, its measuring client and its soak.
#include "tools/perf/perf.h"

#include <cstdio>

#include "cli/commands.h"
#include "cli/latency.h"
#include "cli/tool_flags.h"
#include "service/config/exposure.h"
#include "service/config/process_settings.h"

namespace farblock::cli {
namespace {

using tools::PerfMode;
using tools::PerfOperation;

template <typename T>
using Names = std::vector<std::pair<std::string, T>>;

Names<PerfOperation> operation_names() {
  using enum PerfOperation;
  return {{"send", kSend},
          {"tagged", kTagged},
          {"active", kActive},
          {"write", kWrite},
          {"write-immediate", kWriteImmediate},
          {"atomic-write", kAtomicWrite},
          {"read", kRead},
          {"flush", kFlush},
          {"persistent-flush", kPersistentFlush},
          {"compare-swap", kCompareSwap},
          {"fetch-add", kFetchAdd},
          {"write-batch", kWriteBatch},
          {"read-batch", kReadBatch}};
}

Names<PerfMode> mode_names() {
  return {{"latency", PerfMode::kLatency}, {"bandwidth", PerfMode::kBandwidth}};
}

template <typename T>
std::string name_in(const Names<T>& names, T value) {
  return names[static_cast<std::size_t>(value)].first;
}

/// After this, SIGINT and SIGTERM end the run cleanly.
const tools::PerfSettings& prepare_run(tools::PerfSettings& settings) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  settings.stop = catch_stop_signals();
  settings.fabric.log = log_to_standard_error();
  return settings;
}

tools::PerfSettings& add_settings(Command& command) {
  auto& settings = command.keep<tools::PerfSettings>();
  add_key_flag(command, settings.key);
  command.count("cpu", settings.cpu, "The core to run on");
  service::declare_rdma_settings(command, settings.fabric);
  return settings;
}

double per_second(double amount, Duration elapsed) { return amount / in_seconds(elapsed); }

void add_server(Command& command) {
  auto& options = command.keep<tools::PerfServerOptions>();
  command.text("listen", options.address, "ADDRESS", "Such as tcp://127.0.0.1:7420 or shm:SOCKET")
      .required();
  command.text("folder", options.folder, "PATH", "Allow persistent flushes, to files made here");
  command.size("memory", options.memory_bytes, "The most for all clients together (1GiB)", 1);
  auto& insecure = command.keep<bool>();
  command.toggle("insecure", insecure,
                 "Allow ucx over TCP and, with no key, let in everyone who can reach the address");
  auto& settings = add_settings(command);
  command.action = [&]() -> Result<> {
    if (!insecure) FARBLOCK_TRY(service::check_exposure(options.address, settings.key.has_value()));
    service::log_protection({options.address}, settings.key.has_value(),
                            log_to_standard_error(true));
    return tools::serve_perf(prepare_run(settings), options, [](const std::string& address) {
      std::printf("ready %s\n", address.c_str());
    });
  };
}

Json result_json(const tools::SweepResult& result) {
  const double rate = per_second(result.iterations, result.elapsed);
  Json json = Json::object({{"operation", name_in(operation_names(), result.operation)},
                            {"mode", name_in(mode_names(), result.mode)},
                            {"size_bytes", result.size_bytes},
                            {"iterations", result.iterations},
                            {"seconds", in_seconds(result.elapsed)},
                            {"operations_per_second", rate},
                            {"bytes_per_second", rate * result.operation_bytes()}});
  if (tools::is_batch(result.operation)) json.set("ranges", result.ranges);
  if (result.mode == PerfMode::kLatency) json.set("latency_us", latency_json(result.latencies));
  return json;
}

void print_row(const tools::SweepResult& result, bool starts_table) {
  const std::string name = name_in(operation_names(), result.operation);
  const std::string size = format_size(result.size_bytes);
  if (result.mode == PerfMode::kLatency) {
    if (starts_table) {
      std::printf("%-17s %10s %10s %10s %10s %10s %10s\n", "latency, us", "size", "min", "mean",
                  "p50", "p99", "max");
    }
    const tools::HdrHistogram& all = result.latencies;
    std::printf("%-17s %10s %10.3f %10.3f %10.3f %10.3f %10.3f\n", name.c_str(), size.c_str(),
                in_microseconds(all.min()), in_microseconds(all.mean()),
                in_microseconds(all.percentile(0.5)), in_microseconds(all.percentile(0.99)),
                in_microseconds(all.max()));
    return;
  }
  if (starts_table) {
    std::printf("%-17s %10s %14s %12s\n", "bandwidth", "size", "per second", "MiB/s");
  }
  const double rate = per_second(result.iterations, result.elapsed);
  std::printf("%-17s %10s %14.0f %12.1f\n", name.c_str(), size.c_str(), rate,
              rate * result.operation_bytes() / kMiB);
}

struct ClientFlags {
  tools::SweepOptions sweep;
  std::optional<Duration> time;
  bool json = false;
};

Result<> sweep(const tools::PerfSettings& settings, ClientFlags& flags) {
  tools::SweepOptions& options = flags.sweep;
  if (options.operations.empty()) {
    for (const auto& [name, operation] : operation_names()) {
      if (operation <= PerfOperation::kFlush) options.operations.push_back(operation);
    }
  }
  if (options.modes.empty()) options.modes = {PerfMode::kLatency, PerfMode::kBandwidth};
  if (options.sizes_bytes.empty()) options.sizes_bytes = {8, 64, 512, 4 * kKiB, 64 * kKiB, kMiB};
  if (options.iterations != UINT64_MAX) options.time = Duration::max();
  options.time = flags.time.value_or(options.time);

  Json results = Json::array();
  std::optional<PerfMode> table;
  FARBLOCK_TRY(tools::sweep_perf(settings, options, [&](const tools::SweepResult& result) {
    if (flags.json) {
      results.push(result_json(result));
      return;
    }
    if (table && table != result.mode) std::puts("");
    print_row(result, std::exchange(table, result.mode) != result.mode);
  }));
  if (flags.json) Json::object({{"address", options.address}, {"results", results}}).print();
  return {};
}

void add_client(Command& command) {
  auto& flags = command.keep<ClientFlags>();
  tools::SweepOptions& options = flags.sweep;
  command.argument("ADDRESS", options.address, "Of a perf server").required();
  command.choice("operation", options.operations, "Repeat for several (send to flush)",
                 operation_names());
  command.choice("mode", options.modes, "What to measure (both)", mode_names());
  command.size("size", options.sizes_bytes, "Repeat for several (six, from 8 to 1MiB)", 1,
               tools::kMaxPerfBytes);
  command.count("window", options.window, "Operations in flight, for bandwidth (128)", 1,
                tools::kMaxPerfWindow);
  command.count("ranges", options.batch.ranges, "In each batch, each of --size (64)", 1,
                fabric::kMaxBatchRanges);
  command.size("span", options.batch.span_bytes, "The memory that batches scatter over (64MiB)", 1,
               tools::kMaxPerfBytes);
  command.toggle("one-by-one", options.batch.one_by_one,
                 "Post a batch's ranges singly, to compare");
  command.seconds("seconds", flags.time, "Of each test (0.25)");
  command.count("iterations", options.iterations, "End each test after so many operations", 1);
  command.toggle("json", flags.json, "Print JSON");
  auto& settings = add_settings(command);
  command.action = [&] { return sweep(prepare_run(settings), flags); };
}

Json report_json(const tools::SoakReport& report) {
  return Json::object(
      {{"seconds", in_seconds(report.elapsed)},
       {"reads", report.reads},
       {"writes", report.writes},
       {"bytes", report.bytes},
       {"operations_per_second", per_second(report.reads + report.writes, report.elapsed)},
       {"bytes_per_second", per_second(report.bytes, report.elapsed)},
       {"interrupted", report.interrupted},
       {"reconnects", report.reconnects},
       {"connected", report.connected},
       {"latency_us", latency_json(report.latencies)}});
}

void print_report(std::FILE* to, const char* label, const tools::SoakReport& report) {
  const std::string line = fmt::format(
      "{} {:.1f} s: {} reads, {} writes, {:.0f}/s, {:.1f} MiB/s; {} connected, {} reconnects, {} "
      "interrupted; us: {}\n",
      label, in_seconds(report.elapsed), report.reads, report.writes,
      per_second(report.reads + report.writes, report.elapsed),
      per_second(report.bytes, report.elapsed) / kMiB, report.connected, report.reconnects,
      report.interrupted, latency_text(report.latencies));
  std::fputs(line.c_str(), to);
}

Result<> read_size_range(const std::string& text, tools::SoakOptions& into) {
  const std::size_t colon = text.find(':');
  FARBLOCK_TRY(
      assign(into.min_bytes, service::read_size(text.substr(0, colon), 1, tools::kMaxPerfBytes)));
  const std::string max = colon == std::string::npos ? text : text.substr(colon + 1);
  return assign(into.max_bytes, service::read_size(max, into.min_bytes, tools::kMaxPerfBytes));
}

void add_soak(Command& command) {
  auto& options = command.keep<tools::SoakOptions>();
  auto& json = command.keep<bool>();
  command.argument("ADDRESS", options.addresses, "Of perf servers, all of one provider").required();
  command.count("clients", options.clients, "Connections to each server (1)", 1, 65536);
  command.custom("size", "MIN[:MAX]", "Of each request, chosen evenly (4KiB)",
                 [&](const Value& value) { return read_size_range(value.text(), options); });
  command.count("read-percent", options.read_percent, "The rest are writes (50)", 0, 100);
  command.count("window", options.window, "Requests in flight on each connection (16)", 1,
                tools::kMaxPerfWindow);
  command.size("chunk-size", options.chunk_bytes, "Scatter data in up to 32 pieces of this size", 1,
               tools::kMaxPerfBytes);
  command.choice("messages", options.tagged, "What carries the requests (active)",
                 {{"active", false}, {"tagged", true}});
  command.count("seed", options.seed, "For the requests and their data (1)");
  command.count("retries", options.retries, "In a row, for each connection (10)");
  command.seconds("retry-interval", options.retry_interval, "Before each retry (1)",
                  Zero::kAllowed);
  command.seconds("timeout", options.timeout, "Silence that ends a connection (30)");
  command.seconds("report-interval", options.report_interval, "Between reports (1)");
  command.seconds("seconds", options.time, "End after this long (when interrupted)");
  command.count("iterations", options.iterations, "End after so many requests", 1);
  command.toggle("json", json, "Print the totals as JSON, and the reports on standard error");
  auto& settings = add_settings(command);
  command.action = [&]() -> Result<> {
    const auto total = tools::soak_perf(prepare_run(settings), options, [&](const auto& report) {
      print_report(json ? stderr : stdout, "last", report);
    });
    FARBLOCK_TRY(total);
    json ? report_json(*total).print() : print_report(stdout, "all", *total);
    return {};
  };
}

}  // namespace

void add_perf(Command& program) {
  Command& perf = program.subcommand("perf", "Measure or soak the fabric between two processes");
  add_server(perf.subcommand("server", "Answer any number of perf clients"));
  add_client(perf.subcommand("client", "Measure each operation's latency and bandwidth"));
  add_soak(perf.subcommand("soak", "Run checked reads and writes, through failures"));
}

}  // namespace farblock::cli
