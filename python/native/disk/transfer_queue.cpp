#include "disk/transfer_queue.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <thread>

namespace farblock::python::disk {
namespace {

using Clock = std::chrono::steady_clock;
using State = Transfer::State;

constexpr std::uint32_t kDepth = 128;
constexpr std::uint64_t kStagingUnits = 64;  // One for each bit of a mask.
constexpr std::uint64_t kUnitBytes = 32 * 1024;
constexpr std::uint64_t kMaxStagedBytes = 8 * kUnitBytes;
// With the depth, this limits how much Pages::make_private() may have to copy.
constexpr std::uint64_t kMaxDirectBytes = 1024 * 1024;
// The target starts on this much while the rest of a staged write is being copied.
constexpr std::uint64_t kSubmitBytes = 64 * 1024;
// Once this much has been copied out of the staging buffer, the target gets to fill it again.
constexpr std::uint64_t kRefillBytes = 256 * 1024;
// How long abandon() waits before it gives up sharing the pages of the requests in flight.
constexpr std::chrono::milliseconds kGrace{100};
// How often a transfer looks whether another queue's abandoned writes have ended.
constexpr std::chrono::milliseconds kRetryInterval{1};

std::uint64_t request_limit(const DiskInfo& info, std::uint64_t wanted_bytes) {
  const std::uint64_t limit = std::min<std::uint64_t>(wanted_bytes, info.max_request_bytes);
  return limit - limit % info.block_size_bytes;
}

std::uint64_t staging_offset(std::uint64_t units) { return std::countr_zero(units) * kUnitBytes; }

std::uint64_t offset_in_pages(const Transfer& transfer, const Range& range) {
  return transfer.data.data() - transfer.memory->pages->for_python().data() + range.local_bytes;
}

bool has_more_to_start(const Transfer& transfer) {
  return transfer.status == Errc::kOk && transfer.next_range < transfer.ranges.size();
}

void fail_transfer(Transfer& transfer, Errc status, const Range& range) {
  if (transfer.status != Errc::kOk) return;
  transfer.status = status;
  transfer.failed = range;
}

// The other failures say nothing about earlier writes.
bool reports_loss(Errc flush_status) {
  return flush_status != Errc::kOk && flush_status != Errc::kTimedOut &&
         flush_status != Errc::kCancelled && flush_status != Errc::kDisconnected;
}

}  // namespace

Result<std::shared_ptr<TransferQueue>> TransferQueue::open(std::shared_ptr<Attachment> attachment,
                                                           std::shared_ptr<DiskSignals> signals) {
  const DiskInfo info = attachment->disk.info();
  if (request_limit(info, kMaxStagedBytes) == 0) {
    return tl::unexpected(Error{Errc::kUnsupported, "the disk's blocks are larger than a request"});
  }
  const std::uint32_t depth = std::min(kDepth, info.max_depth);
  auto staging = attachment->disk.allocate(kStagingUnits * kUnitBytes);
  if (!staging) return tl::unexpected(staging.error());
  auto queue = attachment->disk.open_queue(depth);
  if (!queue) return tl::unexpected(queue.error());
  return share_for_background(std::unique_ptr<TransferQueue>(
      new TransferQueue({std::move(attachment), std::move(*staging), std::move(*queue)},
                        std::move(signals), info, depth)));
}

TransferQueue::TransferQueue(Resources resources, std::shared_ptr<DiskSignals> signals,
                             const DiskInfo& info, std::uint32_t depth)
    : signals_(std::move(signals)),
      fd_(resources.queue.fd()),
      max_direct_bytes_(request_limit(info, kMaxDirectBytes)),
      max_staged_bytes_(request_limit(info, kMaxStagedBytes)),
      resources_(std::move(resources)),
      slots_(depth),
      completions_(depth) {
  while (depth != 0) free_slots_.push_back(--depth);
}

void TransferQueue::add(const std::shared_ptr<Transfer>& transfer) {
  const std::lock_guard lock(mutex_);
  transfer->self = transfer;
  if (signals_->closing) transfer->status = Errc::kCancelled;
  if (has_more_to_start(*transfer)) waiting_.push_back(transfer);
  finish_if_idle(*transfer);
}

void TransferQueue::start_waiting() {
  for (; !waiting_.empty(); waiting_.pop_front()) {
    Transfer& transfer = *waiting_.front();
    const bool is_new = transfer.next_range == 0 && transfer.next_bytes == 0;
    if (is_new && has_more_to_start(transfer) && signals_->abandoned_changes != 0) return;
    while (has_more_to_start(transfer)) {
      if (!start_request(transfer)) return;
    }
    finish_if_idle(transfer);
  }
}

// Returns false if there is no room for the request.
bool TransferQueue::start_request(Transfer& transfer) {
  if (free_slots_.empty()) return false;
  const Range& whole = transfer.ranges[transfer.next_range];
  Slot slot{&transfer,
            {whole.remote_bytes + transfer.next_bytes, whole.local_bytes + transfer.next_bytes,
             whole.size_bytes - transfer.next_bytes}};
  std::uint64_t& size_bytes = slot.range.size_bytes;
  if (moves_data(transfer.op)) {
    size_bytes = std::min(size_bytes, max_direct_bytes_);
    if (!transfer.memory ||
        !transfer.memory->pages->is_shared(offset_in_pages(transfer, slot.range), size_bytes)) {
      size_bytes = std::min(size_bytes, max_staged_bytes_);
      slot.staging_units = take_staging(size_bytes);
      if (slot.staging_units == 0) return false;
    }
  }
  const std::uint32_t tag = free_slots_.back();
  if (const Errc refused = post(slot, tag); refused != Errc::kOk) {
    used_staging_ &= ~slot.staging_units;
    fail_transfer(transfer, refused, slot.range);
    return true;
  }
  free_slots_.pop_back();
  slots_[tag] = slot;
  ++transfer.in_flight;
  transfer.next_bytes += size_bytes;
  if (transfer.next_bytes == whole.size_bytes) {
    transfer.next_bytes = 0;
    ++transfer.next_range;
  }
  return true;
}

Errc TransferQueue::post(const Slot& slot, std::uint64_t tag) {
  const Transfer& transfer = *slot.transfer;
  const auto [offset_bytes, local_bytes, size_bytes] = slot.range;
  Queue& queue = resources_->queue;
  if (transfer.op == Op::kFlush) return queue.flush(tag);
  if (transfer.op == Op::kDiscard) return queue.discard(offset_bytes, size_bytes, tag);
  if (transfer.op == Op::kWriteZeroes) {
    return queue.write_zeroes(offset_bytes, size_bytes, tag, transfer.options);
  }
  const bool staged = slot.staging_units != 0;
  const Segment segment =
      staged ? resources_->staging.segment(staging_offset(slot.staging_units), size_bytes)
             : transfer.memory->buffer.segment(offset_in_pages(transfer, slot.range), size_bytes);
  if (transfer.op == Op::kRead) return queue.read(offset_bytes, segment, tag);
  if (!staged) return queue.write(offset_bytes, segment, tag, transfer.options);

  std::memcpy(resources_->staging.data() + segment.offset_bytes, &transfer.data[local_bytes],
              size_bytes);
  const Errc started = queue.write(offset_bytes, segment, tag, transfer.options);
  unsubmitted_bytes_ += size_bytes;
  if (unsubmitted_bytes_ >= kSubmitBytes) {
    unsubmitted_bytes_ = 0;
    queue.submit();
  }
  return started;
}

// Takes the first free run of units that is long enough. Returns its mask, or zero.
std::uint64_t TransferQueue::take_staging(std::uint64_t size_bytes) {
  const std::uint64_t count = (size_bytes + kUnitBytes - 1) / kUnitBytes;
  std::uint64_t starts = ~used_staging_;
  for (std::uint64_t unit = 1; unit < count; ++unit) starts &= ~used_staging_ >> unit;
  if (starts == 0) return 0;
  const std::uint64_t units = ((std::uint64_t{1} << count) - 1) << std::countr_zero(starts);
  used_staging_ |= units;
  return units;
}

void TransferQueue::complete(std::size_t count) {
  unsubmitted_bytes_ = 0;
  if (count != 0) stalled_ = false;
  for (const IoCompletion& done : std::span(completions_).first(count)) {
    end_request(done.tag, done.status);
    if (copied_bytes_ < kRefillBytes) continue;
    copied_bytes_ = 0;
    start_waiting();
    resources_->queue.submit();
  }
}

void TransferQueue::end_request(std::uint64_t tag, Errc status) {
  const Slot slot = std::exchange(slots_[tag], {});
  free_slots_.push_back(static_cast<std::uint32_t>(tag));
  used_staging_ &= ~slot.staging_units;
  Transfer& transfer = *slot.transfer;
  --transfer.in_flight;

  if (transfer.op == Op::kFlush) {
    if (transfer.state == State::kRunning) {
      const Errc unseen = signals_->unseen_flush_failure.exchange(Errc::kOk);
      if (unseen != Errc::kOk) status = unseen;
    } else if (reports_loss(status)) {
      signals_->unseen_flush_failure.store(status);
    }
  }
  if (status != Errc::kOk) fail_transfer(transfer, status, slot.range);

  if (transfer.op == Op::kRead && transfer.status == Errc::kOk) {
    std::byte* const to = &transfer.data[slot.range.local_bytes];
    const std::uint64_t size_bytes = slot.range.size_bytes;
    if (slot.staging_units != 0) {
      std::memcpy(to, resources_->staging.data() + staging_offset(slot.staging_units), size_bytes);
      copied_bytes_ += size_bytes;
    } else if (const std::uint64_t at = offset_in_pages(transfer, slot.range);
               !transfer.memory->pages->is_shared(at, size_bytes)) {
      // Another transfer was abandoned meanwhile, and it had a page in common with this one.
      std::memcpy(to, transfer.memory->buffer.data() + at, size_bytes);
    }
  }
  finish_if_idle(transfer);
}

// This may destroy the transfer.
void TransferQueue::finish_if_idle(Transfer& transfer) {
  if (transfer.in_flight != 0 || has_more_to_start(transfer) || !transfer.self) return;
  const std::shared_ptr<Transfer> self = std::move(transfer.self);
  transfer.memory.reset();
  transfer.loan.reset();
  if (transfer.state == State::kAbandoned && transfer.op != Op::kRead) {
    --signals_->abandoned_changes;
  }
  if (transfer.tag != 0) ended_tags_.push_back(transfer.tag);
  transfer.state = State::kDone;
}

// Returns whether the transfer has stopped running within `limit`.
bool TransferQueue::drive(const Transfer& transfer, std::chrono::nanoseconds limit) {
  const Clock::time_point deadline = Clock::now() + limit;
  for (; transfer.state == State::kRunning; limit = deadline - Clock::now()) {
    if (limit <= limit.zero()) return false;
    start_waiting();
    if (transfer.state != State::kRunning) break;
    if (free_slots_.size() == slots_.size()) {
      std::this_thread::sleep_for(kRetryInterval);
    } else {
      complete(resources_->queue.wait(completions_, limit));
    }
  }
  return true;
}

bool TransferQueue::wait(Transfer& transfer, std::chrono::nanoseconds limit) {
  const std::lock_guard lock(mutex_);
  // close() might never get the mutex from a caller that takes it again and again.
  if (signals_->closing) abandon_locked(transfer);
  return drive(transfer, limit);
}

bool TransferQueue::advance(std::vector<std::uint64_t>& ended) {
  const std::lock_guard lock(mutex_);
  bool may_sleep = true;
  if (resources_) {
    start_waiting();
    complete(resources_->queue.poll(completions_));
    start_waiting();
    may_sleep = resources_->queue.arm();
  }
  ended.insert(ended.end(), ended_tags_.begin(), ended_tags_.end());
  ended_tags_.clear();
  return may_sleep;
}

void TransferQueue::abandon(Transfer& transfer) {
  const std::lock_guard lock(mutex_);
  abandon_locked(transfer);
  if (transfer.op == Op::kFlush && reports_loss(transfer.status)) {
    signals_->unseen_flush_failure.store(std::exchange(transfer.status, Errc::kCancelled));
  }
}

void TransferQueue::abandon_locked(Transfer& transfer) {
  if (transfer.state != State::kRunning) return;
  fail_transfer(transfer, Errc::kCancelled, {});
  finish_if_idle(transfer);
  if (transfer.memory && !stalled_) stalled_ = !drive(transfer, kGrace);
  // If the kernel refuses, waiting is the only safe way.
  while (transfer.memory && !take_pages_back(transfer)) drive(transfer, kGrace);
  if (transfer.state == State::kDone) return;
  if (transfer.op != Op::kRead) ++signals_->abandoned_changes;
  transfer.state = State::kAbandoned;
}

bool TransferQueue::take_pages_back(const Transfer& transfer) {
  return std::ranges::all_of(slots_, [&](const Slot& slot) {
    return slot.transfer != &transfer || slot.staging_units != 0 ||
           transfer.memory->pages->make_private(offset_in_pages(transfer, slot.range),
                                                slot.range.size_bytes);
  });
}

void TransferQueue::close() {
  std::vector<std::shared_ptr<Registration>> in_use;  // Released after the queue has been closed.
  std::optional<Resources> closed;
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Transfer>> transfers(waiting_.begin(), waiting_.end());
  waiting_.clear();
  for (const Slot& slot : slots_) {
    if (slot.transfer != nullptr) transfers.push_back(slot.transfer->self);
  }
  for (const auto& transfer : transfers) abandon_locked(*transfer);
  for (const auto& transfer : transfers) {
    in_use.push_back(std::move(transfer->memory));
    transfer->in_flight = 0;
    finish_if_idle(*transfer);
  }
  std::ranges::fill(slots_, Slot{});
  closed.swap(resources_);
}

}  // namespace farblock::python::disk
