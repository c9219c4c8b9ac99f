// NVMe qualified names (NQNs), and the identifiers that a volume's identity gives a subsystem.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "farblock/result.h"

namespace farblock::nvme {

inline constexpr std::string_view kDiscoveryNqn = "nqn.2014-08.org.nvmexpress.discovery";
inline constexpr std::size_t kMaxNqnBytes = 223;

/// For a host's name. Hosts use any text, so this asks only for 1 to kMaxNqnBytes bytes with no
/// space and no control character. The name may still need printable() or shell_word().
/// Errors: kInvalidArgument, with a reason that does not repeat the name.
Result<> check_host_nqn(std::string_view nqn);

/// For a name that an operator gives a subsystem: nqn.YYYY-MM.DOMAIN[:TEXT] in ASCII, with no
/// comma, and not kDiscoveryNqn. Errors: as above.
Result<> check_subsystem_nqn(std::string_view nqn);

using Uuid = std::array<std::uint8_t, 16>;

/// In lower case, with dashes.
std::string to_string(const Uuid& uuid);

/// nqn.2014-08.org.nvmexpress:uuid:UUID
std::string nqn_of(const Uuid& uuid);

// Hosts store these, so they must never change. Different identities give different results.

/// The namespace's UUID, which is also its NGUID.
Uuid uuid_of(std::uint64_t identity);
/// nqn.2014-08.org.nvmexpress:uuid:UUID
std::string default_nqn(std::uint64_t identity);
/// Undoes default_nqn(). Returns nothing for any other name.
std::optional<std::uint64_t> identity_in(std::string_view nqn);
std::string serial_of(std::uint64_t identity);

}  // namespace farblock::nvme
