// Turns requests into descriptor chains, and a device's answers into completions.
#include "initiator/vhost_queue.h"

#include <algorithm>
#include <array>
#include <bit>

#include "os/error.h"

namespace farblock::initiator {

namespace blk = virtio::blk;
using virtio::Descriptor;
using virtio::Ring;

/// What the device sees of a slot. The ring's descriptor of the same number points to `table`.
struct alignas(64) VhostQueue::Frame {
  blk::Header header;
  blk::Range range;
  blk::Status status;
  alignas(16) std::array<Descriptor, kMaxSegments + 2> table;
  std::array<char, blk::kSerialBytes> serial;
};

namespace {

// No chain may be longer than its ring, an indirect one included.
constexpr std::uint32_t kMinRingSize = VhostQueue::kMaxSegments + 2;
constexpr auto kUnanswered = static_cast<blk::Status>(0xff);

}  // namespace

Result<std::shared_ptr<VhostMemory>> VhostMemory::allocate(std::shared_ptr<VhostLink> link,
                                                           std::size_t size_bytes) {
  const std::size_t whole_bytes = round_up(size_bytes, os::page_bytes());
  auto fd = os::create_sealed_memory("farblock-vhost", whole_bytes);
  FARBLOCK_TRY(fd);
  auto mapping = os::Mapping::of_file(fd->get(), 0, whole_bytes, os::Protection::kReadWrite);
  FARBLOCK_TRY(mapping);
  const auto address = link->share(mapping->bytes(), fd->get(), 0, true);
  FARBLOCK_TRY(address);
  auto memory = std::make_shared<VhostMemory>();
  memory->bytes = mapping->bytes().first(size_bytes);
  memory->link_ = std::move(link);
  memory->fd_ = std::move(*fd);
  memory->mapping_ = std::move(*mapping);
  memory->address_ = *address;
  return memory;
}

Result<std::shared_ptr<VhostMemory>> VhostMemory::borrow(std::shared_ptr<VhostLink> link,
                                                         std::span<std::byte> memory, int fd,
                                                         std::uint64_t fd_offset_bytes) {
  const auto address = link->share(memory, fd, fd_offset_bytes, false);
  FARBLOCK_TRY(address);
  auto borrowed = std::make_shared<VhostMemory>();
  borrowed->bytes = memory;
  borrowed->link_ = std::move(link);
  borrowed->address_ = *address;
  return borrowed;
}

void VhostMemory::unshare() {
  if (link_) std::exchange(link_, nullptr)->unshare(address_);
}

Result<std::unique_ptr<VhostQueue>> VhostQueue::open(std::shared_ptr<VhostLink> link,
                                                     std::uint32_t depth,
                                                     std::uint32_t block_size_bytes) {
  const std::uint32_t size = std::bit_ceil(std::max(depth, kMinRingSize));
  const std::size_t table = round_up(depth * sizeof(Frame), kFalseSharingBytes);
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
  const virtio::FrontEnd::RingPlan plan{
      .ring = {start + table, start + available, start + used, size},
      .memory = memory->bytes(),
      .memory_fd = fd->get(),
      .kick = kick->fd(),
      .call = call->fd()};
  std::unique_ptr<VhostQueue> queue(new VhostQueue(std::move(link), std::move(*memory), plan.ring,
                                                   depth, block_size_bytes, std::move(*kick),
                                                   std::move(*call)));
  const auto started = queue->link_->start_ring(plan);
  FARBLOCK_TRY(started);
  queue->started_ = *started;
  return queue;
}

VhostQueue::VhostQueue(std::shared_ptr<VhostLink> link, os::Mapping memory, const Ring& ring,
                       std::uint32_t depth, std::uint32_t block_size_bytes, os::EventFd kick,
                       os::EventFd call)
    : link_(std::move(link)),
      memory_(std::move(memory)),
      ring_(ring, link_->has(virtio::kFeatureEventIndex)),
      block_size_bytes_(block_size_bytes),
      kick_(std::move(kick)),
      call_(std::move(call)),
      slots_(depth) {
  finished_.reserve(depth);
  for (std::uint32_t id = depth; id > 0; --id) free_.push_back(id - 1);
}

VhostQueue::~VhostQueue() {
  while (free_.size() < slots_.size()) wait_for_one();
  if (started_) link_->stop_ring(started_->index);
}

VhostQueue::Frame& VhostQueue::frame(std::uint16_t id) const {
  return reinterpret_cast<Frame*>(memory_.data())[id];
}

std::uint64_t VhostQueue::address_of(const void* in_frame) const {
  return started_->memory_address + (static_cast<const std::byte*>(in_frame) - memory_.data());
}

// What is known without asking. The device itself would say no more than "I/O error".
Errc VhostQueue::verdict(const IoRequest& request) const {
  if (const Errc failure = link_->failure(); failure != Errc::kOk) return failure;
  if (!within(request.offset_bytes, request.size_bytes, link_->size_bytes())) {
    return Errc::kOutOfRange;
  }
  if ((request.kind == IoKind::kDiscard && !link_->has(blk::kFeatureDiscard)) ||
      (request.kind == IoKind::kWriteZeroes && !link_->has(blk::kFeatureWriteZeroes))) {
    return Errc::kUnsupported;
  }
  return Errc::kOk;
}

Errc VhostQueue::start(const IoRequest& request) {
  if (free_.empty()) return Errc::kQueueFull;
  const std::uint16_t id = free_.back();
  free_.pop_back();
  Slot& slot = slots_[id];
  slot = {.tag = request.tag};
  if (const Errc status = verdict(request); status != Errc::kOk) {
    finish(id, status);
    return Errc::kOk;
  }
  // Virtio has no forced unit access. A device that takes no flush has no cache.
  slot.flush_after = link_->has(blk::kFeatureFlush) &&
                     (request.kind == IoKind::kFlush ||
                      (request.kind != IoKind::kRead && request.options.force_unit_access));
  if (request.kind == IoKind::kRead || request.kind == IoKind::kWrite) {
    send_transfer(id, request);
    return Errc::kOk;
  }
  if (request.kind != IoKind::kFlush) {
    slot.type = request.kind == IoKind::kDiscard ? blk::Type::kDiscard : blk::Type::kWriteZeroes;
    slot.offset_bytes = request.offset_bytes;
    slot.left_bytes = request.size_bytes;
    slot.unmap = request.kind == IoKind::kWriteZeroes && request.options.unmap;
  }
  send_next_step(id);
  return Errc::kOk;
}

void VhostQueue::send_transfer(std::uint16_t id, const IoRequest& request) {
  const bool reading = request.kind == IoKind::kRead;
  const std::uint16_t flags = Descriptor::kNext | (reading ? Descriptor::kDeviceWrites : 0);
  std::uint16_t count = 0;
  for (const Segment& segment : request.segments) {
    if (segment.size_bytes == 0) continue;
    const auto& memory = *static_cast<const VhostMemory*>(segment.memory);
    slots_[id].borrows |= memory.borrowed();
    ++count;
    frame(id).table[count] = {memory.address() + segment.offset_bytes, segment.size_bytes, flags,
                              static_cast<std::uint16_t>(count + 1)};
  }
  if (count == 0) return send_next_step(id);
  send(id, reading ? blk::Type::kRead : blk::Type::kWrite, request.offset_bytes, count);
}

void VhostQueue::send_next_step(std::uint16_t id) {
  Slot& slot = slots_[id];
  if (slot.left_bytes == 0) {
    if (!std::exchange(slot.flush_after, false)) return finish(id, Errc::kOk);
    return send(id, blk::Type::kFlush, 0, 0);
  }
  const blk::Config& config = link_->config();
  const std::uint32_t most_sectors = slot.type == blk::Type::kDiscard
                                         ? config.max_discard_sectors
                                         : config.max_write_zeroes_sectors;
  const std::uint64_t most_bytes =
      round_down(std::uint64_t{most_sectors == 0 ? UINT32_MAX : most_sectors} * blk::kSectorBytes,
                 block_size_bytes_);
  const std::uint64_t step_bytes =
      std::min(slot.left_bytes, std::max<std::uint64_t>(most_bytes, block_size_bytes_));
  frame(id).range = {slot.offset_bytes / blk::kSectorBytes,
                     static_cast<std::uint32_t>(step_bytes / blk::kSectorBytes),
                     slot.unmap ? blk::Range::kUnmap : 0};
  frame(id).table[1] = {address_of(&frame(id).range), sizeof(blk::Range), Descriptor::kNext, 2};
  slot.offset_bytes += step_bytes;
  slot.left_bytes -= step_bytes;
  send(id, slot.type, 0, 1);
}

void VhostQueue::send(std::uint16_t id, blk::Type type, std::uint64_t offset_bytes,
                      std::uint16_t data_descriptors) {
  Frame& shared = frame(id);
  shared.header = {static_cast<std::uint32_t>(type), 0, offset_bytes / blk::kSectorBytes};
  shared.status = kUnanswered;
  shared.table[0] = {address_of(&shared.header), sizeof(blk::Header), Descriptor::kNext, 1};
  shared.table[data_descriptors + 1] = {address_of(&shared.status), 1, Descriptor::kDeviceWrites,
                                        0};
  const std::uint32_t table_bytes = sizeof(Descriptor) * (data_descriptors + 2);
  ring_.set_descriptor(id,
                       {address_of(shared.table.data()), table_bytes, Descriptor::kIndirect, 0});
  ring_.offer(id);
  slots_[id].at_device = true;
}

void VhostQueue::submit() {
  if (ring_.publish()) kick_.signal();
}

void VhostQueue::finish(std::uint16_t id, Errc status) {
  slots_[id].at_device = false;
  slots_[id].status = status;
  finished_.push_back(id);
}

bool VhostQueue::must_fail(const Slot& slot) const {
  return slot.at_device && !(slot.borrows && link_->connected());
}

void VhostQueue::take_answers() {
  for (std::size_t count = 0; count < slots_.size(); ++count) {
    const auto used = ring_.take_used();
    if (!used) break;
    const std::uint32_t id = used->head;
    if (id >= slots_.size() || !slots_[id].at_device) continue;
    if (link_->failing()) {
      slots_[id].borrows = false;  // Its memory is free, so it can fail with the rest.
    } else if (const Errc status = to_errc(frame(id).status); status == Errc::kOk) {
      send_next_step(id);
    } else {
      finish(id, status);
    }
  }
  if (link_->failure() == Errc::kOk) return;
  for (std::size_t id = 0; id < slots_.size(); ++id) {
    if (must_fail(slots_[id])) finish(id, link_->failure());
  }
}

std::size_t VhostQueue::poll(std::span<IoCompletion> out) {
  if (std::exchange(armed_, false)) {
    ring_.disarm();
    call_.clear();
  }
  take_answers();
  submit();
  const std::size_t count = std::min(out.size(), finished_.size());
  for (std::size_t i = 0; i < count; ++i) {
    const std::uint16_t id = finished_[i];
    out[i] = {slots_[id].tag, slots_[id].status};
    free_.push_back(id);
  }
  finished_.erase(finished_.begin(), finished_.begin() + count);
  return count;
}

bool VhostQueue::arm() {
  submit();
  armed_ = true;
  if (!ring_.arm() || !finished_.empty()) return false;
  return link_->failure() == Errc::kOk ||
         std::none_of(slots_.begin(), slots_.end(),
                      [this](const Slot& slot) { return must_fail(slot); });
}

IoCompletion VhostQueue::wait_for_one() {
  IoCompletion completion{};
  while (poll({&completion, 1}) == 0) {
    if (arm()) os::wait_readable(fd(), std::chrono::seconds(1));
  }
  return completion;
}

Result<std::string> VhostQueue::read_serial() {
  const std::uint16_t id = free_.back();
  free_.pop_back();
  slots_[id] = {};
  auto& serial = frame(id).serial;
  frame(id).table[1] = {address_of(serial.data()), blk::kSerialBytes,
                        Descriptor::kNext | Descriptor::kDeviceWrites, 2};
  send(id, blk::Type::kGetSerial, 0, 1);
  if (wait_for_one().status == Errc::kOk) {
    return std::string(serial.begin(), std::find(serial.begin(), serial.end(), '\0'));
  }
  if (link_->failure() != Errc::kOk) return fail(Error{link_->failure(), link_->failure_message()});
  return "";
}

}  // namespace farblock::initiator
