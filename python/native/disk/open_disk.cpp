#include "disk/open_disk.h"

#include <poll.h>

#include <algorithm>
#include <array>
#include <sstream>

namespace farblock::python::disk {
namespace {

constexpr std::size_t kMaxQueues = 32;
constexpr std::chrono::seconds kGrowthRetryDelay{1};
constexpr int kDrainSleepMilliseconds = 50;

tl::unexpected<Error> refusal(Errc code, std::string message) {
  return tl::unexpected(Error{code, std::move(message)});
}

tl::unexpected<Error> closed_refusal() {
  return refusal(Errc::kInvalidArgument, "the disk is closed");
}

std::string cannot(Op op, const Range& range) {
  constexpr std::array kVerbs = {"read", "write", "flush", "discard", "zero"};
  std::string text = std::string("cannot ") + kVerbs[static_cast<std::size_t>(op)];
  if (range.size_bytes == 0 && range.remote_bytes == 0) return text + ": ";
  return text + " " + std::to_string(range.size_bytes) + " bytes at offset " +
         std::to_string(range.remote_bytes) + ": ";
}

}  // namespace

Result<std::shared_ptr<OpenDisk>> OpenDisk::open(const std::vector<std::string>& addresses,
                                                 const DiskOptions& options) {
  auto disk = Disk::open(addresses, options);
  if (!disk) return tl::unexpected(disk.error());
  const std::shared_ptr<OpenDisk> made(new OpenDisk);
  made->writable_ = options.writable;
  made->io_timeout_ = options.io_timeout;
  made->first_info_ = disk->info();
  made->size_bytes_ = made->first_info_.size_bytes;
  made->attachment_ =
      share_for_background(std::unique_ptr<Attachment>(new Attachment{{}, std::move(*disk)}));
  made->detached_ = made->attachment_->ended.get_future();
  auto queue = TransferQueue::open(made->attachment_, made->signals_);
  if (!queue) return tl::unexpected(queue.error());
  made->first_queue_ = *queue;
  made->queues_.push_back({*queue});
  return made;
}

Result<std::shared_ptr<Attachment>> OpenDisk::attachment() const {
  const std::lock_guard lock(mutex_);
  if (!attachment_) return closed_refusal();
  return attachment_;
}

Result<> OpenDisk::check_range(Op op, const Range& range) {
  const std::uint32_t block_bytes = first_info_.block_size_bytes;
  if (((range.remote_bytes | range.size_bytes) & (block_bytes - 1)) != 0) {
    return refusal(Errc::kInvalidArgument, cannot(op, range) +
                                               "both must be multiples of the block size, " +
                                               std::to_string(block_bytes));
  }
  const auto fits = [&](std::uint64_t end_bytes) {
    return range.remote_bytes <= end_bytes && range.size_bytes <= end_bytes - range.remote_bytes;
  };
  if (fits(size_bytes_)) return {};
  const auto held = attachment();
  if (!held) return closed_refusal();
  const std::uint64_t end_bytes = (*held)->disk.info().size_bytes;
  size_bytes_ = end_bytes;
  if (fits(end_bytes)) return {};
  return refusal(Errc::kOutOfRange,
                 cannot(op, range) + "the volume ends at " + std::to_string(end_bytes));
}

Result<> OpenDisk::prepare(Transfer& transfer) {
  if (closed()) return closed_refusal();
  if (transfer.op == Op::kFlush) return {};
  if (transfer.op != Op::kRead && !writable_) {
    return refusal(Errc::kReadOnly, cannot(transfer.op, {}) +
                                        "the disk was not opened for writing; pass writable=True");
  }
  for (const Range& range : transfer.ranges) {
    if (Result<> checked = check_range(transfer.op, range); !checked) return checked;
  }
  std::erase_if(transfer.ranges, [](const Range& range) { return range.size_bytes == 0; });
  find_memory(transfer);
  return {};
}

std::string OpenDisk::cause_of(Errc status) const {
  const auto held = attachment();
  if (!held && status == Errc::kCancelled) return "the disk was closed meanwhile";
  if (const auto failure = held ? (*held)->disk.failure() : std::nullopt;
      failure && failure->code == status) {
    return failure->message;
  }
  if (status == Errc::kTimedOut) {
    std::ostringstream text;
    text << "the target has not answered within "
         << std::chrono::duration<double>(io_timeout_).count() << " s";
    return text.str();
  }
  if (status == Errc::kDisconnected) {
    return "the connection was lost, and a shared volume's writes are not sent again";
  }
  if (status == Errc::kDataLost) return "writes since the last flush may be gone; repeat them";
  return std::string(describe(status)) + (status == Errc::kIo ? "; see the server's log" : "");
}

Error OpenDisk::error_of(const Transfer& transfer) const {
  return {transfer.status, cannot(transfer.op, transfer.failed) + cause_of(transfer.status)};
}

Result<std::shared_ptr<Pages>> OpenDisk::allocate(std::size_t size_bytes) {
  const auto held = attachment();
  if (!held) return closed_refusal();
  auto pages = Pages::allocate(size_bytes);
  if (!pages) return pages;
  auto buffer = (*held)->disk.register_memory((*pages)->for_library(), (*pages)->fd());
  if (!buffer) return tl::unexpected(buffer.error());
  const auto registration = share_for_background(
      std::unique_ptr<Registration>(new Registration{*held, *pages, std::move(*buffer)}));
  const std::lock_guard lock(mutex_);
  if (closed()) return closed_refusal();
  registrations_.emplace((*pages)->for_python().data(), registration);
  return pages;
}

void OpenDisk::forget(const Pages& pages) {
  decltype(registrations_)::node_type forgotten;  // Destroyed after the lock has been released.
  const std::lock_guard lock(mutex_);
  forgotten = registrations_.extract(pages.for_python().data());
}

// Allocated memory is known by its address, because the caller may pass any view of it.
void OpenDisk::find_memory(Transfer& transfer) const {
  const std::span<std::byte> data = transfer.data;
  if (data.empty()) return;
  const std::lock_guard lock(mutex_);
  const auto next = registrations_.upper_bound(data.data());
  if (next == registrations_.begin()) return;
  const std::shared_ptr<Registration>& before = std::prev(next)->second;
  const std::span<std::byte> memory = before->pages->for_python();
  if (std::less()(memory.data() + memory.size(), data.data() + data.size())) return;
  transfer.loan = before->pages->lend_to_target();
  if (transfer.loan) transfer.memory = before;
}

std::shared_ptr<TransferQueue> OpenDisk::take_queue(std::chrono::nanoseconds limit) {
  const std::thread::id thread = std::this_thread::get_id();
  std::unique_lock lock(mutex_);
  for (;;) {
    if (closed()) return first_queue_;
    // A signal handler shares the queue of the call that it has interrupted, which cannot go on.
    auto found = std::ranges::find(queues_, thread, &PooledQueue::thread);
    if (found == queues_.end()) found = std::ranges::find(queues_, 0U, &PooledQueue::users);
    if (found != queues_.end()) {
      ++found->users;
      found->thread = thread;
      return found->queue;
    }
    if (queues_.size() < std::min<std::size_t>(kMaxQueues, first_info_.max_queues) &&
        next_growth_ <= std::chrono::steady_clock::now()) {
      next_growth_ = std::chrono::steady_clock::time_point::max();
      lock.unlock();
      run_in_background([self = shared_from_this()] { self->add_queue(); });
      lock.lock();
    } else if (queue_freed_.wait_for(lock, limit) == std::cv_status::timeout) {
      return nullptr;
    }
  }
}

// A failure is no error: the callers take turns on the queues that there are.
void OpenDisk::add_queue() {
  const auto held = attachment();
  if (!held) return;
  const auto queue = TransferQueue::open(*held, signals_);
  const std::lock_guard lock(mutex_);
  next_growth_ = std::chrono::steady_clock::now();
  if (!queue) next_growth_ += kGrowthRetryDelay;
  if (queue && !closed()) queues_.push_back({*queue});
  queue_freed_.notify_all();
}

void OpenDisk::put_back(const TransferQueue& queue) {
  const std::lock_guard lock(mutex_);
  for (PooledQueue& pooled : queues_) {
    if (pooled.queue.get() != &queue || --pooled.users != 0) continue;
    pooled.thread = {};
    queue_freed_.notify_one();
  }
}

void OpenDisk::drain(std::shared_ptr<TransferQueue> queue, std::shared_ptr<Transfer> transfer) {
  run_in_background(
      [self = shared_from_this(), drained = std::move(queue), abandoned = std::move(transfer)] {
        std::vector<std::uint64_t> no_tags;
        for (;;) {
          const bool may_sleep = drained->advance(no_tags);
          if (abandoned->state == Transfer::State::kDone) break;
          pollfd readable{.fd = drained->fd(), .events = POLLIN};
          if (may_sleep) poll(&readable, 1, kDrainSleepMilliseconds);
        }
        self->put_back(*drained);
      });
}

void OpenDisk::begin_close() {
  std::unique_lock lock(mutex_);
  if (signals_->closing.exchange(true)) return;
  auto queues = std::exchange(queues_, {});
  const auto attachment = std::move(attachment_);
  const auto registrations = std::exchange(registrations_, {});
  queue_freed_.notify_all();
  lock.unlock();
  // Each on its own thread, since each may wait for a target that does not answer.
  for (PooledQueue& pooled : queues) {
    run_in_background([queue = std::move(pooled.queue)] { queue->close(); });
  }
}

bool OpenDisk::await_closed(std::chrono::nanoseconds limit) const {
  return detached_.wait_for(limit) == std::future_status::ready;
}

}  // namespace farblock::python::disk
