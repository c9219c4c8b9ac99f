// The volumes that are served: their names, who may use them, and the upkeep of their state.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "export/acl.h"
#include "export/due_list.h"
#include "export/export_state.h"

namespace farblock::exports {

/// Thread: its SessionTable's. Call SessionTable::advance() after each change.
class ExportTable {
 public:
  ExportTable(Effects& effects, LogCallback log) : effects_(effects), log_(std::move(log)) {}

  /// Reserves the name of a volume that is not open yet. No served volume may have the name.
  void announce(const std::string& name, std::string why_not_open);
  /// No served volume may have its name.
  void add(const std::shared_ptr<ExportedVolume>& volume, TimePoint now);
  /// Ends the volume's sessions. `release` is not called for one that was only announced.
  void remove(const std::string& name, ReleaseCallback release);

  // Events, by ExportedVolume::id. They are ignored for a volume that has been released.
  /// Also for another change of a FlushLedger that should be saved.
  void on_sync_failed(std::uint64_t volume);
  void on_saved(std::uint64_t volume, const Result<>& outcome);
  void on_grown(std::uint64_t volume);
  void on_lost(std::uint64_t volume, const std::string& why);

  [[nodiscard]] bool contains(const std::string& name) const { return names_.contains(name); }
  /// Sorted by name.
  [[nodiscard]] std::vector<VolumeStatus> status() const;

  /// The open volumes, sorted by name. They are valid until the next SessionTable::advance().
  [[nodiscard]] std::vector<const ExportedVolume*> served() const;
  /// Those of served(), for measure_space().
  [[nodiscard]] SpaceMeters space_meters() const;
  /// The names that are only announced.
  [[nodiscard]] std::vector<std::string> opening() const;
  /// Rises when served(), opening() or `acl` changes.
  [[nodiscard]] std::uint64_t revision() const { return revision_; }

  Acl acl;  ///< Change it with SessionTable::set_acl().

  // The rest is for SessionTable.
  std::uint64_t boot = 0;  ///< See boot_id().
  bool stopping = false;   ///< No volume is reopened, and no failed drop is retried.

  void set_acl(Acl next);
  [[nodiscard]] Right right_of(const Peer& peer, const std::string& name) const {
    if (!peer.writer_of.empty() && name == peer.writer_of) return Right::kWrite;
    return acl.right_of(peer.key_name, name);
  }

  /// An empty name selects the key's only volume. No error reveals a volume that is closed to it.
  /// Errors: kNotFound; kInvalidArgument if there are several; kRefused if it is not open.
  Result<ExportState*> find(const Peer& peer, const std::string& asked);
  /// Visits the key's open volumes after the name `after`, until `visit` returns false.
  void list(const Peer& peer, const std::string& after,
            const std::function<bool(const ExportState&)>& visit) const;

  /// Runs `work(ExportedVolume&)` on another thread, and then `done(its result)` on this one.
  /// `state` must not be busy, and stays valid until then.
  template <typename Work, typename Done>
  void run_job(ExportState& state, Work work, Done done) {
    state.busy = true;
    changed(state);  // The table is not idle while the job runs.
    effects_.run([this, &state, volume = state.exported, work, done]() -> Effects::Completion {
      return [this, &state, done, result = work(*volume)] {
        state.busy = false;
        changed(state);
        done(result);
      };
    });
  }

  void changed(const ExportState& state) { due_.add(state.exported->id); }
  /// Returns a volume that has changed or has reached a deadline, or null. Pass it to service().
  ExportState* take_due(TimePoint now);
  /// Starts the save, flush or job that is due. Destroys `state` if it is removed and unused.
  void service(ExportState& state, TimePoint now);
  [[nodiscard]] TimePoint next_deadline() const { return due_.next(); }
  /// Whether nothing is being saved or changed, and no cluster's claim is held.
  [[nodiscard]] bool idle() const { return active_.empty(); }

 private:
  struct Name {
    ExportState* state = nullptr;
    std::string why_not_open;
  };

  /// Marks the volume as changed. Returns null if it has been released.
  ExportState* touch(std::uint64_t volume);
  void save(ExportState& state, TimePoint now);
  void flush_for_absent_clients(ExportState& state);
  void confirm_aliases(ExportState& state);
  void service_cluster(ExportState& state, TimePoint now);
  void drop_claim(ExportState& state);
  void reopen(ExportState& state);

  Effects& effects_;
  const LogCallback log_;
  std::map<std::uint64_t, ExportState> states_;  // A removed volume stays until nothing uses it.
  std::map<std::string, Name> names_;
  DueList<std::uint64_t> due_;
  std::set<std::uint64_t> active_;  // The volumes that are not idle.
  std::uint64_t revision_ = 0;
};

}  // namespace farblock::exports
