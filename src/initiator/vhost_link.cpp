// Keeps a vhost-user-blk server connected, and decides when it has failed.
#include "initiator/vhost_link.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>

#include "os/error.h"
#include "os/mapping.h"
#include "os/thread.h"

namespace farblock::initiator {
namespace {

using std::chrono::milliseconds;
namespace blk = virtio::blk;

constexpr std::uint32_t kMaxRings = 64;
constexpr milliseconds kReconnectEvery{20};
constexpr milliseconds kLookEvery{250};

constexpr std::uint64_t kNeededFeatures = virtio::kFeatureVersion1 | virtio::kFeatureIndirect;
constexpr std::uint64_t kReaderFeatures =
    kNeededFeatures | virtio::kFeatureEventIndex | blk::kFeatureSizeMax | blk::kFeatureSegMax |
    blk::kFeatureReadOnly | blk::kFeatureBlockSize | blk::kFeatureQueues;
// A reader leaves these out, from which a bridge knows that it need not claim the volume.
constexpr std::uint64_t kWriterFeatures =
    blk::kFeatureFlush | blk::kFeatureDiscard | blk::kFeatureWriteZeroes;

// A server's mapping cannot be taken away, so we move out: to private copies of the same pages.
bool leave_shared_pages(std::span<std::byte> bytes, int fd) {
  if (mmap(bytes.data(), bytes.size(), PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE, fd, 0) ==
      MAP_FAILED) {
    return false;
  }
  if (madvise(bytes.data(), bytes.size(), MADV_POPULATE_WRITE) == 0) return true;
  for (std::size_t at = 0; at < bytes.size(); at += os::page_bytes()) {  // Before Linux 5.14.
    __atomic_fetch_or(reinterpret_cast<volatile std::uint8_t*>(&bytes[at]), 0, __ATOMIC_SEQ_CST);
  }
  return true;
}

}  // namespace

Result<std::shared_ptr<VhostLink>> VhostLink::open(const std::string& path,
                                                   const DiskOptions& options) {
  auto front_end = virtio::FrontEnd::connect(
      {.socket = path,
       .wanted_features = kReaderFeatures | (options.writable ? kWriterFeatures : 0),
       .timeout = options.control_timeout,
       .max_rings = kMaxRings,
       .max_ring_size = kMaxDepth});
  FARBLOCK_TRY(front_end);
  if (((*front_end)->features() & kNeededFeatures) != kNeededFeatures) {
    return fail(Errc::kUnsupported, "the server lacks virtio 1.0 or indirect descriptors");
  }
  auto stop = os::EventFd::create();
  FARBLOCK_TRY(stop);
  std::shared_ptr<VhostLink> link(
      new VhostLink(path, options, std::move(*front_end), std::move(*stop)));
  const auto config = link->read_config();
  FARBLOCK_TRY(config);
  link->config_ = *config;
  auto watcher = os::start_thread("farblock-vhost", [watched = link.get()] { watched->watch(); });
  FARBLOCK_TRY(watcher);
  link->watcher_ = std::move(*watcher);
  return link;
}

VhostLink::VhostLink(std::string path, DiskOptions options,
                     std::unique_ptr<virtio::FrontEnd> front_end, os::EventFd stop)
    : path_(std::move(path)),
      options_(std::move(options)),
      features_(front_end->features()),
      ring_count_(front_end->ring_count()),
      front_end_(std::move(front_end)),
      stop_(std::move(stop)) {}

VhostLink::~VhostLink() { stop_.signal(); }

std::string VhostLink::failure_message() const {
  return failure() == Errc::kOk ? "" : failure_message_;
}

Result<blk::Config> VhostLink::read_config() {
  blk::Config config{};
  FARBLOCK_TRY(front_end_->read_config(
      std::as_writable_bytes(std::span(&config, 1)).first(blk::kBasicConfigBytes)));
  if (config.capacity_sectors > UINT64_MAX / blk::kSectorBytes) {
    return fail(Errc::kProtocol, "the server claims {} sectors", config.capacity_sectors.get());
  }
  size_bytes_ = config.capacity_sectors * blk::kSectorBytes;
  return config;
}

Result<> VhostLink::await_connection(std::unique_lock<std::mutex>& lock) {
  const auto settled = [this] { return connected_ || failure_ != Errc::kOk; };
  if (options_.io_timeout == milliseconds::zero()) {
    changed_.wait(lock, settled);
  } else if (!changed_.wait_for(lock, options_.io_timeout, settled)) {
    return fail(Errc::kTimedOut, "vhost:{} has gone, and has not come back", path_);
  }
  if (failure_ != Errc::kOk) return fail(Error{failure_, failure_message_});
  return {};
}

Result<std::uint64_t> VhostLink::share(std::span<std::byte> memory, int fd,
                                       std::uint64_t fd_offset_bytes, bool ours) {
  std::unique_lock lock(mutex_);
  FARBLOCK_TRY(await_connection(lock));
  auto address = front_end_->share(fd, fd_offset_bytes, memory.size());
  if (!address) return fail(address.error(), "cannot share memory with vhost:{}", path_);
  if (ours) own_memory_[*address] = {memory, fd};
  return address;
}

// Its requests have ended, so a server that does not confirm this has no cause to touch it.
void VhostLink::unshare(std::uint64_t address) {
  const std::lock_guard lock(mutex_);
  own_memory_.erase(address);
  if (failure_ != Errc::kOk) return;
  if (const auto done = front_end_->unshare(address); !done && connected_) {
    log(options_.log, LogLevel::kWarning, "vhost:{}: {}", path_, done.error().message);
  }
}

Result<virtio::FrontEnd::StartedRing> VhostLink::start_ring(
    const virtio::FrontEnd::RingPlan& plan) {
  std::unique_lock lock(mutex_);
  FARBLOCK_TRY(await_connection(lock));
  auto started = front_end_->start_ring(plan);
  if (!started) return fail(started.error(), "cannot open a queue on vhost:{}", path_);
  rings_[started->index] = {.plan = plan, .moved = os::now()};
  return started;
}

void VhostLink::stop_ring(std::uint32_t index) {
  const std::lock_guard lock(mutex_);
  rings_.erase(index);
  if (failure_ != Errc::kOk) return;
  // A server may flush before it answers.
  const auto done =
      front_end_->stop_ring(index, std::max(options_.control_timeout, options_.io_timeout));
  if (!done && connected_) {
    log(options_.log, LogLevel::kWarning, "vhost:{}: {}", path_, done.error().message);
  }
}

// Only this thread replaces the front end's descriptors, so it may wait on them with no lock.
void VhostLink::watch() {
  while (connected_ || failure_ == Errc::kOk) {
    std::array<pollfd, 3> fds{{{.fd = stop_.fd(), .events = POLLIN},
                               {.fd = connected_ ? front_end_->socket() : -1, .events = POLLRDHUP},
                               {.fd = connected_ ? front_end_->notices() : -1, .events = POLLIN}}};
    poll(fds.data(), fds.size(), (connected_ ? kLookEvery : kReconnectEvery).count());
    if (fds[0].revents != 0) return;
    const std::lock_guard lock(mutex_);
    if (fds[1].revents != 0) {
      hung_up();
    } else if (!connected_) {
      reconnect();
    } else if (fds[2].revents != 0 && front_end_->take_notices()) {
      if (const auto config = read_config(); !config) {
        log(options_.log, LogLevel::kWarning, "vhost:{}: {}", path_, config.error().message);
      }
    }
    look_for_stalls();
  }
}

void VhostLink::hung_up() {
  connected_ = false;
  if (front_end_->can_reconnect() && failure_ == Errc::kOk) {
    log(options_.log, LogLevel::kWarning, "vhost:{} has gone; waiting for it", path_);
  } else {
    give_up(make_error(Errc::kDisconnected, "vhost:{} has closed the connection", path_));
  }
}

void VhostLink::reconnect() {
  if (!front_end_->reconnect() || !read_config()) return;
  log(options_.log, LogLevel::kInfo, "vhost:{} is back", path_);
  for (const auto& entry : rings_) eventfd_write(entry.second.plan.kick, 1);
  connected_ = true;
  changed_.notify_all();
}

void VhostLink::look_for_stalls() {
  if (options_.io_timeout == milliseconds::zero() || failure_ != Errc::kOk) return;
  const TimePoint now = os::now();
  for (auto& entry : rings_) {
    WatchedRing& watched = entry.second;
    const std::uint16_t used = watched.plan.ring.used_index().load();
    if (std::exchange(watched.used, used) != used ||
        watched.plan.ring.available_index().load() == used) {
      watched.moved = now + kLookEvery;  // A request may start just before the next look.
    } else if (now - watched.moved >= options_.io_timeout) {
      give_up(make_error(Errc::kTimedOut, "vhost:{} {} for {:g} s; open the disk again", path_,
                         connected_ ? "has answered no request" : "has been gone",
                         in_seconds(options_.io_timeout)));
      return;
    }
  }
}

void VhostLink::give_up(Error why) {
  if (!failing_.exchange(true)) {
    for (const auto& entry : own_memory_) {
      if (leave_shared_pages(entry.second.bytes, entry.second.fd)) continue;
      log(options_.log, LogLevel::kError, "vhost:{} can still reach a buffer: {}", path_,
          errno_error(errno).message);
    }
    log(options_.log, LogLevel::kError, "{}", why.message);
    failure_message_ = std::move(why.message);
    failure_.store(why.code);
  }
  for (const auto& entry : rings_) eventfd_write(entry.second.plan.call, 1);
  changed_.notify_all();
}

}  // namespace farblock::initiator
