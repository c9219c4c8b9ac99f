// The settings that both daemons have, and how flags and a file combine.
#include "service/config/flags.h"

#include <algorithm>
#include <limits>

#include "os/text/units.h"
#include "os/thread/thread.h"
#include "service/config/config_file.h"
#include "service/config/values.h"
#include "service/metrics/metrics.h"

namespace farblock::service {
namespace {

template <typename T>
Setting::Take store_small(std::optional<T>& into, T most) {
  return store(into, [most](const std::string& text) {
    return read_count(text, 0, most).map([](std::uint64_t count) { return static_cast<T>(count); });
  });
}

Result<> take_cpu(const Value& value, std::vector<unsigned>& into) {
  const auto cpu = read_count(value.text, 0, std::numeric_limits<unsigned>::max());
  if (!cpu) {
    return fail(cpu.error().code,
                "{}; for several cores write --cpu 2 --cpu 3, or cpu = [2, 3] in a file",
                cpu.error().message);
  }
  into.push_back(static_cast<unsigned>(*cpu));
  return os::check_cpu(into.back());
}

auto read_log_level(const std::string& text) {
  return read_choice(text, {"debug", "info", "warning", "error"}).map([](std::size_t index) {
    return static_cast<LogLevel>(index);
  });
}

}  // namespace

Table rdma_settings(fabric::DomainOptions& into) {
  Table table{
      {.key = "device",
       .form = "DEVICE",
       .help = "An RDMA device's name or PCI address (the one that reaches the address)",
       .take = store_text(into.device),
       .letter = 'd'},
      {"traffic-class", "N", "On RoCE, 0 to 255",
       store_small<std::uint8_t>(into.traffic_class, 255)},
      {"service-level", "N", "On InfiniBand, 0 to 15",
       store_small<std::uint8_t>(into.service_level, 15)},
      {"ack-timeout", "SECONDS", "How long the device waits before it resends a lost packet (67ms)",
       store(into.ack_timeout,
             [](const std::string& text) { return parse_duration(text, false); })},
      {"shared-receive-queue", "", "Let a worker's connections share one pool of receive buffers",
       store_switch(into.shared_receive_queue)}};
  for (Setting& setting : table) setting.group = "RDMA";
  return table;
}

Table with_process_settings(Table own, ProcessSettings& into) {
  const Table common{
      {"socket-mode", "MODE", "Of the sockets that clients use (0600)",
       store(into.sockets.mode, read_mode)},
      {"socket-group", "GROUP", "Their group, by name or number",
       [&into](const Value& value) {
         into.sockets.group = value.text;
         return os::check(into.sockets);
       }},
      {"metrics", "[HOST:]PORT", "Serve Prometheus metrics there (off)",
       [&into](const Value& value) {
         into.metrics = value.text;
         return check_metrics_address(value.text);
       }},
      {.key = "cpu",
       .form = "N",
       .help =
           "One worker, pinned to this core; repeatable (up to 4 within the CPU quota, unpinned)",
       .take = [&into](const Value& value) { return take_cpu(value, into.cpus); },
       .repeated = true},
      {"busy-poll", "", "Workers never sleep; for cores that nothing else needs",
       store_switch(into.busy_poll)},
      {"log-level", "WORD", "The least that is logged (info): debug, info, warning, error",
       store(into.log_level, read_log_level)}};
  for (const Table& part : {common, rdma_settings(into.fabric)}) {
    own.insert(own.end(), part.begin(), part.end());
  }
  return own;
}

Result<> take_invocation(const Table& table, const Invocation& invocation,
                         ProcessSettings& process) {
  std::vector<Entry> entries;
  if (!invocation.config_file.empty()) {
    auto in_file = read_config_file(invocation.config_file);
    FARBLOCK_TRY(in_file);
    entries = std::move(*in_file);
  }
  for (const Entry& flag : invocation.flags) {
    std::erase_if(entries, [&](const Entry& entry) { return entry.key == flag.key; });
    entries.push_back(flag);
  }
  FARBLOCK_TRY(take_all(table, entries));
  for (const Entry& entry : entries) {
    if (std::ranges::find(table, entry.key, &Setting::key)->reloaded) continue;
    for (const Value& value : entry.values) {
      const bool off = value.type == Value::Type::kBoolean && value.text == "false";
      if (!off) process.fixed[entry.key].push_back(value.text);
    }
  }
  return {};
}

std::vector<std::string> needing_restart(const ProcessSettings& running,
                                         const ProcessSettings& wanted) {
  std::vector<std::string> keys;
  for (const auto& [key, values] : wanted.fixed) {
    const auto found = running.fixed.find(key);
    if (found == running.fixed.end() || found->second != values) keys.push_back(key);
  }
  for (const auto& [key, values] : running.fixed) {
    if (!wanted.fixed.contains(key)) keys.push_back(key);
  }
  return keys;
}

const char* implied_scheme(const fabric::DomainOptions& fabric) {
  return fabric.device.empty() ? "tcp" : "rdma";
}

Table declarations_of(Table table) {
  for (Setting& setting : table) {
    setting.take = nullptr;
    setting.take_table = nullptr;
  }
  return table;
}

}  // namespace farblock::service
