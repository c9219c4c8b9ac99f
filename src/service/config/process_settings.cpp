#include "service/config/process_settings.h"

#include <limits>

#include "os/thread/thread.h"
#include "service/config/config_file.h"
#include "service/metrics/metrics_server.h"

namespace farblock::service {
namespace {

Result<unsigned> read_cpu(const Value& value) {
  const auto cpu = read_count(value.scalar, 0, std::numeric_limits<unsigned>::max());
  if (!cpu) {
    return fail(cpu.error().code,
                "{}; for several cores write --cpu 2 --cpu 3, or cpu = [2, 3] in a file",
                cpu.error().message);
  }
  FARBLOCK_TRY(os::check_cpu(*cpu));
  return *cpu;
}

}  // namespace

void declare_rdma_settings(SettingTable& table, fabric::DomainOptions& into) {
  table.group("RDMA");
  Setting& device =
      table.text("device", into.device, "DEVICE",
                 "An RDMA device's name or PCI address (the one that reaches the address)");
  device.aliases = "-d";
  table.count("traffic-class", into.traffic_class, "On RoCE, 0 to 255", 0, 255);
  table.count("service-level", into.service_level, "On InfiniBand, 0 to 15", 0, 15);
  table.seconds("ack-timeout", into.ack_timeout,
                "How long the device waits before it resends a lost packet (67ms)");
  table.toggle("shared-receive-queue", into.shared_receive_queue,
               "Let a worker's connections share one pool of receive buffers");
  table.group(SettingTable::kDefaultGroup);
}

void declare_process_settings(SettingTable& table, ProcessSettings& into) {
  table.typed("socket-mode", into.sockets.mode, "MODE", "Of the sockets that clients use (0600)",
              read_mode);
  table.custom("socket-group", "GROUP", "Their group, by name or number",
               [&into](const Value& value) {
                 into.sockets.group = value.text();
                 return os::check(into.sockets);
               });
  table.custom("metrics", "[HOST:]PORT", "Serve Prometheus metrics there (off)",
               [&into](const Value& value) {
                 into.metrics = value.text();
                 return check_metrics_address(into.metrics);
               });
  table.typed(
      "cpu", into.cpus, "N",
      "One worker, pinned to this core; repeatable (up to 4 within the CPU quota, unpinned)",
      read_cpu);
  table.toggle("busy-poll", into.busy_poll,
               "Workers never sleep; for cores that nothing else needs");
  using enum LogLevel;
  table.choice("log-level", into.log_level, "The least that is logged (info)",
               {{"debug", kDebug}, {"info", kInfo}, {"warning", kWarning}, {"error", kError}});
  declare_rdma_settings(table, into.fabric);
}

void declare_daemon_flags(SettingTable& flags, const SettingTable& settings, Invocation& into) {
  flags.text("config", into.config_file, "FILE",
             "Settings in TOML; a flag replaces the key of its name");
  flags.toggle("check", into.check_only, "Validate the settings, and exit");
  for (const Setting& setting : settings.settings()) {
    const auto record = [&entries = into.flags, name = setting.name](const Value& value) {
      if (entries.empty() || entries.back().name != name) entries.push_back({name});
      entries.back().values.push_back(value);
      return Result<>();
    };
    flags.group(setting.group);
    Setting& flag = flags.custom(setting.name, setting.form, setting.help, record);
    flag.aliases = setting.aliases;
    flag.is_repeated = setting.is_repeated;
  }
}

Result<> store_invocation(const SettingTable& table, const Invocation& invocation,
                          ProcessSettings& process) {
  Result<std::vector<Entry>> entries;
  if (!invocation.config_file.empty()) entries = read_config_file(invocation.config_file);
  FARBLOCK_TRY(entries);
  for (const Entry& flag : invocation.flags) {
    std::erase_if(*entries, [&](const Entry& entry) { return entry.name == flag.name; });
    entries->push_back(flag);
  }
  FARBLOCK_TRY(table.store(*entries));
  for (const Entry& entry : *entries) {
    if (table.find(entry.name)->is_reloadable) continue;
    for (const Value& value : entry.values) {
      const bool* const on = std::get_if<bool>(&value.scalar);
      if (on == nullptr || *on) process.restart_only[entry.name].push_back(value.text());
    }
  }
  return {};
}

std::vector<std::string> needing_restart(const ProcessSettings& running,
                                         const ProcessSettings& wanted) {
  std::vector<std::string> names;
  for (const auto& [name, values] : wanted.restart_only) {
    const auto found = running.restart_only.find(name);
    if (found == running.restart_only.end() || found->second != values) names.push_back(name);
  }
  for (const auto& [name, values] : running.restart_only) {
    if (!wanted.restart_only.contains(name)) names.push_back(name);
  }
  return names;
}

}  // namespace farblock::service
