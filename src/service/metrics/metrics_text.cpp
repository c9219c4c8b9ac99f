#include "service/metrics/metrics_text.h"

#include <fmt/format.h>

#include <map>

#include "os/error.h"
#include "service/log/log_text.h"

namespace farblock::service {
namespace {

// Returns NAME="VALUE". A literal \x is escaped, so that it cannot equal an escape of one_line().
std::string label(std::string_view name, std::string value) {
  for (auto at = value.find("\\x"); at != std::string::npos; at = value.find("\\x", at + 1)) {
    value.insert(at + 1, "x5c");
  }
  std::string text = fmt::format("{}=\"", name);
  for (const char letter : one_line(value)) {
    if (letter == '\\' || letter == '"') text += '\\';
    text += letter;
  }
  return text + '"';
}

// Takes samples in any order, and keeps those of one metric together.
class MetricsPage {
 public:
  explicit MetricsPage(std::string_view daemon) : prefix_(fmt::format("farblock_{}_", daemon)) {
    gauge("info", "Always 1.", label("version", std::string(version())), 1);
  }

  void gauge(std::string_view name, std::string_view help, std::string_view labels, auto value) {
    sample(family(name, "gauge", help), name, labels, value);
  }

  void gauge_if_known(std::string_view name, std::string_view help, std::string_view labels,
                      std::optional<std::uint64_t> value) {
    if (value) gauge(name, help, labels, *value);
  }

  void counter(std::string_view name, std::string_view help, std::string_view labels,
               std::uint64_t value) {
    sample(family(name, "counter", help), name, labels, value);
  }

  // Includes zeros, because rate() misses the first error of a counter that appears with it.
  void causes(std::string_view name, std::string_view help, std::string_view labels,
              const std::array<std::uint64_t, block::kErrorCauses>& counts) {
    for (std::size_t i = 0; i < counts.size(); ++i) {
      if (cause_name(i).empty()) continue;
      counter(name, help,
              fmt::format("{}{}cause=\"{}\"", labels, labels.empty() ? "" : ",", cause_name(i)),
              counts[i]);
    }
  }

  void io(std::string_view labels, const block::IoCounts& counts) {
    for (std::size_t i = 0; i < block::kOpCount; ++i) {
      const std::string kind = fmt::format("{},operation=\"{}\"", labels, block::kOpMetricNames[i]);
      counter("operations_total", "Requests that succeeded.", kind, counts.operations[i]);
      if (static_cast<block::Op>(i) == block::Op::kFlush) continue;
      counter("bytes_total", "Bytes of the requests that succeeded.", kind, counts.bytes[i]);
    }
    causes("errors_total", "Requests that failed.", labels, counts.errors);
    latency(labels, counts.latency);
  }

  void polls(std::size_t worker, const os::PollCounts& counts) {
    const std::string labels = label("worker", std::to_string(worker));
    counter("polls_total", "A worker's looks for work.", labels, counts.hits + counts.misses);
    counter("poll_hits_total", "The looks that found work.", labels, counts.hits);
  }

  [[nodiscard]] std::string text() const {
    std::string all;
    for (const auto& [name, lines] : families_) all += lines;
    return all;
  }

 private:
  void latency(std::string_view labels, const block::Histogram& times) {
    std::string& lines = family("latency_seconds", "histogram", "Of a sample of the requests.");
    std::uint64_t so_far = 0;
    for (std::size_t i = 0; i < times.buckets.size(); ++i) {
      so_far += times.buckets[i];
      const std::string bound = i + 1 == times.buckets.size()
                                    ? "+Inf"
                                    : fmt::format("{}", in_seconds(block::Histogram::bound(i)));
      sample(lines, "latency_seconds_bucket", fmt::format("{},le=\"{}\"", labels, bound), so_far);
    }
    sample(lines, "latency_seconds_sum", labels, in_seconds(times.sum));
    sample(lines, "latency_seconds_count", labels, so_far);
  }

  std::string& family(std::string_view name, std::string_view type, std::string_view help) {
    std::string& lines = families_[name];
    if (lines.empty()) {
      lines = fmt::format("# HELP {0}{1} {2}\n# TYPE {0}{1} {3}\n", prefix_, name, help, type);
    }
    return lines;
  }

  void sample(std::string& lines, std::string_view name, std::string_view labels,
              auto value) const {
    lines += labels.empty() ? fmt::format("{}{} {}\n", prefix_, name, value)
                            : fmt::format("{}{}{{{}}} {}\n", prefix_, name, labels, value);
  }

