#include "service/admin/admin_server.h"

#include <unistd.h>

#include <thread>

#include "os/error.h"
#include "os/process/folders.h"
#include "os/socket/socket.h"
#include "service/admin/admin_client.h"
#include "service/admin/status_json.h"

namespace farblock::service {
namespace {

constexpr Duration kRateInterval = std::chrono::milliseconds(500);

class AdminHandler {
 public:
  explicit AdminHandler(AdminSettings settings) : settings_(std::move(settings)) {}

  // The socket's mode keeps others out too, but it can be changed.
  [[nodiscard]] bool admit(int socket) const {
    const uid_t user = os::peer_credentials(socket).uid;
    if (os::is_own_user_or_root(user)) return true;
    log(settings_.log, LogLevel::kWarning,
        "refused user {} on the admin socket: it is for user {} and root", user, geteuid());
    return false;
  }

  [[nodiscard]] Json answer(std::string_view request) const {
    if (request == kConfigRequest) return identity();
    if (request == kStatusRequest) return status();
    if (request == kReloadRequest || request == kForcedReloadRequest)
      return reload(request != kReloadRequest);
    return Json::object({{"error", "it does not know this request; restart it after an upgrade"}});
  }

 private:
  [[nodiscard]] Json identity() const {
    const std::string& file = settings_.config_file;
    return Json::object({{"kind", settings_.kind},
                         {"pid", getpid()},
                         {"version", version()},
                         {"config_file", file.empty() ? Json() : Json(file)}});
  }

  [[nodiscard]] Json status() const {
    const Snapshot before = settings_.status();
    std::this_thread::sleep_for(kRateInterval);
    const Snapshot now = settings_.status();
    Json entry = identity();
    entry.set("uptime_seconds",
              std::chrono::duration_cast<std::chrono::seconds>(now.time - started_).count());
    add_status(entry, before, now);
    return entry;
  }

  [[nodiscard]] Json reload(bool force) const {
    if (settings_.config_file.empty()) {
      return Json::object({{"error", "it has no configuration file; start it with --config"}});
    }
    const Result<std::string> changes = settings_.reload(force);
    if (!changes) return Json::object({{"error", changes.error().message}});
    return Json::object({{"changes", *changes}});
  }

  AdminSettings settings_;
  TimePoint started_ = os::now();
};

Result<std::unique_ptr<RequestServer>> open_admin(const AdminSettings& settings) {
  const auto folder = os::runtime_folder();
  FARBLOCK_TRY(folder);
  scan_admin_sockets(*folder);
  const std::string path = *folder + "/" + new_admin_socket_name(settings.kind);
  auto listener = os::UnixListener::open(path, SOCK_STREAM);
  FARBLOCK_TRY(listener);
  log(settings.log, LogLevel::kDebug, "admin socket: {}", path);
  const auto handler = std::make_shared<AdminHandler>(settings);
  return RequestServer::start(
      {.name = "admin",
       .listener = listener->fd(),
       .listener_owner = std::make_shared<os::UnixListener>(std::move(*listener)),
       .request_end = "\n",
       .admit = [handler](int socket) { return handler->admit(socket); },
       .answer = [handler](std::string_view request) { return handler->answer(request).dump(); },
       .log = settings.log});
}

}  // namespace

std::unique_ptr<RequestServer> start_admin(const AdminSettings& settings) {
  auto server = open_admin(settings);
  if (server) return std::move(*server);
  log(settings.log, LogLevel::kWarning,
      "`farblock status` and `farblock reload` will not find this {}: {}", settings.kind,
      server.error().message);
  return nullptr;
}

}  // namespace farblock::service
