// What `status` and `reload` say about the daemons that they find.
#pragma once

#include <fmt/format.h>

#include <string>

#include "os/text/lists.h"
#include "service/admin/admin_sockets.h"
#include "service/log/log_text.h"

namespace farblock::cli {

inline std::string daemon_title(const service::AdminSocket& daemon) {
  return fmt::format("{} {}", daemon.kind, daemon.pid);
}

/// To end a sentence. Empty if no daemon can be hidden from this user.
inline std::string closed_folders_hint(const service::FoundDaemons& found) {
  if (found.closed.empty()) return "";
  return service::one_line(fmt::format("; use sudo for those in {}", join(found.closed, ", ")));
}

}  // namespace farblock::cli
