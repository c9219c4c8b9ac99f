#include "bridge/vhost/blk_device.h"

#include <sched.h>

#include <algorithm>

#include "bridge/names.h"
#include "fabric/core/worker_report.h"
#include "os/error.h"
#include "os/text/units.h"

namespace farblock::bridge::vhost {
namespace {

namespace blk = virtio::blk;

// With its header and status, such a request fills the smallest ring that front ends use.
constexpr std::uint32_t kMaxSegments = 126;
constexpr std::uint32_t kQueueDepth = 256;
constexpr std::uint32_t kPreferredIoBytes = 4096;
constexpr Duration kAdvanceInterval = std::chrono::milliseconds(500);
constexpr std::size_t kWritebackOffset = offsetof(blk::Config, writeback);

}  // namespace

BlkDevice::BlkDevice(std::unique_ptr<DiskAttachment> attachment,
                     const std::vector<Worker*>& workers)
    : attachment_(std::move(attachment)),
      usable_workers_(std::clamp<std::size_t>(attachment_->info().max_queues, 1, workers.size())),
      forwarders_(*attachment_),
      claim_(*attachment_, forwarders_,
             {.make_request = [this](Access access) { return make_claim_request(access); },
              .on_answer = [this](bool granted) { update_history(granted); }}),
      announced_size_bytes_(attachment_->info().size_bytes),
      told_size_bytes_(announced_size_bytes_),
      reads_before_(attachment_->tracker().reads()) {
  state_->name_id = name_id(attachment_->config().socket);
  history_.store_in(state_->history, true);
  for (Worker* worker : workers) bindings_.push_back({worker, nullptr, worker->poll_counts()});
}

std::uint64_t BlkDevice::offered_features() const {
  constexpr std::uint64_t kAlways = blk::kFeatureSegMax | blk::kFeatureBlockSize |
                                    blk::kFeatureTopology | blk::kFeatureQueues |
                                    blk::kFeatureFlush | blk::kFeatureCacheSwitch;
  return kAlways |
         (attachment_->info().read_only ? blk::kFeatureReadOnly
                                        : blk::kFeatureDiscard | blk::kFeatureWriteZeroes);
}

void BlkDevice::set_features(std::uint64_t features) {
  features_ = features;
  publish_policy();
}

void BlkDevice::set_protocol_features(std::uint64_t features) {
  can_migrate_ = (features & virtio::vhost::kProtocolSharedLog) != 0;
}

std::vector<std::byte> BlkDevice::config() {
  const DiskInfo info = attachment_->info();
  publish_policy();  // After reading the size, so that the workers allow all that the guest sees.
  config_was_read_ = true;
  told_size_bytes_ = info.size_bytes;
  persist();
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
  persist();
  publish_policy();
  return {};
}

// A front end shows a reset of the device by dropping its region, or by giving a new one.
void BlkDevice::set_in_flight(std::shared_ptr<virtio::InFlightRegion> region) {
  static_assert(sizeof(PersistentState) <= virtio::InFlightRegion::kDeviceStateBytes);
  FARBLOCK_ASSERT(!started_);
  const PersistentState previous = *state_;
  own_state_ = {};
  in_flight_ = std::move(region);
  state_ = in_flight_ ? reinterpret_cast<PersistentState*>(in_flight_->device_state().data())
                      : &own_state_;
  const bool fresh = state_->identity == 0;
  history_.store_in(state_->history, fresh);
  if (fresh) {
    // The guest starts anew, but must still learn whether its earlier writes were lost.
    state_->resume = previous.resume;
    state_->resume.forget_claim();
    state_->name_id = previous.name_id;
    state_->identity = attachment_->identity();
    own_rings_.reset();
    was_reset_ = has_run_;
    reads_before_ = attachment_->tracker().reads();
  } else if (!has_run_) {
    reads_before_.reset();
  }
  if (state_->name_id == 0) state_->name_id = former_name_id(attachment_->config().socket);
  if (state_->identity != attachment_->identity()) attachment_->fail_identity_mismatch();
  const WriteCache::Mode cache = state_->cache;
  if (cache != WriteCache::Mode::kUnset) own_rings_.set();
  cache_.inherit(cache);
  // A front end that reconnects does not read the configuration again, unless it is told to.
  if (const std::uint64_t told = state_->told_size_bytes; told != 0 && !config_was_read_) {
    announced_size_bytes_ = told_size_bytes_ = told;
  }
  persist();
}

void BlkDevice::persist() const {
  state_->told_size_bytes = told_size_bytes_;
  state_->cache = cache_.mode();
}

Result<> BlkDevice::add_memory(const virtio::GuestRegion& region, int fd,
                               std::uint64_t fd_offset_bytes) {
  FARBLOCK_TRY(attachment_->add_memory(region.slot, region.bytes, fd, fd_offset_bytes));
  // This may be the first memory that must be copied, and rings may be running.
  Result<> given = forwarders_.give_bounce_buffers();
  if (!given) FARBLOCK_TRY(attachment_->remove_memory(region.slot));
  return given;
}

void BlkDevice::expect_ring(std::uint32_t index, const virtio::Ring& ring,
                            std::uint64_t guest_address) {
  const auto last = static_cast<std::uint16_t>(ring.used_index().load() - 1);
  const bool foreign = !own_rings_[index] && ring.used_element(last).written_bytes != 0;
  history_.note_start(index, ring, guest_address, foreign && !claim_.held());
}

Result<> BlkDevice::start_ring(virtio::RingSetup setup) {
  if (running_.empty() && attachment_->abandoned()) {
    suspend();
    FARBLOCK_TRY(attachment_->reconnect());
  }
  const std::uint32_t index = setup.index;
  const bool foreign = !own_rings_[index] && setup.ring.has_been_used();
  own_rings_.set(index);
  cache_.note_ring_start(foreign || !config_was_read_);
  persist();
  if (!started_) {
    start();
  } else {
    // The front end sets its rings up one by one, so the claim may have covered only some of them.
    claim_.revise(history_.attach_options(Access::kWrite).started_at, history_.has_migrated());
  }
  WorkerBinding& binding = binding_of(index);
  if (!binding.poller) FARBLOCK_TRY(open_poller(binding));
  FARBLOCK_TRY(forwarders_.give_bounce_buffers());
  publish_policy();
  FARBLOCK_TRY(binding.worker->call([&] { return binding.poller->add_ring(std::move(setup)); }));
  running_.push_back(index);
  return {};
}

Result<> BlkDevice::update_ring(std::uint32_t index, virtio::RingResources resources) {
  const WorkerBinding& bound = binding_of(index);
  return bound.worker->call([&] { return bound.poller->update_ring(index, std::move(resources)); });
}

std::uint16_t BlkDevice::halt_ring(std::uint32_t index) {
  const WorkerBinding& binding = binding_of(index);
  const auto halt = [&] { return binding.poller->halt_ring(index); };
  auto position = binding.worker->call(halt);
  if (!position) {
    attachment_->with_watchdog([&] {
      for (advance(); !(position = binding.worker->call(halt)); advance()) {
        os::wait_readable(attachment_->event_fd().fd(), next_timeout());
      }
    });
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
  options.name = initiator_name(attachment_->config().socket, state_->name_id);
  if (access == Access::kWrite && history_.has_migrated() && is_running_system()) {
    options.migrated = attachment_->config().stop_timeout;
  }
  options.marks_reads = started_ && attachment_->config().options.writable;
  return options;
}

ClaimController::Request BlkDevice::make_claim_request(Access access) {
  if (reads_before_ == attachment_->tracker().reads()) history_.note_no_reads();
  if (access == Access::kWrite) state_->paused = 0;
  return {&state_->resume, attach_options_for(access)};
}

void BlkDevice::update_history(bool has_claim) {
  if (has_claim) return history_.note_claim();
  history_.note_reading(attachment_->session().status().reading_since);
}

void BlkDevice::start() {
  started_ = true;
  const bool is_successor = !std::exchange(has_run_, true);
  const bool was_reset = std::exchange(was_reset_, false);
  const bool has_claim = state_->resume.has_claim();
  if (has_claim || is_running_system() || (claim_.owes_flush() && negotiated(blk::kFeatureFlush))) {
    // QEMU starts the rings for a restarted bridge even if its guest is paused, and would then not
    // stop them for a migration.
    const bool stands_by = is_successor && has_claim && state_->paused != 0;
    claim_.begin(stands_by ? Access::kStandBy : Access::kWrite);
    return claim_.advance();
  }
  initiator::AttachOptions options = attach_options_for(Access::kRead);
  if (was_reset || options.name != attachment_->config().options.name) {
    attachment_->session().begin_reading(std::move(options));
  }
  update_history(false);
}

Result<> BlkDevice::stop(Access afterwards) {
  if (std::exchange(started_, false) && afterwards == Access::kPause) state_->paused = 1;
  forwarders_.clear();
  for (WorkerBinding& each : bindings_) {
    if (!each.poller) continue;
    each.worker->thread->call([&] { each.poller->leave(each.operations, each.counters); });
    each.poller.reset();
  }
  return claim_.release(attach_options_for(afterwards));
}

void BlkDevice::suspend() {
  if (const auto stopped = stop(Access::kPause); !stopped) {
    log(attachment_->log_sink(), LogLevel::kError, "{}", stopped.error().message);
  }
}

Result<> BlkDevice::finish() {
  while (!running_.empty()) halt_ring(running_.back());
  auto stopped = stop(Access::kRead);
  for (const WorkerBinding& each : bindings_) {
    os::PollCounts polls = each.worker->poll_counts();
    polls.hits -= each.polls_before.hits;
    polls.misses -= each.polls_before.misses;
    fabric::log_report(attachment_->log_sink(),
                       {each.worker->number, each.worker->call(sched_getcpu), each.operations,
                        polls, each.counters});
  }
  return stopped;
}

Result<> BlkDevice::open_poller(WorkerBinding& binding) {
  const os::NumaScope placement(binding.worker->call(os::pinned_cpu));
  const std::uint32_t depth = std::min(kQueueDepth, attachment_->info().max_depth);
  auto queue = attachment_->open_queue(depth);
  FARBLOCK_TRY(queue);
  auto poller =
      std::make_unique<RingPoller>(*binding.worker, *attachment_, std::move(*queue), depth);
  FARBLOCK_TRY(binding.worker->call([&] { return poller->join(); }));
  forwarders_.add(poller->forwarder());
  binding.poller = std::move(poller);
  return {};
}

Duration BlkDevice::next_timeout() const {
  return std::min(kAdvanceInterval, claim_.next_timeout());
}

void BlkDevice::advance() {
  const bool has_event = os::wait_readable(attachment_->event_fd().fd(), {});
  if (has_event) attachment_->event_fd().clear();
  if (has_event && started_ && !claim_.held()) update_history(false);
  if (has_event && forwarders_.policy().report_flush && forwarders_.any(&IoForwarder::saw_flush)) {
    cache_.note_flush();
    persist();
    publish_policy();
  }
  if (has_event || claim_.pending()) claim_.advance();
}

void BlkDevice::publish_policy() {
  IoPolicy& policy = forwarders_.policy();
  policy.write_through = !negotiated(blk::kFeatureFlush) ||
                         (negotiated(blk::kFeatureCacheSwitch) && cache_.writes_through());
  policy.report_flush = cache_.mode() == WriteCache::Mode::kThroughUntilFlush;
  forwarders_.publish_policy();
}

bool BlkDevice::take_resize() {
  const std::uint64_t size_bytes = attachment_->info().size_bytes;
  if (std::exchange(announced_size_bytes_, size_bytes) == size_bytes) return false;
  log(attachment_->log_sink(), LogLevel::kInfo, "the volume has grown to {}",
      format_size(size_bytes));
  publish_policy();
  return true;
}

}  // namespace farblock::bridge::vhost
