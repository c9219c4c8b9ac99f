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

// The socket's mode keeps others out too, but it can be changed.
bool admit_user(int socket, const LogCallback& sink) {
  const uid_t user = os::peer_credentials(socket).uid;
  if (os::is_own_user_or_root(user)) return true;
  log(sink, LogLevel::kWarning, "refused user {} on the admin socket: it is for user {} and root",
      user, geteuid());
  return false;
}

Json identity_answer(const AdminSettings& settings) {
  const std::string& file = settings.config_file;
  return Json::object({{"kind", settings.kind},
                       {"pid", getpid()},
                       {"version", version()},
                       {"config_file", file.empty() ? Json() : Json(file)}});
}

Json status_answer(const AdminSettings& settings, TimePoint started) {
  const Snapshot before = settings.status();
  std::this_thread::sleep_for(kRateInterval);
  const Snapshot now = settings.status();
  Json entry = identity_answer(settings);
  entry.set("uptime_seconds", (now.time - started) / std::chrono::seconds(1));
  add_status(entry, before, now);
  return entry;
}

Json answer_request(std::string_view request, const AdminSettings& settings, TimePoint started) {
  if (request == kConfigRequest) {
    Json answer = identity_answer(settings);
    if (!settings.pool.empty()) answer.set("pool", settings.pool);
    return answer;
  }
  if (request == kStatusRequest) return status_answer(settings, started);
  if (settings.resize) {
    const auto answer =
        answer_disk_request(request, settings.status, settings.resize, settings.stop);
    if (answer) return *answer;
  }
  if (request != kReloadRequest && request != kForcedReloadRequest) {
    return Json::object({{"error", "it does not know this request; restart it after an upgrade"}});
  }
  if (settings.config_file.empty() && settings.pool.empty()) {
    return Json::object({{"error", "it has no configuration file; start it with --config"}});
  }
  const Result<std::string> changes = settings.reload(request == kForcedReloadRequest);
  if (!changes) return Json::object({{"error", changes.error().message}});
  return Json::object({{"changes", *changes}});
}

Result<std::unique_ptr<RequestServer>> open_admin(const AdminSettings& settings) {
  const auto folder = os::runtime_folder();
  FARBLOCK_TRY(folder);
  scan_admin_sockets(*folder);
  const std::string path = *folder + "/" + new_admin_socket_name(settings.kind);
  auto listener = os::UnixListener::open(path, SOCK_STREAM);
  FARBLOCK_TRY(listener);
  log(settings.log, LogLevel::kDebug, "admin socket: {}", path);
  const auto answer = [settings, started = os::now()](std::string_view request) {
    return answer_request(request, settings, started).dump();
  };
  return RequestServer::start(
      {.name = "admin",
       .listener = listener->fd(),
       .listener_owner = std::make_shared<os::UnixListener>(std::move(*listener)),
       .request_end = "\n",
       .admit = [sink = settings.log](int socket) { return admit_user(socket, sink); },
       .answer = answer,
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
