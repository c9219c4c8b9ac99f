// Runs volume::open() in the background.
#include "service/daemon/volume_opening.h"

#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "export/state_file.h"
#include "os/text/units.h"
#include "os/thread/thread.h"

namespace farblock::service {
namespace {

std::atomic<unsigned> attempts_under_way{0};
std::atomic<bool> ceph_was_loaded{false};

// The target reads it again; here a damaged one is the trouble of this volume alone.
Result<> prepare_state_file(const volume::Volume& volume, const std::string& state_folder) {
  const volume::Info& info = volume.info();
  if (state_folder.empty() || info.read_only) return {};
  exports::StateFile file(exports::state_path(state_folder, info.identity));
  FARBLOCK_TRY(file.load());
  file.reserve();
  return {};
}

}  // namespace

struct VolumeOpening::State {
  VolumeSettings settings;
  std::string state_folder;
  std::mutex mutex;
  std::condition_variable_any ended;
  std::optional<Opened> outcome;
  bool made_file = false;

  void run(const LogCallback& sink) {
    const volume::Spec& spec = settings.spec;
    struct stat status {};
    const bool missing = spec.kind == volume::Kind::kFile &&
                         lstat(spec.path.c_str(), &status) != 0 && errno == ENOENT;
    Opened opened = volume::open(spec, sink, {state_folder, settings.name});
    const bool made = missing && opened.has_value();
    if (opened && spec.kind == volume::Kind::kFile) {
      const Result<> prepared = prepare_state_file(**opened, state_folder);
      if (!prepared) opened = fail(prepared.error());
    }
    end(std::move(opened), made);
  }

  void end(Opened opened, bool made) {
    const std::lock_guard lock(mutex);
    outcome = std::move(opened);
    made_file = made;
    --attempts_under_way;
    ended.notify_all();
  }
};

VolumeOpening::VolumeOpening(VolumeSettings settings, std::string state_folder,
                             const LogCallback& sink)
    : state_(std::make_shared<State>()) {
  if (settings.spec.kind == volume::Kind::kRbd) ceph_was_loaded = true;
  state_->settings = std::move(settings);
  state_->state_folder = std::move(state_folder);
  ++attempts_under_way;
  // Not the shared pool: many clusters that do not answer would fill it.
  auto thread = os::start_thread("fb-open", [state = state_, sink] { state->run(sink); });
  thread ? thread->detach() : state_->end(fail(thread.error()), false);
}

const VolumeSettings& VolumeOpening::settings() const { return state_->settings; }

VolumeOpening VolumeOpening::again(const LogCallback& sink) const {
  return {state_->settings, state_->state_folder, sink};
}

std::optional<Opened> VolumeOpening::take(TimePoint deadline, const std::stop_token& stop) {
  std::unique_lock lock(state_->mutex);
  state_->ended.wait_until(lock, stop, deadline, [&] { return state_->outcome.has_value(); });
  return std::exchange(state_->outcome, std::nullopt);
}

void VolumeOpening::undo() const {
  const std::lock_guard lock(state_->mutex);
  if (std::exchange(state_->made_file, false)) unlink(state_->settings.spec.path.c_str());
}

bool VolumeOpening::threads_may_linger() { return ceph_was_loaded || attempts_under_way != 0; }

void log_volume(const VolumeSettings& settings, const volume::Volume& volume,
                const LogCallback& sink) {
  const volume::Spec& spec = settings.spec;
  const bool preloaded = spec.kind == volume::Kind::kRam && !spec.path.empty();
  std::string detail = preloaded ? ", loaded from " + spec.path : "";
  // Whoever moves the volume under running clients needs this beforehand.
  if (spec.kind == volume::Kind::kFile && spec.id.empty()) {
    detail = fmt::format(", known as id={:016x}", volume.info().identity);
  }
  log(sink, LogLevel::kInfo, "volume {}: {} ({}){}", settings.name, to_string(spec),
      format_size(volume.info().size_bytes), detail);
}

}  // namespace farblock::service
