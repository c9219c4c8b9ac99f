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

  void gauge(std::string_view name, std::string_view help, std::string_view labels,
             std::uint64_t value) {
    sample(family(name, "gauge", help), name, labels, value);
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

std::string metrics_of(const target::Status& status) {
  MetricsPage page("target");
  for (const exports::VolumeStatus& volume : status.volumes) {
    const std::string labels = label("volume", volume.name);
    page.gauge("serving", "1 unless the volume is being opened.", labels,
               volume.state == "serving" ? 1 : 0);
    page.gauge("size_bytes", "The volume's size.", labels, volume.size_bytes);
    page.gauge("sessions", "Initiators attached to the volume.", labels, volume.sessions.size());
    page.gauge("claimed", "1 while a writer holds the claim.", labels, volume.claim ? 1 : 0);
    page.counter("attaches_total", "Sessions begun.", labels, volume.attaches);
    page.counter("reconnects_total", "Sessions that followed a lost one.", labels,
                 volume.reconnects);
    page.counter("failed_syncs_total", "Syncs that failed.", labels, volume.failed_syncs);
    page.io(labels, volume.io);
  }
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
