#include "volume/rbd/snapshots.h"

#include <thread>

#include "volume/rbd/background.h"
#include "volume/rbd/connection.h"
#include "volume/rbd/own_names.h"

namespace farblock::volume {
namespace {

using SnapshotOutcome = RbdImage::Snapshot;

constexpr Duration kRemoveSnapshotWithin = std::chrono::seconds(3);
constexpr Duration kSnapshotTurnInterval = std::chrono::milliseconds(100);
// Another client is often just a target that is opening or closing the image.
constexpr unsigned kSnapshotTriesBeforeLock = 2;
constexpr unsigned kMaxSnapshotTries = 12;

Failure why_no_snapshot(SnapshotOutcome outcome) {
  switch (outcome) {
    case SnapshotOutcome::kSilentClient:
      return fail(Errc::kBusy,
                  "a Ceph client that may be writing the image does not answer; see `rbd status`, "
                  "and try again");
    case SnapshotOutcome::kOtherClient:
      return fail(Errc::kBusy,
                  "another program has the image open, and nothing can pause its writes; close it "
                  "there (see `rbd status`), or run `rbd feature enable IMAGE exclusive-lock`");
    default:
      return fail(Errc::kBusy,
                  "other clients keep opening the image or taking snapshots of it; try again");
  }
}

Failure without_the_right() {
  return fail(Errc::kAccessDenied,
              "Ceph's user may not take snapshots of the image; it needs `profile rbd` there");
}

}  // namespace

RbdSnapshot::RbdSnapshot(std::shared_ptr<RbdConnection> connection, std::string name)
    : connection_(std::move(connection)), name_(std::move(name)) {
  RbdSnapshots& all = connection_->snapshots();
  const std::lock_guard lock(all.mutex_);
  all.kept_.insert(name_);
}

RbdSnapshot::~RbdSnapshot() {
  {
    RbdSnapshots& all = connection_->snapshots();
    const std::lock_guard lock(all.mutex_);
    all.kept_.erase(name_);
  }
  run_for_at_most(kRemoveSnapshotWithin, [connection = std::move(connection_)] {
    connection->snapshots().remove_unused();
  });
}

Result<std::unique_ptr<RbdSnapshot>> RbdSnapshots::take(Duration patience,
                                                        const std::function<void()>& on_step) {
  if (!connection_.watched()) {
    return fail(Errc::kAccessDenied,
                "the image is open only for reading, since Ceph's user has no `profile rbd` there, "
                "or the image has journaling");
  }
  const TimePoint until = after(os::now(), patience);
  std::unique_lock turn(taking_, std::defer_lock);
  for (; !turn.try_lock(); std::this_thread::sleep_for(kSnapshotTurnInterval / 10)) {
    if (os::now() < until) on_step();
  }
  for (unsigned tries = 1;;) {
    const std::shared_ptr<RbdImage> image = connection_.image();
    if (!image) return fail(Errc::kBusy, "its image is being opened anew; try again");
    auto snapshot = std::make_unique<RbdSnapshot>(
        connection_.shared_from_this(),
        new_rbd_name(kRbdSnapshotPrefix, {image->properties().client_id, ""}));
    const auto outcome = try_to_take(*image, snapshot->name(), tries > kSnapshotTriesBeforeLock);
    if (!outcome && outcome.error().code == Errc::kAccessDenied) return without_the_right();
    FARBLOCK_TRY(outcome);
    on_step();
    if (*outcome == SnapshotOutcome::kTaken) return snapshot;
    const bool gives_up = *outcome == SnapshotOutcome::kSilentClient ? os::now() >= until
                                                                     : ++tries > kMaxSnapshotTries;
    if (gives_up) return why_no_snapshot(*outcome);
    std::this_thread::sleep_for(Duration(os::random_id() % kSnapshotTurnInterval.count()));
  }
}

Result<RbdImage::Snapshot> RbdSnapshots::try_to_take(RbdImage& image, const std::string& name,
                                                     bool may_use_lock) {
  auto outcome = image.snapshot_during_pause(name);
  if (!outcome || *outcome == SnapshotOutcome::kTaken || *outcome == SnapshotOutcome::kSpoiled)
    return outcome;
  if (*outcome == SnapshotOutcome::kOtherClient && !may_use_lock) return outcome;
  const auto lockable = image.is_lockable();
  FARBLOCK_TRY(lockable);
  if (!*lockable) return outcome;
  // librbd would wait for that owner, and meanwhile its writer could not move to this target.
  const auto silent = image.lock_owner_is_silent();
  FARBLOCK_TRY(silent);
  if (*silent) return SnapshotOutcome::kSilentClient;
  FARBLOCK_TRY(
      connection_.maintain([&](RbdImage& current) { return current.snapshot_under_lock(name); }));
  return SnapshotOutcome::kTaken;
}

std::set<std::string> RbdSnapshots::kept() {
  const std::lock_guard lock(mutex_);
  return kept_;
}

void RbdSnapshots::remove_unused() {
  const std::lock_guard turn(removing_);
  const std::shared_ptr<RbdImage> image = connection_.image();
  if (!image) return;
  // One that is given up meanwhile may have got its clone after the look.
  std::set<std::string> needed = kept();
  const auto unused = image->unused_snapshots();
  if (!unused) return;
  needed.merge(kept());
  for (const std::string& name : *unused) {
    if (needed.contains(name)) continue;
    if (!connection_.maintain([&](RbdImage& current) { return current.remove_snapshot(name); }))
      return;
  }
}

}  // namespace farblock::volume
