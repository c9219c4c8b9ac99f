#include "local/executor.h"

#include <algorithm>

#include "local/io_queue.h"
#include "volume/segment_cursor.h"

namespace farblock::local {
namespace {

// Where the request's data is in a RAM volume, or in staging memory.
std::byte* own_data_of(const ExecutedRequest& request) {
  return request.local->memory.data() + request.local_offset_bytes;
}

// A damaged mapping has zeros in place of its missing pages, which must not become data.
bool is_damaged(const iovec& segment) {
  return os::any_damage() && os::is_damaged(segment.iov_base);
}

}  // namespace

Executor::Executor(Worker& worker, exports::IoContext& context, const exports::QueueGrant& grant,
                   IoQueue& queue)
    : IoExecutor(context, grant, queue.depth(),
                 std::make_shared<exports::StagingQuota>(context.staging)),
      worker_(worker),
      queue_(queue),
      session_(grant.session) {
  open(true, true, queue.client_socket());
}

void Executor::start(QueuedRequest& queued) {
  ExecutedRequest& request = *allocate();  // The queue is no deeper than the executor.
  request.queued = &queued;
  request.operation = queued.op;
  request.force_unit_access = queued.options.force_unit_access;
  request.unmap = queued.options.unmap;
  request.offset_bytes = queued.offset_bytes;
  request.length_bytes = queued.size_bytes;
  queued.executed = &request;
  queued.state = QueuedRequest::State::kSent;
  admit(request, Errc::kOk);
  execute(request, {});
}

// If a page is missing, this damages the client's memory. The bridge then publishes no result.
bool Executor::send_data(ExecutedRequest& request) {
  volume::SegmentCursor(request.queued->segments)
      .fill_from({own_data_of(request), request.length_bytes});
  return true;
}

bool Executor::fetch_data(ExecutedRequest& request) {
  std::byte* to = own_data_of(request);
  for (const iovec& segment : request.queued->segments) {
    const Bytes from(static_cast<const std::byte*>(segment.iov_base), segment.iov_len);
    if (is_damaged(segment) || !os::copy_if_present(to, from) || is_damaged(segment)) {
      log_cause(request, fmt::format("a page of the client's memory is missing: {}",
                                     os::why_missing(from.data())));
      request.result = Errc::kIo;
      execute(request, {});
      return true;
    }
    to += from.size();
  }
  on_data_fetched(index_of(request));
  return true;
}

bool Executor::send_response(ExecutedRequest& request) {
  if (request.buffer != exports::StagingQuota::kNoBuffer) free_buffer(request.buffer);
  queue_.on_response(*std::exchange(request.queued, nullptr), request.result, request.failed_syncs);
  return true;
}

// A missing page stops the copy between two segments.
bool Executor::can_tear_sector(const ExecutedRequest& request) {
  constexpr std::size_t kSectorBytes = 512;
  return std::ranges::any_of(request.queued->segments,
                             [](const iovec& each) { return each.iov_len % kSectorBytes != 0; });
}

bool Executor::borrow(ExecutedRequest& request) {
  request.segments = request.queued->segments;
  return request.queued->borrowed = true;
}

Errc Executor::give_back(ExecutedRequest& request) {
  request.queued->borrowed = false;
  return std::ranges::any_of(request.queued->segments, is_damaged) ? Errc::kIo : Errc::kOk;
}

void Executor::release(ExecutedRequest& request) {
  if (request.queued != nullptr) queue_.take_back(*request.queued);
}

void Executor::say_waiting(Duration /*waited*/) { queue_.on_limited(); }

void Executor::abort() {
  queue_.on_closed();
  worker_.loop().post([this] { on_transport_closed(); });
}

}  // namespace farblock::local
