#include "initiator/vhost/session.h"

#include <poll.h>

#include <algorithm>
#include <array>

#include "initiator/recovery/path_selector.h"
#include "initiator/recovery/tick.h"
#include "initiator/vhost/device_info.h"
#include "initiator/vhost/io_queue.h"
#include "os/error.h"
#include "os/memory/mapping_check.h"

namespace farblock::initiator::vhost {
namespace {

using std::chrono::milliseconds;
using RingState = SharedRing::State;
namespace blk = virtio::blk;

constexpr std::uint32_t kMaxRings = 64;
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
  const auto context = ControlContext::create();
  FARBLOCK_TRY(context);
  DiskOptions guarded = options;
  guarded.log = context->guard(options.log);
  auto session =
      context->own(new Session(path, std::move(guarded), std::move(*front_end), *context));
  FARBLOCK_TRY(assign(session->config_, session->read_config()));
  FARBLOCK_TRY(assign(session->info_, describe_device(*session->front_end_, session->config_)));
  if (options.writable && session->info_.read_only)
    return fail(Errc::kReadOnly, "the disk is read-only");
  context->strand()->start([self = session.get()](TimePoint /*now*/) { return self->step(); });
  const auto queue = IoQueue::open(session, 1, session->info_.block_size_bytes);
  FARBLOCK_TRY(queue);
  const auto serial = (*queue)->read_serial();
  FARBLOCK_TRY(serial);
  session->info_.in_ram = serial->starts_with(blk::kRamSerialPrefix);
  return session;
}

Session::Session(std::string path, DiskOptions options, std::unique_ptr<virtio::FrontEnd> front_end,
                 ControlContext context)
    : path_(std::move(path)),
      options_(std::move(options)),
      features_(front_end->features()),
      front_end_(std::move(front_end)),
      epoch_(flush_tracker_.note_attach(0, {})),
      context_(std::move(context)) {}

Session::~Session() {
  stopping_ = true;
  wake();
  context_.strand()->join();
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
  if (const auto config = read_config(); !config) warn_later(config.error());
}

// The caller holds the lock, under which the callback must not run.
void Session::warn_later(const Error& error) const {
  if (is_unreachable(error.code)) return;
  context_.strand()->post([this, cause = error.message] {
    log(options_.log, LogLevel::kWarning, "vhost:{}: {}", path_, cause);
  });
}

void Session::log_unlocked(std::unique_lock<std::mutex>& lock, LogLevel level,
                           const std::string& line) {
  lock.unlock();
  log(options_.log, level, "{}", line);
  lock.lock();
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
    if (const auto done = front_end_->unshare(released_.back()); !done) warn_later(done.error());
  }
}

std::optional<TimePoint> Session::step() {
  if (stopping_) return std::nullopt;
  std::unique_lock lock(mutex_);
  check_connection(lock);
  service_rings();
  time_ = os::now();
  ++change_count_;
  for (const auto& ring : rings_) {
    if (ring->sleeping) ring->call.signal();
  }
  release_retired();
  changed_.notify_all();
  if (failure() != Errc::kOk) return std::nullopt;
  const milliseconds tick = options_.io_timeout.count() == 0
                                ? kMaxTick
                                : std::clamp(options_.io_timeout / 8, kReconnectPeriod, kMaxTick);
  return next_tick(os::now(), connected_ && !blocked() ? tick : kReconnectPeriod);
}

// Only this replaces the front end's descriptors, and it stops watching them first.
void Session::check_connection(std::unique_lock<std::mutex>& lock) {
  const auto sockets = [this]() -> std::array<pollfd, 2> {
    return {{{.fd = front_end_->socket(), .events = POLLRDHUP},
             {.fd = front_end_->notices(), .events = POLLIN}}};
  };
  if (!connected_) {
    reconnect(lock);
  } else if (auto ready = sockets(); poll(ready.data(), ready.size(), 0) > 0) {
    watch_.reset();
    if (ready[0].revents != 0) return on_hang_up(lock);
    if (front_end_->take_notices()) update_size();
  }
  if (connected_ && !watch_) watch_.emplace(context_, sockets());
}

void Session::on_hang_up(std::unique_lock<std::mutex>& lock) {
  connected_ = false;
  last_refusal_ = Errc::kOk;
  const RingState state = front_end_->tracks_requests() ? RingState::kDown : RingState::kBroken;
  for (const auto& ring : rings_) ring->change(RingState::kRunning, state);
  // The write cache of a server that tracks no requests may have gone with it.
  if (state == RingState::kBroken)
    epoch_ = flush_tracker_.note_attach(0, {.boot = ++lost_servers_});
  log_unlocked(lock, LogLevel::kWarning, fmt::format("vhost:{} has gone; waiting for it", path_));
}

void Session::reconnect(std::unique_lock<std::mutex>& lock) {
  const std::uint64_t known_bytes = size_bytes();
  const auto restored = front_end_->reconnect();
  const auto config = restored ? read_config() : fail(restored.error());
  if (!config) {
    front_end_->hang_up();
    const Error& why = config.error();
    if (is_unreachable(why.code) || std::exchange(last_refusal_, why.code) == why.code) return;
    return log_unlocked(lock, LogLevel::kWarning,
                        fmt::format("vhost:{}: {}; trying again", path_, why.message));
  }
  if (config->capacity_sectors * blk::kSectorBytes < known_bytes ||
      (has(blk::kFeatureBlockSize) && config->block_size_bytes != config_.block_size_bytes)) {
    front_end_->hang_up();
    failure_.store(Errc::kDataLost);
    return log_unlocked(lock, LogLevel::kError, explain(Errc::kDataLost));
  }
  log_unlocked(lock, LogLevel::kInfo, fmt::format("vhost:{} is back", path_));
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
