#include "net/rdma/queues/completion_queue.h"

#include <algorithm>
#include <atomic>

#include "net/rdma/device/memory.h"
#include "net/rdma/device/topology.h"
#include "os/error.h"

namespace farblock::net::rdma {

Error explain(ibv_wc_status status) {
  const char* text = ibv_wc_status_str(status);
  switch (status) {
    case IBV_WC_WR_FLUSH_ERR: return {Errc::kDisconnected, "the connection was closed or broken"};
    case IBV_WC_REM_ACCESS_ERR:
      return make_error(Errc::kAccessDenied,
                        "the peer's device refused a key that is wrong or withdrawn ({})", text);
    case IBV_WC_RETRY_EXC_ERR:
      return make_error(Errc::kDisconnected, "the peer's device has stopped answering ({})", text);
    case IBV_WC_LOC_PROT_ERR:
      return make_error(Errc::kAccessDenied,
                        "our own buffer is read-only or no longer registered ({})", text);
    case IBV_WC_LOC_LEN_ERR:
    case IBV_WC_REM_INV_REQ_ERR:
    case IBV_WC_BAD_RESP_ERR:
      return make_error(Errc::kProtocol, "a work request was malformed ({})", text);
    default: return make_error(Errc::kIo, "a work request failed ({})", text);
  }
}

Result<std::unique_ptr<CompletionQueue>> CompletionQueue::create(const Device& device,
                                                                 ibv_comp_channel* channel,
                                                                 std::uint32_t capacity,
                                                                 std::uint32_t headroom,
                                                                 std::optional<unsigned> cpu) {
  // The interrupts of workers that are not pinned are spread over the device's vectors.
  static std::atomic<unsigned> unpinned_queues{0};
  const int vector = cpu ? vector_for(device, *cpu)
                         : static_cast<int>(unpinned_queues++ % device.completion_vectors());
  auto made = std::make_unique<CompletionQueue>();
  made->queue_.reset(
      ibv_create_cq(device.context(), static_cast<int>(capacity), made.get(), channel, vector));
  if (!made->queue_) {
    constexpr std::size_t kUsualEntryBytes = 64;
    return fail(
        pinning_error("create a completion queue", device, capacity * kUsualEntryBytes, errno));
  }
  made->reservable_ = capacity - headroom;
  return made;
}

bool CompletionQueue::reserve(std::uint32_t entries) {
  if (broken || entries > reservable_ - reserved_) return false;
  reserved_ += entries;
  return true;
}

void CompletionQueue::fetch() {
  const int count = ibv_poll_cq(get(), kBatch, batch_.data());
  broken |= count < 0;
  held_ = std::max(count, 0);
  ++fetched_;
}

bool CompletionQueue::arm() {
  if (!armed_) {
    armed_ = ibv_req_notify_cq(get(), 0) == 0;
    broken |= !armed_;
  }
  // A completion that came before the request raises no event.
  if (held_ == 0) fetch();
  return held_ == 0 && !broken;
}

bool CompletionQueue::has_passed(Position position) const {
  const auto batch = static_cast<std::uint64_t>(position);
  return emptied_ > batch || handled_ > batch + queue_->cqe / kBatch + 1;
}

}  // namespace farblock::net::rdma
