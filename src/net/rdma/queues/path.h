// The attributes of a connection's path: GIDs, the MTU and the ACK timeout. No I/O here.
#pragma once

#include <infiniband/verbs.h>

#include <chrono>
#include <optional>
#include <span>
#include <string>

namespace farblock::net::rdma {

/// Returns the RoCE v2 entry of `port` for the same address and interface as the entry `index`.
/// Unlike v1, it can be routed.
std::optional<ibv_gid_entry> roce_v2_equivalent(std::span<const ibv_gid_entry> table,
                                                std::uint32_t port, std::uint32_t index);

/// Returns text such as "GID 3 (::ffff:192.0.2.1, RoCE v2)".
std::string describe_gid(const ibv_gid_entry& entry);

inline constexpr std::chrono::milliseconds kDefaultAckTimeout{67};

/// Converts a queue pair's `timeout` attribute to a duration.
constexpr std::chrono::nanoseconds ack_timeout_of(std::uint8_t exponent) {
  return std::chrono::nanoseconds(std::int64_t{4096} << exponent);
}

/// Returns the attribute for at least `wanted`, or the largest. Never 0, which stops the timer.
std::uint8_t ack_timeout_exponent(std::chrono::milliseconds wanted);

constexpr unsigned mtu_bytes(ibv_mtu mtu) { return 128U << mtu; }

}  // namespace farblock::net::rdma
