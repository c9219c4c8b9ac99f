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

/// Returns the end of a sentence, which is empty if this user can see every daemon.
inline std::string unreadable_folders_hint(const service::FoundDaemons& found) {
  if (found.unreadable.empty()) return "";
  return service::one_line(fmt::format("; use sudo for those in {}", join(found.unreadable, ", ")));
}

}  // namespace farblock::cli
