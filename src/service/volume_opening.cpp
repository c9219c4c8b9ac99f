// Runs volume::open() in the background.
#include "service/volume_opening.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <mutex>

#include "os/disk_image.h"
#include "os/fd.h"
#include "os/thread.h"
#include "os/units.h"

namespace farblock::service {
namespace {

std::atomic<unsigned> attempts_under_way{0};
std::atomic<bool> ceph_was_loaded{false};

// Closing this second descriptor leaves the volume's locks, which belong to its own, alone.
void warn_of_image(const VolumeSettings& settings, const LogCallback& sink) {
  const std::string& path = settings.spec.path;
  const os::Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));
  std::array<char, os::kImageSignatureBytes> start{};
  if (!file || pread(file.get(), start.data(), start.size(), 0) <= 0) return;
  const char* const format = os::image_format({start.data(), start.size()});
  if (format == nullptr) return;
  log(sink, LogLevel::kWarning, "volume {}: {} is a {} image and is served as it is, {}",
      settings.name, path, format, os::how_to_convert(format, path));
}

}  // namespace

struct VolumeOpening::State {
  VolumeSettings settings;
  std::mutex mutex;
  std::condition_variable_any ended;
  std::optional<Opened> outcome;
  bool made_file = false;

  void run(const LogCallback& sink) {
    const volume::Spec& spec = settings.spec;
    struct stat status {};
    const bool missing = spec.kind == volume::Kind::kFile &&
                         lstat(spec.path.c_str(), &status) != 0 && errno == ENOENT;
    Opened opened = volume::open(spec, sink);
    if (opened) warn_of_image(settings, sink);
    const bool made = missing && opened.has_value();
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

VolumeOpening::VolumeOpening(VolumeSettings settings, const LogCallback& sink)
    : state_(std::make_shared<State>()) {
  if (settings.spec.kind == volume::Kind::kRbd) ceph_was_loaded = true;
  state_->settings = std::move(settings);
  ++attempts_under_way;
  // Not the shared pool: many clusters that do not answer would fill it.
  auto thread = os::start_thread("fb-open", [state = state_, sink] { state->run(sink); });
  thread ? thread->detach() : state_->end(fail(thread.error()), false);
}

const VolumeSettings& VolumeOpening::settings() const { return state_->settings; }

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
  log(sink, LogLevel::kInfo, "volume {}: {} ({}){}", settings.name, to_string(spec),
      format_size(volume.info().size_bytes), preloaded ? ", loaded from " + spec.path : "");
}

}  // namespace farblock::service
