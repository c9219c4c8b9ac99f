// Disk addresses as users write them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "farblock/result.h"
#include "os/working_folder.h"

namespace farblock::initiator {

/// The transport of a volume that is open in this process. No text parses to it.
inline constexpr std::string_view kLocalScheme = "local";

struct DiskAddress {
  std::string scheme;  ///< "shm", "tcp", "rdma", "ucx", "vhost" or kLocalScheme.
  /// The fabric address; for "vhost" the socket's path; for a local volume, a text for messages.
  std::string target;
  std::string volume;  ///< Empty: the target's only volume.

  /// For shm:PATH it looks at the file system: the last part of PATH is the volume, unless PATH is
  /// a socket or what comes before it is a folder.
  /// Errors: kInvalidArgument, in one line that shows the right form.
  static Result<DiskAddress> parse(std::string_view text);
  [[nodiscard]] std::string to_string() const;
  [[nodiscard]] bool has_host_name() const;
};

/// Parses the paths to one volume. There must be at least one, and all must use one transport.
Result<std::vector<DiskAddress>> parse_paths(const std::vector<std::string>& texts);

/// Returns what a DiskAddress::target meant in `folder`.
std::string resolve_target(const std::string& target, const os::WorkingFolder& folder);

/// Whether `text` is meant as an address, valid or not, and not as a file's name: it starts with a
/// known transport and a colon, or with any word and "://".
bool is_disk_address(std::string_view text);

}  // namespace farblock::initiator
