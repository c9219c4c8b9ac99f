// Keeps a vhost-user-blk server connected, and its queues informed.
#include "initiator/vhost/session.h"

#include <poll.h>

#include <algorithm>
#include <array>

#include "initiator/recovery/path_selector.h"
#include "os/error.h"
#include "os/thread/thread.h"

namespace farblock::initiator {
namespace {

using std::chrono::milliseconds;
using RingState = VhostRing::State;
namespace blk = virtio::blk;

constexpr std::uint32_t kMaxRings = 64;
constexpr milliseconds kReconnectEvery{20};
constexpr milliseconds kLookEvery{250};
// A step that the server hangs up on this often is taken to be the cause.
constexpr int kMaxTries = 3;

constexpr std::uint64_t kNeededFeatures = virtio::kFeatureVersion1 | virtio::kFeatureIndirect;
constexpr std::uint64_t kReaderFeatures =
    kNeededFeatures | virtio::kFeatureEventIndex | blk::kFeatureSizeMax | blk::kFeatureSegMax |
    blk::kFeatureReadOnly | blk::kFeatureBlockSize | blk::kFeatureQueues;
// A reader leaves these out, from which a bridge knows that it need not claim the volume.
constexpr std::uint64_t kWriterFeatures =
    blk::kFeatureFlush | blk::kFeatureDiscard | blk::kFeatureWriteZeroes;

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
  auto bell = os::EventFd::create();
  FARBLOCK_TRY(bell);
  std::shared_ptr<VhostLink> link(
      new VhostLink(path, options, std::move(*front_end), std::move(*bell)));
  const auto config = link->read_config();
  FARBLOCK_TRY(config);
  link->config_ = *config;
  auto watcher = os::start_thread("farblock-vhost", [watched = link.get()] { watched->watch(); });
  FARBLOCK_TRY(watcher);
  link->watcher_ = std::move(*watcher);
  return link;
}

VhostLink::VhostLink(std::string path, DiskOptions options,
                     std::unique_ptr<virtio::FrontEnd> front_end, os::EventFd bell)
    : path_(std::move(path)),
      options_(std::move(options)),
      features_(front_end->features()),
      ring_count_(front_end->ring_count()),
      front_end_(std::move(front_end)),
      epoch_(flush_tracker_.note_attach(0, {})),
      bell_(std::move(bell)) {}

VhostLink::~VhostLink() {
  stopping_ = true;
  bell_.signal();
}

std::string VhostLink::explain(Errc status) const {
  if (status == failure()) {
    return fmt::format("vhost:{} has come back smaller or with another block size; open it anew",
                       path_);
  }
  if (status == Errc::kTimedOut) {
    return fmt::format("timed out after {:g} s: vhost:{} {}", in_seconds(options_.io_timeout),
                       path_, connected_ ? "does not answer" : "has gone");
  }
  if (status == Errc::kDataLost) return "the server may have lost writes since the last flush";
  return status == Errc::kIo ? "the server's log has the cause" : "";
}

void VhostLink::hold_for(VhostRing& ring) {
  ++stale_rings_;
  if (ring.stale.exchange(true)) --stale_rings_;
  ++news_;
}

void VhostLink::note_timeout() {
  if (timed_out_.exchange(true)) return;
  log(options_.log, LogLevel::kError, "requests {}", explain(Errc::kTimedOut));
}

Result<blk::Config> VhostLink::read_config() {
  blk::Config config{};
  FARBLOCK_TRY(front_end_->read_config(
      std::as_writable_bytes(std::span(&config, 1)).first(blk::kBasicConfigBytes)));
  if (config.capacity_sectors > UINT64_MAX / blk::kSectorBytes) {
    return fail(Errc::kProtocol, "the server claims {} sectors", config.capacity_sectors.get());
  }
  size_bytes_ = std::max(size_bytes(), config.capacity_sectors * blk::kSectorBytes);
  return config;
}

void VhostLink::follow_size() {
  if (const auto config = read_config(); !config && !is_absence(config.error().code)) {
    log(options_.log, LogLevel::kWarning, "vhost:{}: {}", path_, config.error().message);
  }
}

void VhostLink::refresh_size() {
  if (rings_in_use_ != 0 || !connected_) return;
  const std::lock_guard lock(mutex_);
  if (responsive()) follow_size();
}

template <typename Step>
auto VhostLink::when_responsive(std::unique_lock<std::mutex>& lock, const Step& step)
    -> decltype(step()) {
  const Duration timeout = io_timeout();
  const TimePoint deadline = after(os::now(), timeout.count() == 0 ? Duration::max() : timeout);
  for (int tries = 1;; ++tries) {
    if (!changed_.wait_until(lock, deadline,
                             [this] { return responsive() || failure() != Errc::kOk; })) {
      return fail(Error{Errc::kTimedOut, explain(Errc::kTimedOut)});
    }
    if (const Errc code = failure(); code != Errc::kOk) return fail(Error{code, explain(code)});
    clear_up();
    auto outcome = step();
    if (outcome || front_end_->usable() || tries == kMaxTries) return outcome;
  }
}

Result<std::uint64_t> VhostLink::share(int fd, std::uint64_t fd_offset_bytes,
                                       std::uint64_t size_bytes) {
  std::unique_lock lock(mutex_);
  auto address =
      when_responsive(lock, [&] { return front_end_->share(fd, fd_offset_bytes, size_bytes); });
  if (!address) return fail(address.error(), "cannot share memory with vhost:{}", path_);
  return address;
}

void VhostLink::unshare(std::uint64_t address) {
  const std::lock_guard lock(mutex_);
  released_.push_back(address);
  clear_up();
}

Result<> VhostLink::start_ring(const std::shared_ptr<VhostRing>& ring, int memory_fd) {
  std::unique_lock lock(mutex_);
  const auto started = when_responsive(lock, [&] {
    return front_end_->start_ring(
        {ring->ring, ring->memory.bytes(), memory_fd, ring->kick.fd(), ring->call.fd()});
  });
  if (!started) return fail(started.error(), "cannot open a queue on vhost:{}", path_);
  ring->started = *started;
  ring->epoch = epoch_;
  ring->state = RingState::kRunning;
  rings_.push_back(ring);
  ++rings_in_use_;
  return {};
}

void VhostLink::retire(VhostRing& ring) {
  const std::lock_guard lock(mutex_);
  ring.retired = true;
  --rings_in_use_;
  clear_up();
}

// A server that is busy with a stale request would not answer, and still needs that one's memory.
void VhostLink::clear_up() {
  std::erase_if(rings_, [this](const std::shared_ptr<VhostRing>& ring) {
    if (!ring->retired) return false;
    if (ring->state == RingState::kBroken) {
      front_end_->forget_ring(ring->started.index);
      return true;
    }
    // A server may flush before it answers.
    const Duration timeout = std::max(options_.control_timeout, options_.io_timeout);
    return ring->state == RingState::kRunning && responsive() &&
           front_end_->stop_ring(ring->started.index, timeout).has_value();
  });
  for (; !released_.empty() && responsive(); released_.pop_back()) {
    const auto done = front_end_->unshare(released_.back());
    if (done || is_absence(done.error().code)) continue;
    log(options_.log, LogLevel::kWarning, "vhost:{}: {}", path_, done.error().message);
  }
}

// Only this thread replaces the front end's descriptors, so it may wait on them with no lock.
void VhostLink::watch() {
  const milliseconds tick = options_.io_timeout.count() == 0
                                ? kLookEvery
                                : std::clamp(options_.io_timeout / 8, kReconnectEvery, kLookEvery);
  while (failure() == Errc::kOk) {
    std::array<pollfd, 3> fds{{{.fd = bell_.fd(), .events = POLLIN},
                               {.fd = connected_ ? front_end_->socket() : -1, .events = POLLRDHUP},
                               {.fd = connected_ ? front_end_->notices() : -1, .events = POLLIN}}};
    const milliseconds longest = connected_ && !held() ? tick : kReconnectEvery;
    poll(fds.data(), fds.size(), static_cast<int>(longest.count()));
    bell_.clear();
    if (stopping_) return;
    const std::lock_guard lock(mutex_);
    if (fds[1].revents != 0) {
      hung_up();
    } else if (!connected_) {
      reconnect();
    } else if (fds[2].revents != 0 && front_end_->take_notices()) {
      follow_size();
    }
    tend_rings();
    time_ = os::now();
    ++news_;
    for (const auto& ring : rings_) {
      if (ring->waits) ring->call.signal();
    }
    clear_up();
    changed_.notify_all();
  }
}

void VhostLink::hung_up() {
  connected_ = false;
  last_refusal_ = Errc::kOk;
  log(options_.log, LogLevel::kWarning, "vhost:{} has gone; waiting for it", path_);
  if (front_end_->tracks_requests()) {
    for (const auto& ring : rings_) ring->change(RingState::kRunning, RingState::kDown);
    return;
  }
  for (const auto& ring : rings_) ring->change(RingState::kRunning, RingState::kBroken);
  // Nothing says whether its write cache has outlived it.
  epoch_ = flush_tracker_.note_attach(0, {.boot = ++servers_});
}

void VhostLink::reconnect() {
  const std::uint64_t known_bytes = size_bytes();
  const auto restored = front_end_->reconnect();
  const auto config = restored ? read_config() : fail(restored.error());
  if (!config) {
    front_end_->hang_up();
    const Error& why = config.error();
    if (is_absence(why.code) || std::exchange(last_refusal_, why.code) == why.code) return;
    return log(options_.log, LogLevel::kWarning, "vhost:{}: {}; trying again", path_, why.message);
  }
  if (config->capacity_sectors * blk::kSectorBytes < known_bytes ||
      (has(blk::kFeatureBlockSize) && config->block_size_bytes != config_.block_size_bytes)) {
    front_end_->hang_up();
    failure_.store(Errc::kDataLost);
    return log(options_.log, LogLevel::kError, "{}", explain(Errc::kDataLost));
  }
  log(options_.log, LogLevel::kInfo, "vhost:{} is back", path_);
  connected_ = true;
  timed_out_ = false;
}

void VhostLink::tend_rings() {
  for (const auto& ring : rings_) {
    if (ring->stale && (ring->state == RingState::kBroken || ring->drained())) end_hold(*ring);
    if (!connected_ || !front_end_->usable() || ring->state != RingState::kDown) continue;
    ring->epoch = epoch_;
    if (!ring->change(RingState::kDown, RingState::kRunning)) continue;
    if (!front_end_->resume_ring(ring->started.index)) front_end_->hang_up();
    ring->kick.signal();
  }
}

void VhostLink::end_hold(VhostRing& ring) {
  ring.stale = false;
  // A server reports a loss once, and may have spent that on a flush that had timed out.
  for (VhostFrame& frame : ring.frames) {
    if (frame.abandoned_flush.exchange(false) && frame.status != blk::Status::kOk) {
      flush_tracker_.note_loss();
    }
  }
  if (--stale_rings_ == 0 && connected_) timed_out_ = false;
}

}  // namespace farblock::initiator
