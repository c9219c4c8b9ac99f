#include "target/pool/on_demand_volumes.h"

#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <set>

#include "export/on_demand/on_demand.h"
#include "os/error.h"
#include "protocol/nvme/names.h"
#include "target/served_volumes.h"
#include "volume/cluster_lock.h"
#include "volume/identity/resolver.h"

namespace farblock::target {
namespace {

constexpr Duration kStorageAnswersWithin = std::chrono::seconds(60);
// Clients get their turn on the control thread between batches of this many offers.
constexpr std::size_t kOffersPerBatch = 256;

// Lets a thread block on a StorageWait.
class BlockingWait {
 public:
  BlockingWait() {
    wait->wake = [signal = signal_] {
      const std::lock_guard lock(signal->mutex);
      signal->is_set = true;
      signal->changed.notify_all();
    };
  }

  Result<> block(const std::string& volume, const std::stop_token& stop) {
    std::unique_lock lock(signal_->mutex);
    if (signal_->changed.wait_until(lock, stop, deadline_,
                                    [this] { return std::exchange(signal_->is_set, false); })) {
      return {};
    }
    if (stop.stop_requested()) return fail(Errc::kCancelled, "the target is stopping");
    return fail(Errc::kTimedOut, "the storage of volume {} has not answered within {:g} s", volume,
                in_seconds(kStorageAnswersWithin));
  }

  const std::shared_ptr<exports::StorageWait> wait = std::make_shared<exports::StorageWait>();

 private:
  struct Signal {
    std::mutex mutex;
    std::condition_variable_any changed;
    bool is_set = false;
  };

  const std::shared_ptr<Signal> signal_ = std::make_shared<Signal>();
  const TimePoint deadline_ = os::now() + kStorageAnswersWithin;
};

struct VolumeHold {
  VolumeHold(std::shared_ptr<exports::ExportedVolume> held, PostEvent poster)
      : exported(std::move(held)), post(std::move(poster)) {}
  ~VolumeHold() {
    const std::uint64_t id = exported->id;
    exported.reset();  // The table's reference must be the last one.
    post([id](ControlPlane& control) { control.volumes.end_hold(id); });
  }

  std::shared_ptr<exports::ExportedVolume> exported;
  PostEvent post;
};

}  // namespace

// A volume is opened again and again, and would repeat the warnings of its first opening.
class OpeningLog {
 public:
  bool is_new(std::string_view message) {
    constexpr std::size_t kMaxRemembered = 65536;
    const std::lock_guard lock(mutex_);
    if (seen_.size() == kMaxRemembered) seen_.clear();
    return seen_.insert(stable_hash(message)).second;
  }

 private:
  std::mutex mutex_;
  std::set<std::uint64_t> seen_;
};

class OnDemandVolumes::Source final : public exports::OnDemand::Source {
 public:
  Source(Setup given, PostEvent post) : setup(std::move(given)), post_(std::move(post)) {}

  void look_up(const std::string& name, std::function<void(const Result<>&)> done) override {
    setup.look_up(name, [post = post_, report = std::move(done)](const Result<>& outcome) {
      post([report, outcome](ControlPlane&) { report(outcome); });
    });
  }

  void watch(const exports::ExportedVolume& exported) override { watch_cluster(exported, post_); }

  Result<std::shared_ptr<exports::ExportedVolume>> open(const volume::PoolEntry& entry) override {
    auto opened = open_volume(entry);
    FARBLOCK_TRY(opened);
    if (setup.confirm) FARBLOCK_TRY(setup.confirm(entry));
    return exports::ExportedVolume::create({.name = entry.name,
                                            .volume = std::move(*opened),
                                            .state_folder = setup.state_folder,
                                            .register_memory = setup.register_memory,
                                            .workers = setup.workers});
  }

  Result<> flush(const std::shared_ptr<exports::ExportedVolume>& exported) override {
    exports::ShutdownFlush blocking;
    blocking.add(exported);
    return blocking.run(TimePoint::max());
  }

  // The volume must be closed. If its record cannot be read, no writer can come back to it.
  Result<> check_no_writer(const volume::PoolEntry& entry, const volume::Traces& traces) {
    if (entry.settings.read_only || entry.settings.shared) return {};
    if (!traces.state_file.empty()) {
      const auto state = exports::StateFile(traces.state_file).load();
      if (state && state->claimed)
        return fail(exports::writer_may_return(entry.name, state->holder));
    }
    if (setup.spec_of(entry).kind != volume::Kind::kRbd || !entry.problem.empty()) return {};
    const auto opened = open_volume(entry);
    if (!opened) return {};
    const auto record = (*opened)->cluster_lock()->read_claim();
    if (!record || !record->claimed) return {};
    if (!record->locked_elsewhere)
      return fail(exports::writer_may_return(entry.name, record->holder));
    return fail(Errc::kBusy, "volume {} is in use by {}, through another target; detach it first",
                entry.name, printable(record->holder));
  }

