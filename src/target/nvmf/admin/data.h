// Small parts from which the answers to admin commands are built.
#pragma once

#include <endian.h>

#include <algorithm>
#include <span>
#include <string_view>
#include <vector>

#include "protocol/nvme/limits.h"
#include "protocol/nvme/reply.h"

namespace farblock::target::nvmf {

/// The version of the base specification that we follow: 2.0.
inline constexpr std::uint32_t kSpecificationVersion = 0x20000;
/// The namespace is alone in its ANA group.
inline constexpr std::uint32_t kAnaGroupId = 1;

/// With one namespace, it is all the same whether a feature or a log page is asked of the
/// controller, of that namespace or of all.
constexpr bool is_valid_scope(std::uint32_t nsid) {
  return nsid == 0 || nsid == nvme::kNamespaceId || nsid == NVME_NSID_ALL;
}

inline nvme::Reply refusal(unsigned code, unsigned type = NVME_SCT_GENERIC) {
  return {nvme::error(code, type), 0, {}};
}

inline nvme::Reply reply_with_result(std::uint64_t result) {
  return {nvme::Status::kSuccess, result, {}};
}

/// Fails unless the command's buffer is as long as `data`.
inline nvme::Reply reply_with_data(const nvme::Command& command, std::vector<std::byte> data) {
  if (command.sgl.length_bytes() != data.size()) return refusal(NVME_SC_SGL_INVALID_DATA);
  return {nvme::Status::kSuccess, 0, std::move(data)};
}

/// The bytes of `parts`, one after the other. They must have no padding.
template <typename... Parts>
std::vector<std::byte> data_of(const Parts&... parts) {
  std::vector<std::byte> data((sizeof(Parts) + ...));
  auto next = data.begin();
  ((next = std::ranges::copy(std::as_bytes(std::span(&parts, 1)), next).out), ...);
  return data;
}

/// NVMe pads an NQN with zeros, and all other text with spaces.
inline void set_text(std::span<char> field, std::string_view text, char padding = ' ') {
  std::ranges::fill(field, padding);
  std::ranges::copy(text.substr(0, field.size()), field.begin());
}

}  // namespace farblock::target::nvmf
