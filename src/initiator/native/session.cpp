// A session: its thread, its buffers, and the calls that wait for it.
#include "initiator/session.h"

#include <algorithm>
#include <thread>

#include "initiator/facade.h"
#include "initiator/native/control_client.h"
#include "initiator/native/io_queue.h"
#include "os/error.h"
#include "os/fd.h"
#include "os/thread/thread.h"

namespace farblock::initiator {
namespace {

constexpr Duration kWithdrawAgainAfter = std::chrono::microseconds(200);

class RemoteSession final : public Session, public std::enable_shared_from_this<RemoteSession> {
 public:
  RemoteSession(SessionConfig config, const fabric::Domain& domain,
                std::unique_ptr<fabric::Worker> worker)
      : config_(std::move(config)),
        domain_(domain),
        state_([this] { worker_->post([] {}); }),
        attachment_(config_, *worker, state_, flush_tracker_),
        worker_(std::move(worker)) {}

  ~RemoteSession() override {
    worker_->post([this] {
      stopping_ = true;
      attachment_.close();
    });
  }

  Result<> start_thread() {
    auto thread = os::start_thread("fb-session", [this] { run(); });
    FARBLOCK_TRY(thread);
    thread_ = std::move(*thread);
    return {};
  }

  [[nodiscard]] DiskInfo info() const override {
    using protocol::VolumeDescriptor;
    const VolumeDescriptor facts = state_.facts();
    return {facts.size_bytes,
            facts.block_size_bytes,
            (facts.flags & VolumeDescriptor::kReadOnly) != 0,
            (facts.flags & VolumeDescriptor::kInRam) != 0,
            (facts.flags & VolumeDescriptor::kShared) != 0,
            facts.max_request_bytes,
            std::min<std::uint32_t>(facts.max_segments, protocol::kMaxSegments),
            facts.max_queues,
            std::min<std::uint32_t>(facts.max_depth, protocol::kMaxDepth),
            config_.addresses.front().scheme};
  }

  Result<std::unique_ptr<QueueBackend>> open_queue(std::uint32_t depth) override {
    auto queue = RemoteQueue::open({shared_from_this(), config_.disk, state_, flush_tracker_},
                                   domain_, depth);
    FARBLOCK_TRY(queue);
    return std::unique_ptr<QueueBackend>(std::move(*queue));
  }

  Result<std::shared_ptr<Memory>> allocate(std::size_t size_bytes) override {
    return adopt(domain_.allocate(size_bytes, fabric::Access::kReadWrite));
  }

  Result<std::shared_ptr<Memory>> register_memory(std::span<std::byte> memory, int fd,
                                                  std::uint64_t fd_offset_bytes) override {
    return adopt(
        domain_.register_memory(memory, {fabric::Access::kReadWrite, fd, fd_offset_bytes}));
  }

  Result<Buffer> register_buffer(std::span<std::byte> memory,
                                 fabric::RegionOptions options) override {
    options.access = fabric::Access::kReadWrite;
    return Internals::make_buffer(*this, adopt(domain_.register_memory(memory, options)));
  }

