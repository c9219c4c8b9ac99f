#include "volume/rbd/connection.h"

#include "os/bytes.h"
#include "os/error.h"
#include "os/thread/thread.h"
#include "volume/kinds.h"
#include "volume/rbd/claim.h"
#include "volume/rbd/record.h"

namespace farblock::volume {

constexpr Duration kCheckLockEvery = std::chrono::seconds(2);
constexpr Duration kRemoveSnapshotsEvery = std::chrono::seconds(10);
constexpr Duration kCloseWithin = std::chrono::seconds(1);

Result<std::shared_ptr<RbdConnection>> RbdConnection::open(const Spec& spec,
                                                           const LogCallback& log) {
  auto connection = std::make_shared<RbdConnection>(spec, log);
  connection->info_ = {.block_size_bytes = spec.block_size_bytes,
                       .read_only = spec.read_only || !spec.rbd.snapshot.empty(),
                       .shared = spec.shared};
  FARBLOCK_TRY(connection->reopen());
  auto thread = os::start_thread("fb-rbd", [connection] { connection->monitor(); });
  FARBLOCK_TRY(thread);
  thread->detach();
  return connection;
}

void RbdConnection::close() {
  {
    const std::lock_guard lock(mutex_);
    events_ = {};
    log_ = {};
  }
  std::unique_lock lock(signals_->mutex);
  signals_->closing = true;
  signals_->changed.notify_all();
  signals_->changed.wait_for(lock, kCloseWithin, [this] { return signals_->open_images == 0; });
}

std::shared_ptr<RbdImage> RbdConnection::image() const {
  const std::lock_guard lock(mutex_);
  return image_;
}

void RbdConnection::watch(Events events) {
  const std::lock_guard lock(mutex_);
  events_ = std::move(events);
  if (!image_ && events_.lost) events_.lost(why_lost_);
}

void RbdConnection::lose(const std::shared_ptr<RbdImage>& image, std::string why) {
  const std::lock_guard lock(mutex_);
  if (!image || image != image_) return;
  image_.reset();
  held_ = false;
  why_lost_ = std::move(why);
  if (events_.lost) events_.lost(why_lost_);
}

template <typename Action>
auto RbdConnection::with_image(Action action) {
  const std::lock_guard serialised(call_mutex_);
  const std::shared_ptr<RbdImage> current = image();
  using Outcome = decltype(action(*current));
  if (!current) return Outcome(fail(Errc::kDisconnected, "its image is being opened anew"));
  Outcome outcome = action(*current);
  if (!outcome && outcome.error().code == Errc::kDisconnected) {
    lose(current, outcome.error().message);
  }
  return outcome;
}

Result<ClusterLock::Record> RbdConnection::read_claim() {
  return with_image([&](RbdImage& current) -> Result<Record> {
    const auto record = read_rbd_record(current);
    FARBLOCK_TRY(record);
    const bool ours = held_ && record->client == client_;
    Record found{record->generation, record->claimed, ours, record->holder, record->note};
    if (record->claimed && !ours) {
      const auto owner = current.lock_owner();
      FARBLOCK_TRY(owner);
      found.locked_elsewhere = *owner && (*owner)->alive && (*owner)->address == record->client &&
                               record->client != client_;
    }
    return found;
  });
}

Result<std::uint64_t> RbdConnection::take_claim(const ClaimRequest& request) {
  return with_image([&](RbdImage& current) -> Result<std::uint64_t> {
    FARBLOCK_TRY(refresh_size(current));
    if (image_bytes_ < size_bytes_) {
      return fail(request.generation == 0 ? Errc::kBusy : Errc::kFenced,
                  "the image has been shrunk; restart the daemon to serve it at its new size");
    }
    const auto grant = take_rbd_claim(current, request, {held_, client_});
    FARBLOCK_TRY(grant);
    client_ = grant->client;
    // The writer may know of growth through another target.
    static_cast<void>(refresh_size(current));
    const std::lock_guard lock(mutex_);
    if (!image_) return fail(Errc::kDisconnected, "{}", why_lost_);
    held_ = true;
    return grant->generation;
  });
}

Result<> RbdConnection::release_claim(bool released, const std::optional<std::string>& note) {
  if (!held_) return {};
  return with_image([&](RbdImage& current) -> Result<> {
    FARBLOCK_TRY(refresh_size(current));
    held_ = false;
    auto dropped = drop_rbd_claim(current, released, note);
    // Closing the image is the other way to release its lock.
    return dropped ? dropped : fail(Errc::kDisconnected, "{}", dropped.error().message);
  });
}

Result<> RbdConnection::grow(std::uint64_t size_bytes) {
  return with_image([&](RbdImage& current) -> Result<> {
    FARBLOCK_TRY(refresh_size(current));
    FARBLOCK_TRY(check_growth(info_, size_bytes_, size_bytes));
    if (size_bytes <= image_bytes_) return {};
    FARBLOCK_TRY(with_lock(current, [&] { return current.grow(size_bytes); }));
    return refresh_size(current);
  });
}

Result<> RbdConnection::maintain(const std::function<Result<>(RbdImage&)>& operation) {
  return with_image(
      [&](RbdImage& current) { return with_lock(current, [&] { return operation(current); }); });
}

Result<> RbdConnection::with_lock(RbdImage& current, const std::function<Result<>()>& operation) {
  return may_write() ? operation()
                     : maintain_unclaimed_rbd_image(current, {false, client_}, operation);
}

Result<> RbdConnection::check_for_changes() {
  return with_image([this](RbdImage& current) { return refresh_size(current); });
}

Result<> RbdConnection::reopen() {
  if (image()) return {};
  const auto count = [signals = signals_](int change) {
    const std::lock_guard lock(signals->mutex);
    signals->open_images += change;
    signals->changed.notify_all();
  };
  auto opened = open_rbd_image(spec_, [count] { count(-1); });
  FARBLOCK_TRY(opened);
  count(1);
  const RbdImage::Properties& properties = (*opened)->properties();
  if (info_.identity == 0) {
    FARBLOCK_TRY(assign(info_.size_bytes, usable_image_size(properties.size_bytes)));
    info_.identity = properties.identity;
    size_bytes_ = info_.size_bytes;
  } else if (properties.identity != info_.identity) {
    return fail(Errc::kNotFound, "another image has taken its name; restart to serve that one");
  }
  (*opened)->watch([signals = signals_] {
    const std::lock_guard lock(signals->mutex);
    signals->check_now = true;
    signals->changed.notify_all();
  });
  const std::lock_guard lock(mutex_);
  watched_ = properties.watched;
  image_ = std::move(*opened);
  update_size(properties.size_bytes);
  return {};
}

Result<std::uint64_t> RbdConnection::usable_image_size(std::uint64_t image_bytes) const {
  const std::uint64_t usable = round_down(image_bytes, info_.block_size_bytes);
  if (usable == 0) {
    return fail(Errc::kInvalidArgument,
                "it holds {} bytes, less than one block of {} bytes; lengthen it with `rbd resize`",
                image_bytes, info_.block_size_bytes);
  }
  if (usable != image_bytes) {
    log(log_, LogLevel::kWarning,
        "{} holds {} bytes, which is not whole blocks of {}: only the first {} bytes are served",
        name_of(spec_.rbd), image_bytes, info_.block_size_bytes, usable);
  }
  return usable;
}

// librbd lets any client shrink the image. Should it grow again, its writer would find zeros.
Result<> RbdConnection::refresh_size(RbdImage& current) {
  const auto size = current.size_bytes();
  FARBLOCK_TRY(size);
  std::unique_lock lock(mutex_);
  if (&current != image_.get() || !update_size(*size) || !held_) return {};
  lock.unlock();
  // If this fails, the lock goes with no record of the content, which keeps the writer out too.
  static_cast<void>(record_rbd_shrink(current));
  return fail(Errc::kDisconnected, "it was shrunk under its writer");
}

bool RbdConnection::update_size(std::uint64_t image_bytes) {
  const std::uint64_t usable = round_down(image_bytes, info_.block_size_bytes);
  const bool shrunk = image_bytes_.exchange(usable) > usable;
  if (shrunk) {
    log(log_, LogLevel::kError,
        "{} was shrunk to {} bytes while it is served with {}; it takes no writer until the daemon "
        "is restarted",
        name_of(spec_.rbd), image_bytes, size_bytes_.load());
  }
  if (usable > size_bytes_) {
    size_bytes_ = usable;
    if (events_.grown) events_.grown();
  }
  return shrunk;
}

// Only this check tells an idle target that it was fenced.
void RbdConnection::monitor() {
  TimePoint next_removal;
  std::unique_lock lock(signals_->mutex);
  while (true) {
    signals_->changed.wait_for(lock, kCheckLockEvery,
                               [this] { return signals_->check_now || signals_->closing; });
    if (signals_->closing) break;
    signals_->check_now = false;
    lock.unlock();
    static_cast<void>(with_image([this](RbdImage& current) -> Result<> {
      FARBLOCK_TRY(refresh_size(current));
      if (!held_) return {};
      const auto ours = current.has_lock();
      FARBLOCK_TRY(ours);
      if (*ours) return {};
      // This fails with the better reason if we are blocklisted.
      FARBLOCK_TRY(current.lock_owner());
      return fail(Errc::kDisconnected, "its lock was taken");
    }));
    if (watched_ && spec_.rbd.snapshot.empty() && os::now() >= next_removal) {
      snapshots_.remove_unused();
      next_removal = os::now() + kRemoveSnapshotsEvery;
    }
    lock.lock();
  }
  lock.unlock();
  // Closing the image would free the lock too, but record nothing for a writer that comes back.
  static_cast<void>(release_claim(false, std::nullopt));
  lose(image(), "it is closed");
}

}  // namespace farblock::volume
