// A session with a target: its control thread, its buffers, and the calls that wait for the thread.
#include "initiator/session.h"

#include <algorithm>
#include <future>
#include <thread>

#include "initiator/native/control_client.h"
#include "initiator/native/io_queue.h"
#include "os/error.h"
#include "os/fd.h"
#include "os/thread/thread.h"

namespace farblock::initiator {
namespace native {
namespace {

constexpr Duration kWithdrawRetryDelay = std::chrono::microseconds(200);

class Session final : public initiator::Session, public std::enable_shared_from_this<Session> {
 public:
  Session(SessionConfig config, const fabric::Domain& domain,
          std::unique_ptr<fabric::Worker> worker)
      : config_(std::move(config)),
        domain_(domain),
        state_([this] { worker_->post([] {}); }),
        control_(config_, *worker, state_, flush_tracker_),
        worker_(std::move(worker)) {}

  ~Session() override {
    worker_->post([this] {
      stopping_ = true;
      control_.close();
    });
  }

  Result<> start_thread() {
    return assign(thread_, os::start_thread("fb-session", [this] { run(); }));
  }

  [[nodiscard]] DiskInfo info() const override {
    using protocol::VolumeDescriptor;
    const VolumeDescriptor volume = state_.volume();
    return {volume.size_bytes,
            volume.block_size_bytes,
            (volume.flags & VolumeDescriptor::kReadOnly) != 0,
            (volume.flags & VolumeDescriptor::kInRam) != 0,
            (volume.flags & VolumeDescriptor::kShared) != 0,
            volume.max_request_bytes,
            std::min<std::uint32_t>(volume.max_segments, protocol::kMaxSegments),
            volume.max_queues,
            std::min<std::uint32_t>(volume.max_depth, protocol::kMaxDepth),
            config_.addresses.front().scheme};
  }

  Result<std::unique_ptr<QueueBackend>> open_queue(std::uint32_t depth) override {
    return IoQueue::open({shared_from_this(), config_.disk, state_, flush_tracker_}, domain_,
                         depth);
  }

  Result<std::shared_ptr<Memory>> allocate(std::size_t size_bytes) override {
    return make_memory(domain_.allocate(size_bytes, fabric::Access::kReadWrite));
  }

  Result<std::shared_ptr<Memory>> register_memory(std::span<std::byte> memory,
                                                  fabric::RegionOptions options) override {
    options.access = fabric::Access::kReadWrite;
    return make_memory(domain_.register_memory(memory, options));
  }

  [[nodiscard]] std::string explain(Errc status) const override {
    if (status == failure()) return state_.cause().message;
    if (status == Errc::kTimedOut) {
      return fmt::format("timed out after {:g} s: {}", in_seconds(config_.disk.io_timeout),
                         state_.cause().message);
    }
    if (status == Errc::kDisconnected) {
      return "the connection was lost, and a shared volume's writes are not replayed";
    }
    if (status == Errc::kDataLost) {
      return "a sync failed or the target's host restarted, so writes since the last flush may "
             "be gone";
    }
    return "";
  }

  Result<> wait_attached(Duration timeout) override { return state_.await_path(timeout); }
  [[nodiscard]] bool attached() const override { return state_.path_status().session != 0; }
  [[nodiscard]] Errc failure() const override { return state_.path_status().ended; }
  void abandon(Error why) override { state_.end(std::move(why)); }
  [[nodiscard]] SessionStatus status() const override { return state_.status(); }

  void redirect(std::vector<DiskAddress> addresses, std::optional<Key> key) override {
    worker_->post([this, paths = std::move(addresses), new_key = std::move(key)] {
      control_.redirect(paths, new_key);
    });
  }

  Result<block::WriteMark> write_mark() override {
    const Duration timeout = config_.disk.io_timeout;
    return state_.await_mark(state_.request_mark(),
                             timeout == Duration::zero() ? Duration::max() : timeout);
  }

  void begin_claim(ResumeState* resume, AttachOptions options) override {
    claim_ = reattach(std::move(options), [&] { flush_tracker_.mirror_to(resume); });
  }

  void begin_reading(AttachOptions options) override {
    reattach(std::move(options), [&] { flush_tracker_.note_release(); });
  }

  Result<> await_claim(Duration timeout) override {
    return state_.await_claim(claim_.load(), timeout);
  }

  Result<> release(AttachOptions options) override {
    Result<> flushed = flush_tracker_.needs_flush() ? flush() : Result<>();
    const bool was_attached = attached();
    const bool pauses = options.access == AttachOptions::Access::kPause;
    const ClaimRequestId request = reattach(std::move(options), [&] {
      pauses ? flush_tracker_.mirror_to(nullptr) : flush_tracker_.note_release();
    });
    // If the target does not hear of it, the claim ends with the connection.
    if (was_attached) static_cast<void>(state_.await_claim(request, config_.disk.control_timeout));
    return flushed;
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

  void run() {
    for (;;) {
      const bool worked = worker_->poll();
      const TimePoint now = os::now();
      const TimePoint deadline = control_.advance(now);
      if (stopping_ && control_.closed()) return;
      worker_->submit();
      if (!worked && worker_->arm()) os::wait_readable(worker_->fd(), deadline - now);
    }
  }

  // `prepare` runs on the control thread, so that no attach reply comes between it and the request.
  template <typename Prepare>
  ClaimRequestId reattach(AttachOptions options, const Prepare& prepare) {
    // Shared, because this call may return before set_value() does.
    const auto request = std::make_shared<std::promise<ClaimRequestId>>();
    auto posted = request->get_future();
    worker_->post([&, request] {
      prepare();
      request->set_value(control_.reattach(std::move(options)));
    });
    return posted.get();
  }

  Result<> flush() {
    Disk disk = make_disk(shared_from_this(), config_.disk);
    auto flushed = disk.flush();
    // The writer has not seen this failure, so its own next flush must fail too.
    if (!flushed && !flush_tracker_.needs_flush()) flush_tracker_.note_loss();
    return flushed;
  }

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

  const SessionConfig config_;
  const fabric::Domain domain_;
  FlushTracker flush_tracker_;
  SessionState state_;

  std::mutex indices_mutex_;
  std::vector<bool> indices_;  // Which region indices are in use.
  std::uint64_t serials_ = 0;

  std::atomic<ClaimRequestId> claim_{};

  // Only the control thread uses the next two.
  ControlClient control_;
  bool stopping_ = false;
  const std::unique_ptr<fabric::Worker> worker_;
  std::jthread thread_;
};

}  // namespace
}  // namespace native

Result<std::shared_ptr<Session>> open_session(const std::vector<std::string>& addresses,
                                              const DiskOptions& options,
                                              SessionOptions session_options) {
  auto config = make_session_config(addresses, options, std::move(session_options));
  FARBLOCK_TRY(config);
  auto domain = open_domain(*config);
  FARBLOCK_TRY(domain);
  auto worker = fabric::Worker::create(*domain);
  FARBLOCK_TRY(worker);
  auto session = std::make_shared<native::Session>(std::move(*config), *domain, std::move(*worker));
  FARBLOCK_TRY(session->start_thread());
  return session;
}

}  // namespace farblock::initiator
