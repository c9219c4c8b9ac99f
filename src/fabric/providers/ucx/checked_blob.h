// UCX parses keys and worker addresses without knowing their length, and trusts every byte. So they
// travel sealed: with a length, a checksum, and a label that says whose they are.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "os/bytes.h"

namespace farblock::fabric::ucx {

/// A number of ours, and the bytes that UCX made.
struct Sealed {
  std::uint64_t number = 0;
  Bytes content;
};

std::vector<std::byte> seal(std::uint64_t label, const Sealed& sealed);
/// Views into `bytes`; nothing unless they are exactly what seal() made with this label.
std::optional<Sealed> unseal(std::uint64_t label, Bytes bytes);

/// The label of a worker's address, whose number names one of its listeners.
inline constexpr std::uint64_t kAddressLabel = 0x6662'7563'7861'6431;

std::string to_hex(Bytes bytes);
/// Empty unless `text` is whole bytes in lower-case hexadecimal.
std::vector<std::byte> from_hex(std::string_view text);

}  // namespace farblock::fabric::ucx
