// UCX parses rkeys and worker addresses without knowing their length, and trusts every byte. So
// they travel with a length, a checksum, and a label that says what they are for.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "os/bytes.h"

namespace farblock::fabric::ucx {

/// A number of ours, and the bytes that UCX made.
struct CheckedBlob {
  std::uint64_t number = 0;
  Bytes content;
};

std::vector<std::byte> pack_blob(std::uint64_t label, const CheckedBlob& blob);
/// The result points into `bytes`. Returns nothing unless pack_blob() made them with this label.
std::optional<CheckedBlob> unpack_blob(std::uint64_t label, Bytes bytes);

/// The label of a UCP worker's address. That blob's number identifies one of its listeners.
inline constexpr std::uint64_t kAddressLabel = 0x6662'7563'7861'6431;

/// Returns an empty vector unless `text` is whole bytes in lower-case hexadecimal.
std::vector<std::byte> from_hex(std::string_view text);

}  // namespace farblock::fabric::ucx
