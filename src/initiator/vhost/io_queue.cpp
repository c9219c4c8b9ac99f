#include "initiator/vhost/io_queue.h"

#include <algorithm>
#include <cstring>

#include "os/error.h"

namespace farblock::initiator::vhost {

namespace blk = virtio::blk;
using virtio::Descriptor;
using virtio::Ring;

namespace {

// No chain may be longer than its ring, even an indirect one.
constexpr std::uint32_t kMinRingSize = RequestFrame::kMaxSegments + 2;
constexpr auto kUnanswered = static_cast<blk::Status>(0xff);
// By block::Op.
constexpr std::array kVirtioTypes = {blk::Type::kRead, blk::Type::kWrite, blk::Type::kFlush,
                                     blk::Type::kDiscard, blk::Type::kWriteZeroes};

}  // namespace

Result<std::unique_ptr<IoQueue>> IoQueue::open(std::shared_ptr<Session> session,
                                               std::uint32_t depth,
                                               std::uint32_t block_size_bytes) {
  const std::uint32_t size = std::bit_ceil(std::max(depth, kMinRingSize));
  const std::size_t table = round_up(depth * sizeof(RequestFrame), kFalseSharingBytes);
  const std::size_t available = table + Ring::table_bytes(size);
  const std::size_t used = available + round_up(Ring::available_bytes(size), kFalseSharingBytes);
  auto kick = os::EventFd::create();
  FARBLOCK_TRY(kick);
  auto call = os::EventFd::create();
  FARBLOCK_TRY(call);
  const std::size_t size_bytes = round_up(used + Ring::used_bytes(size), os::page_bytes());
  auto memory = os::SealedMemory::create("farblock-vhost-ring", size_bytes);
  FARBLOCK_TRY(memory);

  std::byte* const start = memory->mapping.data();
  const std::shared_ptr<SharedRing> shared(
      new SharedRing{.memory = std::move(memory->mapping),
                     .frames = {reinterpret_cast<RequestFrame*>(start), depth},
                     .ring = {start + table, start + available, start + used, size},
                     .kick = std::move(*kick),
                     .call = std::move(*call)});
  FARBLOCK_TRY(session->start_ring(shared, memory->fd.get()));
  return std::unique_ptr<IoQueue>(new IoQueue(std::move(session), shared, block_size_bytes));
}

IoQueue::IoQueue(std::shared_ptr<Session> session, std::shared_ptr<SharedRing> shared,
                 std::uint32_t block_size_bytes)
    : QueueBackend(shared->frames.size(), RequestFrame::kMaxSegments),
      session_(std::move(session)),
      shared_(std::move(shared)),
      ring_(shared_->ring, session_->has(virtio::kFeatureEventIndex)),
      block_size_bytes_(block_size_bytes),
      requests_(buffers, shared_->frames.size(), session_->io_timeout()),
      segments_(new DataSegment[shared_->frames.size() * RequestFrame::kMaxSegments]) {
  for (std::size_t id = 0; id < shared_->frames.size(); ++id) {
    Slot& slot = requests_.slots()[id];
    slot.id = static_cast<std::uint16_t>(id);
    slot.frame = &shared_->frames[id];
    slot.segments = &segments_[id * RequestFrame::kMaxSegments];
  }
}

IoQueue::~IoQueue() {
  requests_.fail_waiting(Errc::kCancelled);
  for (Slot& slot : requests_.slots()) slot.tag = slot.id;
  while (requests_.pending() || requests_.has_completions()) {
    const auto [id, status] = wait_for_one();
    // Nobody will see this failure, so the next flush must fail in its place.
    if (requests_.slots()[id].type == blk::Type::kFlush &&
        (status == Errc::kDataLost || status == Errc::kIo)) {
      session_->flush_tracker().note_loss();
    }
  }
  session_->retire(*shared_);
}

std::uint64_t IoQueue::address_of(const void* in_frame) const {
  return shared_->started.memory_address +
         (static_cast<const std::byte*>(in_frame) - shared_->memory.data());
}

// The device would report each of these only as an I/O error.
[[gnu::always_inline]] inline Errc IoQueue::check(const IoRequest& request) const {
  if (const Errc failure = session_->failure(); failure != Errc::kOk) return failure;
  if (!within(request.offset_bytes, request.size_bytes, session_->size_bytes())) {
    return Errc::kOutOfRange;
  }
  if ((request.op == block::Op::kDiscard && !session_->has(blk::kFeatureDiscard)) ||
      (request.op == block::Op::kWriteZeroes && !session_->has(blk::kFeatureWriteZeroes))) {
    return Errc::kUnsupported;
  }
  return Errc::kOk;
}

Errc IoQueue::start(const IoRequest& request) {
  if (requests_.full()) return Errc::kQueueFull;
  if (session_->change_count() != change_count_) sync_session_state();
  Slot& slot = requests_.acquire(request);
  slot.offset_bytes = request.offset_bytes;
  slot.left_bytes = request.size_bytes;
  slot.type = kVirtioTypes[block::index_of(request.op)];
  slot.unmap = request.op == block::Op::kWriteZeroes && request.options.unmap;
  slot.force_unit_access = request.options.force_unit_access;
  slot.segment_count = 0;
  for (const Segment& segment : request.segments) {
    if (segment.size_bytes == 0) continue;
    slot.segments[slot.segment_count++] = {&static_cast<const SharedMemory&>(*segment.memory),
                                           segment.offset_bytes, segment.size_bytes};
  }
  if (const Errc status = check(request); status != Errc::kOk) {
    requests_.complete(slot, status);
  } else if (request.op == block::Op::kFlush) {
    begin_flush(slot);
  } else if (request.size_bytes == 0) {
    requests_.complete(slot, Errc::kOk);
  } else {
    send(slot);
  }
  return Errc::kOk;
}

void IoQueue::begin_flush(Slot& slot) {
  // A device without this feature has no write cache.
  if (!session_->has(blk::kFeatureFlush)) return requests_.complete(slot, Errc::kOk);
  slot.type = blk::Type::kFlush;
  slot.segment_count = 0;
  slot.flush_id = session_->flush_tracker().begin_flush();
  send(slot);
}

std::uint64_t IoQueue::step_bytes(const Slot& slot) const {
  if (slot.segment_count != 0) return slot.left_bytes;
  const blk::Config& config = session_->config();
  const std::uint32_t max_sectors = slot.type == blk::Type::kDiscard
                                        ? config.max_discard_sectors
                                        : config.max_write_zeroes_sectors;
  const std::uint64_t max_bytes =
      round_down(std::uint64_t{max_sectors == 0 ? UINT32_MAX : max_sectors} * blk::kSectorBytes,
                 block_size_bytes_);
  return std::min(slot.left_bytes, std::max<std::uint64_t>(max_bytes, block_size_bytes_));
}

bool IoQueue::try_send(Slot& slot) {
  if (!may_send_) return false;
  slot.state = Slot::State::kSent;
  describe_chain(slot, slot.type, describe_data(slot));
  ring_.offer(slot.id);
  return true;
}

[[gnu::flatten]] void IoQueue::send(Slot& slot) {
  if (!try_send(slot)) requests_.defer(slot);
}

// Writes the descriptors between the header and the status, and returns how many.
std::uint16_t IoQueue::describe_data(const Slot& slot) {
  RequestFrame& frame = *slot.frame;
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
  for (const auto& [memory, offset_bytes, size_bytes] : slot.data()) {
    if (!reading && memory->detached()) {
      std::memcpy(memory->server_view() + offset_bytes, &memory->bytes[offset_bytes], size_bytes);
    }
    ++count;
    frame.table[count] = {memory->address() + offset_bytes, size_bytes, flags,
                          static_cast<std::uint16_t>(count + 1)};
  }
  return count;
}

void IoQueue::describe_chain(const Slot& slot, blk::Type type, std::uint16_t data_descriptors) {
  RequestFrame& frame = *slot.frame;
  const bool transfer = type == blk::Type::kRead || type == blk::Type::kWrite;
  frame.header = {static_cast<std::uint32_t>(type), 0,
                  transfer ? slot.offset_bytes / blk::kSectorBytes : 0};
  frame.status = kUnanswered;
  frame.table[0] = {address_of(&frame.header), sizeof(blk::Header), Descriptor::kNext, 1};
  frame.table[data_descriptors + 1] = {address_of(&frame.status), 1, Descriptor::kDeviceWrites, 0};
  const std::uint32_t table_bytes = sizeof(Descriptor) * (data_descriptors + 2);
  ring_.set_descriptor(slot.id, {address_of(&frame.table), table_bytes, Descriptor::kIndirect, 0});
}

void IoQueue::submit() {
  if (ring_.publish()) shared_->kick.signal();
}

void IoQueue::take_used() {
  const std::span<Slot> slots = requests_.slots();
  for (std::size_t count = 0; count < slots.size(); ++count) {
    const auto used = ring_.take_used();
    if (!used) break;
    if (used->head >= slots.size()) continue;
    Slot& slot = slots[used->head];
    if (slot.state == Slot::State::kSent) end_step(slot, to_errc(slot.frame->status));
  }
}

[[gnu::always_inline]] inline void IoQueue::end_step(Slot& slot, Errc status) {
  FlushTracker& tracker = session_->flush_tracker();
  if (slot.type == blk::Type::kFlush) {
    status = tracker.end_flush(slot.flush_id, status, epoch_, 0);
    if (status == Errc::kOk) return requests_.complete(slot, status);
    tracker.note_reported(1);
    if (slot.force_unit_access) tracker.note_loss();  // The application's next flush must fail too.
  }
  if (status != Errc::kOk || slot.type == blk::Type::kGetSerial) {
    return requests_.complete(slot, status);
  }
  if (slot.type == blk::Type::kRead) {
    for (const auto& [memory, offset_bytes, size_bytes] : slot.data()) {
      if (!memory->detached()) continue;
      std::memcpy(&memory->bytes[offset_bytes], memory->server_view() + offset_bytes, size_bytes);
    }
    return requests_.complete(slot, status);
  }
  tracker.note_write(epoch_, 0);
  const std::uint64_t done_bytes = step_bytes(slot);
  slot.offset_bytes += done_bytes;
  slot.left_bytes -= done_bytes;
  if (slot.left_bytes != 0) return send(slot);
  // Virtio has no forced unit access, so a flush follows.
  return slot.force_unit_access ? begin_flush(slot) : requests_.complete(slot, status);
}

std::size_t IoQueue::poll(std::span<IoCompletion> out) {
  if (std::exchange(armed_, false)) {
    ring_.disarm();
    shared_->sleeping.store(false, std::memory_order_relaxed);
    shared_->call.clear();
  }
  if (session_->change_count() != change_count_) sync_session_state();
  take_used();
  submit();
  return requests_.take_completions(out, [](Slot& /*slot*/) {});
}

bool IoQueue::arm() {
  submit();
  armed_ = true;
  shared_->sleeping = requests_.pending();
  if (session_->change_count() != change_count_) sync_session_state();
  submit();
  return ring_.arm() && !requests_.has_completions();
}

IoCompletion IoQueue::wait_for_one() {
  IoCompletion completion{};
  while (poll({&completion, 1}) == 0) {
    if (arm()) os::wait_readable(fd(), std::chrono::seconds(1));
  }
  return completion;
}

Result<std::string> IoQueue::read_serial() {
  sync_session_state();
  Slot& slot = requests_.acquire({});
  slot.type = blk::Type::kGetSerial;
  slot.segment_count = 0;
  send(slot);
  const Errc status = wait_for_one().status;
  if (status == Errc::kIo || status == Errc::kUnsupported) return "";
  if (status != Errc::kOk) return fail(Error{status, session_->explain(status)});
  const auto& serial = slot.frame->serial;
  return std::string(serial.begin(), std::find(serial.begin(), serial.end(), '\0'));
}

[[gnu::noinline]] void IoQueue::sync_session_state() {
  change_count_ = session_->change_count();
  const SharedRing::State state = shared_->state;
  const bool may_send = state == SharedRing::State::kRunning && !session_->blocked();
  // The answers to abandoned requests must be taken before their frames are used again.
  may_send_ = false;
  take_used();
  if (state == SharedRing::State::kBroken) {
    requests_.replay_sent([](Slot& /*slot*/) { return Errc::kOk; });
    ring_.rewind();
    shared_->state = SharedRing::State::kDown;
    session_->wake();
  }
  if (state == SharedRing::State::kRunning) epoch_ = shared_->epoch;
  may_send_ = may_send;
  if (!requests_.pending()) return;
  fail_expired();
  requests_.send_waiting([this](Slot& slot) { return try_send(slot); });
}

void IoQueue::fail_expired() {
  requests_.tick(session_->time());
  const Errc failure = session_->failure();
  for (Slot& slot : requests_.slots()) {
    const bool fails = failure != Errc::kOk || requests_.expired(slot);
    if (slot.state == Slot::State::kSent && fails && abandon(slot)) requests_.defer(slot);
  }
  if (requests_.fail_waiting(failure) != 0 && failure == Errc::kOk) session_->log_timeout();
}

// Takes a sent request's memory out of the server's reach. Returns false if that cannot be done.
bool IoQueue::abandon(Slot& slot) {
  if (!std::ranges::all_of(slot.data(), &SharedMemory::detach, &DataSegment::memory)) {
    // If no server has the ring, the next one can be given a request that touches nothing.
    if (!shared_->change(SharedRing::State::kDown, SharedRing::State::kEditing)) return false;
    describe_chain(slot, blk::Type::kGetSerial, 0);
    shared_->state = SharedRing::State::kDown;
  }
  if (slot.type == blk::Type::kFlush) slot.frame->abandoned_flush = true;
  submit();
  may_send_ = false;
  session_->block_until_drained(*shared_);
  return true;
}

}  // namespace farblock::initiator::vhost
