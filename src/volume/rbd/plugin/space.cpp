#include "space.h"

#include <algorithm>
#include <charconv>
#include <optional>

namespace farblock::volume::rbd {
namespace {

std::optional<std::uint64_t> number_in(std::string_view json, std::string_view key) {
  const std::string label = fmt::format(R"("{}":)", key);
  const std::size_t at = json.find(label);
  if (at == std::string_view::npos) return std::nullopt;
  std::uint64_t number = 0;
  const auto read =
      std::from_chars(json.data() + at + label.size(), json.data() + json.size(), number);
  return read.ec == std::errc() ? std::optional(number) : std::nullopt;
}

}  // namespace

// Each pool is like {"name":"rbd","id":1,"stats":{"stored":0,"max_avail":0,"quota_bytes":0}}.
Result<PoolSpace> space_of(const Client& client, std::int64_t pool) {
  const auto report = monitor_command(client.rados.get(),
                                      R"({"prefix": "df", "detail": "detail", "format": "json"})",
                                      "ask how full the pool is");
  FARBLOCK_TRY(report);
  std::string_view stats = *report;
  stats.remove_prefix(std::min(stats.size(), stats.find(fmt::format(R"("id":{},"stats":)", pool))));
  stats = stats.substr(0, stats.find('}'));
  const auto stored = number_in(stats, "stored");
  const auto available = number_in(stats, "max_avail");
  if (!stored || !available) {
    return fail(Errc::kUnsupported,
                "Ceph has no statistics of the pool; see whether ceph-mgr runs");
  }
  const std::uint64_t quota = number_in(stats, "quota_bytes").value_or(0);
  const std::uint64_t allowed = quota == 0 ? *available : quota - std::min(quota, *stored);
  return PoolSpace{*stored, std::min(*available, allowed)};
}

}  // namespace farblock::volume::rbd
