// A disk's buffers and queues.
#include "capi/disks.h"

struct farblock_buffer {
  farblock::Buffer buffer;
};

struct farblock_queue {
  farblock::Queue queue;
  // Room for the C++ forms of one call's lists, at the largest sizes that can occur.
  std::vector<farblock::Segment> segments;
  std::vector<farblock::IoCompletion> completions;
};

namespace farblock::capi {
namespace {

constexpr std::uint32_t kDefaultQueueDepth = 128;

constexpr const char* kTransferRule =
    "a request must be whole blocks, of at most max_request_bytes, and each segment must lie "
    "inside a buffer of this disk that has not been released";
constexpr const char* kRangeRule = "the offset and the size must be whole blocks";

[[gnu::always_inline]] inline std::span<const Segment> to_segments(const farblock_segment* segments,
                                                                   std::size_t count,
                                                                   std::vector<Segment>& room) {
  if (count > room.size()) refuse("count", "is above the disk's max_segments");
  Segment* next = room.data();
  for (const farblock_segment& segment : list_of(segments, count, "segments")) {
    const Buffer& buffer = need(segment.buffer, "segments[].buffer").buffer;
    *next++ = buffer.segment(offset_of(segment.data, buffer.data()), segment.size_bytes);
  }
  return {room.data(), count};
}

/// `take` fills the front of a span from a Queue, and returns how many.
template <typename Take>
[[gnu::always_inline]] inline void take_completions(farblock_queue* queue,
                                                    farblock_io_completion* completions,
                                                    std::size_t capacity, std::size_t* count,
                                                    const Take& take) {
  cleared(count, "count");
  farblock_queue& from = need(queue, "queue");
  farblock_io_completion* next = list_of(completions, capacity, "completions").data();
  const std::span room(from.completions.data(), std::min(capacity, from.completions.size()));
  *count = take(from.queue, room);
  for (const IoCompletion& done : room.first(*count)) {
    *next++ = {done.tag, static_cast<farblock_status>(done.status)};
  }
}

}  // namespace

extern "C" {

farblock_status farblock_buffer_allocate(farblock_disk* disk, size_t size_bytes,
                                         farblock_buffer** buffer) {
  return guard(__func__, [&] {
    farblock_buffer*& made = cleared(buffer, "buffer");
    return make_handle(need(disk, "disk").disk.allocate(size_bytes), made);
  });
}

farblock_status farblock_buffer_register(farblock_disk* disk, void* data, size_t size_bytes, int fd,
                                         uint64_t fd_offset_bytes, farblock_buffer** buffer) {
  return guard(__func__, [&] {
    farblock_buffer*& made = cleared(buffer, "buffer");
    const auto memory = bytes_of(data, size_bytes, "data");
    return make_handle(need(disk, "disk").disk.register_memory(memory, fd, fd_offset_bytes), made);
  });
}

void* farblock_buffer_data(const farblock_buffer* buffer) {
  return guard_value<void*>(__func__, nullptr,
                            [&] { return need(buffer, "buffer").buffer.data(); });
}

size_t farblock_buffer_size(const farblock_buffer* buffer) {
  return guard_value<size_t>(__func__, 0,
                             [&] { return need(buffer, "buffer").buffer.size_bytes(); });
}

farblock_status farblock_buffer_release(farblock_buffer* buffer) {
  return guard(__func__, [&] { return need(buffer, "buffer").buffer.release(); });
}

void farblock_buffer_free(farblock_buffer* buffer) { delete buffer; }

farblock_status farblock_queue_open(farblock_disk* disk, uint32_t depth, farblock_queue** queue) {
  return guard(__func__, [&] {
    farblock_queue*& made = cleared(queue, "queue");
    Disk& of = need(disk, "disk").disk;
    if (depth == 0) depth = kDefaultQueueDepth;
    auto opened = of.open_queue(depth);
    if (!opened) return opened;
    made = new farblock_queue{std::move(*opened), std::vector<Segment>(of.info().max_segments),
                              std::vector<IoCompletion>(depth)};
    return opened;
  });
}

void farblock_queue_close(farblock_queue* queue) { delete queue; }

farblock_status farblock_queue_read(farblock_queue* queue, uint64_t offset_bytes,
                                    const farblock_segment* segments, size_t count, uint64_t tag) {
  return guard(__func__, kTransferRule, [&] {
    farblock_queue& to = need(queue, "queue");
    return to.queue.read(offset_bytes, to_segments(segments, count, to.segments), tag);
  });
}

farblock_status farblock_queue_write(farblock_queue* queue, uint64_t offset_bytes,
                                     const farblock_segment* segments, size_t count, uint64_t tag,
                                     uint32_t flags) {
  return guard(__func__, kTransferRule, [&] {
    farblock_queue& to = need(queue, "queue");
    return to.queue.write(offset_bytes, to_segments(segments, count, to.segments), tag,
                          to_io_options(flags));
  });
}

farblock_status farblock_queue_flush(farblock_queue* queue, uint64_t tag) {
  return guard(__func__, [&] { return need(queue, "queue").queue.flush(tag); });
}

farblock_status farblock_queue_discard(farblock_queue* queue, uint64_t offset_bytes,
                                       uint64_t size_bytes, uint64_t tag) {
  return guard(__func__, kRangeRule,
               [&] { return need(queue, "queue").queue.discard(offset_bytes, size_bytes, tag); });
}

farblock_status farblock_queue_write_zeroes(farblock_queue* queue, uint64_t offset_bytes,
                                            uint64_t size_bytes, uint64_t tag, uint32_t flags) {
  return guard(__func__, kRangeRule, [&] {
    Queue& to = need(queue, "queue").queue;
    return to.write_zeroes(offset_bytes, size_bytes, tag, to_io_options(flags));
  });
}

farblock_status farblock_queue_submit(farblock_queue* queue) {
  return guard(__func__, [&] { need(queue, "queue").queue.submit(); });
}

farblock_status farblock_queue_poll(farblock_queue* queue, farblock_io_completion* completions,
                                    size_t capacity, size_t* count) {
  return guard(__func__, [&] {
    take_completions(queue, completions, capacity, count,
                     [](Queue& from, std::span<IoCompletion> room) { return from.poll(room); });
  });
}

farblock_status farblock_queue_wait(farblock_queue* queue, farblock_io_completion* completions,
                                    size_t capacity, int64_t timeout_ns, size_t* count) {
  return guard(__func__, [&] {
    take_completions(queue, completions, capacity, count,
                     [&](Queue& from, std::span<IoCompletion> room) {
                       return from.wait(room, std::chrono::nanoseconds(timeout_ns));
                     });
  });
}

int farblock_queue_fd(const farblock_queue* queue) {
  return guard_value(__func__, -1, [&] { return need(queue, "queue").queue.fd(); });
}

farblock_status farblock_queue_arm(farblock_queue* queue, bool* may_sleep) {
  return guard(__func__, [&] {
    bool& armed = cleared(may_sleep, "may_sleep");
    armed = need(queue, "queue").queue.arm();
  });
}

}  // extern "C"
}  // namespace farblock::capi
