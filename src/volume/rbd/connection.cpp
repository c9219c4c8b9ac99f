// Opens the image, follows its size, and notices that this target was fenced.
#include "volume/rbd/connection.h"

#include "os/bytes.h"
#include "os/error.h"
#include "os/thread/thread.h"
#include "volume/kinds.h"
#include "volume/rbd/claim.h"
#include "volume/rbd/record.h"

namespace farblock::volume {

constexpr Duration kCheckLockEvery = std::chrono::seconds(2);
constexpr Duration kCloseWithin = std::chrono::seconds(1);

Result<std::shared_ptr<RbdLink>> RbdLink::open(const Spec& spec, const LogCallback& log) {
  auto link = std::make_shared<RbdLink>(spec, log);
  link->info_ = {.block_size_bytes = spec.block_size_bytes,
                 .read_only = spec.read_only || !spec.rbd.snapshot.empty(),
                 .shared = spec.shared};
  FARBLOCK_TRY(link->reopen());
  auto thread = os::start_thread("fb-rbd", [link] { link->tend(); });
  FARBLOCK_TRY(thread);
  thread->detach();
  return link;
}

void RbdLink::close() {
  {
    const std::lock_guard lock(mutex_);
    events_ = {};
    log_ = {};
  }
  std::unique_lock lock(bell_->mutex);
  bell_->closing = true;
  bell_->rung.notify_all();
  bell_->rung.wait_for(lock, kCloseWithin, [this] { return bell_->open_images == 0; });
}

std::shared_ptr<RbdImage> RbdLink::image() const {
  const std::lock_guard lock(mutex_);
  return image_;
}

void RbdLink::watch(Events events) {
  const std::lock_guard lock(mutex_);
  events_ = std::move(events);
  if (!image_ && events_.lost) events_.lost(why_lost_);
}

void RbdLink::lose(const std::shared_ptr<RbdImage>& image, std::string why) {
  const std::lock_guard lock(mutex_);
  if (!image || image != image_) return;
  image_.reset();
  held_ = false;
  why_lost_ = std::move(why);
  if (events_.lost) events_.lost(why_lost_);
}

template <typename Action>
auto RbdLink::with_image(Action action) {
  const std::lock_guard turn(turn_);
  const std::shared_ptr<RbdImage> current = image();
  using Outcome = decltype(action(*current));
  if (!current) return Outcome(fail(Errc::kDisconnected, "its image is being opened anew"));
  Outcome outcome = action(*current);
  if (!outcome && outcome.error().code == Errc::kDisconnected) {
    lose(current, outcome.error().message);
  }
  return outcome;
}

Result<Cluster::Record> RbdLink::read_claim() {
  return with_image([&](RbdImage& current) -> Result<Record> {
    const auto record = read_rbd_record(current);
    FARBLOCK_TRY(record);
    const bool ours = held_ && record->client == client_;
    return Record{record->generation, record->claimed, ours, record->holder, record->note};
  });
}

Result<std::uint64_t> RbdLink::take_claim(const Ask& ask) {
  return with_image([&](RbdImage& current) -> Result<std::uint64_t> {
    FARBLOCK_TRY(measure(current));
    if (image_bytes_ < size_bytes_) {
      return fail(ask.generation == 0 ? Errc::kBusy : Errc::kFenced,
                  "the image has been shrunk; restart the target to serve it at its new size");
    }
    const auto grant = take_rbd_claim(current, ask, {held_, client_});
    FARBLOCK_TRY(grant);
    client_ = grant->client;
    // The writer may know of growth through another target.
    static_cast<void>(measure(current));
    const std::lock_guard lock(mutex_);
    if (!image_) return fail(Errc::kDisconnected, "{}", why_lost_);
    held_ = true;
    return grant->generation;
  });
}

Result<> RbdLink::let_go(bool released, const std::optional<std::string>& note) {
  if (!held_) return {};
  return with_image([&](RbdImage& current) -> Result<> {
    FARBLOCK_TRY(measure(current));
    held_ = false;
    auto dropped = drop_rbd_claim(current, released, note);
    // Closing the image is the other way to be rid of its lock.
    return dropped ? dropped : fail(Errc::kDisconnected, "{}", dropped.error().message);
  });
}

Result<> RbdLink::grow(std::uint64_t size_bytes) {
  return with_image([&](RbdImage& current) -> Result<> {
    FARBLOCK_TRY(measure(current));
    FARBLOCK_TRY(check_growth(info_, size_bytes_, size_bytes));
    if (size_bytes <= image_bytes_) return {};
    FARBLOCK_TRY(may_write() ? current.grow(size_bytes)
                             : grow_unclaimed_rbd_image(current, size_bytes, {false, client_}));
    return measure(current);
  });
}

Result<> RbdLink::look_for_changes() {
  return with_image([this](RbdImage& current) { return measure(current); });
}

Result<> RbdLink::reopen() {
  if (image()) return {};
  const auto count = [bell = bell_](int change) {
    const std::lock_guard lock(bell->mutex);
    bell->open_images += change;
    bell->rung.notify_all();
  };
  auto opened = open_rbd_image(spec_, [count] { count(-1); });
  FARBLOCK_TRY(opened);
  count(1);
  const RbdImage::Facts& facts = (*opened)->facts();
  if (info_.identity == 0) {
    const auto usable = usable_image_size(facts.size_bytes);
    FARBLOCK_TRY(usable);
    info_.identity = facts.identity;
    size_bytes_ = info_.size_bytes = *usable;
  } else if (facts.identity != info_.identity) {
    return fail(Errc::kNotFound, "another image has taken its name; restart to serve that one");
  }
  (*opened)->watch([bell = bell_] {
    const std::lock_guard lock(bell->mutex);
    bell->look = true;
    bell->rung.notify_all();
  });
  const std::lock_guard lock(mutex_);
  watched_ = facts.watched;
  image_ = std::move(*opened);
  note_size(facts.size_bytes);
  return {};
}

Result<std::uint64_t> RbdLink::usable_image_size(std::uint64_t image_bytes) const {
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
Result<> RbdLink::measure(RbdImage& current) {
  const auto size = current.size_bytes();
  FARBLOCK_TRY(size);
  std::unique_lock lock(mutex_);
  if (&current != image_.get() || !note_size(*size) || !held_) return {};
  lock.unlock();
  // If this fails, the lock goes with no record of the content, which keeps the writer out too.
  static_cast<void>(record_rbd_shrink(current));
  return fail(Errc::kDisconnected, "it was shrunk under its writer");
}

bool RbdLink::note_size(std::uint64_t image_bytes) {
  const std::uint64_t usable = round_down(image_bytes, info_.block_size_bytes);
  const bool shrunk = image_bytes_.exchange(usable) > usable;
  if (shrunk) {
    log(log_, LogLevel::kError,
        "{} was shrunk to {} bytes while it is served with {}; it takes no writer until the target "
        "is restarted",
        name_of(spec_.rbd), image_bytes, size_bytes_.load());
  }
  if (usable > size_bytes_) {
    size_bytes_ = usable;
    if (events_.grown) events_.grown();
  }
  return shrunk;
}

// A target that is fenced while idle hears of it in no other way.
void RbdLink::tend() {
  std::unique_lock lock(bell_->mutex);
  while (true) {
    bell_->rung.wait_for(lock, kCheckLockEvery, [this] { return bell_->look || bell_->closing; });
    if (bell_->closing) break;
    bell_->look = false;
    lock.unlock();
    static_cast<void>(with_image([this](RbdImage& current) -> Result<> {
      FARBLOCK_TRY(measure(current));
      if (!held_) return {};
      const auto ours = current.has_lock();
      FARBLOCK_TRY(ours);
      if (*ours) return {};
      // This fails with the better reason if we are blocklisted.
      FARBLOCK_TRY(current.lock_owner());
      return fail(Errc::kDisconnected, "its lock was taken");
    }));
    lock.lock();
  }
  lock.unlock();
  // Closing the image would free the lock too, but record nothing for a writer that comes back.
  static_cast<void>(let_go(false, std::nullopt));
  lose(image(), "it is closed");
}

}  // namespace farblock::volume
