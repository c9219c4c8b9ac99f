// The work of `farblock perf`: a server, a client that measures, and a client that soaks.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "farblock/fabric_memory.h"
#include "farblock/key.h"
#include "os/text/units.h"
#include "tools/hdr_histogram.h"

namespace farblock::tools {

inline constexpr std::uint64_t kMaxPerfBytes = 64 * kMiB;
inline constexpr std::uint32_t kMaxPerfWindow = 4096;

/// The values are sent on the wire, and must not change.
enum class PerfOperation : std::uint8_t {
  kSend,
  kTagged,
  kActive,
  kWrite,
  kWriteImmediate,
  kAtomicWrite,
  kRead,
  kFlush,            ///< A write and a visibility flush.
  kPersistentFlush,  ///< A write and a persistent flush.
  // The server takes no part in these. It is asked for kRead, which every version knows.
  kCompareSwap,
  kFetchAdd,
  kWriteBatch,
  kReadBatch,
};

constexpr bool is_batch(PerfOperation operation) { return operation >= PerfOperation::kWriteBatch; }
constexpr bool returns_old_value(PerfOperation operation) {
  return operation == PerfOperation::kCompareSwap || operation == PerfOperation::kFetchAdd;
}

enum class PerfMode : std::uint8_t { kLatency, kBandwidth };

/// The settings that the server, the sweep and the soak share. Each runs on the calling thread.
struct PerfSettings {
  fabric::DomainOptions fabric;
  std::optional<Key> key;
  std::optional<unsigned> cpu;
  /// Once this flag is set, the run ends soon and without an error.
  const std::atomic<bool>* stop = nullptr;

  [[nodiscard]] bool stopped() const { return stop != nullptr && *stop; }
};

struct PerfServerOptions {
  std::string address;
  /// A folder on stable storage, for the nameless files that persistent flushes go to.
  std::string folder;
  std::uint64_t memory_bytes = kGiB;  ///< The limit for all clients together.
};

/// Serves any number of clients. `on_ready` gets the address to connect to.
Result<> serve_perf(const PerfSettings& settings, const PerfServerOptions& options,
                    const std::function<void(const std::string&)>& on_ready);

struct BatchOptions {
  std::uint32_t ranges = 64;
  std::uint64_t span_bytes = kMaxPerfBytes;  ///< The memory at each end that the ranges lie in.
  bool one_by_one = false;                   ///< Post a read or a write for each range instead.
};

struct SweepOptions {
  std::string address;
  std::vector<PerfOperation> operations;
  std::vector<PerfMode> modes;
  std::vector<std::uint64_t> sizes_bytes;  ///< An atomic is measured once, at 8.
  std::uint32_t window = 128;              ///< Operations in flight, for bandwidth.
  /// A test ends at the first of these two limits. A warm-up of a tenth of each comes before it.
  Duration time = std::chrono::milliseconds(250);
  std::uint64_t iterations = UINT64_MAX;
  BatchOptions batch;
};

struct SweepResult {
  PerfOperation operation;
  PerfMode mode;
  std::uint64_t size_bytes = 0;  ///< In a batch, of each range.
  std::uint32_t ranges = 1;
  std::uint64_t iterations = 0;
  Duration elapsed{};
  /// Latency mode times the operations before kRead as half a round trip, and the others from post
  /// to completion.
  HdrHistogram latencies;

  [[nodiscard]] std::uint64_t operation_bytes() const { return size_bytes * ranges; }
};

/// Runs every combination, each on a connection of its own.
Result<> sweep_perf(const PerfSettings& settings, const SweepOptions& options,
                    const std::function<void(const SweepResult&)>& on_result);

struct SoakOptions {
  std::vector<std::string> addresses;
  std::uint32_t clients = 1;  ///< Connections to each address.
  std::uint64_t min_bytes = 4 * kKiB;
  std::uint64_t max_bytes = 4 * kKiB;
  std::uint32_t read_percent = 50;
  std::uint32_t window = 16;  ///< For each connection.
  std::uint64_t chunk_bytes = kMaxPerfBytes;
  bool tagged = false;
  std::uint64_t seed = 1;
  /// How often in a row one connection may fail without completing a request in between.
  std::uint32_t retries = 10;
  Duration retry_interval = std::chrono::seconds(1);
  std::chrono::milliseconds timeout = std::chrono::seconds(30);
  Duration report_interval = std::chrono::seconds(1);
  Duration time = Duration::max();
  std::uint64_t iterations = UINT64_MAX;
};

struct SoakReport {
  Duration elapsed{};
  std::uint64_t reads = 0;
  std::uint64_t writes = 0;
  std::uint64_t bytes = 0;
  std::uint64_t interrupted = 0;  ///< Requests that were lost with their connection.
  std::uint64_t reconnects = 0;
  std::uint32_t connected = 0;  ///< At the end of the period.
  HdrHistogram latencies;
};

/// Runs verified reads and writes, and returns the totals. `on_report` gets each period's figures.
/// Errors: kIo, naming the request, at the first wrong byte; the cause of a connection's failure,
///   when its retries have run out.
Result<SoakReport> soak_perf(const PerfSettings& settings, const SoakOptions& options,
                             const std::function<void(const SoakReport&)>& on_report);

}  // namespace farblock::tools
