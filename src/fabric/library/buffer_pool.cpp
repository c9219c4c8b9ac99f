// The pool of registered buffers: a lock-free stack of indices.
#include "fabric/core/internals.h"
#include "fabric/memory/domain.h"
#include "farblock/fabric_pool.h"
#include "os/bytes.h"
#include "os/error.h"
#include "os/memory/cache.h"
#include "os/process/misuse.h"

namespace farblock::fabric {
namespace {

constexpr std::uint32_t kTaken = 0xffffffff;
// Given back while an operation was using it.
constexpr std::uint32_t kStillUsed = kTaken - 1;

// The top of the stack has an index in its low half. The high half counts changes, so that a thread
// that was held up cannot mistake a buffer that has been out and back for an unchanged stack.
std::uint64_t next_top(std::uint64_t top, std::uint32_t index) {
  return ((top >> 32) + 1) << 32 | index;
}

}  // namespace

class detail::BufferPoolState {
 public:
  [[nodiscard]] bool is_in_use(std::size_t index) const {
    return static_cast<const RegionHandle&>(*handle).count_of_buffer(index).load(
               std::memory_order_acquire) != 0;
  }

  /// Takes one of those that were kStillUsed, if its operations have ended.
  std::optional<std::uint32_t> take_deferred() {
    for (std::uint32_t index = 0; index < next_free.size() && still_used != 0; ++index) {
      std::uint32_t expected = kStillUsed;
      if (next_free[index] != kStillUsed || is_in_use(index) ||
          !next_free[index].compare_exchange_strong(expected, kTaken)) {
        continue;
      }
      --still_used;
      given_back[index].store(false, std::memory_order_relaxed);
      return index;
    }
    return std::nullopt;
  }

  Region region;
  std::shared_ptr<RegionHead> handle;  ///< The region's, even if the user moves that away.
  std::size_t buffer_bytes = 0;
  std::size_t stride_bytes = 0;
  /// For each buffer: kTaken, kStillUsed or the next free one. The last free one has the count of
  /// buffers.
  std::vector<std::atomic<std::uint32_t>> next_free;
  std::vector<std::atomic<bool>> given_back;
  std::atomic<std::uint64_t> top{0};
  std::atomic<std::uint32_t> still_used{0};
};

BufferPool::BufferPool(std::unique_ptr<detail::BufferPoolState> state) : state_(std::move(state)) {}
BufferPool::BufferPool(BufferPool&&) noexcept = default;
BufferPool& BufferPool::operator=(BufferPool&&) noexcept = default;
BufferPool::~BufferPool() = default;

detail::BufferPoolState& BufferPool::state() const {
  return os::not_moved_from(state_, "a BufferPool");
}

Result<BufferPool> BufferPool::create(const Domain& domain, std::uint64_t count,
                                      std::size_t buffer_bytes, Access access) {
  if (count == 0 || count >= kStillUsed || buffer_bytes == 0 ||
      buffer_bytes > kMaxTransferBytes / count) {
    return fail(Errc::kInvalidArgument,
                "cannot make a pool of {} buffers of {} bytes: it holds from 1 byte to 1 TiB, in "
                "at most {} buffers",
                count, buffer_bytes, kStillUsed - 1);
  }
  auto state = std::make_unique<detail::BufferPoolState>();
  state->buffer_bytes = buffer_bytes;
  state->stride_bytes = round_up(buffer_bytes, os::kCacheLineBytes);
  FARBLOCK_TRY(assign(state->region, domain.allocate(count * state->stride_bytes, access)));
  state->handle = detail::Internals::state(state->region);
  detail::state_of(state->handle)->divide_into_buffers(state->stride_bytes);
  state->given_back = std::vector<std::atomic<bool>>(count);
  state->next_free = std::vector<std::atomic<std::uint32_t>>(count);
  for (std::uint32_t index = 0; index < count; ++index) state->next_free[index] = index + 1;
  return BufferPool(std::move(state));
}

std::optional<std::uint32_t> BufferPool::take() const {
  detail::BufferPoolState& pool = state();
  std::uint64_t top = pool.top.load(std::memory_order_acquire);
  for (;;) {
    const auto index = static_cast<std::uint32_t>(top);
    if (index == pool.next_free.size()) return pool.take_deferred();
    const std::uint32_t next_free = pool.next_free[index].load(std::memory_order_relaxed);
    if (pool.top.compare_exchange_weak(top, next_top(top, next_free), std::memory_order_acquire)) {
      pool.next_free[index].store(kTaken, std::memory_order_relaxed);
      pool.given_back[index].store(false, std::memory_order_relaxed);
      return index;
    }
  }
}

Errc BufferPool::give_back(std::uint64_t index) const {
  detail::BufferPoolState& pool = state();
  std::uint32_t taken = kTaken;
  if (index >= pool.next_free.size() ||
      !pool.next_free[index].compare_exchange_strong(taken, 0, std::memory_order_relaxed)) {
    return Errc::kInvalidArgument;
  }
  pool.given_back[index].store(true, std::memory_order_relaxed);
  if (pool.is_in_use(index)) {
    ++pool.still_used;
    pool.next_free[index] = kStillUsed;
    return Errc::kOk;
  }
  std::uint64_t top = pool.top.load(std::memory_order_relaxed);
  do {
    pool.next_free[index].store(static_cast<std::uint32_t>(top), std::memory_order_relaxed);
  } while (!pool.top.compare_exchange_weak(top, next_top(top, index), std::memory_order_release,
                                           std::memory_order_relaxed));
  return Errc::kOk;
}

Slice BufferPool::slice(std::uint64_t index, std::size_t length_bytes) const {
  const detail::BufferPoolState& pool = state();
  const bool inside = index < pool.next_free.size() && length_bytes <= pool.buffer_bytes;
  Slice buffer = pool.region.slice(inside ? offset_bytes(index) : SIZE_MAX, length_bytes);
  if (inside && pool.given_back[index].load(std::memory_order_relaxed)) {
    buffer.region = &detail::RegionHandle::none();
  }
  return buffer;
}

Slice BufferPool::slice(std::uint64_t index) const { return slice(index, state().buffer_bytes); }

std::uint64_t BufferPool::offset_bytes(std::uint64_t index) const {
  return index * state().stride_bytes;
}

Region& BufferPool::region() const { return state().region; }

}  // namespace farblock::fabric
