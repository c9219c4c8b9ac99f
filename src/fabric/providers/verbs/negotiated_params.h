// What a connection's two ends settle on: GID, MTU, read depth and immediates. No I/O here.
#pragma once

#include <infiniband/verbs.h>

#include <chrono>
#include <optional>
#include <span>
#include <string>

#include "fabric/providers/verbs/wire.h"
#include "farblock/result.h"

namespace farblock::fabric::verbs {

/// The same for both ends.
struct Terms {
  ibv_mtu mtu = IBV_MTU_256;
  std::uint8_t read_depth = 0;
  bool immediates = false;
  bool roce_v2 = false;
};

/// A peer's private data, which the transport may have padded.
/// Errors: kProtocol if it is not ours; kUnsupported for another version.
Result<Hello> parse_hello(Bytes private_data);

/// Of the same private data; zeros if it has none.
Ticket parse_ticket(Bytes private_data);

/// Errors: kProtocol if the peer's offer cannot work.
Result<Terms> agree(const Hello& ours, const Hello& theirs);

/// Why a peer rejected us, from the private data of its reject.
Error explain_reject(Bytes private_data);

/// The RoCE v2 entry of `port` that stands for the same address, on the same interface, as the
/// entry `index`. Unlike v1, it can be routed.
std::optional<ibv_gid_entry> roce_v2_twin(std::span<const ibv_gid_entry> table, std::uint32_t port,
                                          std::uint32_t index);

/// "GID 3 (::ffff:192.0.2.1, RoCE v2)".
std::string describe_gid(const ibv_gid_entry& entry);

inline constexpr std::chrono::milliseconds kDefaultAckTimeout{67};

/// What a queue pair's `timeout` attribute stands for.
constexpr std::chrono::nanoseconds ack_timeout_of(std::uint8_t exponent) {
  return std::chrono::nanoseconds(std::int64_t{4096} << exponent);
}

/// The attribute for at least `wanted`, or else the largest. Never 0, which turns the timer off.
std::uint8_t ack_timeout_exponent(std::chrono::milliseconds wanted);

constexpr unsigned mtu_bytes(ibv_mtu mtu) { return 128U << mtu; }

}  // namespace farblock::fabric::verbs
