// What a volume offers when several targets can serve it: the one claim among all of them.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "farblock/result.h"

namespace farblock::volume {

/// Such a volume keeps the claim's generation and holder itself, so it needs no state file. A write
/// is durable when it finishes, so its cache epoch is one constant, on every host and boot.
///
/// Thread: any, but one call at a time. All but watch() block for as long as the cluster is silent:
/// call them on a thread that nobody waits for, and that owns a share of the volume.
class Cluster {
 public:
  /// Called on a thread of the volume. They must neither block nor call the volume.
  struct Events {
    /// Volume::size_bytes() has risen, through grow() or from outside.
    std::function<void()> grown;
    /// This target was fenced, or its lock was taken. Until reopen() succeeds, requests and
    /// take_claim() end with kDisconnected, which may come before this call. That result is for no
    /// initiator: end all sessions of the volume, readers' too, and then call reopen().
    std::function<void(std::string why)> lost;
  };

  /// The claim as the cluster has recorded it.
  struct Record {
    std::uint64_t generation = 0;
    bool claimed = false;
    bool ours = false;  ///< This target has the lock.
    std::string holder;
    std::string note;  ///< The caller's own bytes; empty if the record's last writer had none.
  };

  struct Ask {
    std::string holder;            ///< Any bytes that tell writers apart; shown in errors.
    std::uint64_t generation = 0;  ///< 0 asks for a new one.
    bool force = false;
    /// Tells the holder's lives apart; 0 if unknown. One that asks several targets in turn for a
    /// new generation gets the same, or else a late answer would supersede it.
    std::uint64_t instance = 0;
    std::string note;  ///< Is recorded with the claim.
    /// What the caller has seen, if its ask depends on the generation and the note.
    std::optional<Record> judged;
    /// With generation 0: the holder is a paused guest that this asker continues, so it is no
    /// obstacle. Its target has no write under way, and admits none without a new take_claim().
    bool succeeds_paused = false;
  };

  /// Replaces the callbacks; when it returns, the earlier ones are not running. If the volume is
  /// lost already, `lost` is called before it returns.
  virtual void watch(Events events) = 0;

  /// Touches no lock. Also for a volume that is read-only or shared.
  virtual Result<Record> read_claim() { return Record(); }

  /// Judges the claim against all targets' writers, this target's included, and gives its
  /// generation. By then that is recorded, and no other target can write; this target's earlier
  /// writer is for the caller to fence. A lost holder is waited for briefly, in here.
  /// Not for a volume that is read-only or shared.
  /// Errors: kBusy (another writer, named); kFenced (that generation is superseded or unknown, or
  /// the storage was changed behind its holder's back); kCancelled (the record is not as `judged`);
  /// others are worth another try. After an error this target's earlier writer holds what it held.
  virtual Result<std::uint64_t> take_claim(const Ask& ask) = 0;

  /// Gives up the last claim taken, once none of its requests is left. `released`: its holder
  /// detached; otherwise it was lost, and may come back on any target. Until this returns, other
  /// writers are refused. It records `note`, and does nothing without a claim.
  virtual Result<> drop_claim(bool released, const std::string& /*note*/) {
    return drop_claim(released);
  }
  virtual Result<> drop_claim(bool released) { return drop_claim(released, ""); }

  /// After `lost`, once no request is left: connects anew, with no claim. Blocks no longer than the
  /// open timeout. After an error, try again later.
  virtual Result<> reopen() = 0;

 protected:
  ~Cluster() = default;
};

}  // namespace farblock::volume
