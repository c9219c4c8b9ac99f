// The addresses of NVMe over Fabrics listeners, as people write them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "farblock/result.h"

namespace farblock::target::nvmf {

enum class TransportType : std::uint8_t { kTcp, kRdma };
inline constexpr std::size_t kTransportTypes = 2;
inline constexpr std::uint16_t kDefaultPort = 4420;

/// "nvme+tcp" or "nvme+rdma".
const char* scheme_of(TransportType transport);

/// nvme+tcp://HOST[:PORT] or nvme+rdma://HOST[:PORT].
struct Address {
  TransportType transport = TransportType::kTcp;
  std::string host;  ///< Without brackets.
  std::uint16_t port = kDefaultPort;

  /// Whether `text` is meant as such an address, well formed or not.
  static bool is_meant(std::string_view text);
  /// Errors: kInvalidArgument, in one line that shows the right form.
  static Result<Address> parse(std::string_view text);
  [[nodiscard]] std::string to_string() const;
};

}  // namespace farblock::target::nvmf
