#include "net/rdma/queues/path.h"

#include <arpa/inet.h>
#include <fmt/format.h>

#include <array>
#include <cstring>

namespace farblock::net::rdma {

std::uint8_t ack_timeout_exponent(std::chrono::milliseconds wanted) {
  constexpr std::uint8_t kMaxExponent = 31;
  std::uint8_t exponent = 1;
  while (exponent < kMaxExponent &&
         std::chrono::floor<std::chrono::milliseconds>(ack_timeout_of(exponent)) < wanted) {
    ++exponent;
  }
  return exponent;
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

}  // namespace farblock::net::rdma
