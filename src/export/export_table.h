// The volumes that are served: their names, who may use them, and the upkeep of their state.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "export/acl.h"
#include "export/due_list.h"
#include "export/export_state.h"

namespace farblock::volume {
struct PoolEntry;
}

namespace farblock::exports {

class Offers;
class OnDemand;
struct StorageWait;

/// A volume as a listing shows it to one client. It is valid during the visit.
struct ListedVolume {
  const std::string& name;
  /// With the present size, and `read_only` for this key. A closed volume's identity is a stand-in.
  volume::Info info;
  bool usable = true;                        ///< The key may read it.
  const volume::PoolEntry* entry = nullptr;  ///< Null for a configured volume.
  const ExportedVolume* volume = nullptr;    ///< Null while it is closed.
};

/// Thread: its SessionTable's. Call SessionTable::advance() after each change.
class ExportTable {
 public:
  ExportTable(Effects& effects, LogCallback log);
  ~ExportTable();

  /// Reserves the name of a volume that is not open yet. No served volume may have the name.
  void announce(const std::string& name, std::string why_not_open);
  /// No served volume may have its name.
  void add(const std::shared_ptr<ExportedVolume>& volume, TimePoint now);
  /// Ends the volume's sessions. `release` is not called for one that was only announced.
  void remove(const std::string& name, ReleaseCallback release);

  /// The pool's volumes. The three calls above are for configured ones, which hide those.
  [[nodiscard]] OnDemand& on_demand() { return *on_demand_; }
  [[nodiscard]] const OnDemand& on_demand() const { return *on_demand_; }
  [[nodiscard]] const Offers& offers() const;

  /// Keeps a volume open until end_hold(). After null, ask again when the wait has ended.
  /// Errors: kNotFound; kRefused if it cannot be opened.
  Result<std::shared_ptr<ExportedVolume>> hold(const std::string& name,
                                               const std::shared_ptr<StorageWait>& wait);
  void end_hold(std::uint64_t volume);
  [[nodiscard]] bool is_held(std::uint64_t volume) const;

  // Events, by ExportedVolume::id. They are ignored for a volume that has been released.
  /// Also for another change of a FlushLedger that should be saved.
  void on_sync_failed(std::uint64_t volume);
  void on_saved(std::uint64_t volume, const Result<>& outcome);
  void on_grown(std::uint64_t volume);
  void on_lost(std::uint64_t volume, const std::string& why);

  [[nodiscard]] bool contains(const std::string& name) const;
  /// Sorted by name.
  [[nodiscard]] std::vector<VolumeStatus> status() const;

  /// The open configured volumes, by name. They are valid until the next SessionTable::advance().
  [[nodiscard]] std::vector<const ExportedVolume*> served() const;
  /// Those of all open volumes, for measure_space().
  [[nodiscard]] SpaceMeters space_meters() const;
  /// The names that are only announced.
  [[nodiscard]] std::vector<std::string> opening() const;
  /// Rises when served(), opening() or `acl` changes. For the pool see Offers::changes().
  [[nodiscard]] std::uint64_t revision() const { return revision_; }

  Acl acl;  ///< Change it with SessionTable::set_acl().

  // The rest is for SessionTable.
  std::uint64_t boot = 0;  ///< See boot_id().
  bool stopping = false;   ///< No volume is reopened, and no failed drop is retried.

  void set_acl(Acl next);
  [[nodiscard]] Right right_of(const Peer& peer, const std::string& name) const;

  /// An empty name selects the key's only volume. No error reveals a volume that is closed to it.
  /// Errors: kNotFound; kInvalidArgument if there are several.
  [[nodiscard]] Result<std::string> resolve(const Peer& peer, const std::string& asked) const;
  /// Errors: those of resolve(); kRefused if it is not open.
  Result<ExportState*> find(const Peer& peer, const std::string& asked);
  /// Visits the key's volumes after the name `after`, or with `whole_pool` also the pool's others,
  /// until `visit` returns false. It leaves out those that cannot be served yet.
  void list(const Peer& peer, const std::string& after, bool whole_pool,
            const std::function<bool(const ListedVolume&)>& visit) const;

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
  [[nodiscard]] TimePoint next_deadline() const;
  /// Whether nothing is being saved, changed or closed, and no cluster's claim is held.
  [[nodiscard]] bool idle() const;

 private:
  friend OnDemand;

  struct Name {
    ExportState* state = nullptr;
    std::string why_not_open;
  };

  ExportState& add_state(const std::shared_ptr<ExportedVolume>& volume, TimePoint now);
  /// For a name that the table contains. Errors: kRefused.
  [[nodiscard]] Result<ExportState*> find_open(const std::string& name) const;
  /// As list(), but it also visits the configured volumes that are not open. `entry` is null for a
  /// configured one.
  void visit_names(const Peer& peer, const std::string& after, bool whole_pool,
                   const std::function<bool(const std::string& name,
                                            const volume::PoolEntry* entry)>& visit) const;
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
  const std::unique_ptr<OnDemand> on_demand_;
};

}  // namespace farblock::exports
