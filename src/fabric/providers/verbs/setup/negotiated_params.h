// What a connection's two ends negotiate: GID, MTU, read depth and immediates. No I/O here.
#pragma once

#include <infiniband/verbs.h>

#include <chrono>
#include <optional>
#include <span>
#include <string>

#include "fabric/providers/verbs/wire.h"
#include "farblock/result.h"

namespace farblock::fabric::verbs {

/// Both ends compute the same values.
struct NegotiatedParams {
  ibv_mtu mtu = IBV_MTU_256;
  std::uint8_t read_depth = 0;
  bool immediates = false;
  bool roce_v2 = false;
};

/// Parses a peer's private data, which the transport may have padded.
/// Errors: kProtocol if it is not farblock's; kUnsupported for another version.
Result<Hello> parse_hello(Bytes private_data);

/// Returns zeros if the private data has no cookie.
Cookie parse_cookie(Bytes private_data);

/// Errors: kProtocol if the peer's offer cannot work.
Result<NegotiatedParams> negotiate(const Hello& ours, const Hello& theirs);

Error explain_reject(Bytes private_data);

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

}  // namespace farblock::fabric::verbs
