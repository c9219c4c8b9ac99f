#include "net/rdma/queues/receive_pool.h"

#include <algorithm>

#include "os/error.h"

namespace farblock::net::rdma {
namespace {

constexpr std::size_t kUsualReceiveRequestBytes = 32;

}  // namespace

Result<> ReceivePool::grow(std::uint32_t count) {
  FARBLOCK_ASSERT(size() + count <= buffers_.capacity());
  auto block =
      PinnedBuffer::create(pd_, std::size_t{count} * buffer_bytes_, IBV_ACCESS_LOCAL_WRITE);
  FARBLOCK_TRY(block);
  for (std::uint32_t index = 0; index < count; ++index) {
    tag_.number = size();
    Buffer& buffer = buffers_.emplace_back();
    buffer.range = block->range(std::size_t{index} * buffer_bytes_, buffer_bytes_);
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

int ReceivePool::post(ibv_srq* queue) {
  ibv_recv_wr* chain = std::exchange(released_, nullptr);
  ibv_recv_wr* refused = nullptr;
  return chain == nullptr ? 0 : ibv_post_srq_recv(queue, chain, &refused);
}

void ReceivePool::clear() {
  released_ = nullptr;
  buffers_.clear();
  blocks_.clear();
}

std::uint32_t SharedReceiveQueue::capacity_on(const Device& device, std::uint32_t wanted) {
  const ibv_device_attr& limits = device.limits();
  if (limits.max_srq == 0) return 0;
  // A completion queue has to hold all of them, and its links' sends besides.
  return std::min<std::uint32_t>(wanted, std::min(limits.max_srq_wr, limits.max_cqe / 2));
}

Result<> SharedReceiveQueue::open() {
  ibv_srq_init_attr wanted{.attr = {.max_wr = capacity_, .max_sge = 1}};
  queue_.reset(ibv_create_srq(pd_.handle.get(), &wanted));
  if (queue_) return {};
  return fail(pinning_error("create a shared receive queue", *pd_.device,
                            capacity_ * kUsualReceiveRequestBytes, errno));
}

void SharedReceiveQueue::close() {
  queue_.reset();
  pool.clear();
  broken = false;
}

}  // namespace farblock::net::rdma
