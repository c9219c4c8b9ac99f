#include "service/daemon/reloader.h"

#include <systemd/sd-daemon.h>

#include "os/clock.h"
#include "os/error.h"
#include "os/text/lists.h"
#include "os/thread/thread.h"
#include "service/config/keys.h"

namespace farblock::service {
namespace {

// A unit of Type=notify-reload pairs the notice with its signal by this time.
void announce_reload() {
  const auto time =
      std::chrono::duration_cast<std::chrono::microseconds>(os::now().time_since_epoch());
  sd_notify(0, fmt::format("RELOADING=1\nMONOTONIC_USEC={}", time.count()).c_str());
}

Result<std::string> in_one_line(const Result<Changes>& changes) {
  if (!changes) {
    return fail(changes.error().code, "not reloaded, and nothing changed: {}",
                without_keys(changes.error().message));
  }
  // A change that failed may be half made.
  std::vector<std::string> parts = changes->failures;
  if (!changes->made.empty()) parts.push_back(join(changes->made, ", "));
  if (parts.empty()) parts.emplace_back("nothing changed");
  parts.insert(parts.end(), changes->advice.begin(), changes->advice.end());
  if (!changes->needing_restart.empty()) {
    parts.push_back("unchanged until a restart: " + join(changes->needing_restart, ", "));
  }
  if (changes->failures.empty()) return join(parts, "; ");
  return fail(Errc::kIo, "reloaded with failures: {}", join(parts, "; "));
}

}  // namespace

Result<std::unique_ptr<Reloader>> Reloader::start(Reload reload, LogCallback sink) {
  auto reloader = std::make_unique<Reloader>(std::move(reload), std::move(sink));
  auto thread = os::start_thread("fb-reload", [self = reloader.get()] {
    while (self->wait_for_request()) static_cast<void>(self->run());
  });
  FARBLOCK_TRY(assign(reloader->thread_, std::move(thread)));
  return reloader;
}

Result<std::string> Reloader::run(bool force) {
  const std::lock_guard lock(run_mutex_);
  if (stop_.stop_requested()) return fail(Errc::kCancelled, "not reloaded: it is stopping");
  announce_reload();
  const Result<Changes> changes = reload_({stop_.get_token(), force});
  Result<std::string> line = in_one_line(changes);
  if (line) {
    const bool complete = changes->needing_restart.empty() && changes->advice.empty();
    log(sink_, complete ? LogLevel::kInfo : LogLevel::kWarning, "reloaded: {}", *line);
  } else {
    log(sink_, LogLevel::kError, "{}", line.error().message);
  }
  if (!stop_.stop_requested()) sd_notify(0, "READY=1");
  return line;
}

void Reloader::request() {
  const std::lock_guard lock(request_mutex_);
  requested_ = true;
  request_made_.notify_one();
}

bool Reloader::wait_for_request() {
  std::unique_lock lock(request_mutex_);
  request_made_.wait(lock, stop_.get_token(), [this] { return requested_; });
  requested_ = false;
  return !stop_.stop_requested();
}

}  // namespace farblock::service
