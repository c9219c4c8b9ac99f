// Relays requests and their results. The payload stays where the guest put it, unless the relay
// has a bounce buffer.
#include "bridge/io_forwarder.h"

#include <algorithm>

#include "fabric/core/worker_report.h"
#include "os/error.h"

namespace farblock::bridge {
namespace {

using virtio::blk::Type;

constexpr std::size_t kBatch = 64;
// A guest must not be able to flood the log.
constexpr std::uint64_t kMaxComplaints = 20;
constexpr std::chrono::seconds kComplaintPeriod{10};

// A part's tag is the address of its Slot, which is even, or its place in the bounce buffer.
constexpr std::uint64_t tag_of(BounceBuffer::ProviderAddress place) {
  return static_cast<std::uint64_t>(place) << 1 | 1;
}
constexpr bool names_place(std::uint64_t tag) { return (tag & 1) != 0; }
constexpr BounceBuffer::ProviderAddress place_in(std::uint64_t tag) {
  return static_cast<BounceBuffer::ProviderAddress>(tag >> 1);
}

constexpr bool changes_volume(Type type) {
  return type == Type::kWrite || type == Type::kDiscard || type == Type::kWriteZeroes;
}

}  // namespace

Relay::Relay(Worker& worker, const Backing& backing, Queue queue, std::uint32_t queue_depth)
    : worker_(worker),
      backing_(backing),
      info_(backing.info()),
      serial_(backing.serial()),
      queue_(std::move(queue)),
      queue_depth_(queue_depth),
      news_(backing.news()),
      tally_(backing.plan().record->tally(worker.number)),
      segments_(info_.max_segments) {}

Result<> Relay::join() { return worker_.thread->loop().watch(*this, queue_.fd()); }

void Relay::leave() {
  worker_.thread->loop().unwatch(queue_.fd());
  worker_.thread->loop().forget(*this);
  worker_.operations += operations_;
  worker_.counters += counters();
}

void Relay::set_rules(const Rules& rules) {
  rules_ = rules;
  wants_claim_ = false;
  worker_.thread->loop().wake(*this);
}

std::vector<std::unique_ptr<Relay::ServedRing>>::iterator Relay::find(std::uint32_t index) {
  const auto found = std::find_if(rings_.begin(), rings_.end(),
                                  [&](const auto& served) { return served->index == index; });
  FARBLOCK_ASSERT(found != rings_.end());
  return found;
}

Result<> Relay::add_ring(virtio::RingSetup setup) {
  FARBLOCK_TRY(worker_.thread->loop().watch_edges(*this, setup.links.kick->get()));
  const std::uint32_t index = setup.index;
  std::vector<Slot> slots(setup.ring.size);
  rings_.emplace_back(
      new ServedRing{index, {std::move(setup), *worker_.signaller}, std::move(slots)});
  return {};
}

Result<> Relay::relink_ring(std::uint32_t index, virtio::RingLinks links) {
  os::Loop& loop = worker_.thread->loop();
  virtio::DeviceRing& ring = (*find(index))->ring;
  if (links.kick != ring.links().kick) {
    FARBLOCK_TRY(loop.watch_edges(*this, links.kick->get()));
    loop.unwatch(ring.links().kick->get());
  }
  ring.relink(std::move(links));
  loop.wake(*this);
  return {};
}

std::optional<std::uint16_t> Relay::halt_ring(std::uint32_t index) {
  const auto served = find(index);
  virtio::DeviceRing& ring = (*served)->ring;
  ring.stop_taking();
  halting_ = !sees_damage() && !ring.drained();
  if (halting_) return std::nullopt;
  const std::uint16_t position = ring.close();
  worker_.thread->loop().unwatch(ring.links().kick->get());
  rings_.erase(served);
  next_ring_ = 0;
  return position;
}

bool Relay::look_for_damage() {
  damaged_ = std::ranges::any_of(rings_, [](const auto& served) { return served->ring.damaged(); });
  if (damaged_) news_.signal();
  return damaged_;
}

bool Relay::poll() {
  if (sees_damage()) return false;
  const auto publish = [this] {
    if (sees_damage()) return;  // A read's data or a status may not have reached the guest.
    for (const auto& served : rings_) served->ring.publish();
  };
  const bool completed = take_completions();
  if (completed) publish();
  const bool taken = !rules_.paused && take_requests();
  if (taken) {
    queue_.submit();
    publish();
  }
  if ((completed || taken) && (halting_ || rules_.paused)) news_.signal();
  return completed || taken;
}

bool Relay::arm() {
  if (sees_damage()) return true;
  armed_ = true;
  if (!rules_.paused && current_ == nullptr) {
    for (const auto& served : rings_) {
      if (!served->ring.arm()) return false;
    }
  }
  return queue_.arm();
}

bool Relay::take_completions() {
  // Looking into a queue can cost a system call.
  if (!std::exchange(armed_, false) && parts_in_queue_ == 0) return false;
  std::array<IoCompletion, kBatch> completions;
  const std::size_t count = queue_.poll(completions);
  parts_in_queue_ -= count;
  for (const IoCompletion& completion : std::span(completions).first(count)) {
    std::uint64_t tag = completion.tag;
    if (names_place(tag)) tag = bounce_->end(place_in(tag), completion.status == Errc::kOk);
    Slot& slot = *reinterpret_cast<Slot*>(tag);
    if (completion.status != Errc::kOk && slot.result == Errc::kOk) {
      slot.result = completion.status;
      if (slot.result == Errc::kDataLost ||
          backing_.plan().record->first_failure_of_its_kind(slot.result)) {
        complain(slot, backing_.explain(slot.result));
      }
    }
    end_part(slot);
  }
  return count != 0;
}

bool Relay::take_requests() {
  const std::size_t parts_before = parts_in_queue_;
  bool worked = current_ != nullptr && (advance_current() || parts_in_queue_ != parts_before);
  // In turn, so that a full queue starves no ring.
  for (std::size_t left = rings_.size(); left != 0 && current_ == nullptr; --left) {
    next_ring_ = next_ring_ + 1 < rings_.size() ? next_ring_ + 1 : 0;
    if (take_from(*rings_[next_ring_])) worked = true;
  }
  return worked;
}

bool Relay::take_from(ServedRing& served) {
  std::size_t count = 0;
  for (; count < kBatch && current_ == nullptr; ++count) {
    const auto head = served.ring.take(chain_);
    if (!head) break;
    request_ = virtio::blk::Request::parse(chain_);
    if (sees_damage()) break;  // Its header may be a substitute's zeros.
    Slot& slot = served.slots[*head];
    slot = {.ring = &served,
            .status_byte = chain_.last_writable(),
            .offset_bytes = request_.offset_bytes,
            .size_bytes = request_.size_bytes,
            .started = sampler_.start(),
            .parts = 1,
            .type = request_.type};
    if (const Objection found = objection(); found.why != nullptr) {
      refuse(slot, found.cause, found.why);
    } else if (request_.type == Type::kGetSerial) {
      std::array<char, virtio::blk::kSerialBytes> padded{};
      serial_.copy(padded.data(), padded.size());
      slot.written_bytes = request_.data.write(bytes_of(padded));
      end_part(slot);
    } else {
      if (request_.type == Type::kRead) slot.written_bytes = request_.size_bytes;
      current_ = &slot;
      advance_current();
    }
  }
  if (const char* fault = served.ring.take_fault()) {
    log(backing_.plan().options.log, LogLevel::kError,
        "ring {} is broken, and is not served until the device is reset: {}", served.index, fault);
  }
  return count != 0;
}

Relay::Objection Relay::objection() const {
  if (request_.fault != nullptr) {
    const bool unknown = request_.verdict == virtio::blk::Status::kUnsupported;
    return {unknown ? Errc::kUnsupported : Errc::kInvalidArgument, request_.fault};
  }
  if (((request_.offset_bytes | request_.size_bytes) & (info_.block_size_bytes - 1)) != 0) {
    return {Errc::kInvalidArgument, "it is not made of whole blocks"};
  }
  if (!within(request_.offset_bytes, request_.size_bytes, rules_.size_bytes)) {
    return {Errc::kOutOfRange, "it lies past the end of the disk"};
  }
  if (info_.read_only && changes_volume(request_.type)) {
    return {Errc::kReadOnly, "the volume is read-only"};
  }
  return {};
}

// False if the request has to wait: for room in the queue, or for the claim.
bool Relay::advance_current() {
  Slot& slot = *current_;
  if (!rules_.claimed && changes_volume(slot.type)) {
    if (os::now() >= rules_.refuse_writes_until) {
      if (!std::exchange(wants_claim_, true)) news_.signal();
      return false;
    }
    current_ = nullptr;
    slot.result = Errc::kBusy;  // The claim's failure has been logged.
    end_part(slot);
    return true;
  }
  Errc started = Errc::kOk;
  do {
    started = start_part();
    if (started == Errc::kQueueFull) return false;
    if (started != Errc::kOk) break;
    ++slot.parts;
    ++parts_in_queue_;
  } while (!request_.data.empty());
  current_ = nullptr;
  if (started == Errc::kOk) {
    end_part(slot);
  } else {
    refuse(
        slot, started,
        started == Errc::kInvalidArgument ? "a block lies in too many pieces" : describe(started));
  }
  return true;
}

Errc Relay::start_part() {
  const auto tag = reinterpret_cast<std::uint64_t>(current_);
  switch (request_.type) {
    case Type::kFlush:
      if (rules_.awaits_flush && !std::exchange(saw_flush_, true)) news_.signal();
      return queue_.flush(tag);
    case Type::kDiscard: return queue_.discard(request_.offset_bytes, request_.size_bytes, tag);
    case Type::kWriteZeroes:
      return queue_.write_zeroes(
          request_.offset_bytes, request_.size_bytes, tag,
          {.force_unit_access = rules_.write_through, .unmap = request_.unmap});
    default:
      return bounce_ && !request_.data.empty() ? start_copied_transfer(tag) : start_transfer(tag);
  }
}

// Starts as many whole blocks as one request of the queue can hold.
Errc Relay::start_transfer(std::uint64_t tag) {
  virtio::Extents rest;
  std::size_t count = 0;
  const auto gather = [&](std::uint64_t limit_bytes) {
    rest = request_.data;
    std::uint64_t size_bytes = 0;
    for (count = 0; count < segments_.size() && size_bytes < limit_bytes && !rest.empty();) {
      const virtio::Extent piece = rest.take_piece(limit_bytes - size_bytes);
      const Buffer& buffer = backing_.buffer(piece.slot);
      segments_[count++] = buffer.segment(piece.data - buffer.data(), piece.size_bytes);
      size_bytes += piece.size_bytes;
    }
    return size_bytes;
  };
  std::uint64_t size_bytes = gather(info_.max_request_bytes);
  if (!rest.empty()) {
    size_bytes = gather(round_down(size_bytes, info_.block_size_bytes));
    if (size_bytes == 0) return Errc::kInvalidArgument;
  }
  const auto segments = std::span<const Segment>(segments_).first(count);
  const Errc started = request_.type == Type::kRead
                           ? queue_.read(request_.offset_bytes, segments, tag)
                           : queue_.write(request_.offset_bytes, segments, tag,
                                          {.force_unit_access = rules_.write_through});
  if (started == Errc::kOk) {
    request_.data = rest;
    request_.offset_bytes += size_bytes;
  }
  return started;
}

[[gnu::noinline]] Errc Relay::start_copied_transfer(std::uint64_t tag) {
  if (parts_in_queue_ >= queue_depth_) return Errc::kQueueFull;  // Before any copy is made in vain.
  const auto size_bytes = static_cast<std::uint32_t>(
      round_down(std::min<std::uint64_t>({request_.data.size_bytes(), info_.max_request_bytes,
                                          BounceBuffer::kMaxPlaceBytes}),
                 info_.block_size_bytes));
  if (size_bytes == 0) return Errc::kInvalidArgument;
  const bool is_read = request_.type == Type::kRead;
  virtio::Extents rest = request_.data;
  const auto place = bounce_->begin(rest, size_bytes, is_read, tag);
  // After damage the copy may hold a substitute's zeros, and the request waits for ever.
  if (!place || sees_damage()) return Errc::kQueueFull;
  const Segment segment = bounce_->segment(*place);
  const Errc started = is_read ? queue_.read(request_.offset_bytes, segment, tag_of(*place))
                               : queue_.write(request_.offset_bytes, segment, tag_of(*place),
                                              {.force_unit_access = rules_.write_through});
  if (started == Errc::kOk) {
    request_.data = rest;
    request_.offset_bytes += size_bytes;
  } else {
    bounce_->end(*place, false);
  }
  return started;
}

void Relay::refuse(Slot& slot, Errc cause, std::string_view why) {
  slot.result = cause;
  complain(slot, why);
  end_part(slot);
}

void Relay::end_part(Slot& slot) {
  if (--slot.parts != 0) return;
  count(slot);
  std::uint32_t written_bytes = 0;
  if (slot.status_byte != nullptr) {
    *slot.status_byte = static_cast<std::byte>(virtio::blk::to_status(slot.result));
    written_bytes = 1 + (slot.result == Errc::kOk ? slot.written_bytes : 0);
  }
  slot.ring->ring.complete(&slot - slot.ring->slots.data(), written_bytes);
}

void Relay::count(const Slot& slot) {
  ++operations_;
  block::LatencySampler::finish(slot.started, tally_);
  if (slot.result != Errc::kOk) return tally_.failed(slot.result);
  switch (slot.type) {
    case Type::kRead: return tally_.succeeded(block::Op::kRead, slot.size_bytes);
    case Type::kWrite: return tally_.succeeded(block::Op::kWrite, slot.size_bytes);
    case Type::kFlush: return tally_.succeeded(block::Op::kFlush, 0);
    case Type::kDiscard: return tally_.succeeded(block::Op::kDiscard, slot.size_bytes);
    case Type::kWriteZeroes: return tally_.succeeded(block::Op::kWriteZeroes, slot.size_bytes);
    case Type::kGetSerial: return;
  }
}

void Relay::complain(const Slot& slot, std::string_view why) {
  if (why.empty()) return;
  const LogCallback& sink = backing_.plan().options.log;
  if (const TimePoint now = os::coarse_now(); now - complaints_since_ > kComplaintPeriod) {
    complaints_since_ = now;
    complaints_ = 0;
  }
  if (++complaints_ > kMaxComplaints) return;
  log(sink, LogLevel::kWarning, "a {} at offset {} on ring {} failed: {}{}", name_of(slot.type),
      slot.offset_bytes, slot.ring->index, why,
      complaints_ == kMaxComplaints ? "; more failures are not logged for some seconds" : "");
}

}  // namespace farblock::bridge
