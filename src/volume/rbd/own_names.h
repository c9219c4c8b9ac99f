// The names of the snapshots and the hidden images that farblock makes in Ceph.
//
// A name holds the number of the RADOS client that made it. Once that client has gone, any target
// may clean up after it.
#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "os/error.h"
#include "os/random.h"

namespace farblock::volume {

inline constexpr std::string_view kRbdSnapshotPrefix = "farblock.";
/// An image that a command is giving its name, or taking it from.
inline constexpr std::string_view kRbdDraftPrefix = ".farblock-draft.";
/// An image that is removed once it has no clone. It never gets a name again.
inline constexpr std::string_view kRbdDeletedPrefix = ".farblock-deleted.";

/// Written as PREFIX CLIENT "." RANDOM, and for an image also "." VOLUME.
struct OwnRbdName {
  std::uint64_t client_id = 0;
  std::string volume;  ///< The name that the image has had, or is to have.
};

inline std::string new_rbd_name(std::string_view prefix, const OwnRbdName& parts) {
  return fmt::format("{}{}.{:016x}{}{}", prefix, parts.client_id, os::random_id(),
                     parts.volume.empty() ? "" : ".", parts.volume);
}

inline std::optional<OwnRbdName> parse_rbd_name(std::string_view prefix, std::string_view name) {
  constexpr std::size_t kRandomDigits = 16;
  if (!name.starts_with(prefix)) return std::nullopt;
  OwnRbdName parts;
  const char* const end = name.data() + name.size();
  const auto number = std::from_chars(name.data() + prefix.size(), end, parts.client_id);
  std::string_view rest(number.ptr, end);
  if (number.ec != std::errc() || !rest.starts_with('.')) return std::nullopt;
  rest.remove_prefix(1);
  const std::string_view random = rest.substr(0, rest.find('.'));
  if (random.size() != kRandomDigits ||
      random.find_first_not_of("0123456789abcdef") != std::string_view::npos) {
    return std::nullopt;
  }
  if (rest.size() > kRandomDigits) parts.volume = rest.substr(kRandomDigits + 1);
  return parts;
}

/// Returns nothing for a snapshot that is not farblock's.
inline std::optional<std::uint64_t> creator_of_snapshot(std::string_view name) {
  const auto parts = parse_rbd_name(kRbdSnapshotPrefix, name);
  if (!parts || !parts->volume.empty()) return std::nullopt;
  return parts->client_id;
}

}  // namespace farblock::volume
