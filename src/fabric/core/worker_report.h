// What a daemon's worker has done, as a line of the log.
#pragma once

#include <cstddef>
#include <cstdint>

#include "farblock/fabric.h"
#include "os/error.h"
#include "os/thread/waiter.h"

namespace farblock::fabric {

inline Counters& operator+=(Counters& total, const Counters& more) {
  total.work_requests += more.work_requests;
  total.doorbells += more.doorbells;
  total.signalled += more.signalled;
  total.writes += more.writes;
  total.reads += more.reads;
  total.copied_bytes += more.copied_bytes;
  return total;
}

struct WorkerReport {
  std::size_t worker;
  int core;
  std::uint64_t operations;
  os::PollCounts polls;
  Counters counters;
};

inline void log_report(const LogCallback& callback, const WorkerReport& report,
                       LogLevel level = LogLevel::kDebug) {
  const Counters& counters = report.counters;
  log(callback, level,
      "worker={} core={} operations={} poll_hits={} poll_misses={} work_requests={} doorbells={} "
      "signalled={} writes={} reads={} copied_bytes={}",
      report.worker, report.core, report.operations, report.polls.hits, report.polls.misses,
      counters.work_requests, counters.doorbells, counters.signalled, counters.writes,
      counters.reads, counters.copied_bytes);
}

}  // namespace farblock::fabric