  [[nodiscard]] std::string explain(Errc status) const override {
    if (status == state_.standing().ended) return state_.cause().message;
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

  [[nodiscard]] std::optional<Error> failure() const override {
    return ended() ? std::optional(state_.cause()) : std::nullopt;
  }

  Result<> wait_attached(Duration timeout) override { return state_.wait(std::nullopt, timeout); }
  [[nodiscard]] bool attached() const override { return state_.standing().session != 0; }
  [[nodiscard]] bool ended() const override { return state_.standing().ended != Errc::kOk; }
  void abandon(Error why) override { state_.end(std::move(why)); }

  [[nodiscard]] SessionStatus status() const override { return state_.status(); }

  void redirect(std::vector<DiskAddress> addresses, std::optional<Key> key) override {
    worker_->post([this, paths = std::move(addresses), secret = std::move(key)] {
      attachment_.redirect(paths, secret);
    });
  }

  Result<block::WriteMark> write_mark() override {
    const Duration timeout = config_.disk.io_timeout;
    return state_.await_mark(state_.want_mark(),
                             timeout == Duration::zero() ? Duration::max() : timeout);
  }

  void begin_claim(ResumeState* resume, AttachOptions wish) override {
    claim_ = reattach(std::move(wish), [&] { flush_tracker_.mirror_to(resume); });
  }

  void begin_reading(AttachOptions wish) override {
    reattach(std::move(wish), [&] { flush_tracker_.note_release(); });
  }

  Result<> await_claim(Duration timeout) override { return state_.wait(claim_.load(), timeout); }

  Result<> release(AttachOptions wish) override {
    Result<> flushed = flush_tracker_.needs_flush() ? flush() : Result<>();
    const bool was_attached = attached();
    const bool pauses = wish.access == AttachOptions::Access::kPause;
    const ClaimRequestId intent = reattach(std::move(wish), [&] {
      pauses ? flush_tracker_.mirror_to(nullptr) : flush_tracker_.note_release();
    });
    // If the target does not hear of it, the claim ends with the connection.
    if (was_attached) static_cast<void>(state_.wait(intent, config_.disk.control_timeout));
    return flushed;
  }

 private:
  class RegisteredMemory final : public RemoteMemory {
   public:
    RegisteredMemory(std::shared_ptr<RemoteSession> session, fabric::Region region)
        : session_(std::move(session)), region_(std::move(region)) {
      bytes = {region_.data(), region_.size_bytes()};
      descriptor = region_.remote().serialize();
    }
    ~RegisteredMemory() override { session_->free_index(index); }
    Result<> release() override { return session_->withdraw(region_); }

   private:
    std::shared_ptr<RemoteSession> session_;
    fabric::Region region_;
  };

  void run() {
    for (;;) {
      const bool worked = worker_->poll();
      const TimePoint now = os::now();
      const TimePoint deadline = attachment_.advance(now);
      if (stopping_ && attachment_.closed()) return;
      worker_->submit();
      if (!worked && worker_->arm()) os::wait_readable(worker_->fd(), deadline - now);
    }
  }

  // `prepare` runs on the session's thread, so that no answer to an attach can come between the
  // two.
  template <typename Prepare>
  ClaimRequestId reattach(AttachOptions wish, const Prepare& prepare) {
    std::mutex mutex;
    std::condition_variable done;
    std::optional<ClaimRequestId> intent;
    worker_->post([&] {
      prepare();
      attachment_.reattach(ClaimRequestId{++intents_}, std::move(wish));
      const std::lock_guard lock(mutex);
      intent = ClaimRequestId{intents_};
      done.notify_one();
    });
    std::unique_lock lock(mutex);
    done.wait(lock, [&] { return intent.has_value(); });
    return *intent;
  }

  Result<> flush() {
    Disk disk = make_disk(shared_from_this(), config_.disk);
    auto flushed = disk.flush();
    // It is not the writer who has been told, so the writer's own next flush must fail too.
    if (!flushed && !flush_tracker_.needs_flush()) flush_tracker_.note_loss();
    return flushed;
  }

  Result<std::shared_ptr<Memory>> adopt(Result<fabric::Region> region) {
    FARBLOCK_TRY(region);
    const std::uint32_t stated = state_.facts().max_regions;
    const std::size_t limit = stated == 0 ? protocol::kMaxRegions : stated;
    const std::lock_guard lock(indices_mutex_);
    const std::size_t index = std::find(indices_.begin(), indices_.end(), false) - indices_.begin();
    if (index >= limit) {
      return fail(Errc::kNoResources, "this disk allows {} buffers; use fewer and larger ones",
                  limit);
    }
    indices_.resize(std::max(indices_.size(), index + 1));
    indices_[index] = true;
    auto memory = std::make_shared<RegisteredMemory>(shared_from_this(), std::move(*region));
    memory->index = static_cast<std::uint32_t>(index);
    memory->serial = ++serials_;
    return std::shared_ptr<Memory>(std::move(memory));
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
      state_.help_withdraw();
      std::this_thread::sleep_for(kWithdrawAgainAfter);
    }
    return {};
  }

  const SessionConfig config_;
  const fabric::Domain domain_;
  FlushTracker flush_tracker_;
  SessionState state_;

  std::mutex indices_mutex_;
  std::vector<bool> indices_;  // Which are in use.
  std::uint64_t serials_ = 0;

  std::atomic<ClaimRequestId> claim_{};

  // The session's thread's.
  Attachment attachment_;
  std::uint64_t intents_ = 0;
  bool stopping_ = false;
  const std::unique_ptr<fabric::Worker> worker_;
  std::jthread thread_;
};

}  // namespace

Result<std::shared_ptr<Session>> open_session(const std::vector<std::string>& addresses,
                                              const DiskOptions& options,
                                              SessionOptions session_options) {
  auto config = make_session_config(addresses, options, std::move(session_options));
  FARBLOCK_TRY(config);
  auto domain = open_domain(*config);
  FARBLOCK_TRY(domain);
  auto worker = fabric::Worker::create(*domain);
  FARBLOCK_TRY(worker);
  auto session = std::make_shared<RemoteSession>(std::move(*config), *domain, std::move(*worker));
  FARBLOCK_TRY(session->start_thread());
  return std::shared_ptr<Session>(std::move(session));
}

}  // namespace farblock::initiator
