#include "service/daemon/open_attempt.h"

#include <sys/stat.h>

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "export/state_file.h"
#include "os/text/units.h"
#include "os/thread/thread.h"
#include "volume/identity/resolver.h"

namespace farblock::service {
namespace {

std::atomic<unsigned> running_attempts{0};
std::atomic<bool> ceph_was_loaded{false};

// The target reads the file again. Reading it here makes a damaged one fail only this volume.
Result<> prepare_state_file(const volume::Volume& volume, const std::string& state_folder) {
  const volume::Info& info = volume.info();
  if (state_folder.empty() || info.read_only) return {};
  exports::StateFile file(exports::state_path(state_folder, info.identity));
  FARBLOCK_TRY(file.load());
  file.reserve();
  return {};
}

}  // namespace

void CreatedFile::remove() const {
  if (volume::remove_blank_file(spec, location, identity)) {
    log(sink, LogLevel::kInfo, "removed the blank disk {} again", spec.path);
  }
}

struct OpenAttempt::State {
  VolumeSettings settings;
  std::string state_folder;
  std::mutex mutex;
  std::condition_variable_any ended;
  std::optional<OpenResult> outcome;
  bool has_ended = false;
  std::optional<CreatedFile> created_file;

  void run(const LogCallback& sink) {
    const volume::Spec& spec = settings.spec;
    struct stat status {};
    const bool missing = spec.kind == volume::Kind::kFile &&
                         lstat(spec.path.c_str(), &status) != 0 && errno == ENOENT;
    const volume::StateLocation location{state_folder, settings.name};
    OpenResult opened = volume::open(spec, sink, location);
    std::optional<CreatedFile> created;
    if (missing && opened) created = {spec, location, (*opened)->info().identity, sink};
    if (opened && spec.kind == volume::Kind::kFile) {
      const Result<> prepared = prepare_state_file(**opened, state_folder);
      if (!prepared) opened = fail(prepared.error());
    }
    end(std::move(opened), std::move(created));
  }

  void end(OpenResult opened, std::optional<CreatedFile> created) {
    const std::lock_guard lock(mutex);
    outcome = std::move(opened);
    has_ended = true;
    created_file = std::move(created);
    --running_attempts;
    ended.notify_all();
  }
};

OpenAttempt::OpenAttempt(VolumeSettings settings, std::string state_folder, const LogCallback& sink)
    : state_(std::make_shared<State>()) {
  if (settings.spec.kind == volume::Kind::kRbd) ceph_was_loaded = true;
  state_->settings = std::move(settings);
  state_->state_folder = std::move(state_folder);
  ++running_attempts;
  // Clusters that do not answer would use up the threads of os::run_in_background().
  auto thread = os::start_thread("fb-open", [state = state_, sink] { state->run(sink); });
  thread ? thread->detach() : state_->end(fail(thread.error()), std::nullopt);
}

const VolumeSettings& OpenAttempt::settings() const { return state_->settings; }

OpenAttempt OpenAttempt::restart(const LogCallback& sink) const {
  return {state_->settings, state_->state_folder, sink};
}

std::optional<OpenResult> OpenAttempt::take(TimePoint deadline, const std::stop_token& stop) {
  std::unique_lock lock(state_->mutex);
  state_->ended.wait_until(lock, stop, deadline, [&] { return state_->outcome.has_value(); });
  return std::exchange(state_->outcome, std::nullopt);
}

void OpenAttempt::abandon(TimePoint deadline) {
  const volume::Spec& spec = settings().spec;
  if (spec.kind == volume::Kind::kFile && spec.size_bytes) {
    std::unique_lock lock(state_->mutex);
    state_->ended.wait_until(lock, deadline, [&] { return state_->has_ended; });
  }
  static_cast<void>(take(os::now()));
}

std::optional<CreatedFile> OpenAttempt::created_file() const {
  const std::lock_guard lock(state_->mutex);
  return state_->created_file;
}

bool OpenAttempt::threads_may_remain() { return ceph_was_loaded || running_attempts != 0; }

void log_volume(const VolumeSettings& settings, const volume::Volume& volume,
                const LogCallback& sink) {
  const volume::Spec& spec = settings.spec;
  const bool preloaded = spec.kind == volume::Kind::kRam && !spec.path.empty();
  std::string detail = preloaded ? ", loaded from " + spec.path : "";
  // An operator needs the id in order to move the file while clients are running.
  if (spec.kind == volume::Kind::kFile && spec.id.empty()) {
    detail = fmt::format(", known as id={:016x}", volume.info().identity);
  }
  log(sink, LogLevel::kInfo, "volume {}: {} ({}){}", settings.name, to_string(spec),
      format_size(volume.info().size_bytes), detail);
}

}  // namespace farblock::service
