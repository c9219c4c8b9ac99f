// Buffer: creates one, and releases it without harming the requests that still use it.
#include "initiator/backend.h"
#include "os/error.h"
#include "os/memory/huge_pages.h"
#include "os/process/misuse.h"
#include "os/text/units.h"

namespace farblock {
namespace initiator {

Result<Buffer> Internals::make_buffer(const Backend& backend,
                                      Result<std::shared_ptr<Memory>> memory) {
  FARBLOCK_TRY(memory);
  const auto id = backend.buffers->add();
  FARBLOCK_TRY(id);
  Buffer buffer;
  buffer.memory_ = std::move(*memory);
  buffer.memory_->table = backend.buffers;
  buffer.ref_ = {buffer.memory_.get(), *id};
  buffer.bytes_ = buffer.memory_->bytes;
  return buffer;
}

Result<Buffer> Internals::allocate(Backend& backend, std::size_t size_bytes) {
  auto memory = backend.allocate(size_bytes);
  FARBLOCK_TRY(memory);
  (*memory)->allocated = true;
  // A disk's direct I/O may use shared memory in place, and is fastest if that is contiguous.
  // A larger buffer may never be used in full, so it gets its pages as they are touched.
  constexpr std::size_t kMaxPreallocatedBytes = 64 * kMiB;
  const std::string transport = backend.info().transport;
  if (size_bytes <= kMaxPreallocatedBytes && (transport == "shm" || transport == "vhost")) {
    os::back_with_huge_pages((*memory)->bytes);
  }
  return make_buffer(backend, std::move(memory));
}

}  // namespace initiator

Buffer::Buffer(Buffer&& other) noexcept
    : memory_(std::move(other.memory_)),
      ref_(std::exchange(other.ref_, {})),
      bytes_(std::exchange(other.bytes_, {})) {}

Buffer& Buffer::operator=(Buffer&& other) noexcept {
  Buffer taken(std::move(other));
  std::swap(memory_, taken.memory_);
  std::swap(ref_, taken.ref_);
  std::swap(bytes_, taken.bytes_);
  return *this;
}

Buffer::~Buffer() {
  const Result<> released = release();
  if (released || released.error().code != Errc::kBusy) return;
  // The caller may free the memory next, and a transfer that has begun cannot be stopped.
  if (!memory_->allocated) {
    os::misuse("a Buffer of registered memory",
               "was destroyed while a request used it; first take the request's completion, or "
               "destroy its Queue");
  }
  const std::shared_ptr<initiator::BufferTable> table = memory_->table;
  table->remove(ref_.id());
  table->defer_release(std::move(memory_));
  table->release_unused();  // Its queue may have been closed meanwhile.
}

Result<> Buffer::release() {
  if (memory_ == nullptr) return {};
  initiator::BufferTable& table = *memory_->table;
  if (table.process.inherited()) {
    os::leave_to_parent(memory_);
  } else {
    if (table.is_in_use(*memory_)) {
      return fail(Errc::kBusy, "a request still uses this buffer; take its completion first");
    }
    table.remove(ref_.id());
    table.release_unused();
    FARBLOCK_TRY(memory_->release());
  }
  memory_.reset();
  ref_ = {};
  bytes_ = {};
  return {};
}

}  // namespace farblock
