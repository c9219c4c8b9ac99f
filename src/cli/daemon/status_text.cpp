#include "cli/daemon/status_text.h"

#include "cli/output.h"
#include "initiator/address.h"
#include "os/text/lists.h"
#include "os/text/units.h"
#include "service/log/log_text.h"
#include "service/nvme_offer.h"

namespace farblock::cli {
namespace {

// Whatever a daemon sends, a line stays one line.
void print_heading(std::string_view text) { print_out("{}\n", service::one_line(text)); }

void print_field(std::string_view name, std::string_view text) {
  if (!text.empty()) print_heading(fmt::format("    {:<9} {}", name, text));
}

std::string counted(const Json& number, std::string_view noun) {
  return fmt::format("{} {}{}", number.count(), noun, number.count() == 1 ? "" : "s");
}

// Returns "" for a member that is null.
std::string clause(std::string_view before, const Json& member) {
  return member.is_null() ? "" : fmt::format("{}{}", before, member.text());
}

std::string age_text(std::uint64_t seconds) {
  if (seconds < 120) return fmt::format("{} s", seconds);
  if (seconds < 2 * 3600) return fmt::format("{} min", seconds / 60);
  if (seconds < 48 * 3600) return fmt::format("{} h", seconds / 3600);
  return fmt::format("{} days", seconds / (24 * 3600));
}

std::string causes_text(const Json& causes) {
  const auto part = [&](const auto& name) {
    return fmt::format("{} {}", causes[name].count(), name);
  };
  return join(texts_of(causes.names(), part), ", ");
}

void print_traffic(const Json& entry) {
  const Json io = entry["io"];
  print_field("now", fmt::format("{} operations/s, {}/s", io["iops"].count(),
                                 format_size(io["bytes_per_second"].count())));
  if (const Json latency = io["latency_us"]; !latency.is_null()) {
    print_field("latency",
                fmt::format("mean {:.1f}  p50 {:.1f}  p99 {:.1f} us", latency["mean"].number(),
                            latency["p50"].number(), latency["p99"].number()));
  }
  print_field(
      "in all",
      fmt::format("{}, {} read, {} written, {}", counted(io["operations"], "operation"),
                  format_size(io["read_bytes"].count()), format_size(io["written_bytes"].count()),
                  counted(entry["reconnects"], "reconnect")));
  print_field("errors", causes_text(io["errors"]));
}

std::string options_text(const Json& volume) {
  return fmt::format("{}{}", volume["read_only"].is_true() ? ", read-only" : "",
                     volume["shared"].is_true() ? ", shared" : "");
}

void print_failed_syncs(const Json& volume) {
  if (volume["failed_syncs"].count() == 0) return;
  print_field("errors", counted(volume["failed_syncs"], "failed sync"));
}

std::string space_text(const Json& entry) {
  std::vector<std::string> parts;
  for (const std::string kind : {"used", "free"}) {
    const Json bytes = entry[kind + "_bytes"];
    if (!bytes.is_null()) parts.push_back(format_size(bytes.count()) + " " + kind);
  }
  return join(parts, ", ");
}

void print_space_and_load(const Json& volume) {
  print_field("space", space_text(volume));
  if (const Json limits = volume["limits"]; !limits.is_null()) {
    const std::uint64_t iops = limits["iops"].count();
    const std::uint64_t rate = limits["bytes_per_second"].count();
    print_field("limits", fmt::format("{}{}{} delayed",
                                      iops == 0 ? "" : fmt::format("{} operations/s, ", iops),
                                      rate == 0 ? "" : format_size(rate) + "/s, ",
                                      counted(volume["delayed_requests"], "request")));
  }
  if (volume["in_flight"].count() == 0) return;
  print_field("in flight",
              fmt::format("{}, the oldest for {:.1f} s", counted(volume["in_flight"], "request"),
                          volume["oldest_request_seconds"].number()));
}

void print_volume(const Json& volume) {
  const std::string state = volume["state"].text();
  print_heading(fmt::format("  volume {}: {}, {}{}", volume["name"].text(), state,
                            format_size(volume["size_bytes"].count()), options_text(volume)));
  print_field("cause", volume["error"].text());
  for (const Json& command : volume["nvme"]["connect"].items()) print_field("nvme", command.text());
  if (volume["nvme"]["needs_secrets"].is_true()) print_field("secrets", service::kSecretsHint);
  if (const Json claim = volume["claim"]; !claim.is_null()) {
    print_field("claim", fmt::format("{}{}, generation {}{}", claim["initiator"].text(),
                                     clause(", key ", claim["key"]), claim["generation"].count(),
                                     claim["connected"].is_true() ? "" : ", not connected"));
  }
  for (const Json& session : volume["sessions"].items()) {
    print_field(
        "session",
        fmt::format("{}{}{}: {}, {}{}, {}, from {}", session["initiator"].text(),
                    clause(", key ", session["key"]),
                    session["uses_old_key"].is_true() ? " (old)" : "", session["state"].text(),
                    session["read_only"].is_true() ? "reads" : "writes",
                    session["reads_snapshot"].is_true() ? " a snapshot" : "",
                    counted(session["queues"], "queue"), session["peer"].text()));
  }
  print_space_and_load(volume);
  print_traffic(volume);
  print_failed_syncs(volume);
}

void print_disk(const Json& disk) {
  const std::uint64_t size_bytes = disk["size_bytes"].count();
  print_heading(fmt::format("  disk {}: {}{}", disk["socket"].text(), disk["state"].text(),
                            size_bytes == 0 ? "" : ", " + format_size(size_bytes)));
  print_field("cause", disk["error"].text());
  const std::string in_use = disk["address_in_use"].text();
  for (const Json& address : disk["addresses"].items()) {
    // The list has the addresses as they were given, perhaps without the default port.
    const auto parsed = initiator::DiskAddress::parse(address.text());
    const bool is_in_use = (parsed ? parsed->to_string() : address.text()) == in_use;
    print_field("address", address.text() + (is_in_use ? ", in use" : ""));
  }
  const Json volume = disk["volume"];
  if (!volume.is_null()) {
    // The disk's cause usually ends with the volume's.
    const bool is_told = disk["error"].text().ends_with(volume["error"].text());
    print_field("volume", volume["state"].text() + options_text(volume) +
                              (is_told ? "" : clause(": ", volume["error"])));
  }
  print_field("client", disk["client"].text());
  print_field("memory", disk["guest_memory"].text());
  if (disk["holds_claim"].is_true()) print_field("claim", "held, as " + disk["initiator"].text());
  print_space_and_load(volume);
  print_traffic(disk);
  print_failed_syncs(volume);
}

void print_pool(const Json& pool) {
  if (pool.is_null()) return;
  print_heading("  pool " + pool["name"].text());
  print_field("cause", pool["error"].text());
  print_field("space", space_text(pool));
  for (const Json& job : pool["jobs"].items()) {
    const std::uint64_t total_bytes = job["total_bytes"].count();
    print_field("running",
                fmt::format("{} {}{}{}", job["command"].text(), job["volume"].text(),
                            clause(" from ", job["source"]),
                            total_bytes == 0
                                ? ""
                                : fmt::format(", {} of {}", format_size(job["done_bytes"].count()),
                                              format_size(total_bytes))));
  }
}

void print_rotating_key(const Json& key) {
  const std::vector<Json> users = key["users"].items();
  const bool is_old = key["old"].is_true();
  print_heading(fmt::format("  key {}, {} ({}): {}", key["name"].text(), is_old ? "old" : "new",
                            key["file"].text(), counted(users.size(), "session")));
  if (!is_old) return;
  for (const Json& user : users) {
    print_field("used by", fmt::format("{}, on {}, from {}", user["initiator"].text(),
                                       user["volume"].text(), user["peer"].text()));
  }
}

}  // namespace

void print_daemon(const Json& daemon, bool every_volume) {
  const std::string title = fmt::format("{} {}", daemon["kind"].text(), daemon["pid"].count());
  if (!daemon["error"].is_null()) return print_heading(title + clause(": ", daemon["error"]));
  print_heading(fmt::format("{}: version {}, up {}{}", title, daemon["version"].text(),
                            age_text(daemon["uptime_seconds"].count()),
                            clause(", from ", daemon["config_file"])));
  if (const std::string refusals = causes_text(daemon["refusals"]); !refusals.empty()) {
    print_heading("  refused: " + refusals);
  }
  for (const Json& key : daemon["rotating_keys"].items()) print_rotating_key(key);
  print_pool(daemon["pool"]);
  std::size_t unused = 0;
  for (const Json& volume : daemon["volumes"].items()) {
    const bool is_unused = volume["in_pool"].is_true() && !volume["open"].is_true() &&
                           volume["state"].text() == "serving";
    if (is_unused && !every_volume) {
      ++unused;
    } else {
      print_volume(volume);
    }
  }
  if (unused != 0) {
    print_heading(
        fmt::format("  not in use: {} of the pool; see `farblock status VOLUME` or `farblock list`",
                    counted(unused, "volume")));
  }
  for (const Json& disk : daemon["disks"].items()) print_disk(disk);
}

}  // namespace farblock::cli
