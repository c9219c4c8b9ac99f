#include "service/admin/status_json.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "os/error.h"

namespace farblock::service {
namespace {

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json count_or_null(std::optional<std::uint64_t> count) { return count ? Json(*count) : Json(); }

double to_tenths(double value) { return std::round(value * 10) / 10; }

std::uint64_t operations_of(const block::IoCounts& io) {
  return std::accumulate(io.operations.begin(), io.operations.end(), std::uint64_t{0});
}

std::uint64_t bytes_of(const block::IoCounts& io, block::Op op) {
  return io.bytes[static_cast<std::size_t>(op)];
}

std::uint64_t moved_bytes_of(const block::IoCounts& io) {
  return bytes_of(io, block::Op::kRead) + bytes_of(io, block::Op::kWrite);
}

Json causes_json(const std::array<std::uint64_t, block::kErrorCauses>& counts) {
  Json causes = Json::object();
  for (std::size_t i = 0; i < counts.size(); ++i) {
    if (counts[i] != 0 && !cause_name(i).empty()) causes.set(cause_name(i), counts[i]);
  }
  return causes;
}

// Interpolates within a bucket, as Prometheus does.
double quantile_us(const block::Histogram& times, double share) {
  double rank = share * static_cast<double>(times.count());
  double lower = 0;
  for (std::size_t i = 0; i + 1 < block::Histogram::kBuckets; ++i) {
    const double upper = in_microseconds(block::Histogram::bound(i));
    const auto inside = static_cast<double>(times.buckets[i]);
    if (rank <= inside) return lower + (upper - lower) * rank / inside;
    rank -= inside;
    lower = upper;
  }
  return lower;
}

// Covers the requests timed between the two snapshots, or all requests if there was none.
Json recent_latency_json(const block::Histogram& before, block::Histogram times) {
  if (times.count() == 0) return {};
  if (times.count() > before.count()) {
    for (std::size_t i = 0; i < times.buckets.size(); ++i) times.buckets[i] -= before.buckets[i];
    times.sum -= before.sum;
  }
  const double mean = in_microseconds(times.sum) / static_cast<double>(times.count());
  return Json::object({{"mean", to_tenths(mean)},
                       {"p50", to_tenths(quantile_us(times, 0.5))},
                       {"p99", to_tenths(quantile_us(times, 0.99))}});
}

Json io_json(block::IoCounts before, const block::IoCounts& now, Duration between) {
  // The counts fall if the volume or disk was removed and added again between the snapshots.
  if (operations_of(before) > operations_of(now) || moved_bytes_of(before) > moved_bytes_of(now) ||
      !std::equal(before.latency.buckets.begin(), before.latency.buckets.end(),
                  now.latency.buckets.begin(), std::less_equal())) {
    before = {};
  }
  const auto rate = [&](auto total) {
    const auto rise = static_cast<double>(total(now) - total(before));
    return static_cast<std::uint64_t>(std::round(rise / in_seconds(between)));
  };
  return Json::object({{"iops", rate(operations_of)},
                       {"bytes_per_second", rate(moved_bytes_of)},
                       {"latency_us", recent_latency_json(before.latency, now.latency)},
                       {"operations", operations_of(now)},
                       {"read_bytes", bytes_of(now, block::Op::kRead)},
                       {"written_bytes", bytes_of(now, block::Op::kWrite)},
                       {"errors", causes_json(now.errors)}});
}

template <typename Entry>
auto counts_by_name(const std::vector<Entry>& entries, std::string Entry::*name) {
  std::map<std::string_view, block::IoCounts> counts;
  for (const Entry& entry : entries) counts.emplace(entry.*name, entry.io);
  return counts;
}

Json claim_json(const std::optional<exports::ClaimStatus>& claim) {
  if (!claim) return {};
  return Json::object({{"initiator", claim->initiator},
                       {"key", text_or_null(claim->key)},
                       {"generation", claim->generation},
                       {"connected", claim->connected}});
}

Json sessions_json(const std::vector<exports::SessionStatus>& sessions) {
  Json all = Json::array();
  for (const exports::SessionStatus& session : sessions) {
    all.push(Json::object({{"initiator", session.initiator},
                           {"key", text_or_null(session.key)},
                           {"peer", session.peer},
                           {"transport", session.transport},
                           {"state", session.state},
                           {"read_only", !session.writable},
                           {"queues", session.queues},
                           {"uses_old_key", session.uses_old_key},
                           {"reads_snapshot", session.reads_snapshot}}));
  }
  return all;
}

Json limits_json(const block::Limits& limits) {
  if (limits == block::Limits{}) return {};
  const auto limit = [](std::uint64_t value) { return value == 0 ? Json() : Json(value); };
  return Json::object(
      {{"iops", limit(limits.iops)}, {"bytes_per_second", limit(limits.bytes_per_second)}});
}

// Adds what a target's volume and a local disk's have alike.
Json with_space_and_load(Json entry, const exports::VolumeStatus& volume) {
  return entry.set("used_bytes", count_or_null(volume.used_bytes))
      .set("free_bytes", count_or_null(volume.free_bytes))
      .set("in_flight", volume.in_flight)
      .set("oldest_request_seconds", std::round(in_seconds(volume.oldest_request) * 1000) / 1000)
      .set("limits", limits_json(volume.limits))
      .set("delayed_requests", volume.delayed);
}

Json pool_json(const std::optional<target::PoolStatus>& pool) {
  if (!pool) return {};
  Json jobs = Json::array();
  for (const target::PoolStatus::Job& job : pool->jobs) {
    jobs.push(Json::object({{"command", job.command},
                            {"volume", job.volume},
                            {"source", text_or_null(job.source)},
                            {"done_bytes", job.done_bytes},
                            {"total_bytes", job.total_bytes}}));
  }
  return Json::object({{"name", pool->name},
                       {"error", text_or_null(pool->cause)},
                       {"used_bytes", count_or_null(pool->used_bytes)},
                       {"free_bytes", count_or_null(pool->free_bytes)},
                       {"jobs", jobs}});
}

Json keys_json(const std::vector<target::KeyStatus>& keys) {
  Json all = Json::array();
  for (const target::KeyStatus& key : keys) {
    Json users = Json::array();
    for (const target::KeyStatus::User& user : key.users) {
      users.push(Json::object(
          {{"initiator", user.initiator}, {"peer", user.peer}, {"volume", user.volume}}));
    }
    all.push(Json::object(
        {{"name", key.name}, {"file", key.file}, {"old", key.is_old}, {"users", users}}));
  }
  return all;
}

void add_target(Json& entry, const target::Status& before, const target::Status& now,
                const NvmeStatus& nvme, Duration between) {
  auto earlier = counts_by_name(before.volumes, &exports::VolumeStatus::name);
  Json volumes = Json::array();
  for (const exports::VolumeStatus& volume : now.volumes) {
    const Json one = Json::object({{"name", volume.name},
                                   {"state", volume.state},
                                   {"error", text_or_null(volume.cause)},
                                   {"size_bytes", volume.size_bytes},
                                   {"block_size_bytes", volume.block_size_bytes},
                                   {"read_only", volume.read_only},
                                   {"shared", volume.shared},
                                   {"nvme", nvme.offer_of(volume.name).json()},
                                   {"claim", claim_json(volume.claim)},
                                   {"sessions", sessions_json(volume.sessions)},
                                   {"reconnects", volume.reconnects},
                                   {"failed_syncs", volume.failed_syncs},
                                   {"io", io_json(earlier[volume.name], volume.io, between)},
                                   {"in_pool", volume.in_pool},
                                   {"open", volume.is_open}});
    volumes.push(with_space_and_load(one, volume));
  }
  entry.set("refusals", causes_json(now.refusals))
      .set("pool", pool_json(now.pool))
      .set("rotating_keys", keys_json(now.rotating_keys))
      .set("volumes", volumes);
}

// Leaves out what the disk shows itself.
Json local_volume_json(const BridgeStatus& status, const std::string& socket) {
  const auto found = status.volumes.find(socket);
  if (found == status.volumes.end()) return {};
  const exports::VolumeStatus& volume = found->second;
  const Json entry = Json::object({{"state", volume.state},
                                   {"error", text_or_null(volume.cause)},
                                   {"block_size_bytes", volume.block_size_bytes},
                                   {"read_only", volume.read_only},
                                   {"shared", volume.shared},
                                   {"claim", claim_json(volume.claim)},
                                   {"failed_syncs", volume.failed_syncs}});
  return with_space_and_load(entry, volume);
}

void add_bridge(Json& entry, const BridgeStatus& before, const BridgeStatus& now,
                Duration between) {
  auto earlier = counts_by_name(before.disks, &bridge::DiskStatus::socket);
  Json disks = Json::array();
  for (const bridge::DiskStatus& disk : now.disks) {
    const std::string memory_use = bridge::kMemoryUseNames[static_cast<int>(disk.guest_memory)];
    disks.push(Json::object({{"socket", disk.socket},
                             {"initiator", disk.name},
                             {"state", bridge::kDiskStateNames[static_cast<int>(disk.state)]},
                             {"error", text_or_null(disk.error)},
                             {"addresses", Json::array(disk.addresses)},
                             {"address_in_use", text_or_null(disk.address_in_use)},
                             {"client", text_or_null(disk.client)},
                             {"holds_claim", disk.holds_claim},
                             {"guest_memory", text_or_null(memory_use)},
                             {"size_bytes", disk.size_bytes},
                             {"reconnects", disk.reconnects},
                             {"volume", local_volume_json(now, disk.socket)},
                             {"io", io_json(earlier[disk.socket], disk.io, between)}}));
  }
  entry.set("disks", disks);
}

}  // namespace

void add_status(Json& entry, const Snapshot& before, const Snapshot& now) {
  const Duration between = now.time - before.time;
  if (const auto* const status = std::get_if<target::Status>(&now.daemon)) {
    return add_target(entry, std::get<target::Status>(before.daemon), *status, now.nvme, between);
  }
  add_bridge(entry, std::get<BridgeStatus>(before.daemon), std::get<BridgeStatus>(now.daemon),
             between);
}

}  // namespace farblock::service
