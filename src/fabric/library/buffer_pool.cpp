// The pool of registered buffers: a lock-free stack of indices.
#include "farblock/fabric_pool.h"
#include "os/bytes.h"
#include "os/cache.h"
#include "os/error.h"

namespace farblock::fabric {
namespace {

constexpr std::uint32_t kTaken = 0xffffffff;

// The top of the stack has an index in its low half. The high half counts changes, so that a thread
// that was held up cannot mistake a buffer that has been out and back for an unchanged stack.
std::uint64_t next_top(std::uint64_t top, std::uint32_t index) {
  return ((top >> 32) + 1) << 32 | index;
}

}  // namespace

class detail::BufferPoolState {
 public:
  Region region;
  std::size_t buffer_bytes = 0;
  std::size_t stride_bytes = 0;
  /// For each buffer: kTaken, or the next free one. The last free one has the count of buffers.
  std::vector<std::atomic<std::uint32_t>> below;
  std::atomic<std::uint64_t> top{0};
};

BufferPool::BufferPool(std::unique_ptr<detail::BufferPoolState> state) : state_(std::move(state)) {}
BufferPool::BufferPool(BufferPool&&) noexcept = default;
BufferPool& BufferPool::operator=(BufferPool&&) noexcept = default;
BufferPool::~BufferPool() = default;

Result<BufferPool> BufferPool::create(const Domain& domain, std::uint32_t count,
                                      std::size_t buffer_bytes, Access access) {
  if (count == 0 || count == kTaken || buffer_bytes == 0 ||
      buffer_bytes > kMaxTransferBytes / count) {
    return fail(Errc::kInvalidArgument,
                "cannot make a pool of {} buffers of {} bytes: it holds from 1 byte to 1 TiB",
                count, buffer_bytes);
  }
  auto state = std::make_unique<detail::BufferPoolState>();
  state->buffer_bytes = buffer_bytes;
  state->stride_bytes = round_up(buffer_bytes, os::kCacheLineBytes);
  auto region = domain.allocate(count * state->stride_bytes, access);
  FARBLOCK_TRY(region);
  state->region = std::move(*region);
  state->below = std::vector<std::atomic<std::uint32_t>>(count);
  for (std::uint32_t index = 0; index < count; ++index) state->below[index] = index + 1;
  return BufferPool(std::move(state));
}

std::optional<std::uint32_t> BufferPool::take() const {
  std::uint64_t top = state_->top.load(std::memory_order_acquire);
  for (;;) {
    const auto index = static_cast<std::uint32_t>(top);
    if (index == state_->below.size()) return std::nullopt;
    const std::uint32_t below = state_->below[index].load(std::memory_order_relaxed);
    if (state_->top.compare_exchange_weak(top, next_top(top, below), std::memory_order_acquire)) {
      state_->below[index].store(kTaken, std::memory_order_relaxed);
      return index;
    }
  }
}

Errc BufferPool::give_back(std::uint64_t index) const {
  std::uint32_t taken = kTaken;
  if (index >= state_->below.size() ||
      !state_->below[index].compare_exchange_strong(taken, 0, std::memory_order_relaxed)) {
    return Errc::kInvalidArgument;
  }
  std::uint64_t top = state_->top.load(std::memory_order_relaxed);
  do {
    state_->below[index].store(static_cast<std::uint32_t>(top), std::memory_order_relaxed);
  } while (!state_->top.compare_exchange_weak(top, next_top(top, index), std::memory_order_release,
                                              std::memory_order_relaxed));
  return Errc::kOk;
}

Slice BufferPool::slice(std::uint64_t index, std::size_t length_bytes) const {
  const bool inside = index < state_->below.size() && length_bytes <= state_->buffer_bytes;
  return state_->region.slice(inside ? offset_bytes(index) : SIZE_MAX, length_bytes);
}

Slice BufferPool::slice(std::uint64_t index) const { return slice(index, state_->buffer_bytes); }

std::uint64_t BufferPool::offset_bytes(std::uint64_t index) const {
  return index * state_->stride_bytes;
}

Region& BufferPool::region() const { return state_->region; }

}  // namespace farblock::fabric