  const Setup setup;

 private:
  Result<std::shared_ptr<volume::Volume>> open_volume(const volume::PoolEntry& entry) {
    const auto is_opening = std::make_shared<std::atomic<bool>>(true);
    const auto filter = [is_opening, seen = seen_, sink = setup.log](LogLevel level,
                                                                     std::string_view message) {
      if (sink && (!*is_opening || seen->is_new(message))) sink(level, message);
    };
    auto opened = volume::open(setup.spec_of(entry), filter,
                               {setup.state_folder, entry.name, entry.settings.id});
    *is_opening = false;
    return opened;
  }

  const PostEvent post_;
  const std::shared_ptr<OpeningLog> seen_ = std::make_shared<OpeningLog>();
};

OnDemandVolumes::OnDemandVolumes(ControlThread& control, Setup setup)
    : control_(control),
      source_(std::make_shared<Source>(std::move(setup), control.event_poster())) {
  control_.call([this](ControlPlane& plane) { plane.volumes.on_demand().set_source(source_); });
}

void OnDemandVolumes::offer(std::vector<volume::PoolEntry> entries) {
  for (std::size_t first = 0; first < entries.size(); first += kOffersPerBatch) {
    const std::span batch =
        std::span(entries).subspan(first, std::min(kOffersPerBatch, entries.size() - first));
    control_.call([&](ControlPlane& control) {
      for (volume::PoolEntry& entry : batch) {
        const auto offer = std::make_shared<const volume::PoolEntry>(std::move(entry));
        control.volumes.on_demand().set_offer(offer->name, offer);
      }
    });
  }
}

void OnDemandVolumes::drop(const std::vector<std::string>& names) {
  if (names.empty()) return;
  control_.call([&](ControlPlane& control) {
    for (const std::string& name : names) control.volumes.on_demand().set_offer(name, nullptr);
  });
}

std::optional<OnDemandVolumes::Served> OnDemandVolumes::find(const std::string& name,
                                                             const std::string& key_name) {
  std::optional<Served> served;
  control_.call([&](ControlPlane& control) {
    const exports::ExportTable& table = control.volumes;
    if (!table.contains(name)) return;
    served = Served{.right = table.right_of({.key_name = key_name}, name)};
    if (const exports::Offer offer = table.offers().find(name)) {
      served->entry = *offer;
      served->rights = {offer->settings.readers, offer->settings.writers};
    } else if (const auto listed = table.acl.rights.find(name); listed != table.acl.rights.end()) {
      served->rights = listed->second;
    }
  });
  return served;
}

Result<std::shared_ptr<exports::ExportedVolume>> OnDemandVolumes::hold(
    const std::string& name, const std::stop_token& stop) {
  for (BlockingWait opening;;) {
    Result<std::shared_ptr<exports::ExportedVolume>> held;
    control_.call([&](ControlPlane& control) { held = control.volumes.hold(name, opening.wait); });
    FARBLOCK_TRY(held);
    if (*held) {
      const auto hold = std::make_shared<VolumeHold>(std::move(*held), control_.event_poster());
      return std::shared_ptr<exports::ExportedVolume>(hold, hold->exported.get());
    }
    FARBLOCK_TRY(opening.block(name, stop));
  }
}

Result<> OnDemandVolumes::withdraw(const std::string& name, bool force,
                                   const std::function<Result<>()>& remove,
                                   const std::stop_token& stop) {
  BlockingWait closing;
  Result<> begun;
  exports::Offer offer;
  control_.call([&](ControlPlane& control) {
    offer = control.volumes.offers().find(name);
    begun = control.volumes.on_demand().begin_withdrawal(name, force, closing.wait);
  });
  FARBLOCK_TRY(begun);
  const auto delete_closed = [&]() -> Result<> {
    FARBLOCK_TRY(closing.block(name, stop));
    const std::string& folder = source_->setup.state_folder;
    const volume::Traces traces = volume::find_traces(source_->setup.spec_of(*offer), folder);
    if (!force) FARBLOCK_TRY(source_->check_no_writer(*offer, traces));
    if (Result<> removed = remove(); !removed && removed.error().code != Errc::kNotFound) {
      return removed;
    }
    traces.remove();
    if (!folder.empty()) {
      unlink(exports::alias_path(folder, nvme::default_nqn(offer->settings.id)).c_str());
    }
    return {};
  };
  Result<> deleted = delete_closed();
  control_.call([&](ControlPlane& control) {
    control.volumes.on_demand().end_withdrawal(name, deleted.has_value());
  });
  return deleted;
}

}  // namespace farblock::target
