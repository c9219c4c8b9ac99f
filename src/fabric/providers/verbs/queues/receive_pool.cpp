#include "fabric/providers/verbs/queues/receive_pool.h"

#include <algorithm>

#include "os/error.h"

namespace farblock::fabric::verbs {
namespace {

constexpr std::uint32_t kMaxSharedBuffers = 8192;
constexpr std::uint32_t kPooledBuffers = 256;
/// A shared pool grows by so many buffers at a time.
constexpr std::uint32_t kGrowthBuffers = 64;
constexpr std::size_t kUsualReceiveRequestBytes = 32;

}  // namespace

Result<> ReceivePool::grow(std::uint32_t count) {
  FARBLOCK_ASSERT(size() + count <= buffers_.capacity());
  auto block = PinnedBuffer::create(pd_, count * kMessageBytes, IBV_ACCESS_LOCAL_WRITE);
  FARBLOCK_TRY(block);
  for (std::uint32_t index = 0; index < count; ++index) {
    tag_.number = size();
    Buffer& buffer = buffers_.emplace_back();
    buffer.range = block->range(index * kMessageBytes, kMessageBytes);
    buffer.request = {.wr_id = tag_.pack(), .sg_list = &buffer.range, .num_sge = 1};
    release(tag_.number);
  }
  blocks_.push_back(std::move(*block));
  return {};
}

int ReceivePool::post(ibv_qp* pair) {
  ibv_recv_wr* chain = std::exchange(released_, nullptr);
  if (chain == nullptr) return 0;
  ibv_recv_wr* refused = nullptr;
  return pair->srq != nullptr ? ibv_post_srq_recv(pair->srq, chain, &refused)
                              : ibv_post_recv(pair, chain, &refused);
}

SharedReceiveQueue::SharedReceiveQueue(const ProtectionDomain& pd, std::uint32_t capacity)
    : pool(pd, {WorkTag::Kind::kSharedReceive}, capacity),
      credit_pool(kPooledBuffers),
      capacity_(capacity) {}

Result<std::unique_ptr<SharedReceiveQueue>> SharedReceiveQueue::create(const ProtectionDomain& pd) {
  const ibv_device_attr& limits = pd.device->limits();
  // A completion queue has to hold all of them, and its links' sends besides.
  const auto capacity =
      std::min<std::uint32_t>(kMaxSharedBuffers, std::min(limits.max_srq_wr, limits.max_cqe / 2));
  if (limits.max_srq == 0 || capacity < buffers_for(1)) return nullptr;
  auto made = std::make_unique<SharedReceiveQueue>(pd, capacity);
  ibv_srq_init_attr wanted{.attr = {.max_wr = capacity, .max_sge = 1}};
  made->queue_.reset(ibv_create_srq(pd.handle.get(), &wanted));
  if (!made->queue_) {
    return fail(pinning_error("create a shared receive queue", *pd.device,
                              capacity * kUsualReceiveRequestBytes, errno));
  }
  return made;
}

std::uint32_t SharedReceiveQueue::buffers_for(std::uint32_t links) {
  return round_up(kPooledBuffers + links * (kMinWindow + kUpdateReceives), kGrowthBuffers);
}

Result<> SharedReceiveQueue::join() {
  const std::uint32_t needed = buffers_for(credit_pool.links() + 1);
  if (needed > pool.size()) FARBLOCK_TRY(pool.grow(needed - pool.size()));
  credit_pool.join();
  return {};
}

}  // namespace farblock::fabric::verbs
