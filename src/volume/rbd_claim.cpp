// Judges a claim by the image's record and lock, and takes the lock over.
//
// The record is written only under the lock. It is judged before the lock is touched, so that a
// writer who is refused disturbs nobody, and compared again once the lock is ours.
#include "volume/rbd_claim.h"

#include <algorithm>
#include <charconv>
#include <sstream>
#include <thread>

#include "os/error.h"

namespace farblock::volume {
namespace {

constexpr const char* kRecordKey = "farblock.claim";
constexpr unsigned kRecordVersion = 1;
// How long a holder that was lost is waited for, and one that may be about to let go.
constexpr Duration kClaimPatience = std::chrono::seconds(1);
constexpr Duration kLookAgainAfter = std::chrono::milliseconds(100);
constexpr unsigned kMostRaces = 20;
// More than any image's life holds, and far from overflowing.
constexpr std::uint64_t kMostGenerations = std::uint64_t{1} << 62;

// Kept as "VERSION GENERATION held|free CLIENT INSTANCE HOLDER". A later release may append words.
struct ClaimRecord {
  std::uint64_t generation = 0;
  bool claimed = false;
  std::string client;  // The address of the RADOS client that took the lock for it.
  std::uint64_t instance = 0;
  std::string holder;

  bool operator==(const ClaimRecord&) const = default;
};

std::string one_word(std::string_view bytes) {
  std::string word;
  for (const unsigned char byte : bytes) {
    const bool plain = byte > ' ' && byte <= '~' && byte != '%';
    word += plain ? std::string(1, static_cast<char>(byte)) : fmt::format("%{:02X}", byte);
  }
  return word.empty() ? "%" : word;
}

std::string bytes_in(std::string_view word) {
  std::string bytes;
  while (!word.empty()) {
    auto byte = static_cast<unsigned char>(word[0]);
    const bool escaped = byte == '%';
    if (escaped && word.size() < 3) break;
    if (escaped) std::from_chars(word.data() + 1, word.data() + 3, byte, 16);
    bytes += static_cast<char>(byte);
    word.remove_prefix(escaped ? 3 : 1);
  }
  return bytes;
}

Result<ClaimRecord> read_record(RbdImage& image) {
  const auto text = image.metadata(kRecordKey);
  FARBLOCK_TRY(text);
  ClaimRecord record;
  if (text->empty()) return record;
  std::istringstream words(*text);
  unsigned version = 0;
  if (words >> version && version > kRecordVersion) {
    return fail(Errc::kUnsupported, "the image's {} has version {}; upgrade farblock", kRecordKey,
                version);
  }
  std::string state;
  words >> record.generation >> state >> record.client >> record.instance >> record.holder;
  record.holder = bytes_in(record.holder);
  record.claimed = state == "held";
  if (!words || (!record.claimed && state != "free") || record.generation >> 63 != 0) {
    return fail(Errc::kInvalidArgument,
                "the image's {0} is damaged; stop its writers and run `rbd image-meta remove "
                "IMAGE {0}`",
                kRecordKey);
  }
  return record;
}

Result<> write_record(RbdImage& image, const ClaimRecord& record) {
  return image.set_metadata(
      kRecordKey, fmt::format("{} {} {} {} {} {}", kRecordVersion, record.generation,
                              record.claimed ? "held" : "free", record.client, record.instance,
                              one_word(record.holder)));
}

struct Sight {
  std::optional<RbdImage::LockOwner> owner;
  bool ours = false;
  ClaimRecord record;
};

// The owner before the record: then an owner that the record names is never an outdated one.
Result<Sight> look_at(RbdImage& image) {
  const auto ours = image.has_lock();
  FARBLOCK_TRY(ours);
  const auto owner = image.lock_owner();
  FARBLOCK_TRY(owner);
  const auto record = read_record(image);
  FARBLOCK_TRY(record);
  return Sight{*owner, *ours, *record};
}

enum class Obstacle : std::uint8_t {
  kNone,
  kSuperseded,
  kLiveWriter,
  kStranger,  // A Ceph client has the lock that the record does not name, or not yet.
  kLeaving,   // A writer that was lost and may come back, or a target that is letting go.
};

Obstacle obstacle_to(const Cluster::Ask& ask, const Sight& sight, bool held) {
  const ClaimRecord& record = sight.record;
  const bool another = record.holder != ask.holder;
  // A later generation than the record's means that it was lost, so the ask cannot be known stale.
  if (ask.generation != 0 &&
      (ask.generation < record.generation || (ask.generation == record.generation && another))) {
    return Obstacle::kSuperseded;
  }
  if (ask.generation > std::max(record.generation, kMostGenerations)) return Obstacle::kSuperseded;
  if (ask.force && ask.generation == 0) return Obstacle::kNone;
  const bool elsewhere = !sight.ours && sight.owner && sight.owner->alive;
  if (elsewhere && sight.owner->address != record.client) return Obstacle::kStranger;
  if (!record.claimed) return elsewhere ? Obstacle::kLeaving : Obstacle::kNone;
  if (!another) return Obstacle::kNone;
  if (!elsewhere && !held) return Obstacle::kLeaving;
  return ask.generation != 0 ? Obstacle::kSuperseded : Obstacle::kLiveWriter;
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
    const Obstacle obstacle = obstacle_to(ask, *sight, held);
    if (obstacle == Obstacle::kNone) return sight;
    const std::string holder = printable(sight->record.holder);
    if (obstacle == Obstacle::kSuperseded) {
      return fail(Errc::kFenced, "{} has taken the volume over", holder);
    }
    if (std::exchange(last, obstacle) != obstacle && ++changes < kMostRaces) {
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

std::uint64_t generation_for(const Cluster::Ask& ask, const ClaimRecord& record) {
  if (ask.generation != 0) return ask.generation;
  const bool has_it = record.claimed && record.holder == ask.holder && ask.instance != 0 &&
                      record.instance == ask.instance;
  return record.generation + (has_it ? 0 : 1);
}

// Errors: kBusy if another client was quicker.
Result<std::uint64_t> seize(RbdImage& image, const Cluster::Ask& ask, const Sight& judged) {
  if (judged.owner && !judged.ours) FARBLOCK_TRY(image.break_lock(judged.owner->address));
  FARBLOCK_TRY(image.lock());
  const auto sight = look_at(image);
  FARBLOCK_TRY(sight);
  if (!sight->ours || !sight->owner || sight->record != judged.record) {
    return fail(Errc::kBusy, "another target was quicker");
  }
  const ClaimRecord record{generation_for(ask, judged.record), true, sight->owner->address,
                           ask.instance, ask.holder};
  if (record != judged.record) FARBLOCK_TRY(write_record(image, record));
  return record.generation;
}

}  // namespace

Result<std::uint64_t> take_rbd_claim(RbdImage& image, const Cluster::Ask& ask, bool held) {
  for (unsigned race = 0; race < kMostRaces; ++race) {
    const auto sight = await_turn(image, ask, held);
    FARBLOCK_TRY(sight);
    auto generation = seize(image, ask, *sight);
    if (generation) return generation;
    if (!held) static_cast<void>(drop_rbd_claim(image, false));
    if (generation.error().code != Errc::kBusy) return generation;
  }
  return fail(Errc::kTimedOut, "other Ceph clients keep taking the image's lock");
}

Result<> drop_rbd_claim(RbdImage& image, bool released) {
  const auto ours = image.has_lock();
  FARBLOCK_TRY(ours);
  if (!*ours) return {};
  const auto mark_free = [&]() -> Result<> {
    auto record = read_record(image);
    FARBLOCK_TRY(record);
    return std::exchange(record->claimed, false) ? write_record(image, *record) : Result<>();
  };
  Result<> marked = released ? mark_free() : Result<>();
  FARBLOCK_TRY(image.unlock());
  return marked;
}

}  // namespace farblock::volume
