// The control thread's state of one volume, and the rules that need nothing but that state.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "export/alias_file.h"
#include "export/claim.h"
#include "export/effects.h"
#include "export/flush_records.h"
#include "export/history.h"
#include "export/state_saver.h"
#include "export/volume_sessions.h"

namespace farblock::exports {

/// Receives the table's reference to a removed volume, once nothing else uses the volume.
using ReleaseCallback = std::function<void(std::shared_ptr<ExportedVolume>)>;

/// After changing one, call ExportTable::changed().
struct ExportState {
  ExportState(std::shared_ptr<ExportedVolume> volume, std::uint64_t first_counter,
              std::uint64_t boot_id, TimePoint now);

  /// Null unless several targets can serve the volume.
  [[nodiscard]] volume::ClusterLock* cluster_lock() const {
    return exported->volume->cluster_lock();
  }
  [[nodiscard]] const volume::Info& info() const { return exported->volume->info(); }
  [[nodiscard]] bool needs_claim(const AttachRequest& request) const {
    return request.write && !info().shared;
  }
  /// Whether a write that has completed can be lost while the volume stays the same.
  [[nodiscard]] bool has_cache() const {
    return cluster_lock() == nullptr && !info().is_ram && !info().read_only;
  }
  [[nodiscard]] CacheEpoch epoch() const;
  /// What a save would store.
  [[nodiscard]] VolumeState present() const;
  /// Covers only what this target has seen.
  [[nodiscard]] block::WriteMark mark() const;

  /// Errors: kBusy if a later connection or another instance of `holder` has attached.
  [[nodiscard]] Result<> check_order(const std::string& holder, const AttachRequest& request,
                                     std::uint64_t connection_serial) const;
  /// Returns false if the request has to wait until Claim::kept_until(). Errors: kBusy, kFenced.
  [[nodiscard]] Result<bool> evaluate(const Claim::Request& request, TimePoint now) const;
  /// Whether `session` must not begin before a save has succeeded.
  [[nodiscard]] bool needs_saved_state(const Session& session) const;
  /// The same, or before the attempt to save its history has ended.
  [[nodiscard]] bool awaits_save(const Session& session) const;
  /// A connected standby of the claim's holder, for which the claim is held too. Or null.
  [[nodiscard]] const Session* standby_of_claim() const;
  [[nodiscard]] bool has_connected_holder() const {
    return sessions.has_connected_claimant() || standby_of_claim() != nullptr;
  }
  /// Whether a claim that a stateless client had before the start is still kept for it.
  [[nodiscard]] bool has_just_started(TimePoint now) const {
    return claimed_on == 0 && now < started_at + Claim::kKeptForStateless;
  }
  /// Whether the cluster's lock is held for a writer that has left.
  [[nodiscard]] bool owes_drop() const { return locked && !has_connected_holder(); }
  [[nodiscard]] Standing standing_of(const std::string& holder) const;
  [[nodiscard]] VolumeStatus status(bool has_keys) const;

  void grant(const Claim::Request& request, const Session& session);
  /// Call it before grant(), with the history that the cluster has recorded.
  void adopt_cluster_grant(const History& recorded, Effects& effects);
  /// Call it before a session ends, unless it has released the claim. It also notes the writer of
  /// a shared volume as absent.
  void lose_claim(const Session& session, TimePoint now);
  Standing& change_standing(const std::string& holder);

  // These update the history and ask for a save. They use `effects` only for random ids.
  /// `writable` is false for a paused writer.
  void record_writer(bool writable, Effects& effects);
  void record_detach(const Session& session, const DetachRequest& request, CacheEpoch epoch,
                     Effects& effects, TimePoint now);
  /// A stateless client ends its last session in order. Call lose_claim() first.
  void record_leave(const Session& session, Effects& effects);
  /// Call it when `flushes` or one of its ledgers has changed.
  void record_flushes();
  /// Sets History::stamp, unless it is set or a writer is attached. Returns whether it did.
  bool stamp(Effects& effects);

  std::shared_ptr<ExportedVolume> exported;
  const std::uint64_t boot;  ///< See boot_id().
  TimePoint started_at;
  Claim claim;      ///< With a cluster, which decides claims itself, only a copy of its last grant.
  History history;  ///< With a cluster, also a copy.
  SharedNotes shared_notes;
  FlushRecords flushes;
  std::map<std::string, Standing> standings;  ///< By holder.
  std::vector<AliasUse> confirmations;        ///< The calls of confirm_alias() that are due.
  StateSaver saver;
  std::uint64_t counter;            ///< See block::WriteMark.
  std::optional<Error> save_error;  ///< Of a save that has just ended.
  bool busy = false;                ///< A job is running.
  ReleaseCallback release;          ///< Set once the volume is removed.
  int holds = 0;                    ///< Users that are not clients. The release waits for them.

  // Only for a pool's volume.
  bool on_demand = false;
  bool rights_changed = false;        ///< Its clients have to be checked.
  std::uint64_t earlier_changes = 0;  ///< Those under `counter` before it was last opened.

  /// The holders that have written to a shared volume and have not detached since they lost a
  /// session. Only the first 64 are noted.
  std::set<std::string> absent_writers;

  // Kept by SessionTable.
  VolumeSessions sessions;
  std::set<ConnectionId> clients;       ///< Those that have selected the volume.
  std::set<ConnectionId> waiters;       ///< Their requests are retried at the next change.
  std::set<ConnectionId> mark_waiters;  ///< They take turns to read the cluster's record.
  std::uint64_t claimed_on = 0;         ///< Session::connection_serial of the last grant.
  std::uint64_t announced_size_bytes = 0;
  std::uint64_t attaches = 0;
  std::uint64_t reconnects = 0;

  // Only with a cluster.
  bool locked = false;              ///< It has granted a claim that has not been dropped.
  std::optional<std::string> lost;  ///< Why the volume has to be reopened.
  std::uint64_t losses = 0;
  bool failed = false;  ///< A drop or a reopening has failed, and `retry_at` is not set yet.
  TimePoint retry_at = TimePoint::min();
};

}  // namespace farblock::exports
