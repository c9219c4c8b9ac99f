// Making the public Disk, Queue and Buffer of what a backend gives.
#pragma once

#include <memory>

#include "initiator/backend.h"

namespace farblock::initiator {

struct Internals {
  static Disk make_disk(std::shared_ptr<DiskState> state);
  static Result<Queue> open_queue(Backend& backend, std::uint32_t depth, bool writable);
  static Result<Buffer> make_buffer(const Backend& backend, Result<std::shared_ptr<Memory>> memory);
  static Result<Buffer> allocate(Backend& backend, std::size_t size_bytes);
  static const QueueBackend& backend_of(const Queue& queue) { return *queue.backend_; }
};

}  // namespace farblock::initiator
