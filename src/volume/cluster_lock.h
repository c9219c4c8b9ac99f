// The claim on a volume that several targets can serve, which holds across all of them.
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
/// Thread: any, but one call at a time. All but watch() block while the cluster does not answer, so
/// call them on a thread that nobody waits for, and that keeps the volume alive.
class ClusterLock {
 public:
  /// Called on a thread of the volume. They must neither block nor call the volume.
  struct Events {
    /// Volume::size_bytes() has risen, through grow() or from outside.
    std::function<void()> grown;
    /// This target was fenced, or its lock was taken. Until reopen() succeeds, requests and
    /// take_claim() end with kDisconnected, which may come before this call. Do not send that
    /// result to an initiator. End all sessions of the volume, including readers', and call
    /// reopen().
    std::function<void(std::string why)> lost;
  };

  struct Record {
    std::uint64_t generation = 0;
    bool claimed = false;
    bool ours = false;  ///< This target has the lock.
    std::string holder;
    std::string note;  ///< The caller's own bytes; empty if the record's last writer had none.
    bool locked_elsewhere = false;  ///< Another target holds the claim, and is thought to be alive.
  };

  struct ClaimRequest {
    std::string holder;            ///< Any bytes that identify the writer; shown in errors.
    std::uint64_t generation = 0;  ///< 0 asks for a new one.
    bool force = false;
    /// Identifies one run of the holder; 0 if unknown. An instance that asks several targets for a
    /// new generation gets the same one from each, or else a late answer would supersede it.
    std::uint64_t instance = 0;
    std::string note;  ///< Recorded with the claim.
    /// If set, the request fails unless the record still has this generation and note.
    std::optional<Record> expected;
    /// With generation 0: the holder is a paused guest that this writer continues, so there is no
    /// conflict. Its target has no write in flight, and admits none without a new take_claim().
    bool succeeds_paused = false;
    /// With a generation: the holder continues under the next one.
    bool renews = false;
  };

  /// Replaces the callbacks; when it returns, the earlier ones are not running. If the volume is
  /// lost already, `lost` is called before it returns.
  virtual void watch(Events events) = 0;

  /// Touches no lock. It also works for a volume that is read-only or shared.
  virtual Result<Record> read_claim() = 0;

  /// Evaluates the request against the writers of all targets, including this one, and returns the
  /// claim's generation. By then that is recorded, and no other target can write. The caller must
  /// fence this target's earlier writer. The call waits briefly for a lost holder to come back.
  /// Not for a volume that is read-only or shared.
  /// Errors: kBusy (another writer, named); kFenced (that generation is superseded or unknown, or
  /// another client has changed the storage); kCancelled (the record is not as `expected`);
  /// others are worth another try. After an error this target's earlier writer holds what it held.
  virtual Result<std::uint64_t> take_claim(const ClaimRequest& request) = 0;

  /// Gives up the last claim taken, once none of its requests is left. `released` means its holder
  /// detached. Otherwise it was lost, and may come back on any target. Until this returns, other
  /// writers are refused. It records `note`, and does nothing without a claim.
  virtual Result<> drop_claim(bool released, const std::string& note) = 0;

  /// Reconnects with no claim. Call it after `lost`, once no request is left. Blocks no longer than
  /// the open timeout. After an error, try again later.
  virtual Result<> reopen() = 0;

 protected:
  ~ClusterLock() = default;
};

}  // namespace farblock::volume
