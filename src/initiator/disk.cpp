// Disk: chooses a backend, and passes the calls on to it.
#include "farblock/disk.h"

#include <bit>

#include "block/range.h"
#include "initiator/blocking_calls.h"
#include "initiator/recovery/handover.h"
#include "initiator/session_config.h"
#include "initiator/vhost/session.h"
#include "os/error.h"
#include "os/process/misuse.h"

namespace farblock {
namespace initiator {

class DiskState {
 public:
  const std::shared_ptr<Backend> backend;
  const bool writable;
  const os::ProcessMark process{};
  const DiskInfo first_info = backend->info();  // For a child of fork().
  BlockingCalls blocking{*backend, writable};
};

Disk Internals::make_disk(std::shared_ptr<Backend> backend, bool writable) {
  const auto destroy = [](DiskState* state) {
    if (state->process.inherited()) return os::keep_for_ever(state);
    delete state;
  };
  Disk disk;
  disk.state_ = {new DiskState{std::move(backend), writable}, destroy};
  return disk;
}

}  // namespace initiator

using initiator::DiskState;
using initiator::Internals;

namespace {

// Fails in a child of fork(), because the locks, threads and connections belong to the parent.
Result<> check_caller(const std::shared_ptr<DiskState>& state) {
  if (!os::not_moved_from(state, "a Disk").process.inherited()) return {};
  return fail(os::inherited_error("Disk"));
}

Result<> run(const std::shared_ptr<DiskState>& state, const initiator::IoRequest& request,
             std::byte* data = nullptr) {
  FARBLOCK_TRY(check_caller(state));
  return state->blocking.run(request, data);
}

}  // namespace

Result<Disk> Disk::open(std::string_view address, const DiskOptions& options) {
  return open(std::vector{std::string(address)}, options);
}

Result<Disk> Disk::open(const std::vector<std::string>& addresses, const DiskOptions& options) {
  if (addresses.size() == 1) {
    const auto address = initiator::DiskAddress::parse(addresses.front());
    FARBLOCK_TRY(address);
    if (address->scheme == "vhost") {
      if (options.snapshot) {
        return fail(
            Errc::kUnsupported,
            "cannot open vhost:{}: it gives no snapshots; use the address of the volume's target",
            address->target);
      }
      auto device = initiator::vhost::Session::open(address->target, options);
      if (!device) return fail(device.error(), "cannot open vhost:{}", address->target);
      return initiator::make_disk(std::move(*device), options);
    }
  }
  // All tries use one name, so that the target sees one client.
  const auto config = initiator::make_session_config(addresses, options);
  FARBLOCK_TRY(config);
  return initiator::await_handover([&]() -> Result<Disk> {
    auto session = initiator::open_session(addresses, config->disk);
    FARBLOCK_TRY(session);
    FARBLOCK_TRY((*session)->wait_attached());
    return initiator::make_disk(std::move(*session), options);
  });
}

DiskInfo Disk::info() const {
  return check_caller(state_) ? state_->backend->info() : state_->first_info;
}

std::optional<Error> Disk::failure() const {
  if (const Result<> checked = check_caller(state_); !checked) return checked.error();
  const Errc code = state_->backend->failure();
  if (code == Errc::kOk) return std::nullopt;
  return Error{code, state_->backend->explain(code)};
}

Result<> Disk::read(std::uint64_t offset_bytes, std::span<std::byte> data) {
  return run(state_, {block::Op::kRead, {}, offset_bytes, data.size()}, data.data());
}

Result<> Disk::write(std::uint64_t offset_bytes, std::span<const std::byte> data,
                     IoOptions options) {
  return run(state_, {block::Op::kWrite, options, offset_bytes, data.size()},
             const_cast<std::byte*>(data.data()));
}

Result<> Disk::flush() { return run(state_, {block::Op::kFlush}); }

Result<> Disk::discard(std::uint64_t offset_bytes, std::uint64_t size_bytes) {
  return run(state_, {block::Op::kDiscard, {}, offset_bytes, size_bytes});
}

Result<> Disk::write_zeroes(std::uint64_t offset_bytes, std::uint64_t size_bytes,
                            IoOptions options) {
  return run(state_, {block::Op::kWriteZeroes, options, offset_bytes, size_bytes});
}

Result<WriteMark> Disk::write_mark() {
  FARBLOCK_TRY(check_caller(state_));
  const auto mark = state_->backend->write_mark();
  FARBLOCK_TRY(mark);
  return std::bit_cast<WriteMark>(*mark);
}

Result<ExtentMap> Disk::extents(std::uint64_t offset_bytes, std::uint64_t size_bytes) {
  const auto refuse = [&](const Error& cause) {
    return fail(cause, "cannot find the extents of {} bytes at offset {}", size_bytes,
                offset_bytes);
  };
  if (const auto ended = failure()) return refuse(*ended);
  const DiskInfo disk = info();
  const Errc checked = block::check_range(block::Op::kRead, offset_bytes, size_bytes,
                                          {disk.size_bytes, disk.block_size_bytes});
  if (checked != Errc::kOk) {
    return refuse(make_error(checked, "the range must be whole blocks of {} within {} bytes",
                             disk.block_size_bytes, disk.size_bytes));
  }
  if (size_bytes == 0) return ExtentMap{.end_bytes = offset_bytes};
  const auto found = state_->backend->extents({offset_bytes, size_bytes});
  if (!found) return refuse(found.error());
  ExtentMap map{.end_bytes = found->end_bytes};
  map.data.reserve(found->data.size());
  for (const auto& [offset, length] : found->data) map.data.push_back({offset, length});
  return map;
}

Written written_between(const WriteMark& earlier, const WriteMark& later) {
  switch (block::written_between(std::bit_cast<block::WriteMark>(earlier),
                                 std::bit_cast<block::WriteMark>(later))) {
    case block::Written::kNo: return Written::kNo;
    case block::Written::kYes: return Written::kYes;
    case block::Written::kUnknown: break;
  }
  return Written::kUnknown;
}

Result<Queue> Disk::open_queue(std::uint32_t depth) {
  FARBLOCK_TRY(check_caller(state_));
  auto queue = Internals::open_queue(*state_->backend, depth, state_->writable);
  // Earlier blocking calls may be holding the last of the disk's queues.
  if (queue || !state_->blocking.close_idle()) return queue;
  return Internals::open_queue(*state_->backend, depth, state_->writable);
}

Result<Buffer> Disk::allocate(std::size_t size_bytes) {
  FARBLOCK_TRY(check_caller(state_));
  if (size_bytes == 0) return fail(Errc::kInvalidArgument, "cannot allocate an empty buffer");
  if (size_bytes > PTRDIFF_MAX) {
    return fail(Errc::kInvalidArgument, "cannot allocate {} bytes; was the size negative?",
                size_bytes);
  }
  state_->backend->buffers->release_unused();
  return Internals::allocate(*state_->backend, size_bytes);
}

Result<Buffer> Disk::register_memory(std::span<std::byte> memory, int fd,
                                     std::uint64_t fd_offset_bytes) {
  FARBLOCK_TRY(check_caller(state_));
  if (memory.empty()) return fail(Errc::kInvalidArgument, "cannot register an empty buffer");
  initiator::Backend& backend = *state_->backend;
  backend.buffers->release_unused();
  return Internals::make_buffer(
      backend, backend.register_memory(memory, {.fd = fd, .fd_offset_bytes = fd_offset_bytes}));
}

}  // namespace farblock
