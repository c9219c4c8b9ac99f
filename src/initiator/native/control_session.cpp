#include "initiator/native/control_session.h"

#include <algorithm>
#include <future>

#include "os/error.h"
#include "protocol/native/io.h"

namespace farblock::initiator::native {

Result<ControlContext> make_control_context(SessionConfig& config) {
  auto context = ControlContext::create();
  FARBLOCK_TRY(context);
  DiskOptions& options = config.disk;
  options.log = context->guard(std::move(options.log));
  // UCX has one log for the process, and one lock for it.
  options.fabric.log =
      context->guard(std::move(options.fabric.log), config.addresses.front().scheme == "ucx");
  return context;
}

ControlSession::ControlSession(SessionConfig config, ControlContext context,
                               std::unique_ptr<ControlLink> link)
    : config_(std::move(config)),
      state_([this] { strand_.wake(); }),
      context_(std::move(context)),
      link_(std::move(link)),
      control_(config_, *link_, state_, flush_tracker_) {
  strand_.start([this](TimePoint now) {
    const TimePoint deadline = control_.advance(now);
    return closing_ && control_.closed() ? std::nullopt : std::optional(deadline);
  });
}

ControlSession::~ControlSession() {
  strand_.post([this] {
    closing_ = true;
    control_.close();
  });
  strand_.join();
}

DiskInfo ControlSession::info() const {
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

std::string ControlSession::explain(Errc status) const {
  if (status == failure()) return state_.cause().message;
  if (status == Errc::kTimedOut) {
    return fmt::format("timed out after {:g} s: {}", in_seconds(config_.disk.io_timeout),
                       state_.cause().message);
  }
  if (status == Errc::kDisconnected) {
    return "the connection was lost, and a shared volume's writes are not replayed";
  }
  if (status == Errc::kNoSpace && config_.disk.snapshot) {
    return "the target has run out of space for the old blocks of the snapshot, and has given it "
           "up; free space there, and open the disk anew";
  }
  if (status == Errc::kDataLost && !config_.disk.snapshot) {
    return "a sync failed or the target's host restarted, so writes since the last flush may "
           "be gone";
  }
  return "";
}

void ControlSession::redirect(std::vector<DiskAddress> addresses, std::optional<Key> key) {
  strand_.post([this, paths = std::move(addresses), new_key = std::move(key)] {
    control_.redirect(paths, new_key);
  });
}

Duration ControlSession::io_timeout() const {
  const Duration timeout = config_.disk.io_timeout;
  return timeout == Duration::zero() ? Duration::max() : timeout;
}

Result<block::WriteMark> ControlSession::write_mark() {
  return state_.await_mark(state_.request_mark(), io_timeout());
}

Result<block::ExtentMap> ControlSession::extents(block::Extent range) {
  return state_.await_extents(range, io_timeout());
}

void ControlSession::begin_claim(ResumeState* resume, AttachOptions options) {
  claim_ = reattach(std::move(options), [&] { flush_tracker_.mirror_to(resume); });
}

void ControlSession::begin_reading(AttachOptions options) {
  reattach(std::move(options), [&] { flush_tracker_.note_release(); });
}

Result<> ControlSession::await_claim(Duration timeout) {
  return state_.await_claim(claim_.load(), timeout);
}

Result<> ControlSession::release(AttachOptions options) {
  Result<> flushed = flush_tracker_.needs_flush() ? flush() : Result<>();
  // The writer has not seen this failure, so its own next flush must fail too.
  if (!flushed && !flush_tracker_.needs_flush()) flush_tracker_.note_loss();
  const bool was_attached = attached();
  const bool pauses = options.access == AttachOptions::Access::kPause;
  const ClaimRequestId request = reattach(std::move(options), [&] {
    pauses ? flush_tracker_.mirror_to(nullptr) : flush_tracker_.note_release();
  });
  // If the target does not hear of it, the claim ends with the connection.
  if (was_attached) static_cast<void>(state_.await_claim(request, config_.disk.control_timeout));
  return flushed;
}

// `prepare` runs in the strand, so that no attach reply comes between it and the request.
ClaimRequestId ControlSession::reattach(AttachOptions options,
                                        const std::function<void()>& prepare) {
  // Shared, because this call may return before set_value() does.
  const auto request = std::make_shared<std::promise<ClaimRequestId>>();
  auto posted = request->get_future();
  strand_.post([&, request] {
    prepare();
    request->set_value(control_.reattach(std::move(options)));
  });
  return posted.get();
}

}  // namespace farblock::initiator::native
