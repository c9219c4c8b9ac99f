// Disk and Buffer, over any backend.
#include "farblock/disk.h"

#include <bit>

#include "initiator/address.h"
#include "initiator/blocking.h"
#include "initiator/facade.h"
#include "initiator/handover.h"
#include "initiator/plan.h"
#include "initiator/session.h"
#include "os/error.h"

namespace farblock {
namespace initiator {

class DiskState {
 public:
  DiskState(std::shared_ptr<Backend> opened, bool may_write)
      : backend(std::move(opened)), writable(may_write), blocking(*backend, writable) {}

  const std::shared_ptr<Backend> backend;
  const bool writable;
  BlockingCalls blocking;
};

Disk Internals::make_disk(std::shared_ptr<DiskState> state) {
  Disk disk;
  disk.state_ = std::move(state);
  return disk;
}

Result<Buffer> Internals::make_buffer(const Backend& backend,
                                      Result<std::shared_ptr<Memory>> memory) {
  FARBLOCK_TRY(memory);
  Buffer buffer;
  buffer.memory_ = std::move(*memory);
  buffer.memory_->owner = &backend;
  buffer.bytes_ = buffer.memory_->bytes;
  return buffer;
}

Disk make_disk(std::shared_ptr<Backend> backend, const DiskOptions& options) {
  return Internals::make_disk(std::make_shared<DiskState>(std::move(backend), options.writable));
}

}  // namespace initiator

using initiator::Internals;
using initiator::IoKind;

Buffer& Buffer::operator=(Buffer&& other) noexcept {
  Buffer taken(std::move(other));
  std::swap(memory_, taken.memory_);
  std::swap(bytes_, taken.bytes_);
  return *this;
}

Buffer::~Buffer() { static_cast<void>(release()); }

Result<> Buffer::release() {
  if (memory_ != nullptr) FARBLOCK_TRY(memory_->release());
  memory_.reset();
  bytes_ = {};
  return {};
}

Result<Disk> Disk::open(std::string_view address, const DiskOptions& options) {
  return open(std::vector{std::string(address)}, options);
}

Result<Disk> Disk::open(const std::vector<std::string>& addresses, const DiskOptions& options) {
  if (addresses.size() == 1) {
    const auto address = initiator::DiskAddress::parse(addresses.front());
    FARBLOCK_TRY(address);
    if (address->scheme == "vhost") {
      auto device = initiator::open_vhost(address->target, options);
      FARBLOCK_TRY(device);
      return initiator::make_disk(std::move(*device), options);
    }
  }
  // One name for all tries, so that the target sees one client.
  const auto plan = initiator::make_plan(addresses, options);
  FARBLOCK_TRY(plan);
  return initiator::await_handover([&]() -> Result<Disk> {
    auto session = initiator::Session::start(addresses, plan->disk);
    FARBLOCK_TRY(session);
    FARBLOCK_TRY((*session)->wait_attached());
    return initiator::make_disk(std::move(*session), options);
  });
}

DiskInfo Disk::info() const { return state_->backend->info(); }

Result<> Disk::read(std::uint64_t offset_bytes, std::span<std::byte> data) {
  return state_->blocking.run({IoKind::kRead, {}, offset_bytes, data.size()}, data.data());
}

Result<> Disk::write(std::uint64_t offset_bytes, std::span<const std::byte> data,
                     IoOptions options) {
  return state_->blocking.run({IoKind::kWrite, options, offset_bytes, data.size()},
                              const_cast<std::byte*>(data.data()));
}

Result<> Disk::flush() { return state_->blocking.run({IoKind::kFlush}); }

Result<> Disk::discard(std::uint64_t offset_bytes, std::uint64_t size_bytes) {
  return state_->blocking.run({IoKind::kDiscard, {}, offset_bytes, size_bytes});
}

Result<> Disk::write_zeroes(std::uint64_t offset_bytes, std::uint64_t size_bytes,
                            IoOptions options) {
  return state_->blocking.run({IoKind::kWriteZeroes, options, offset_bytes, size_bytes});
}

Result<WriteMark> Disk::write_mark() {
  const auto mark = state_->backend->write_mark();
  FARBLOCK_TRY(mark);
  return std::bit_cast<WriteMark>(*mark);
}

Written written_between(const WriteMark& earlier, const WriteMark& later) {
  switch (protocol::written_between(std::bit_cast<protocol::WriteMark>(earlier),
                                    std::bit_cast<protocol::WriteMark>(later))) {
    case protocol::Written::kNo: return Written::kNo;
    case protocol::Written::kYes: return Written::kYes;
    case protocol::Written::kUnknown: break;
  }
  return Written::kUnknown;
}

Result<Queue> Disk::open_queue(std::uint32_t depth) {
  auto queue = Internals::open_queue(*state_->backend, depth, state_->writable);
  // Earlier blocking calls may be holding the last of the disk's queues.
  if (queue || !state_->blocking.close_idle()) return queue;
  return Internals::open_queue(*state_->backend, depth, state_->writable);
}

Result<Buffer> Disk::allocate(std::size_t size_bytes) {
  if (size_bytes == 0) return fail(Errc::kInvalidArgument, "cannot allocate an empty buffer");
  return Internals::make_buffer(*state_->backend, state_->backend->allocate(size_bytes));
}

Result<Buffer> Disk::register_memory(std::span<std::byte> memory, int fd,
                                     std::uint64_t fd_offset_bytes) {
  if (memory.empty()) return fail(Errc::kInvalidArgument, "cannot register an empty buffer");
  return Internals::make_buffer(*state_->backend,
                                state_->backend->register_memory(memory, fd, fd_offset_bytes));
}

}  // namespace farblock
