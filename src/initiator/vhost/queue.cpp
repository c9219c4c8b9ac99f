// Turns requests into descriptor chains, and a device's answers into completions.
#include "initiator/vhost/queue.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "os/error.h"

namespace farblock::initiator {

namespace blk = virtio::blk;
using virtio::Descriptor;
using virtio::Ring;

namespace {

// No chain may be longer than its ring, an indirect one included.
constexpr std::uint32_t kMinRingSize = VhostFrame::kMaxSegments + 2;
constexpr auto kUnanswered = static_cast<blk::Status>(0xff);

constexpr blk::Type virtio_type(block::Op kind) {
  switch (kind) {
    case block::Op::kRead: return blk::Type::kRead;
    case block::Op::kWrite: return blk::Type::kWrite;
    case block::Op::kFlush: return blk::Type::kFlush;
    case block::Op::kDiscard: return blk::Type::kDiscard;
    case block::Op::kWriteZeroes: break;
  }
  return blk::Type::kWriteZeroes;
}

}  // namespace

Result<std::unique_ptr<VhostQueue>> VhostQueue::open(std::shared_ptr<VhostLink> link,
                                                     std::uint32_t depth,
                                                     std::uint32_t block_size_bytes) {
  const std::uint32_t size = std::bit_ceil(std::max(depth, kMinRingSize));
  const std::size_t table = round_up(depth * sizeof(VhostFrame), kFalseSharingBytes);
  const std::size_t available = table + Ring::table_bytes(size);
  const std::size_t used = available + round_up(Ring::available_bytes(size), kFalseSharingBytes);
  auto kick = os::EventFd::create();
  FARBLOCK_TRY(kick);
  auto call = os::EventFd::create();
  FARBLOCK_TRY(call);
  const std::size_t size_bytes = round_up(used + Ring::used_bytes(size), os::page_bytes());
  const auto fd = os::create_sealed_memory("farblock-vhost-ring", size_bytes);
  FARBLOCK_TRY(fd);
  auto memory = os::Mapping::of_file(fd->get(), 0, size_bytes, os::Protection::kReadWrite);
  FARBLOCK_TRY(memory);

  std::byte* const start = memory->data();
  const std::shared_ptr<VhostRing> shared(
      new VhostRing{.memory = std::move(*memory),
                    .frames = {reinterpret_cast<VhostFrame*>(start), depth},
                    .ring = {start + table, start + available, start + used, size},
                    .kick = std::move(*kick),
                    .call = std::move(*call)});
  FARBLOCK_TRY(link->start_ring(shared, fd->get()));
  return std::unique_ptr<VhostQueue>(new VhostQueue(std::move(link), shared, block_size_bytes));
}

VhostQueue::VhostQueue(std::shared_ptr<VhostLink> link, std::shared_ptr<VhostRing> shared,
                       std::uint32_t block_size_bytes)
    : QueueBackend(shared->frames.size(), VhostFrame::kMaxSegments),
      link_(std::move(link)),
      shared_(std::move(shared)),
      ring_(shared_->ring, link_->has(virtio::kFeatureEventIndex)),
      block_size_bytes_(block_size_bytes),
      slots_(shared_->frames.size()),
      pieces_(new Piece[slots_.size() * VhostFrame::kMaxSegments]),
      free_(slots_.size()),
      finished_(slots_.size()) {
  for (std::size_t id = slots_.size(); id > 0; --id) free_.push_back(id - 1);
}

VhostQueue::~VhostQueue() {
  for (std::size_t id = 0; id < slots_.size(); ++id) {
    if (slots_[id].state == State::kWaiting) finish(id, Errc::kCancelled);
  }
  while (free_.size() < slots_.size()) {
    const Errc status = wait_for_one().status;
    // A result that is dropped has told nobody, so the next flush must fail in its place.
    if (slots_[free_.back()].type == blk::Type::kFlush &&
        (status == Errc::kDataLost || status == Errc::kIo)) {
      link_->flush_tracker().note_loss();
    }
  }
  link_->retire(*shared_);
}

std::span<VhostQueue::Piece> VhostQueue::pieces_of(std::uint16_t id) const {
  return {&pieces_[std::size_t{id} * VhostFrame::kMaxSegments], slots_[id].piece_count};
}

std::uint64_t VhostQueue::address_of(const void* in_frame) const {
  return shared_->started.memory_address +
         (static_cast<const std::byte*>(in_frame) - shared_->memory.data());
}

// What is known without asking. The device itself would say no more than "I/O error".
[[gnu::always_inline]] inline Errc VhostQueue::verdict(const IoRequest& request) const {
  if (const Errc failure = link_->failure(); failure != Errc::kOk) return failure;
  if (!within(request.offset_bytes, request.size_bytes, link_->size_bytes())) {
    return Errc::kOutOfRange;
  }
  if ((request.kind == block::Op::kDiscard && !link_->has(blk::kFeatureDiscard)) ||
      (request.kind == block::Op::kWriteZeroes && !link_->has(blk::kFeatureWriteZeroes))) {
    return Errc::kUnsupported;
  }
  return Errc::kOk;
}

Errc VhostQueue::start(const IoRequest& request) {
  if (free_.empty()) return Errc::kQueueFull;
  if (link_->news() != news_) catch_up();
  const std::uint16_t id = free_.back();
  free_.pop_back();
  Slot& slot = slots_[id];
  slot = {.tag = request.tag,
          .offset_bytes = request.offset_bytes,
          .left_bytes = request.size_bytes,
          .type = virtio_type(request.kind),
          .unmap = request.kind == block::Op::kWriteZeroes && request.options.unmap,
          .forced = request.options.force_unit_access};
  buffers[id].set(request.segments);
  Piece* const pieces = pieces_of(id).data();
  for (const Segment& segment : request.segments) {
    if (segment.size_bytes == 0) continue;
    pieces[slot.piece_count++] = {&static_cast<const VhostMemory&>(*segment.memory),
                                  segment.offset_bytes, segment.size_bytes};
  }
  if (const Errc status = verdict(request); status != Errc::kOk) {
    finish(id, status);
  } else if (request.kind == block::Op::kFlush) {
    begin_flush(id);
  } else if (request.size_bytes == 0) {
    finish(id, Errc::kOk);
  } else {
    send(id);
  }
  return Errc::kOk;
}

void VhostQueue::begin_flush(std::uint16_t id) {
  // A device that takes no flush has no cache.
  if (!link_->has(blk::kFeatureFlush)) return finish(id, Errc::kOk);
  Slot& slot = slots_[id];
  slot.type = blk::Type::kFlush;
  slot.piece_count = 0;
  slot.ticket = link_->flush_tracker().begin_flush();
  send(id);
}

std::uint64_t VhostQueue::step_bytes(const Slot& slot) const {
  if (slot.piece_count != 0) return slot.left_bytes;
  const blk::Config& config = link_->config();
  const std::uint32_t most_sectors = slot.type == blk::Type::kDiscard
                                         ? config.max_discard_sectors
                                         : config.max_write_zeroes_sectors;
  const std::uint64_t most_bytes =
      round_down(std::uint64_t{most_sectors == 0 ? UINT32_MAX : most_sectors} * blk::kSectorBytes,
                 block_size_bytes_);
  return std::min(slot.left_bytes, std::max<std::uint64_t>(most_bytes, block_size_bytes_));
}

[[gnu::flatten]] void VhostQueue::send(std::uint16_t id) {
  Slot& slot = slots_[id];
  slot.state = may_send_ ? State::kAtDevice : State::kWaiting;
  if (!may_send_) return;
  describe_chain(id, slot.type, describe_data(id));
  ring_.offer(id);
}

// How many descriptors lie between the header and the status.
std::uint16_t VhostQueue::describe_data(std::uint16_t id) {
  const Slot& slot = slots_[id];
  VhostFrame& frame = shared_->frames[id];
  if (slot.type == blk::Type::kGetSerial) {
    frame.table[1] = {address_of(frame.serial.data()), blk::kSerialBytes,
                      Descriptor::kNext | Descriptor::kDeviceWrites, 2};
    return 1;
  }
  if (slot.type == blk::Type::kDiscard || slot.type == blk::Type::kWriteZeroes) {
    frame.range = {slot.offset_bytes / blk::kSectorBytes,
                   static_cast<std::uint32_t>(step_bytes(slot) / blk::kSectorBytes),
                   slot.unmap ? blk::Range::kUnmap : 0};
    frame.table[1] = {address_of(&frame.range), sizeof(blk::Range), Descriptor::kNext, 2};
    return 1;
  }
  const bool reading = slot.type == blk::Type::kRead;
  const std::uint16_t flags = Descriptor::kNext | (reading ? Descriptor::kDeviceWrites : 0);
  std::uint16_t count = 0;
  for (const auto& [memory, offset_bytes, size_bytes] : pieces_of(id)) {
    if (!reading && memory->detached()) {
      std::memcpy(memory->servers_bytes() + offset_bytes, &memory->bytes[offset_bytes], size_bytes);
    }
    ++count;
    frame.table[count] = {memory->address() + offset_bytes, size_bytes, flags,
                          static_cast<std::uint16_t>(count + 1)};
  }
  return count;
}

void VhostQueue::describe_chain(std::uint16_t id, blk::Type type, std::uint16_t data_descriptors) {
  VhostFrame& frame = shared_->frames[id];
  const bool transfer = type == blk::Type::kRead || type == blk::Type::kWrite;
  frame.header = {static_cast<std::uint32_t>(type), 0,
                  transfer ? slots_[id].offset_bytes / blk::kSectorBytes : 0};
  frame.status = kUnanswered;
  frame.table[0] = {address_of(&frame.header), sizeof(blk::Header), Descriptor::kNext, 1};
  frame.table[data_descriptors + 1] = {address_of(&frame.status), 1, Descriptor::kDeviceWrites, 0};
  const std::uint32_t table_bytes = sizeof(Descriptor) * (data_descriptors + 2);
  ring_.set_descriptor(id, {address_of(frame.table.data()), table_bytes, Descriptor::kIndirect, 0});
}

void VhostQueue::submit() {
  if (ring_.publish()) shared_->kick.signal();
}

void VhostQueue::finish(std::uint16_t id, Errc status) {
  buffers[id].clear();
  slots_[id].state = State::kIdle;
  slots_[id].status = status;
  finished_.push_back(id);
}

void VhostQueue::take_answers() {
  for (std::size_t count = 0; count < slots_.size(); ++count) {
    const auto used = ring_.take_used();
    if (!used) break;
    const std::uint32_t id = used->head;
    if (id < slots_.size() && slots_[id].state == State::kAtDevice) {
      end_step(id, to_errc(shared_->frames[id].status));
    }
  }
}

[[gnu::always_inline]] inline void VhostQueue::end_step(std::uint16_t id, Errc status) {
  Slot& slot = slots_[id];
  FlushTracker& flush_tracker = link_->flush_tracker();
  if (slot.type == blk::Type::kFlush) {
    status = flush_tracker.end_flush(slot.ticket, status, epoch_, 0);
    if (status == Errc::kOk) return finish(id, status);
    flush_tracker.note_told(1);
    if (slot.forced) flush_tracker.note_loss();  // The application's own next flush must fail too.
  }
  if (status != Errc::kOk || slot.type == blk::Type::kGetSerial) return finish(id, status);
  if (slot.type == blk::Type::kRead) {
    for (const auto& [memory, offset_bytes, size_bytes] : pieces_of(id)) {
      if (!memory->detached()) continue;
      std::memcpy(&memory->bytes[offset_bytes], memory->servers_bytes() + offset_bytes, size_bytes);
    }
    return finish(id, status);
  }
  flush_tracker.note_write(epoch_, 0);
  const std::uint64_t done_bytes = step_bytes(slot);
  slot.offset_bytes += done_bytes;
  slot.left_bytes -= done_bytes;
  if (slot.left_bytes != 0) return send(id);
  // Virtio has no forced unit access.
  return slot.forced ? begin_flush(id) : finish(id, status);
}

std::size_t VhostQueue::poll(std::span<IoCompletion> out) {
  if (std::exchange(armed_, false)) {
    ring_.disarm();
    shared_->waits.store(false, std::memory_order_relaxed);
    shared_->call.clear();
  }
  if (link_->news() != news_) catch_up();
  take_answers();
  submit();
  if (finished_.empty()) return 0;
  const std::size_t count = std::min(out.size(), finished_.size());
  for (std::size_t i = 0; i < count; ++i) {
    const std::uint16_t id = finished_[i];
    out[i] = {slots_[id].tag, slots_[id].status};
    free_.push_back(id);
  }
  finished_.erase_first(count);
  return count;
}

std::size_t VhostQueue::fail_inherited(std::span<IoCompletion> out) {
  for (const std::uint16_t id : finished_) slots_[id].state = State::kWaiting;
  finished_.clear();
  std::size_t count = 0;
  for (Slot& slot : slots_) {
    if (count == out.size()) break;
    if (std::exchange(slot.state, State::kIdle) == State::kIdle) continue;
    out[count++] = {slot.tag, Errc::kDisconnected};
  }
  return count;
}

bool VhostQueue::arm() {
  submit();
  armed_ = true;
  shared_->waits = free_.size() < slots_.size();
  if (link_->news() != news_) catch_up();
  submit();
  return ring_.arm() && finished_.empty();
}

IoCompletion VhostQueue::wait_for_one() {
  IoCompletion completion{};
  while (poll({&completion, 1}) == 0) {
    if (arm()) os::wait_readable(fd(), std::chrono::seconds(1));
  }
  return completion;
}

Result<std::string> VhostQueue::read_serial() {
  catch_up();
  const std::uint16_t id = free_.back();
  free_.pop_back();
  slots_[id] = {.type = blk::Type::kGetSerial};
  send(id);
  const Errc status = wait_for_one().status;
  if (status == Errc::kIo || status == Errc::kUnsupported) return "";
  if (status != Errc::kOk) return fail(Error{status, link_->explain(status)});
  const auto& serial = shared_->frames[id].serial;
  return std::string(serial.begin(), std::find(serial.begin(), serial.end(), '\0'));
}

}  // namespace farblock::initiator