  std::string prefix_;
  std::map<std::string_view, std::string> families_;
};

// Adds what a target's volume and a local disk's have alike.
void add_space_and_load(MetricsPage& page, std::string_view labels,
                        const exports::VolumeStatus& volume) {
  page.gauge_if_known("free_bytes", "The space that the volume's storage has left.", labels,
                      volume.free_bytes);
  page.gauge("in_flight", "Requests that have arrived and are not answered yet.", labels,
             volume.in_flight);
  page.gauge("oldest_request_seconds", "The age of the oldest request in flight.", labels,
             in_seconds(volume.oldest_request));
  page.gauge("stalled", "1 while a request is slow in the storage.", labels,
             volume.state == "stalled" ? 1 : 0);
  page.counter("delayed_requests_total", "Requests that have waited for the volume's limits.",
               labels, volume.delayed);
  if (const std::uint64_t iops = volume.limits.iops; iops != 0) {
    page.gauge("limit_iops", "The volume's limit on requests in a second.", labels, iops);
  }
  if (const std::uint64_t rate = volume.limits.bytes_per_second; rate != 0) {
    page.gauge("limit_bytes_per_second", "The volume's limit on bandwidth.", labels, rate);
  }
}

void add_used_space(MetricsPage& page, std::string_view labels,
                    const exports::VolumeStatus& volume) {
  page.gauge_if_known("used_bytes", "The space that the volume takes.", labels, volume.used_bytes);
}

void add_pool(MetricsPage& page, const target::PoolStatus& pool) {
  page.gauge("pool_readable", "1 unless the pool cannot be read.", "", pool.cause.empty() ? 1 : 0);
  page.gauge_if_known("pool_used_bytes", "The used space of the pool's storage.", "",
                      pool.used_bytes);
  page.gauge_if_known("pool_free_bytes", "The free space of the pool's storage.", "",
                      pool.free_bytes);
  page.gauge("pool_jobs", "Commands that are running in the pool.", "", pool.jobs.size());
}

void add_old_keys(MetricsPage& page, const std::vector<target::KeyStatus>& keys) {
  std::map<std::string, std::size_t> users;
  for (const target::KeyStatus& key : keys) users[key.name] += key.is_old ? key.users.size() : 0;
  for (const auto& [name, count] : users) {
    page.gauge("old_key_sessions", "Sessions that use an old key of this name.", label("key", name),
               count);
  }
}

std::string metrics_of(const target::Status& status) {
  MetricsPage page("target");
  for (const exports::VolumeStatus& volume : status.volumes) {
    const std::string labels = label("volume", volume.name);
    page.gauge("serving", "1 while the volume's state is serving.", labels,
               volume.state == "serving" ? 1 : 0);
    page.gauge("size_bytes", "The volume's size.", labels, volume.size_bytes);
    add_used_space(page, labels, volume);
    // The rest is 70 lines, and a pool may have many thousands of volumes that nobody has used.
    if (!volume.is_open && volume.attaches == 0) continue;
    add_space_and_load(page, labels, volume);
    page.gauge("sessions", "Initiators attached to the volume.", labels, volume.sessions.size());
    page.gauge("claimed", "1 while a writer holds the claim.", labels, volume.claim ? 1 : 0);
    page.counter("attaches_total", "Sessions begun.", labels, volume.attaches);
    page.counter("reconnects_total", "Sessions that followed a lost one.", labels,
                 volume.reconnects);
    page.counter("failed_syncs_total", "Syncs that failed.", labels, volume.failed_syncs);
    page.io(labels, volume.io);
  }
  if (status.pool) add_pool(page, *status.pool);
  add_old_keys(page, status.rotating_keys);
  page.gauge("connections", "Control connections and queues.", "", status.connections);
  page.causes("refusals_total", "Connections and control steps refused.", "", status.refusals);
  for (std::size_t i = 0; i < status.workers.size(); ++i) page.polls(i, status.workers[i].polls);
  return page.text();
}

std::string metrics_of(const BridgeStatus& status) {
  MetricsPage page("bridge");
  for (const bridge::DiskStatus& disk : status.disks) {
    const std::string labels = label("disk", disk.socket);
    for (std::size_t i = 0; i < bridge::kDiskStateNames.size(); ++i) {
      page.gauge("state", "1 for the state of the disk's connection to its target.",
                 fmt::format("{},state=\"{}\"", labels, bridge::kDiskStateNames[i]),
                 static_cast<std::size_t>(disk.state) == i ? 1 : 0);
    }
    page.gauge("size_bytes", "The volume's size, as last seen.", labels, disk.size_bytes);
    page.gauge("claimed", "1 while the disk holds the claim.", labels, disk.holds_claim ? 1 : 0);
    page.counter("reconnects_total", "Times that the disk got its target back.", labels,
                 disk.reconnects);
    page.io(labels, disk.io);
    if (const auto local = status.volumes.find(disk.socket); local != status.volumes.end()) {
      page.gauge("serving", "1 while a local disk's volume is open and sound.", labels,
                 local->second.state == "serving" ? 1 : 0);
      page.counter("failed_syncs_total", "Syncs of a local disk's volume that failed.", labels,
                   local->second.failed_syncs);
      add_used_space(page, labels, local->second);
      add_space_and_load(page, labels, local->second);
    }
  }
  for (std::size_t i = 0; i < status.workers.size(); ++i) page.polls(i, status.workers[i]);
  return page.text();
}

}  // namespace

std::string metrics_text(const Snapshot& snapshot) {
  return std::visit([](const auto& status) { return metrics_of(status); }, snapshot.daemon);
}

}  // namespace farblock::service
