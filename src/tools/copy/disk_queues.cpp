#include "tools/copy/disk_queues.h"

#include <poll.h>

#include <algorithm>
#include <array>
#include <bit>

#include "os/bytes.h"
#include "os/thread/thread.h"

namespace farblock::tools {
namespace {

using block::Op;

constexpr std::uint32_t kLaneDepth = 128;
constexpr std::size_t kMaxLanes = 16;

/// Below this round trip, the base slots and one connection carry over 1 GiB/s.
constexpr Duration kDistantRoundTrip = std::chrono::milliseconds(1);
/// One connection for each such part of the round trip carries about 2 GiB/s in all.
constexpr Duration kRoundTripPerLane = std::chrono::milliseconds(2);

/// On `tcp`, a write of up to this size brings its data along. The target fetches the data of a
/// larger one, which takes a second round trip and holds its staging memory meanwhile. Reads are as
/// small, so that a connection whose TCP window is still opening holds up little.
constexpr std::uint64_t kDistantRequestBytes = 64 * kKiB;

constexpr std::uint64_t kMaxZeroingMib = kBaseSlots * DiskQueues::kMaxZeroingRequestBytes / kMiB;

/// What a request's completion tells about it.
struct RequestTag {
  std::uint32_t slot;
  std::uint16_t zeroing_mib;
  Op op;
  std::uint8_t unused = 0;
};

}  // namespace

Result<> check_block_size(const std::string& address, const DiskInfo& info) {
  if (kChunkUnitBytes % info.block_size_bytes == 0) return {};
  return fail(Errc::kUnsupported, "{} has blocks of {} bytes; only powers of two up to {} work",
              address, info.block_size_bytes, kChunkUnitBytes);
}

Result<> DiskQueues::connect(const ChunkMemory& memory) {
  FARBLOCK_TRY(assign(buffer_, disk_.register_memory(memory.mapping.bytes(), memory.fd.get())));
  own_slot_ = memory.slots();
  background_slot_ = own_slot_ + 1;
  slots_.resize(background_slot_ + 1);
  const TimePoint start = os::now();
  auto queue = disk_.open_queue(std::min(kLaneDepth, info_.max_depth));
  FARBLOCK_TRY(queue);
  // Connecting and greeting take a round trip each, but through a local tunnel only the greeting.
  const Duration connecting = os::now() - start;
  const Duration round_trip = connecting / 2;
  lanes_.push_back({std::move(*queue)});
  if (info_.transport == "tcp" && round_trip >= kDistantRoundTrip) {
    window_.emplace(connecting, memory.slots());
    open_more_queues(round_trip);
  }
  return {};
}

// The copy starts on the first queue meanwhile, and goes on without any that cannot be opened.
void DiskQueues::open_more_queues(Duration round_trip) {
  const std::size_t lanes = std::min<std::size_t>(
      {static_cast<std::size_t>(1 + round_trip / kRoundTripPerLane), kMaxLanes, info_.max_queues});
  for (std::size_t lane = 1; lane < lanes; ++lane) {
    auto opener = os::start_thread("copy-connect", [this] {
      auto queue = disk_.open_queue(std::min(kLaneDepth, info_.max_depth));
      const std::lock_guard lock(new_queues_mutex_);
      if (queue) new_queues_.push_back(std::move(*queue));
    });
    if (opener) openers_.push_back(std::move(*opener));
  }
}

void DiskQueues::adopt_new_queues() {
  const std::lock_guard lock(new_queues_mutex_);
  for (Queue& queue : new_queues_) lanes_.push_back({std::move(queue)});
  new_queues_.clear();
}

// A read of nothing, ahead of all other requests, takes just a round trip.
void DiskQueues::start_probe() {
  probe_time_ = os::now();
  if (post(Op::kRead, {0, 0, buffer_.data()}, background_slot_) == Errc::kOk) submit();
}

void DiskQueues::begin(const Chunk& chunk) {
  if (!window_) return;
  if (!probe_time_) start_probe();
  adopt_new_queues();
  slots_[chunk.slot].made_request = false;
  window_->on_started(chunk.slot, os::now());
}

Result<bool> DiskQueues::finish(const Chunk& chunk, int wake_fd) {
  auto finished = wait_for(chunk.slot, wake_fd);
  if (window_ && finished.value_or(false)) {
    window_->on_finished(chunk.slot, os::now(), slots_[chunk.slot].made_request);
  }
  return finished;
}

Result<bool> DiskQueues::start_flush() {
  if (slots_[background_slot_].pending != 0) return false;
  FARBLOCK_TRY(start(Op::kFlush, {}, background_slot_));
  return true;
}

Result<> DiskQueues::perform(Op op, const Run& run) {
  FARBLOCK_TRY(start(op, run, own_slot_));
  FARBLOCK_TRY(wait_for(own_slot_, -1));
  return {};
}

std::uint64_t DiskQueues::max_request_bytes(Op op) const {
  if (!block::moves_data(op)) return kMaxZeroingRequestBytes;
  if (window_ && info_.max_request_bytes >= kDistantRequestBytes) return kDistantRequestBytes;
  return round_down(info_.max_request_bytes, info_.block_size_bytes);
}

Result<> DiskQueues::start(Op op, Run run, std::size_t slot) {
  const std::uint64_t max_bytes = max_request_bytes(op);
  do {
    const Run part{run.offset_bytes, std::min(run.size_bytes, max_bytes), run.data};
    Errc status = Errc::kOk;
    while ((status = post(op, part, slot)) == Errc::kQueueFull) FARBLOCK_TRY(advance(-1));
    if (status != Errc::kOk) return failure(op, status);
    run.offset_bytes += part.size_bytes;
    run.size_bytes -= part.size_bytes;
    if (run.data != nullptr) run.data += part.size_bytes;
  } while (run.size_bytes > 0);
  return {};
}

Errc DiskQueues::post(Op op, const Run& run, std::size_t slot) {
  const auto zeroing_mib =
      static_cast<std::uint16_t>(op == Op::kWriteZeroes ? run.size_bytes / kMiB : 0);
  if (zeroing_mib_ + zeroing_mib > kMaxZeroingMib) return Errc::kQueueFull;
  const auto tag =
      std::bit_cast<std::uint64_t>(RequestTag{static_cast<std::uint32_t>(slot), zeroing_mib, op});
  Lane& lane = *std::ranges::min_element(lanes_, {}, &Lane::pending);
  Errc status = Errc::kOk;
  if (op == Op::kFlush) {
    status = lane.queue.flush(tag);
  } else if (op == Op::kWriteZeroes) {
    status = lane.queue.write_zeroes(run.offset_bytes, run.size_bytes, tag, {.unmap = true});
  } else {
    const Segment segment = buffer_.segment(run.data - buffer_.data(), run.size_bytes);
    status = op == Op::kWrite ? lane.queue.write(run.offset_bytes, segment, tag)
                              : lane.queue.read(run.offset_bytes, segment, tag);
  }
  if (status != Errc::kOk) return status;
  ++lane.pending;
  lane.armed = false;
  lane.needs_submit = true;
  ++slots_[slot].pending;
  slots_[slot].made_request = true;
  zeroing_mib_ += zeroing_mib;
  return Errc::kOk;
}

void DiskQueues::submit() {
  for (Lane& lane : lanes_) {
    if (std::exchange(lane.needs_submit, false)) lane.queue.submit();
  }
}

Result<bool> DiskQueues::wait_for(std::size_t slot, int wake_fd) {
  submit();
  while (slots_[slot].pending != 0) {
    const auto woken = advance(wake_fd);
    FARBLOCK_TRY(woken);
    if (*woken) return false;
  }
  return true;
}

// Polls the queues that have work, or else sleeps until one has. Returns whether `wake_fd` is
// readable. It never spins: the requests in flight outlast a wake-up, and a copy has the processor
// to share with its other thread.
Result<bool> DiskQueues::advance(int wake_fd) {
  constexpr int kMaxSleepMs = 1000;
  std::array<pollfd, 1 + kMaxLanes> watched{pollfd{wake_fd, POLLIN, 0}};
  bool idle = true;
  for (std::size_t i = 0; i < lanes_.size(); ++i) {
    Lane& lane = lanes_[i];
    if (lane.pending != 0 && !lane.armed) {
      const auto count = take_completions(lane);
      FARBLOCK_TRY(count);
      lane.armed = *count == 0 && lane.queue.arm();
      idle = idle && lane.armed;
    }
    watched[1 + i] = {lane.armed ? lane.queue.fd() : -1, POLLIN, 0};
  }
  const int ready = poll(watched.data(), 1 + lanes_.size(), idle ? kMaxSleepMs : 0);
  for (std::size_t i = 0; i < lanes_.size(); ++i) {
    if (watched[1 + i].revents != 0 || (idle && ready <= 0)) lanes_[i].armed = false;
  }
  return watched[0].revents != 0;
}

Result<std::size_t> DiskQueues::take_completions(Lane& lane) {
  std::array<IoCompletion, kLaneDepth> completions;
  const std::size_t count = lane.queue.poll(completions);
  Result<std::size_t> outcome = count;
  for (const auto& [packed, status] : std::span(completions).first(count)) {
    const auto tag = std::bit_cast<RequestTag>(packed);
    --lane.pending;
    --slots_[tag.slot].pending;
    zeroing_mib_ -= tag.zeroing_mib;
    if (tag.slot == background_slot_ && tag.op == Op::kRead && window_ && probe_time_) {
      window_->bound_round_trip(os::now() - *probe_time_);
    } else if (status != Errc::kOk && outcome) {
      outcome = failure(tag.op, status);
    }
  }
  return outcome;
}

Failure DiskQueues::failure(Op op, Errc status) const {
  if (op == Op::kRead && status == Errc::kNoSpace) {
    return fail(status,
                "cannot read {}: its target has run out of space for the snapshot; free some "
                "there, or copy again while less is written",
                address_);
  }
  if (const auto ended = disk_.failure(); ended && op == Op::kRead) return fail(*ended);
  constexpr std::array kWords{"read", "write", "flush", "discard", "write zeros to"};
  return fail(status == Errc::kUnsupported ? status : Errc::kIo, "cannot {} {}: {}{}",
              kWords[index_of(op)], address_, describe(status),
              status == Errc::kIo ? " (the server's log has the cause)" : "");
}

}  // namespace farblock::tools
