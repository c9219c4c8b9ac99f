#include "fabric/providers/verbs/setup/negotiated_params.h"

#include <arpa/inet.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "os/error.h"

namespace farblock::fabric::verbs {

Result<Hello> parse_hello(Bytes private_data) {
  const std::optional<Hello> hello = take<Hello>(private_data);
  if (!hello || hello->magic != kMagic) {
    return fail(Errc::kProtocol, "the peer does not speak farblock's rdma protocol");
  }
  if (hello->version != kVersion) {
    return fail(Errc::kUnsupported,
                "the peer speaks version {} of farblock's rdma protocol, and we speak {}; "
                "run the same release on both sides",
                hello->version.get(), kVersion);
  }
  return *hello;
}

Cookie parse_cookie(Bytes private_data) {
  return take<PrivateData>(private_data).value_or(PrivateData{}).cookie;
}

std::uint8_t ack_timeout_exponent(std::chrono::milliseconds wanted) {
  constexpr std::uint8_t kMaxExponent = 31;
  std::uint8_t exponent = 1;
  while (exponent < kMaxExponent &&
         std::chrono::floor<std::chrono::milliseconds>(ack_timeout_of(exponent)) < wanted) {
    ++exponent;
  }
  return exponent;
}

Result<NegotiatedParams> negotiate(const Hello& ours, const Hello& theirs) {
  if (theirs.credits == 0 || theirs.read_depth == 0 || theirs.mtu < IBV_MTU_256) {
    return fail(Errc::kProtocol, "the peer offers no receives, no reads or no MTU");
  }
  const unsigned shared = ours.capabilities & theirs.capabilities;
  return NegotiatedParams{.mtu = static_cast<ibv_mtu>(std::min(ours.mtu, theirs.mtu)),
                          .read_depth = std::min(ours.read_depth, theirs.read_depth),
                          .immediates = (shared & kHasImmediates) != 0,
                          .roce_v2 = (shared & kHasRoceV2) != 0};
}

Error explain_reject(Bytes private_data) {
  const Result<Hello> hello = parse_hello(private_data);
  if (!hello) {
    if (hello.error().code == Errc::kUnsupported) return hello.error();
    return {Errc::kRefused, "connection refused: no farblock listens there on rdma"};
  }
  switch (static_cast<RejectReason>(hello->reject_reason.get())) {
    case RejectReason::kDevice:
      return {Errc::kRefused,
              "the peer does not listen on the RDMA device of that address; see its --device"};
    case RejectReason::kNoResources:
      return {Errc::kNoResources,
              "the peer has run out of RDMA resources, such as locked memory; see its log"};
    default: return {Errc::kRefused, "the peer refused the connection"};
  }
}

std::optional<ibv_gid_entry> roce_v2_equivalent(std::span<const ibv_gid_entry> table,
                                                std::uint32_t port, std::uint32_t index) {
  for (const ibv_gid_entry& own : table) {
    if (own.port_num != port || own.gid_index != index) continue;
    for (const ibv_gid_entry& other : table) {
      if (other.gid_type == IBV_GID_TYPE_ROCE_V2 && other.port_num == port &&
          other.ndev_ifindex == own.ndev_ifindex &&
          std::memcmp(other.gid.raw, own.gid.raw, sizeof own.gid.raw) == 0) {
        return other;
      }
    }
  }
  return std::nullopt;
}

std::string describe_gid(const ibv_gid_entry& entry) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(AF_INET6, entry.gid.raw, text.data(), text.size());
  const char* type = entry.gid_type == IBV_GID_TYPE_ROCE_V2   ? ", RoCE v2"
                     : entry.gid_type == IBV_GID_TYPE_ROCE_V1 ? ", RoCE v1"
                                                              : "";
  return fmt::format("GID {} ({}{})", entry.gid_index, text.data(), type);
}

}  // namespace farblock::fabric::verbs
