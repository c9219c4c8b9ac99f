// Judges a claim by the image's record and lock, and takes the lock over.
//
// The record is written only under the lock. It is judged before the lock is touched, so that a
// writer who is refused disturbs nobody, and compared again once the lock is ours.
#include "volume/rbd/claim.h"

#include <thread>

#include "os/error.h"
#include "volume/rbd/fence.h"
#include "volume/rbd/record.h"

namespace farblock::volume {
namespace {

using Content = RbdRecord::Content;

// How long a holder that was lost is waited for, and one that may be about to let go.
constexpr Duration kClaimPatience = std::chrono::seconds(1);
constexpr Duration kLookAgainAfter = std::chrono::milliseconds(100);
constexpr unsigned kMaxRaces = 20;

struct Sight {
  std::optional<RbdImage::LockOwner> owner;
  bool ours = false;
  RbdRecord record;

  /// The record's client has had the lock ever since, so no other has written.
  [[nodiscard]] bool still_locked() const {
    return record.content == Content::kLocked && owner && owner->address == record.client;
  }
  /// The record's client has lost the lock without giving it up, and may have writes under way.
  [[nodiscard]] bool lock_was_broken() const {
    return record.content == Content::kLocked && !still_locked();
  }
};

// The owner before the record: then an owner that the record names is never an outdated one.
Result<Sight> look_once_at(RbdImage& image) {
  const auto ours = image.has_lock();
  FARBLOCK_TRY(ours);
  const auto owner = image.lock_owner();
  FARBLOCK_TRY(owner);
  const auto record = read_rbd_record(image);
  FARBLOCK_TRY(record);
  return Sight{*owner, *ours, *record};
}

// A claim that is taken between the two reads of a look makes the lock seem broken.
Result<Sight> look_at(RbdImage& image) {
  std::optional<RbdRecord> earlier;
  for (unsigned race = 0; race < kMaxRaces; ++race) {
    auto sight = look_once_at(image);
    if (!sight || !sight->lock_was_broken() || sight->record == earlier) return sight;
    earlier = sight->record;
  }
  return fail(Errc::kTimedOut, "other targets keep taking the image's lock");
}

enum class Obstacle : std::uint8_t {
  kNone,
  kSuperseded,
  kLiveWriter,
  kStranger,  // A Ceph client has the lock that the record does not name, or not yet.
  kLeaving,   // A writer that was lost and may come back, or a target that is letting go.
};

Obstacle obstacle_to(const Cluster::Ask& ask, const Sight& sight, bool held) {
  const RbdRecord& record = sight.record;
  const bool another = record.holder != ask.holder;
  if (ask.generation != 0 && (ask.generation != record.generation || another)) {
    return Obstacle::kSuperseded;
  }
  if (ask.generation == 0 && (ask.force || ask.succeeds_paused)) return Obstacle::kNone;
  const bool elsewhere = !sight.ours && sight.owner && sight.owner->alive;
  if (elsewhere && sight.owner->address != record.client) return Obstacle::kStranger;
  if (!record.claimed) return elsewhere ? Obstacle::kLeaving : Obstacle::kNone;
  if (!another) return Obstacle::kNone;
  if (!elsewhere && !held) return Obstacle::kLeaving;
  return Obstacle::kLiveWriter;
}

// Returns when nothing stands in the way.
Result<Sight> await_turn(RbdImage& image, const Cluster::Ask& ask, bool held) {
  Obstacle last = Obstacle::kNone;
  TimePoint until;
  for (unsigned changes = 0;; std::this_thread::sleep_for(kLookAgainAfter)) {
    const TimePoint seen_at = os::now();
    auto sight = look_at(image);
    FARBLOCK_TRY(sight);
    if (held && !sight->ours) return fail(Errc::kDisconnected, "its lock was taken");
    const RbdRecord& record = sight->record;
    if (ask.judged &&
        (ask.judged->generation != record.generation || ask.judged->note != record.note)) {
      return fail(Errc::kCancelled, "its claim has changed meanwhile");
    }
    if (ask.generation > record.generation) {
      return fail(Errc::kFenced, "the image's record of this writer's claim is gone");
    }
    const Obstacle obstacle = obstacle_to(ask, *sight, held);
    if (obstacle == Obstacle::kNone) return sight;
    const std::string holder = printable(record.holder);
    if (obstacle == Obstacle::kSuperseded) {
      return fail(Errc::kFenced, "{} has taken the volume over", holder);
    }
    if (std::exchange(last, obstacle) != obstacle && ++changes < kMaxRaces) {
      until = seen_at + kClaimPatience;
    }
    if (seen_at < until) continue;
    if (obstacle == Obstacle::kLeaving) return sight;
    if (obstacle == Obstacle::kLiveWriter) {
      return fail(Errc::kBusy,
                  "it is being written by {}; stop that writer, or take over with --force", holder);
    }
    // A holder that comes back should keep trying: `rbd resize` has the lock only for a moment.
    return fail(ask.generation == 0 ? Errc::kBusy : Errc::kTimedOut,
                "the Ceph client at {} has the image's lock; stop it, or take over with --force",
                sight->owner ? sight->owner->address : "");
  }
}

std::uint64_t generation_for(const Cluster::Ask& ask, const RbdRecord& record) {
  if (ask.generation != 0) return ask.generation;
  const bool has_it = record.claimed && record.holder == ask.holder && ask.instance != 0 &&
                      record.instance == ask.instance && !ask.succeeds_paused;
  return record.generation + (has_it ? 0 : 1);
}

bool continues_the_holder(const Cluster::Ask& ask) {
  return ask.generation != 0 || ask.succeeds_paused;
}

// Another target writes nothing before it has written the record. Any other client may have.
Result<> check_who_broke_the_lock(RbdImage& image, const Sight& sight) {
  if (!sight.lock_was_broken()) return {};
  const auto by_target = is_fenced_by_target(image, sight.record.client);
  FARBLOCK_TRY(by_target);
  if (*by_target) return {};
  return fail(Errc::kFenced,
              "another Ceph client has broken the lock of this writer's last target, and may have "
              "changed the image");
}

// With the lock, so that the answer stays true.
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

Result<> fence_unless_own(RbdImage& image, const std::string& address, const RbdStanding& own) {
  return address == own.client ? Result<>() : fence_rbd_client(image, address);
}

// Shuts out every client that may still have writes under way, and leaves the lock free.
Result<> clear_the_way(RbdImage& image, const Cluster::Ask& ask, const Sight& sight,
                       const RbdStanding& own) {
  if (sight.lock_was_broken()) FARBLOCK_TRY(fence_unless_own(image, sight.record.client, own));
  if (!sight.owner || sight.ours) return {};
  // A paused guest's target has none, so librbd's short entry will do for it.
  const bool idle = ask.succeeds_paused && sight.still_locked();
  if (!idle) FARBLOCK_TRY(fence_unless_own(image, sight.owner->address, own));
  return image.break_lock(sight.owner->address);
}

// Errors: kBusy if another client was quicker.
Result<RbdGrant> seize(RbdImage& image, const Cluster::Ask& ask, const Sight& judged,
                       const RbdStanding& own) {
  if (continues_the_holder(ask)) FARBLOCK_TRY(check_who_broke_the_lock(image, judged));
  FARBLOCK_TRY(clear_the_way(image, ask, judged, own));
  FARBLOCK_TRY(image.lock());
  const auto sight = look_at(image);
  FARBLOCK_TRY(sight);
  if (!sight->ours || !sight->owner || sight->record != judged.record) {
    return fail(Errc::kBusy, "another target was quicker");
  }
  if (continues_the_holder(ask)) FARBLOCK_TRY(check_content(image, judged.record));
  const RbdRecord record{.generation = generation_for(ask, judged.record),
                         .claimed = true,
                         .client = sight->owner->address,
                         .instance = ask.instance,
                         .holder = ask.holder,
                         .note = ask.note,
                         .content = Content::kLocked};
  if (record != judged.record) FARBLOCK_TRY(write_rbd_record(image, record));
  return RbdGrant{record.generation, record.client};
}

// With the lock, which is about to be given up.
Result<> record_content(RbdImage& image, RbdRecord record) {
  FARBLOCK_TRY(image.backdate());
  const auto size = image.size_bytes();
  FARBLOCK_TRY(size);
  const auto fingerprint = image.fingerprint(*size);
  FARBLOCK_TRY(fingerprint);
  record.content = Content::kUnlocked;
  record.size_bytes = *size;
  record.fingerprint = *fingerprint;
  return write_rbd_record(image, record);
}

}  // namespace

Result<RbdGrant> take_rbd_claim(RbdImage& image, const Cluster::Ask& ask, const RbdStanding& own) {
  for (unsigned race = 0; race < kMaxRaces; ++race) {
    const auto sight = await_turn(image, ask, own.held);
    FARBLOCK_TRY(sight);
    auto grant = seize(image, ask, *sight, own);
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
    auto sight = look_at(image);
    FARBLOCK_TRY(sight);
    if (!sight->ours || !sight->still_locked()) return {};
    sight->record.claimed = !released;
    if (note) sight->record.note = *note;
    return record_content(image, sight->record);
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
Result<> grow_unclaimed_rbd_image(RbdImage& image, std::uint64_t size_bytes,
                                  const RbdStanding& own) {
  const auto before = look_at(image);
  FARBLOCK_TRY(before);
  if (before->owner && !before->owner->alive && !before->ours) {
    FARBLOCK_TRY(fence_unless_own(image, before->owner->address, own));
  }
  Result<> outcome = image.grow(size_bytes);
  const auto after = look_at(image);
  if (outcome && after && after->ours && before->still_locked() &&
      after->record == before->record) {
    outcome = fence_unless_own(image, after->record.client, own);
    if (outcome) outcome = record_content(image, after->record);
  }
  FARBLOCK_TRY(drop_rbd_claim(image, false));
  return outcome;
}

}  // namespace farblock::volume
