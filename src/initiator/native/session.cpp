// A session with a target: its control link, its queues and its buffers.
#include "initiator/session.h"

#include <algorithm>
#include <thread>

#include "initiator/native/control_session.h"
#include "initiator/native/io_queue.h"
#include "initiator/native/relayed_link.h"
#include "os/error.h"

namespace farblock::initiator {
namespace native {
namespace {

constexpr Duration kWithdrawRetryDelay = std::chrono::microseconds(200);

class Session final : public ControlSession, public std::enable_shared_from_this<Session> {
 public:
  Session(SessionConfig config, const ControlContext& context, std::unique_ptr<RelayedLink> link,
          const fabric::Domain& domain)
      : ControlSession(std::move(config), context, std::move(link)), domain_(domain) {}

  Result<std::unique_ptr<QueueBackend>> open_queue(std::uint32_t depth) override {
    return IoQueue::open({shared_from_this(), config_.disk, state_, flush_tracker_, &folder_},
                         domain_, depth);
  }

  Result<std::shared_ptr<Memory>> allocate(std::size_t size_bytes) override {
    return make_memory(domain_.allocate(size_bytes, fabric::Access::kReadWrite));
  }

  Result<std::shared_ptr<Memory>> register_memory(std::span<std::byte> memory,
                                                  fabric::RegionOptions options) override {
    options.access = fabric::Access::kReadWrite;
    return make_memory(domain_.register_memory(memory, options));
  }

 private:
  class SessionMemory final : public RegionMemory {
   public:
    SessionMemory(std::shared_ptr<Session> session, fabric::Region region)
        : session_(std::move(session)), region_(std::move(region)) {
      bytes = {region_.data(), region_.size_bytes()};
      descriptor = region_.remote().serialize();
    }
    ~SessionMemory() override { session_->free_index(index); }
    Result<> release() override { return session_->withdraw(region_); }

   private:
    std::shared_ptr<Session> session_;
    fabric::Region region_;
  };

  Result<> flush() override { return make_disk(shared_from_this(), config_.disk).flush(); }

  Result<std::shared_ptr<Memory>> make_memory(Result<fabric::Region> region) {
    FARBLOCK_TRY(region);
    const std::uint32_t stated = state_.volume().max_regions;
    const std::size_t limit = stated == 0 ? protocol::kMaxRegions : stated;
    const std::lock_guard lock(indices_mutex_);
    const std::size_t index = std::find(indices_.begin(), indices_.end(), false) - indices_.begin();
    if (index >= limit) {
      return fail(Errc::kNoResources, "this disk allows {} buffers; use fewer and larger ones",
                  limit);
    }
    indices_.resize(std::max(indices_.size(), index + 1));
    indices_[index] = true;
    auto memory = std::make_shared<SessionMemory>(shared_from_this(), std::move(*region));
    memory->index = static_cast<std::uint32_t>(index);
    memory->serial = ++serials_;
    return memory;
  }

  void free_index(std::uint32_t index) {
    const std::lock_guard lock(indices_mutex_);
    indices_[index] = false;
  }

  Result<> withdraw(fabric::Region& region) {
    const TimePoint deadline = after(os::now(), config_.disk.control_timeout);
    while (region.withdraw() != Errc::kOk) {
      if (os::now() >= deadline) {
        return fail(
            Errc::kTimedOut,
            "the target may still touch a buffer after {:g} s; keep the memory, and release "
            "it again once the target has resumed or ended",
            in_seconds(config_.disk.control_timeout));
      }
      state_.poll_for_deregistration();
      std::this_thread::sleep_for(kWithdrawRetryDelay);
    }
    return {};
  }

  // The disk's own. A target can reach all of a domain's regions on rdma and ucx.
  const os::WorkingFolder folder_;
  const fabric::Domain domain_;

  std::mutex indices_mutex_;
  std::vector<bool> indices_;  // Which region indices are in use.
  std::uint64_t serials_ = 0;
};

}  // namespace
}  // namespace native

Result<std::shared_ptr<Session>> open_session(const std::vector<std::string>& addresses,
                                              const DiskOptions& options,
                                              SessionOptions session_options) {
  auto config = make_session_config(addresses, options, std::move(session_options));
  FARBLOCK_TRY(config);
  const auto context = native::make_control_context(*config);
  FARBLOCK_TRY(context);
  std::string address;
  const auto domain = open_domain(*config, &address);
  if (!domain) {
    context->give_up();
    return fail(domain.error());
  }
  auto worker = native::ControlWorker::acquire(context->threads(), *config, address);
  if (!worker) {
    context->give_up();
    return fail(worker.error(), "cannot attach to {}", config->addresses.front().to_string());
  }
  auto link = std::make_unique<native::RelayedLink>(std::move(*worker), context->strand(),
                                                    config->disk.fabric.log);
  return context->own(new native::Session(std::move(*config), *context, std::move(link), *domain));
}

}  // namespace farblock::initiator
