#include "volume/rbd/image.h"

#include <condition_variable>
#include <map>
#include <mutex>

#include "os/error.h"
#include "os/process/fork.h"
#include "os/process/plugin.h"
#include "os/thread/thread.h"

namespace farblock::volume {
namespace {

struct Attempt {
  std::atomic<bool> connected{false};
  std::optional<Result<std::unique_ptr<RbdImage>>> outcome;
};

// librbd cannot be interrupted. The next caller takes over an attempt that was given up, or else
// they would pile up while the cluster does not answer.
struct Attempts {
  std::mutex mutex;
  std::condition_variable finished;
  std::multimap<std::string, std::shared_ptr<Attempt>> abandoned;
};

Attempts& attempts() { return os::per_process<Attempts>(); }

void run_attempt(const RbdPlugin& plugin, const Spec& spec, Attempt& attempt) {
  auto outcome = plugin.open(spec, attempt.connected);
  const std::lock_guard lock(attempts().mutex);
  const auto is_this = [&](const auto& entry) { return entry.second.get() == &attempt; };
  if (std::erase_if(attempts().abandoned, is_this) != 0) return;
  attempt.outcome = std::move(outcome);
  attempts().finished.notify_all();
}

Result<std::unique_ptr<RbdImage>> open_in_time(const RbdPlugin& plugin, const Spec& spec) {
  const std::string spec_text = to_string(spec);
  std::unique_lock lock(attempts().mutex);
  std::shared_ptr<Attempt> attempt;
  if (auto earlier = attempts().abandoned.extract(spec_text)) {
    attempt = std::move(earlier.mapped());
  } else {
    attempt = std::make_shared<Attempt>();
    FARBLOCK_TRY(
        os::run_in_background([&plugin, spec, attempt] { run_attempt(plugin, spec, *attempt); }));
  }
  const bool ended = attempts().finished.wait_until(lock, after(os::now(), spec.rbd.open_timeout),
                                                    [&] { return attempt->outcome.has_value(); });
  if (ended && attempt->outcome) return std::move(*attempt->outcome);
  attempts().abandoned.emplace(spec_text, attempt);
  return fail(rbd_timeout_error(spec.rbd.open_timeout, attempt->connected));
}

}  // namespace

Result<const RbdPlugin*> load_rbd_plugin() {
  const auto symbol =
      os::load_plugin("rbd", kRbdPluginSymbol, {.to_build = "librbd-dev", .to_run = "librbd1"});
  if (!symbol) return fail(symbol.error(), "rbd: volumes are not available");
  return static_cast<const RbdPlugin*>(*symbol);
}

Error rbd_timeout_error(Duration timeout, bool connected) {
  return make_error(
      Errc::kTimedOut, "timed out after {:g} s: {}", in_seconds(timeout),
      connected ? "the monitors answer, but the OSDs do not; see `ceph status`"
                : "no Ceph monitor answers; check `mon host` in ceph.conf, and the network");
}

Result<std::shared_ptr<RbdImage>> open_rbd_image(const Spec& spec, std::function<void()> closed) {
  const auto plugin = load_rbd_plugin();
  FARBLOCK_TRY(plugin);
  auto opened = open_in_time(**plugin, spec);
  FARBLOCK_TRY(opened);
  return std::shared_ptr<RbdImage>(opened->release(),
                                   [on_closed = std::move(closed)](RbdImage* image) {
                                     const auto close = [image, on_closed] {
                                       delete image;
                                       on_closed();
                                     };
                                     if (!os::run_in_background(close)) close();
                                   });
}

}  // namespace farblock::volume
