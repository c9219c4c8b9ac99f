// What a target remembers of a volume's last writer, and what that means for the next one. It reads
// no clock and does no I/O.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "farblock/result.h"
#include "protocol/native/control.h"
#include "protocol/native/history.h"

namespace farblock::target {

struct CacheEpoch {
  std::uint64_t boot = 0;
  std::uint64_t failed_syncs = 0;
};

/// Where a guest that is running was last paused. A saved state from there is outdated.
struct LastPause {
  std::uint64_t position = 0;
  std::uint64_t left_by = 0;  ///< The instance that went on from there, and may ask again.
};

/// It is kept with the claim, as the note in a state file or in a cluster's record.
struct History {
  std::optional<protocol::WriterNote> writer;  ///< None if the last writer left none.
  LastPause last_pause;
  std::uint64_t stamp = 0;   ///< See protocol::WriteMark.
  std::uint64_t record = 0;  ///< See protocol::Inheritance.
  std::string whereabouts;   ///< Of the holder, for other targets of a cluster. Fit for a log.

  /// An empty one for a note that is too short, as an earlier release leaves.
  static History parse(std::string_view note);
  [[nodiscard]] std::string note() const;
  /// For an attach that is granted, and for a detach.
  void set_writer(const std::optional<protocol::WriterNote>& next, std::uint64_t instance);
};

/// A shared volume has no claim and so no last writer. This has, by holder, the notes of the guests
/// that have stopped with writes that are unflushed or lost. It is not saved.
class SharedNotes {
 public:
  void on_detach(const std::string& holder, const protocol::WriterNote& note, CacheEpoch epoch);
  /// The flags that a migrated guest inherits. They are then kept as its new holder's, which may
  /// have to ask again.
  std::uint32_t inherit(const std::string& holder, const protocol::AttachTerms& terms,
                        CacheEpoch epoch);

 private:
  std::map<std::string, protocol::WriterNote> notes_;
};

/// An attach that asks for the claim.
struct Applicant {
  std::string holder;  ///< See holder_of().
  protocol::Attach attach{};
  std::optional<protocol::AttachTerms> terms;
};

/// The volume as the applicant finds it.
struct Predecessor {
  std::string holder;
  History history;
  protocol::WriteMark mark;
};

/// What becomes of the history if the claim is granted.
struct Succession {
  /// The applicant is the paused holder itself, on another host, and need not wait for it.
  bool continues_paused = false;
  std::optional<protocol::WriterNote> note;
  std::uint32_t inherited = 0;  ///< See protocol::Inheritance::flags.
};

/// Judges whether the applicant's view of the volume is still true. Claim judges all else.
/// Errors: kDataLost if another writer has had the volume since the applicant wrote or read it;
/// kBusy if that depends on a guest that is still running.
Result<Succession> judge_succession(const Applicant& applicant, const Predecessor& predecessor,
                                    CacheEpoch epoch);

/// `note` as of `epoch`: unflushed writes of an earlier one are lost.
protocol::WriterNote in_epoch(protocol::WriterNote note, CacheEpoch epoch);

/// Such as "on host vm7, from 10.0.0.7:4711". Fit for a log.
std::string whereabouts_of(const std::optional<protocol::AttachTerms>& terms,
                           const std::string& address);

}  // namespace farblock::target
