// What is remembered of a volume's last writer, and what that means for the next one.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "export/session.h"
#include "export/superseded.h"
#include "farblock/result.h"

namespace farblock::exports {

/// Where a running guest was last paused. A saved state from that position is outdated.
struct LastPause {
  std::uint64_t position = 0;
  std::uint64_t left_by = 0;  ///< The instance that continued from there, and may ask again.
};

/// It is stored with the claim, as the note in a state file or in a cluster's record.
struct History {
  std::optional<block::WriterNote> writer;  ///< Empty if the last writer left no note.
  LastPause last_pause;
  std::uint64_t stamp = 0;  ///< See block::WriteMark.
  /// Identifies the stored count of failed syncs, so that a client notices when that is lost.
  std::uint64_t record = 0;
  std::string whereabouts;  ///< Of the holder, for a cluster's other targets. Escaped for a log.
  bool stateless = false;   ///< The last writer was a stateless client.
  Superseded superseded;
  std::string flushes;  ///< See FlushRecords::stored().

  /// Returns an empty history for a note that is too short, as an earlier release leaves.
  static History parse(std::string_view note);
  [[nodiscard]] std::string note() const;
  /// Call it when a claim is granted, and at a detach.
  void set_writer(const std::optional<block::WriterNote>& next, std::uint64_t instance);
  /// Call it when a claim is granted. `unreleased` is the generation of `last_holder`, or 0 if that
  /// writer has released the claim.
  void hand_over(const std::string& last_holder, std::uint64_t unreleased,
                 const std::string& holder, bool is_stateless);
  /// As Superseded::since(), but 0 if the client has left in order since.
  [[nodiscard]] std::uint64_t superseded_since(const std::string& holder,
                                               const std::string& last_holder,
                                               const Standing& standing) const;
};

/// A shared volume has no claim, and so no last writer. For such a volume this keeps, by holder,
/// the notes of guests that stopped with unflushed or lost writes. It is not saved.
class SharedNotes {
 public:
  void on_detach(const std::string& holder, const block::WriterNote& note, CacheEpoch epoch);
  /// Returns the flags that a migrated guest inherits, and keeps them under its new holder, which
  /// may have to ask again.
  std::uint32_t inherit(const std::string& holder, const AttachConditions& conditions,
                        CacheEpoch epoch);

 private:
  std::map<std::string, block::WriterNote> notes_;
};

/// The volume as a new writer finds it.
struct Predecessor {
  std::string holder;
  History history;
  block::WriteMark mark;
};

/// What becomes of the history if the claim is granted.
struct Succession {
  /// The new writer is the paused holder itself, on another host, and need not wait for it.
  bool continues_paused = false;
  std::optional<block::WriterNote> note;
  std::uint32_t inherited = 0;  ///< See Attached.
};

/// Checks that a new writer's view of the volume is still true. Claim decides all else.
/// Errors: kDataLost if another writer has had the volume since this one wrote or read it; kBusy if
///   that depends on a guest that is still running.
Result<Succession> check_succession(const std::string& holder, const AttachRequest& request,
                                    const Predecessor& predecessor, CacheEpoch epoch);

/// For a stateless client that has lost the claim of that generation to another writer.
Verdict superseded_verdict(std::uint64_t generation);
/// For one that was refused the claim with kBusy.
Verdict held_verdict(const Error& refusal);
/// The refusal of others during Claim::kKeptForStateless.
Error kept_for(const std::string& holder);

/// Returns `note` as of `epoch`, in which the unflushed writes of an earlier epoch are lost.
block::WriterNote in_epoch(block::WriterNote note, CacheEpoch epoch);

/// Such as "on host vm7, from 10.0.0.7:4711". Escaped for a log.
std::string whereabouts_of(const AttachRequest& request, const std::string& address);

}  // namespace farblock::exports
