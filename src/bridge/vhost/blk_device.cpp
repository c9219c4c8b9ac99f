// The control path of a bridge's block device.
#include "bridge/vhost/blk_device.h"

#include <sched.h>

#include <algorithm>

#include "bridge/names.h"
#include "fabric/core/worker_report.h"
#include "os/error.h"
#include "os/memory/placement.h"
#include "os/text/units.h"

namespace farblock::bridge {
namespace {

namespace blk = virtio::blk;

// With its header and status, such a request fills the smallest ring that front ends use.
constexpr std::uint32_t kMaxSegments = 126;
constexpr std::uint32_t kQueueDepth = 256;
constexpr std::uint32_t kPreferredIoBytes = 4096;
constexpr Duration kAskAgainAfter = std::chrono::seconds(1);
constexpr Duration kLookForNewsEvery = std::chrono::milliseconds(500);
constexpr std::size_t kWritebackOffset = offsetof(blk::Config, writeback);

/// Runs `function` on `worker`, and gives its result.
template <typename F>
auto on(Worker* worker, const F& function) {
  std::optional<decltype(function())> result;
  worker->thread->call([&] { result.emplace(function()); });
  return std::move(*result);
}

os::PollCounts polls_of(Worker* worker) {
  return on(worker, [&] { return worker->thread->loop().counts(); });
}

}  // namespace

BlkDevice::BlkDevice(std::unique_ptr<Backing> backing, const std::vector<Worker*>& workers)
    : backing_(std::move(backing)),
      usable_lanes_(std::clamp<std::size_t>(backing_->info().max_queues, 1, workers.size())),
      announced_size_bytes_(backing_->info().size_bytes),
      told_size_bytes_(announced_size_bytes_),
      reads_before_(backing_->plan().record->reads()) {
  kept_->name_id = name_id(backing_->plan().socket);
  history_.keep_in(kept_->history, true);
  for (Worker* worker : workers) lanes_.push_back({worker, nullptr, polls_of(worker)});
}

std::uint64_t BlkDevice::offered_features() const {
  constexpr std::uint64_t kAlways = blk::kFeatureSegMax | blk::kFeatureBlockSize |
                                    blk::kFeatureTopology | blk::kFeatureQueues |
                                    blk::kFeatureFlush | blk::kFeatureCacheSwitch;
  return kAlways | (backing_->info().read_only ? blk::kFeatureReadOnly
                                               : blk::kFeatureDiscard | blk::kFeatureWriteZeroes);
}

void BlkDevice::set_features(std::uint64_t features) {
  features_ = features;
  spread_rules();
}

void BlkDevice::set_protocol_features(std::uint64_t features) {
  can_migrate_ = (features & virtio::vhost::kProtocolSharedLog) != 0;
}

std::vector<std::byte> BlkDevice::config() {
  const DiskInfo info = backing_->info();
  spread_rules();  // After the size was read, so that they allow all that the guest is told of.
  config_was_read_ = true;
  told_size_bytes_ = info.size_bytes;
  keep();
  const bool cannot_flush = negotiated(blk::kFeatureCacheSwitch) && !negotiated(blk::kFeatureFlush);
  const blk::Config config{
      .capacity_sectors = info.size_bytes / blk::kSectorBytes,
      .max_segments = kMaxSegments,
      .block_size_bytes = info.block_size_bytes,
      .min_io_blocks =
          static_cast<std::uint16_t>(std::max(kPreferredIoBytes / info.block_size_bytes, 1U)),
      .writeback = cache_.mode() != WriteCache::Mode::kThrough && !cannot_flush,
      .queues = virtio::vhost::kMaxRings,
      .max_discard_sectors = blk::kMaxRangeSectors,
      .max_discard_ranges = 1,
      .discard_alignment_sectors = info.block_size_bytes / blk::kSectorBytes,
      .max_write_zeroes_sectors = blk::kMaxRangeSectors,
      .max_write_zeroes_ranges = 1,
      .write_zeroes_may_unmap = 1};
  const Bytes bytes = bytes_of(config);
  return {bytes.begin(), bytes.end()};
}

// The choice outlives a reset: QEMU shows the guest its own copy, and never sends it again.
Result<> BlkDevice::write_config(std::uint32_t offset_bytes, Bytes bytes, bool migration) {
  const bool has_writeback = kWritebackOffset - offset_bytes < bytes.size();
  if (!migration && (!has_writeback || bytes.size() != 1)) {
    return fail(Errc::kReadOnly, "only the configuration's writeback byte can be written");
  }
  if (!has_writeback) return {};
  cache_.choose(bytes[kWritebackOffset - offset_bytes] != std::byte{0});
  keep();
  spread_rules();
  return {};
}

// A front end shows a reset of the device by dropping its region, or by giving a new one.
void BlkDevice::set_in_flight(std::shared_ptr<virtio::InFlightRegion> region) {
  static_assert(sizeof(Kept) <= virtio::InFlightRegion::kDeviceStateBytes);
  FARBLOCK_ASSERT(!started_);
  const Kept previous = *kept_;
  own_kept_ = {};
  in_flight_ = std::move(region);
  kept_ = in_flight_ ? reinterpret_cast<Kept*>(in_flight_->device_state().data()) : &own_kept_;
  const bool fresh = kept_->identity == 0;
  history_.keep_in(kept_->history, fresh);
  if (fresh) {
    // The guest starts anew, but has still to hear if its earlier writes are lost.
    kept_->resume = previous.resume;
    kept_->resume.forget_claim();
    kept_->name_id = previous.name_id;
    kept_->identity = backing_->identity();
    own_rings_.reset();
    was_reset_ = has_run_;
    reads_before_ = backing_->plan().record->reads();
  } else if (!has_run_) {
    reads_before_.reset();
  }
  if (kept_->name_id == 0) kept_->name_id = former_name_id(backing_->plan().socket);
  if (kept_->identity != backing_->identity()) backing_->disown();
  const WriteCache::Mode cache = kept_->cache;
  if (cache != WriteCache::Mode::kUnsettled) own_rings_.set();
  cache_.inherit(cache);
  // A front end that reconnects does not read the configuration again, unless it is told to.
  if (const std::uint64_t told = kept_->told_size_bytes; told != 0 && !config_was_read_) {
    announced_size_bytes_ = told_size_bytes_ = told;
  }
  keep();
}

void BlkDevice::keep() const {
  kept_->told_size_bytes = told_size_bytes_;
  kept_->cache = cache_.mode();
}

void BlkDevice::note_ring(const virtio::RingSetup& setup) {
  const bool foreign = !own_rings_[setup.index] && setup.ring.has_been_used();
  own_rings_.set(setup.index);
  cache_.note_ring_start(foreign || !config_was_read_);
  keep();
}

Result<> BlkDevice::add_memory(const virtio::GuestRegion& region, int fd,
                               std::uint64_t fd_offset_bytes) {
  FARBLOCK_TRY(backing_->add_memory(region.slot, region.bytes, fd, fd_offset_bytes));
  // It may be the first memory that must be copied, and rings may be running.
  for (Lane& lane : lanes_) {
    if (!lane.relay) continue;
    if (Result<> given = give_bounce_buffer(lane.worker, *lane.relay); !given) {
      FARBLOCK_TRY(backing_->remove_memory(region.slot));
      return given;
    }
  }
  return {};
}

void BlkDevice::expect_ring(std::uint32_t index, const virtio::Ring& ring,
                            std::uint64_t guest_address) {
  const auto last = static_cast<std::uint16_t>(ring.used_index().load() - 1);
  const bool foreign = !own_rings_[index] && ring.used_element(last).written_bytes != 0;
  history_.note_start(index, ring, guest_address, foreign && !(started_ && rules_.claimed));
}

Result<> BlkDevice::start_ring(virtio::RingSetup setup) {
  if (running_.empty() && backing_->abandoned()) {
    suspend();
    FARBLOCK_TRY(backing_->renew());
  }
  note_ring(setup);
  if (!started_) {
    start();
  } else if (asked_at_ != history_.attach_options(asked_for_).started_at) {
    // Its front end sets the rings up one by one, so the claim gave the position of only some.
    const bool stands_by = asked_for_ == Access::kStandBy;
    if (claim_step_ == ClaimStep::kAsking && (history_.has_migrated() || stands_by)) {
      begin_claim(asked_for_);
    } else if (claim_step_ == ClaimStep::kNone && stands_by) {
      drain_for_claim(Access::kStandBy);
      advance_claim();
    }
  }
  const std::uint32_t index = setup.index;
  Lane& lane = lane_of(index);
  if (!lane.relay) FARBLOCK_TRY(open_relay(lane));
  spread_rules();
  FARBLOCK_TRY(on(lane.worker, [&] { return lane.relay->add_ring(std::move(setup)); }));
  running_.push_back(index);
  return {};
}

Result<> BlkDevice::relink_ring(std::uint32_t index, virtio::RingLinks links) {
  Lane& lane = lane_of(index);
  return on(lane.worker, [&] { return lane.relay->relink_ring(index, std::move(links)); });
}

std::uint16_t BlkDevice::halt_ring(std::uint32_t index) {
  Lane& lane = lane_of(index);
  const auto halt = [&] { return on(lane.worker, [&] { return lane.relay->halt_ring(index); }); };
  auto position = halt();
  if (!position) {
    const Watchdog limit = backing_->watchdog();
    for (advance(); !(position = halt()); advance()) await_news();
  }
  std::erase(running_, index);
  history_.note_stop(index, *position);
  return *position;
}

bool BlkDevice::is_running_system() const {
  return in_flight_ && (negotiated(blk::kFeatureFlush) || can_migrate_);
}

initiator::AttachOptions BlkDevice::attach_options_for(Access access) const {
  initiator::AttachOptions options = history_.attach_options(access);
  options.name = initiator_name(backing_->plan().socket, kept_->name_id);
  if (access == Access::kWrite && history_.has_migrated() && is_running_system()) {
    options.migrated = backing_->plan().stop_timeout;
  }
  options.marks_reads = started_ && backing_->plan().options.writable;
  return options;
}

void BlkDevice::start() {
  started_ = true;
  rules_ = {};
  const bool is_successor = !std::exchange(has_run_, true);
  const bool was_reset = std::exchange(was_reset_, false);
  const bool has_claim = kept_->resume.has_claim();
  if (has_claim || is_running_system() ||
      (backing_->owes_flush() && negotiated(blk::kFeatureFlush))) {
    // QEMU starts the rings for a restarted bridge even if its guest is paused, and would then not
    // stop them for a migration.
    begin_claim(is_successor && has_claim && kept_->paused != 0 ? Access::kStandBy
                                                                : Access::kWrite);
    return advance_claim();
  }
  initiator::AttachOptions options = attach_options_for(Access::kRead);
  if (was_reset || options.name != backing_->plan().options.name) {
    backing_->begin_reading(std::move(options));
  }
  history_.note_reading(backing_->reading_since());
}

Result<> BlkDevice::stop(Access afterwards) {
  if (std::exchange(started_, false) && afterwards == Access::kPause) kept_->paused = 1;
  claim_step_ = ClaimStep::kNone;
  asked_for_ = Access::kRead;
  for (Lane& lane : lanes_) close_relay(lane);
  return backing_->release(attach_options_for(afterwards));
}

void BlkDevice::suspend() {
  if (const auto stopped = stop(Access::kPause); !stopped) {
    log(log_sink(), LogLevel::kError, "{}", stopped.error().message);
  }
}

Result<> BlkDevice::finish() {
  while (!running_.empty()) halt_ring(running_.back());
  auto stopped = stop(Access::kRead);
  for (const Lane& lane : lanes_) report(lane);
  return stopped;
}

Result<> BlkDevice::give_bounce_buffer(Worker* worker, Relay& relay) {
  if (!backing_->copies() || on(worker, [&] { return relay.copies(); })) return {};
  const os::NumaScope placement(on(worker, os::pinned_cpu));
  auto buffer = backing_->make_bounce_buffer();
  FARBLOCK_TRY(buffer);
  worker->thread->call([&] { relay.copy_through(std::move(*buffer)); });
  return {};
}

Result<> BlkDevice::open_relay(Lane& lane) {
  const os::NumaScope placement(on(lane.worker, os::pinned_cpu));
  const std::uint32_t depth = std::min(kQueueDepth, backing_->info().max_depth);
  auto queue = backing_->open_queue(depth);
  FARBLOCK_TRY(queue);
  auto relay = std::make_unique<Relay>(*lane.worker, *backing_, std::move(*queue), depth);
  FARBLOCK_TRY(give_bounce_buffer(lane.worker, *relay));
  FARBLOCK_TRY(on(lane.worker, [&] { return relay->join(); }));
  lane.relay = std::move(relay);
  return {};
}

void BlkDevice::close_relay(Lane& lane) {
  if (!lane.relay) return;
  lane.worker->thread->call([&] { lane.relay->leave(); });
  lane.operations += lane.relay->operations();
  lane.counters += lane.relay->counters();
  lane.relay.reset();
}

template <typename Test>
bool BlkDevice::any_relay(const Test& test) {
  return std::any_of(lanes_.begin(), lanes_.end(), [&](const Lane& lane) {
    return lane.relay && on(lane.worker, [&] { return test(*lane.relay); });
  });
}

void BlkDevice::await_news() {
  os::wait_readable(backing_->news().fd(), std::min(kLookForNewsEvery, look_again_after()));
}

void BlkDevice::advance() {
  const bool has_news = os::wait_readable(backing_->news().fd(), {});
  if (has_news) backing_->news().clear();
  if (has_news && started_ && !rules_.claimed) history_.note_reading(backing_->reading_since());
  if (has_news && rules_.awaits_flush &&
      any_relay([](const Relay& relay) { return relay.saw_flush(); })) {
    cache_.note_flush();
    keep();
    spread_rules();
  }
  if (has_news || claim_step_ != ClaimStep::kNone) advance_claim();
}

// A claim renews the session, so no request may be in a queue meanwhile.
void BlkDevice::drain_for_claim(Access access) {
  claim_step_ = ClaimStep::kDraining;
  asked_for_ = access;
  rules_.paused = true;
  spread_rules();
}

void BlkDevice::advance_claim() {
  if (claim_step_ == ClaimStep::kNone) {
    if (rules_.claimed || !any_relay([](const Relay& relay) { return relay.wants_claim(); }))
      return;
    drain_for_claim(Access::kWrite);
  }
  if (claim_step_ == ClaimStep::kDraining) {
    if (any_relay([](const Relay& relay) { return !relay.queue_is_empty(); })) return;
    begin_claim(asked_for_);
  }
  const auto claimed = backing_->claim_outcome();
  if (!claimed) return;
  claim_step_ = ClaimStep::kNone;
  rules_.paused = false;
  if (*claimed) {
    history_.note_claim();
  } else {
    history_.note_reading(backing_->reading_since());
  }
  // After a standby, the first write asks for the rest of the claim.
  rules_.claimed = *claimed && asked_for_ == Access::kWrite;
  rules_.refuse_writes_until = *claimed ? TimePoint() : os::now() + kAskAgainAfter;
  const std::string refusal = *claimed ? "" : claimed->error().message;
  if (std::exchange(claim_refusal_, refusal) != refusal && !refusal.empty() &&
      !backing_->info().read_only && !backing_->ended()) {
    log(log_sink(), LogLevel::kWarning, "{}; writes fail meanwhile", refusal);
  }
  spread_rules();
}

void BlkDevice::begin_claim(Access access) {
  claim_step_ = ClaimStep::kAsking;
  rules_.paused = true;
  if (reads_before_ == backing_->plan().record->reads()) history_.note_no_reads();
  if (access == Access::kWrite) kept_->paused = 0;
  initiator::AttachOptions options = attach_options_for(access);
  asked_for_ = access;
  asked_at_ = options.started_at;
  backing_->begin_claim(kept_->resume, std::move(options));
}

void BlkDevice::spread_rules() {
  rules_.size_bytes = backing_->info().size_bytes;
  rules_.write_through = !negotiated(blk::kFeatureFlush) ||
                         (negotiated(blk::kFeatureCacheSwitch) && cache_.writes_through());
  rules_.awaits_flush = cache_.mode() == WriteCache::Mode::kThroughUntilFlush;
  for (Lane& lane : lanes_) {
    if (lane.relay) lane.worker->thread->call([&] { lane.relay->set_rules(rules_); });
  }
}

bool BlkDevice::take_resize() {
  const std::uint64_t size_bytes = backing_->info().size_bytes;
  if (std::exchange(announced_size_bytes_, size_bytes) == size_bytes) return false;
  log(log_sink(), LogLevel::kInfo, "the volume has grown to {}", format_size(size_bytes));
  spread_rules();
  return true;
}

void BlkDevice::report(const Lane& lane) const {
  os::PollCounts polls = polls_of(lane.worker);
  polls.hits -= lane.polls_before.hits;
  polls.misses -= lane.polls_before.misses;
  fabric::log_report(log_sink(), {lane.worker->number, on(lane.worker, sched_getcpu),
                                  lane.operations, polls, lane.counters});
}

}  // namespace farblock::bridge
