// Finds the Ceph clients that watch an object, as all do that have an image open, and notifies
// them.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "client.h"

namespace farblock::volume::rbd {

struct Watcher {
  std::string address;
  std::uint64_t id = 0;  ///< Ceph's number for the client.
};

Result<std::vector<Watcher>> watchers_of(rbd_image_t image);
/// The id is 0 if the owner does not watch the image any more. Errors: kBusy for a lock of a
/// user's.
Result<std::optional<Watcher>> lock_owner_of(rbd_image_t image);
Result<bool> has_features(rbd_image_t image, std::uint64_t features);

/// The messages on an image's header. librbd and Linux answer those of farblock as unknown ones.
enum class Notice : std::uint32_t {
  kHeaderChanged = 3,  ///< librbd's own. A client reads the header again before its next request.
  kPing = 0x66620001,
  kPause = 0x66620002,
  kResume = 0x66620003,
};
/// The answers of farblock's clients.
inline constexpr std::string_view kAgreed = "farblock: yes";
inline constexpr std::string_view kDeclined = "farblock: no";

/// Sets of clients' numbers.
struct Answers {
  std::set<std::uint64_t> all;
  std::set<std::uint64_t> agreed;
  std::set<std::uint64_t> declined;
  std::set<std::uint64_t> silent;

  [[nodiscard]] bool all_agreed() const { return silent.empty() && agreed == all; }
};

/// Waits up to 2 s for the answers. A client that was killed stays a silent watcher for 30 s.
Result<Answers> notify_watchers(const Client& client, const std::string& object, Notice notice,
                                std::uint64_t token = 0);
inline Result<Answers> ping_watchers(const Client& client, const std::string& object) {
  return notify_watchers(client, object, Notice::kPing);
}

}  // namespace farblock::volume::rbd
