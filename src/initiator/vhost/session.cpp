#include "initiator/vhost/session.h"

#include <poll.h>

#include <algorithm>
#include <array>
#include <bit>

#include "initiator/recovery/path_selector.h"
#include "initiator/vhost/io_queue.h"
#include "os/error.h"
#include "os/memory/mapping_check.h"
#include "os/text/units.h"
#include "os/thread/thread.h"

namespace farblock::initiator::vhost {
namespace {

using std::chrono::milliseconds;
using RingState = SharedRing::State;
namespace blk = virtio::blk;

constexpr std::uint32_t kMaxRings = 64;
constexpr std::uint32_t kMaxDepth = 1024;
constexpr std::uint32_t kMaxRequestBytes = 4 * kMiB;
constexpr milliseconds kReconnectPeriod{20};
constexpr milliseconds kMaxTick{250};
// If the server hangs up this often during one step, the step is taken to be the cause.
constexpr int kMaxTries = 3;

constexpr std::uint64_t kNeededFeatures = virtio::kFeatureVersion1 | virtio::kFeatureIndirect;
constexpr std::uint64_t kReaderFeatures =
    kNeededFeatures | virtio::kFeatureEventIndex | blk::kFeatureSizeMax | blk::kFeatureSegMax |
    blk::kFeatureReadOnly | blk::kFeatureBlockSize | blk::kFeatureQueues;
// A reader omits these, which tells a bridge that it need not claim the volume.
constexpr std::uint64_t kWriterFeatures =
    blk::kFeatureFlush | blk::kFeatureDiscard | blk::kFeatureWriteZeroes;

}  // namespace

Result<std::shared_ptr<Session>> Session::open(const std::string& path,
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
  auto wakeup = os::EventFd::create();
  FARBLOCK_TRY(wakeup);
  std::shared_ptr<Session> session(
      new Session(path, options, std::move(*front_end), std::move(*wakeup)));
  FARBLOCK_TRY(assign(session->config_, session->read_config()));
  FARBLOCK_TRY(session->describe_device());
  if (options.writable && session->info_.read_only)
    return fail(Errc::kReadOnly, "the disk is read-only");
  FARBLOCK_TRY(assign(session->thread_,
                      os::start_thread("farblock-vhost", [self = session.get()] { self->run(); })));
  const auto queue = IoQueue::open(session, 1, session->info_.block_size_bytes);
  FARBLOCK_TRY(queue);
  const auto serial = (*queue)->read_serial();
  FARBLOCK_TRY(serial);
  session->info_.in_ram = serial->starts_with(blk::kRamSerialPrefix);
  return session;
}

Session::Session(std::string path, DiskOptions options, std::unique_ptr<virtio::FrontEnd> front_end,
                 os::EventFd wakeup)
    : path_(std::move(path)),
      options_(std::move(options)),
      features_(front_end->features()),
      front_end_(std::move(front_end)),
      epoch_(flush_tracker_.note_attach(0, {})),
      wakeup_(std::move(wakeup)) {}

Session::~Session() {
  stopping_ = true;
  wakeup_.signal();
}

Result<> Session::describe_device() {
  // Servers offer these features with a limit of zero to mean none.
  const auto limited = [&](std::uint32_t ours, std::uint64_t feature, std::uint32_t theirs) {
    return has(feature) && theirs != 0 ? std::min(ours, theirs) : ours;
  };
  const std::uint32_t block_size_bytes =
      has(blk::kFeatureBlockSize) ? config_.block_size_bytes.get() : blk::kSectorBytes;
  const std::uint32_t request_bytes =
      limited(kMaxRequestBytes, blk::kFeatureSizeMax, config_.max_segment_bytes);
  if (!std::has_single_bit(block_size_bytes) || block_size_bytes < blk::kSectorBytes ||
      block_size_bytes > request_bytes) {
    return fail(Errc::kUnsupported, "the server's block size of {} cannot be used",
                block_size_bytes);
  }
  info_ = {
      .block_size_bytes = block_size_bytes,
      .read_only = has(blk::kFeatureReadOnly),
      .max_request_bytes = static_cast<std::uint32_t>(round_down(request_bytes, block_size_bytes)),
      .max_segments =
          limited(RequestFrame::kMaxSegments, blk::kFeatureSegMax, config_.max_segments),
      .max_queues = has(blk::kFeatureQueues)
                        ? limited(front_end_->ring_count(), blk::kFeatureQueues, config_.queues)
                        : 1,
      .max_depth = kMaxDepth,
      .transport = "vhost"};
  return {};
}

DiskInfo Session::info() const {
  // A server reports a new size only while a ring runs.
  if (rings_in_use_ == 0 && connected_) {
    const std::lock_guard lock(mutex_);
    if (responsive()) update_size();
  }
  DiskInfo info = info_;
  info.size_bytes = size_bytes();
  return info;
}

Result<std::unique_ptr<QueueBackend>> Session::open_queue(std::uint32_t depth) {
  return IoQueue::open(shared_from_this(), depth, info_.block_size_bytes);
}

Result<std::shared_ptr<Memory>> Session::allocate(std::size_t size_bytes) {
  return SharedMemory::allocate(shared_from_this(), size_bytes);
}

Result<std::shared_ptr<Memory>> Session::register_memory(std::span<std::byte> memory,
                                                         fabric::RegionOptions options) {
  if (options.fd < 0) {
    return fail(Errc::kUnsupported,
                "a vhost: server reaches only shared memory; give its file, or use allocate()");
  }
  // The server maps the file, so it would read and write other bytes than the caller's.
  const Result<> checked = os::check_maps_file(memory, options.fd, options.fd_offset_bytes);
  if (!checked && checked.error().code != Errc::kUnsupported) {
    return fail(checked.error(), "cannot share memory with a vhost: server");
  }
  return SharedMemory::share(shared_from_this(), memory, options.fd, options.fd_offset_bytes);
}

std::string Session::explain(Errc status) const {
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

void Session::block_until_drained(SharedRing& ring) {
  ++blocking_rings_;
  if (ring.blocking.exchange(true)) --blocking_rings_;
  ++change_count_;
}

void Session::log_timeout() {
  if (timed_out_.exchange(true)) return;
  log(options_.log, LogLevel::kError, "requests {}", explain(Errc::kTimedOut));
}

Result<blk::Config> Session::read_config() const {
  blk::Config config{};
  FARBLOCK_TRY(front_end_->read_config(
      std::as_writable_bytes(std::span(&config, 1)).first(blk::kBasicConfigBytes)));
  if (config.capacity_sectors > UINT64_MAX / blk::kSectorBytes) {
    return fail(Errc::kProtocol, "the server claims {} sectors", config.capacity_sectors.get());
  }
  size_bytes_ = std::max(size_bytes(), config.capacity_sectors * blk::kSectorBytes);
  return config;
}

void Session::update_size() const {
  if (const auto config = read_config(); !config && !is_unreachable(config.error().code)) {
    log(options_.log, LogLevel::kWarning, "vhost:{}: {}", path_, config.error().message);
  }
}

template <typename Step>
auto Session::when_responsive(std::unique_lock<std::mutex>& lock, const Step& step)
    -> decltype(step()) {
  const Duration timeout = io_timeout();
  const TimePoint deadline = after(os::now(), timeout.count() == 0 ? Duration::max() : timeout);
  for (int tries = 1;; ++tries) {
    if (!changed_.wait_until(lock, deadline,
                             [this] { return responsive() || failure() != Errc::kOk; })) {
      return fail(Error{Errc::kTimedOut, explain(Errc::kTimedOut)});
    }
    if (const Errc code = failure(); code != Errc::kOk) return fail(Error{code, explain(code)});
    release_retired();
    auto outcome = step();
    if (outcome || front_end_->usable() || tries == kMaxTries) return outcome;
  }
}

Result<std::uint64_t> Session::share(int fd, std::uint64_t fd_offset_bytes,
                                     std::uint64_t size_bytes) {
  std::unique_lock lock(mutex_);
  auto address =
      when_responsive(lock, [&] { return front_end_->share(fd, fd_offset_bytes, size_bytes); });
  if (!address) return fail(address.error(), "cannot share memory with vhost:{}", path_);
  return address;
}

void Session::unshare(std::uint64_t address) {
  const std::lock_guard lock(mutex_);
  released_.push_back(address);
  release_retired();
}

Result<> Session::start_ring(const std::shared_ptr<SharedRing>& ring, int memory_fd) {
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

void Session::retire(SharedRing& ring) {
  const std::lock_guard lock(mutex_);
  ring.retired = true;
  --rings_in_use_;
  release_retired();
}

// A server that is busy with an abandoned request would not answer, and still needs its memory.
void Session::release_retired() {
  std::erase_if(rings_, [this](const std::shared_ptr<SharedRing>& ring) {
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
    if (done || is_unreachable(done.error().code)) continue;
    log(options_.log, LogLevel::kWarning, "vhost:{}: {}", path_, done.error().message);
  }
}

// Only this thread replaces the front end's descriptors, so it may wait on them with no lock.
void Session::run() {
  const milliseconds tick = options_.io_timeout.count() == 0
                                ? kMaxTick
                                : std::clamp(options_.io_timeout / 8, kReconnectPeriod, kMaxTick);
  while (failure() == Errc::kOk) {
    std::array<pollfd, 3> fds{{{.fd = wakeup_.fd(), .events = POLLIN},
                               {.fd = connected_ ? front_end_->socket() : -1, .events = POLLRDHUP},
                               {.fd = connected_ ? front_end_->notices() : -1, .events = POLLIN}}};
    const milliseconds longest = connected_ && !blocked() ? tick : kReconnectPeriod;
    poll(fds.data(), fds.size(), static_cast<int>(longest.count()));
    wakeup_.clear();
    if (stopping_) return;
    const std::lock_guard lock(mutex_);
    if (fds[1].revents != 0) {
      on_hang_up();
    } else if (!connected_) {
      reconnect();
    } else if (fds[2].revents != 0 && front_end_->take_notices()) {
      update_size();
    }
    service_rings();
    time_ = os::now();
    ++change_count_;
    for (const auto& ring : rings_) {
      if (ring->sleeping) ring->call.signal();
    }
    release_retired();
    changed_.notify_all();
  }
}

void Session::on_hang_up() {
  connected_ = false;
  last_refusal_ = Errc::kOk;
  log(options_.log, LogLevel::kWarning, "vhost:{} has gone; waiting for it", path_);
  const RingState state = front_end_->tracks_requests() ? RingState::kDown : RingState::kBroken;
  for (const auto& ring : rings_) ring->change(RingState::kRunning, state);
  // The write cache of a server that tracks no requests may have gone with it.
  if (state == RingState::kBroken)
    epoch_ = flush_tracker_.note_attach(0, {.boot = ++lost_servers_});
}

void Session::reconnect() {
  const std::uint64_t known_bytes = size_bytes();
  const auto restored = front_end_->reconnect();
  const auto config = restored ? read_config() : fail(restored.error());
  if (!config) {
    front_end_->hang_up();
    const Error& why = config.error();
    if (is_unreachable(why.code) || std::exchange(last_refusal_, why.code) == why.code) return;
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

void Session::service_rings() {
  for (const auto& ring : rings_) {
    if (ring->blocking && (ring->state == RingState::kBroken || ring->drained())) unblock(*ring);
    if (!connected_ || !front_end_->usable() || ring->state != RingState::kDown) continue;
    ring->epoch = epoch_;
    if (!ring->change(RingState::kDown, RingState::kRunning)) continue;
    if (!front_end_->resume_ring(ring->started.index)) front_end_->hang_up();
    ring->kick.signal();
  }
}

void Session::unblock(SharedRing& ring) {
  ring.blocking = false;
  // A server reports a loss once, and may have reported it to a flush that had timed out.
  for (RequestFrame& frame : ring.frames) {
    if (frame.abandoned_flush.exchange(false) && frame.status != blk::Status::kOk) {
      flush_tracker_.note_loss();
    }
  }
  if (--blocking_rings_ == 0 && connected_) timed_out_ = false;
}

}  // namespace farblock::initiator::vhost
