// Evaluates a claim against the image's record and lock, and takes the lock over.
//
// The record is written only under the lock. It is evaluated before the lock is touched, so that a
// writer who is refused disturbs nobody, and compared again once the lock is ours.
#include "volume/rbd/claim.h"

#include <thread>

#include "os/error.h"

namespace farblock::volume {
namespace {

using Content = RbdRecord::Content;

// How long a holder that was lost is waited for, and one that may be about to release the lock.
constexpr Duration kConflictWait = std::chrono::seconds(1);
// A client that removes a snapshot has the lock until the monitors commit, once a second.
constexpr Duration kForeignClientWait = std::chrono::seconds(2);
constexpr Duration kClaimRetryInterval = std::chrono::milliseconds(100);
constexpr unsigned kMaxRaces = 20;

struct LockState {
  std::optional<RbdImage::LockOwner> owner;
  bool ours = false;
  RbdRecord record;

  /// The record's client has had the lock ever since, so no other has written.
  [[nodiscard]] bool still_locked() const {
    return record.content == Content::kLocked && owner && owner->address == record.client;
  }
  /// The record's client has lost the lock without giving it up, and may have writes in flight.
  [[nodiscard]] bool lock_was_broken() const {
    return record.content == Content::kLocked && !still_locked();
  }
};

// Reads the owner first, so that an owner whom the record names is never an outdated one.
Result<LockState> read_lock_state_once(RbdImage& image) {
  LockState state;
  FARBLOCK_TRY(assign(state.ours, image.has_lock()));
  FARBLOCK_TRY(assign(state.owner, image.lock_owner()));
  FARBLOCK_TRY(assign(state.record, read_rbd_record(image)));
  return state;
}

// A claim that is taken between those two reads makes the lock seem broken.
Result<LockState> read_lock_state(RbdImage& image) {
  std::optional<RbdRecord> earlier;
  for (unsigned race = 0; race < kMaxRaces; ++race) {
    auto state = read_lock_state_once(image);
    if (!state || !state->lock_was_broken() || state->record == earlier) return state;
    earlier = state->record;
  }
  return fail(Errc::kTimedOut, "other targets keep taking the image's lock");
}

enum class Conflict : std::uint8_t {
  kNone,
  kSuperseded,
  kLiveWriter,
  kForeignClient,    // A Ceph client has the lock that the record does not name, or not yet.
  kDepartingWriter,  // A writer that was lost and may come back, or a target that is unlocking.
};

Conflict conflict_with(const ClusterLock::ClaimRequest& request, const LockState& state,
                       bool held) {
  const RbdRecord& record = state.record;
  const bool another = record.holder != request.holder;
  if (request.generation != 0 && (request.generation != record.generation || another)) {
    return Conflict::kSuperseded;
  }
  if (request.generation == 0 && (request.force || request.succeeds_paused)) return Conflict::kNone;
  const bool elsewhere = !state.ours && state.owner && state.owner->alive;
  if (elsewhere && state.owner->address != record.client) return Conflict::kForeignClient;
  if (!record.claimed) return elsewhere ? Conflict::kDepartingWriter : Conflict::kNone;
  if (!another) return Conflict::kNone;
  if (!elsewhere && !held) return Conflict::kDepartingWriter;
  return Conflict::kLiveWriter;
}

// Returns once there is no conflict, or only one with a departing writer.
Result<LockState> wait_until_claimable(RbdImage& image, const ClusterLock::ClaimRequest& request,
                                       bool held) {
  Conflict last = Conflict::kNone;
  TimePoint until;
  for (unsigned changes = 0;; std::this_thread::sleep_for(kClaimRetryInterval)) {
    const TimePoint seen_at = os::now();
    auto state = read_lock_state(image);
    FARBLOCK_TRY(state);
    if (held && !state->ours) return fail(Errc::kDisconnected, "its lock was taken");
    const RbdRecord& record = state->record;
    if (request.expected && (request.expected->generation != record.generation ||
                             request.expected->note != record.note)) {
      return fail(Errc::kCancelled, "its claim has changed meanwhile");
    }
    if (request.generation > record.generation) {
      return fail(Errc::kFenced, "the image's record of this writer's claim is gone");
    }
    const Conflict found = conflict_with(request, *state, held);
    if (found == Conflict::kNone) return state;
    const std::string holder = printable(record.holder);
    if (found == Conflict::kSuperseded) {
      return fail(Errc::kFenced, "{} has taken the volume over", holder);
    }
    if (std::exchange(last, found) != found && ++changes < kMaxRaces) {
      until = seen_at + (found == Conflict::kForeignClient ? kForeignClientWait : kConflictWait);
    }
    if (seen_at < until) continue;
    if (found == Conflict::kDepartingWriter) return state;
    if (found == Conflict::kLiveWriter) {
      return fail(Errc::kBusy,
                  "it is being written by {}; stop that writer, or take over with --force", holder);
    }
    // A holder that comes back should keep trying: `rbd resize` has the lock only for a moment.
    return fail(request.generation == 0 ? Errc::kBusy : Errc::kTimedOut,
                "the Ceph client at {} has the image's lock; stop it, or take over with --force",
                state->owner ? state->owner->address : "");
  }
}

std::uint64_t generation_for(const ClusterLock::ClaimRequest& request, const RbdRecord& record) {
  if (request.generation != 0) return request.generation + (request.renews ? 1 : 0);
  const bool has_it = record.claimed && record.holder == request.holder && request.instance != 0 &&
                      record.instance == request.instance && !request.succeeds_paused;
  return record.generation + (has_it ? 0 : 1);
}

bool continues_the_holder(const ClusterLock::ClaimRequest& request) {
  return request.generation != 0 || request.succeeds_paused;
}

// Another target writes nothing before it has written the record. Any other client may have.
Result<> check_who_broke_the_lock(RbdImage& image, const LockState& state) {
  if (!state.lock_was_broken()) return {};
  const auto by_target = image.is_fenced(state.record.client);
  FARBLOCK_TRY(by_target);
  if (*by_target) return {};
  return fail(Errc::kFenced,
              "another Ceph client has broken the lock of this writer's last target, and may have "
              "changed the image");
}

// Needs the lock, so that the answer stays true.
Result<> check_content(RbdImage& image, const RbdRecord& record) {
  if (record.content != Content::kUnlocked && record.content != Content::kShrunk) return {};
  const auto size = image.size_bytes();
  FARBLOCK_TRY(size);
  if (record.content == Content::kShrunk || *size < record.size_bytes) {
    return fail(Errc::kFenced, "the image has been shrunk under this writer");
  }
  const auto fingerprint = image.fingerprint(record.size_bytes);
  FARBLOCK_TRY(fingerprint);
  if (*fingerprint == record.fingerprint) return {};
  return fail(
      Errc::kFenced,
      "another Ceph client has rolled the image back or written to it while this writer was away");
}

Result<> fence_unless_own(RbdImage& image, const std::string& address, const RbdOwnState& own) {
  return address == own.client ? Result<>() : image.fence(address);
}

// Fences every client that may still have writes in flight, and leaves the lock free.
Result<> evict_writers(RbdImage& image, const ClusterLock::ClaimRequest& request,
                       const LockState& state, const RbdOwnState& own) {
  if (state.lock_was_broken()) FARBLOCK_TRY(fence_unless_own(image, state.record.client, own));
  if (!state.owner || state.ours) return {};
  // A paused guest's target has no write in flight, so librbd's short blocklist entry is enough.
  const bool idle = request.succeeds_paused && state.still_locked();
  if (!idle) FARBLOCK_TRY(fence_unless_own(image, state.owner->address, own));
  return image.break_lock(state.owner->address);
}

// Errors: kBusy if another client was quicker.
Result<RbdRecord> acquire_claim(RbdImage& image, const ClusterLock::ClaimRequest& request,
                                const LockState& evaluated, const RbdOwnState& own) {
  if (continues_the_holder(request)) FARBLOCK_TRY(check_who_broke_the_lock(image, evaluated));
  FARBLOCK_TRY(evict_writers(image, request, evaluated, own));
  FARBLOCK_TRY(image.lock());
  const auto state = read_lock_state(image);
  FARBLOCK_TRY(state);
  if (!state->ours || !state->owner || state->record != evaluated.record) {
    return fail(Errc::kBusy, "another target was quicker");
  }
  if (continues_the_holder(request)) FARBLOCK_TRY(check_content(image, evaluated.record));
  RbdRecord record{.generation = generation_for(request, evaluated.record),
                   .claimed = true,
                   .client = state->owner->address,
                   .instance = request.instance,
                   .holder = request.holder,
                   .note = request.note,
                   .content = Content::kLocked};
  if (record != evaluated.record) FARBLOCK_TRY(write_rbd_record(image, record));
  return record;
}

// Needs the lock, which is about to be given up.
Result<> record_content(RbdImage& image, RbdRecord record) {
  FARBLOCK_TRY(image.backdate());
  FARBLOCK_TRY(assign(record.size_bytes, image.size_bytes()));
  FARBLOCK_TRY(assign(record.fingerprint, image.fingerprint(record.size_bytes)));
  record.content = Content::kUnlocked;
  return write_rbd_record(image, record);
}

}  // namespace

Result<RbdRecord> take_rbd_claim(RbdImage& image, const ClusterLock::ClaimRequest& request,
                                 const RbdOwnState& own) {
  for (unsigned race = 0; race < kMaxRaces; ++race) {
    const auto state = wait_until_claimable(image, request, own.held);
    FARBLOCK_TRY(state);
    auto grant = acquire_claim(image, request, *state, own);
    if (grant) return grant;
    if (!own.held) static_cast<void>(drop_rbd_claim(image, false));
    if (grant.error().code != Errc::kBusy) return grant;
  }
  return fail(Errc::kTimedOut, "other Ceph clients keep taking the image's lock");
}

Result<> drop_rbd_claim(RbdImage& image, bool released, const std::optional<std::string>& note) {
  const auto ours = image.has_lock();
  FARBLOCK_TRY(ours);
  if (!*ours) return {};
  const auto record_drop = [&]() -> Result<> {
    auto state = read_lock_state(image);
    FARBLOCK_TRY(state);
    if (!state->ours || !state->still_locked()) return {};
    state->record.claimed = !released;
    if (note) state->record.note = *note;
    return record_content(image, state->record);
  };
  Result<> recorded = record_drop();
  FARBLOCK_TRY(image.unlock());
  return recorded;
}

Result<> record_rbd_shrink(RbdImage& image) {
  auto record = read_rbd_record(image);
  FARBLOCK_TRY(record);
  record->content = Content::kShrunk;
  return write_rbd_record(image, *record);
}

// librbd asks the lock's owner to do it, and breaks the lock of one that is or falls silent.
Result<> maintain_unclaimed_rbd_image(RbdImage& image, const RbdOwnState& own,
                                      const std::function<Result<>()>& operation) {
  const auto before = read_lock_state(image);
  FARBLOCK_TRY(before);
  if (before->owner && !before->owner->alive && !before->ours) {
    FARBLOCK_TRY(fence_unless_own(image, before->owner->address, own));
  }
  Result<> outcome = operation();
  const auto after = read_lock_state(image);
  if (outcome && after && after->ours && before->still_locked() &&
      after->record == before->record) {
    outcome = fence_unless_own(image, after->record.client, own);
    if (outcome) outcome = record_content(image, after->record);
  }
  FARBLOCK_TRY(drop_rbd_claim(image, false));
  return outcome;
}

}  // namespace farblock::volume
