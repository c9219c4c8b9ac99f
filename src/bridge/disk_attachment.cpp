#include "bridge/disk_attachment.h"

#include "fabric/setup/providers.h"
#include "os/error.h"
#include "os/thread/thread.h"

namespace farblock::bridge {
namespace {

using initiator::Session;

constexpr Duration kAttachPollInterval = std::chrono::milliseconds(50);
// While the bridge holds a session, only the watchdog ends it with this code.
constexpr Errc kAbandoned = Errc::kCancelled;

Result<std::shared_ptr<Session>> await_session(const DiskConfig& config,
                                               const std::function<bool()>& wanted) {
  auto session = config.tracker->start_session(config.options, config.client_socket);
  FARBLOCK_TRY(session);
  for (bool told = false; wanted();) {
    if ((*session)->wait_attached(kAttachPollInterval)) return session;
    const initiator::SessionStatus status = (*session)->status();
    if (status.ended) FARBLOCK_TRY((*session)->wait_attached());
    if (!status.problem.empty() && !std::exchange(told, true)) {
      log(config.options.log, LogLevel::kInfo, "the client waits: {}", status.problem);
    }
  }
  const std::string problem = (*session)->status().problem;
  return fail(Errc::kCancelled, "{}", problem.empty() ? "the target has not answered" : problem);
}

}  // namespace

Result<std::unique_ptr<DiskAttachment>> DiskAttachment::open(DiskConfig& config,
                                                             std::size_t memory_slots,
                                                             const std::function<bool()>& wanted) {
  config.client_settings = config.tracker->settings_for_client(config.options);
  auto session = await_session(config, wanted);
  FARBLOCK_TRY(session);
  return std::unique_ptr<DiskAttachment>(
      new DiskAttachment(config, std::move(*session), memory_slots));
}

DiskAttachment::DiskAttachment(DiskConfig& config, std::shared_ptr<Session> session,
                               std::size_t memory_slots)
    : config_(config),
      session_(std::move(session)),
      disk_(initiator::make_disk(session_, config.options)),
      buffers_(memory_slots) {}

DiskInfo DiskAttachment::info() const {
  DiskInfo info = session_->info();
  if (!config_.options.writable) info.read_only = true;
  return info;
}

Result<> DiskAttachment::add_memory(std::uint32_t slot, std::span<std::byte> memory, int fd,
                                    std::uint64_t fd_offset_bytes) {
  auto copy = os::Fd::duplicate(fd);
  FARBLOCK_TRY(copy);
  ClientMemory added{memory, std::move(*copy), fd_offset_bytes};
  FARBLOCK_TRY(assign(buffers_[slot], register_with(*session_, added)));
  memory_[slot] = std::move(added);
  return {};
}

Result<Buffer> DiskAttachment::register_with(Session& session, const ClientMemory& memory) {
  if (copies()) return Buffer();
  fabric::RegionOptions options{.fd = memory.fd.get(), .fd_offset_bytes = memory.fd_offset_bytes};
  options.may_pin = false;
  Result<Buffer> buffer = session.register_buffer(memory.bytes, options);
  if (buffer) {
    const bool on_demand = fabric::capabilities_of(session.info().transport).pages_on_demand;
    note_memory_use(on_demand ? MemoryUse::kOnDemand : MemoryUse::kDirect);
  }
  if (buffer || buffer.error().code != Errc::kUnsupported) return buffer;
  if (!config_.client_settings.fixed_memory) {
    note_memory_use(MemoryUse::kCopied, buffer.error().message);
    return Buffer();
  }
  options.may_pin = true;
  buffer = session.register_buffer(memory.bytes, options);
  if (buffer) note_memory_use(MemoryUse::kPinned);
  return buffer;
}

void DiskAttachment::note_memory_use(MemoryUse use, std::string_view why) {
  if (use <= memory_use_) return;
  memory_use_ = use;
  tracker().set_memory_use(use);
  const LogCallback& sink = log_sink();
  if (use == MemoryUse::kCopied) {
    log(sink, LogLevel::kInfo,
        "guest memory: copied through the bridge's buffers, since {}; for zero copy, set "
        "fixed-memory if the guest has no balloon, free page reporting or virtio-mem",
        why);
  } else if (use == MemoryUse::kPinned) {
    log(sink, LogLevel::kInfo,
        "guest memory: pinned, as fixed-memory allows; a balloon, free page reporting or "
        "virtio-mem would corrupt this guest's data");
  } else if (use == MemoryUse::kOnDemand) {
    log(sink, LogLevel::kInfo, "guest memory: on-demand paging, with zero copy");
  } else {
    log(sink, LogLevel::kDebug, "guest memory: direct, and not pinned");
  }
}

Result<std::unique_ptr<BounceBuffer>> DiskAttachment::make_bounce_buffer() {
  auto buffer = disk_.allocate(BounceBuffer::kBytes);
  if (!buffer) return fail(buffer.error(), "cannot make a buffer for the guest's data");
  return std::make_unique<BounceBuffer>(std::move(*buffer));
}

Result<> DiskAttachment::remove_memory(std::uint32_t slot) {
  FARBLOCK_TRY(buffers_[slot].release());
  memory_.erase(slot);
  return {};
}

void DiskAttachment::fail_identity_mismatch() {
  const Error why{
      Errc::kDataLost,
      "the volume is not the one that was open (a new RAM volume, or a replaced or restored file); "
      "restart the client to use it"};
  if (!session_->ended()) log(log_sink(), LogLevel::kError, "{}", why.message);
  session_->abandon(why);
}

void DiskAttachment::with_watchdog(const std::function<void()>& wait) {
  const auto done = os::EventFd::create();
  const auto watch = [&] {
    // The target is not at fault while requests wait for the volume's limits.
    std::uint64_t notices = 0;
    do {
      notices = session_->wait_notices();
      if (os::wait_readable(done->fd(), config_.stop_timeout)) return;
    } while (notices != session_->wait_notices());
    const Error why = make_error(
        kAbandoned, "the target kept a stopping device waiting for {:g} s (--stop-timeout)",
        in_seconds(config_.stop_timeout));
    log(log_sink(), LogLevel::kError, "{}; its requests fail", why.message);
    session_->abandon(why);
  };
  const auto thread = done ? os::start_thread("fb-watchdog", watch) : fail(done.error());
  if (!thread) {
    log(log_sink(), LogLevel::kWarning, "this stop has no deadline: {}", thread.error().message);
  }
  wait();
  if (done) done->signal();
}

bool DiskAttachment::abandoned() const {
  if (!session_->ended()) return false;
  const auto state = session_->wait_attached(Duration::zero());
  return !state && state.error().code == kAbandoned;
}

Result<> DiskAttachment::reconnect() {
  const TimePoint deadline = after(os::now(), config_.stop_timeout);
  const auto session = await_session(config_, [&] { return os::now() < deadline; });
  FARBLOCK_TRY(session);
  Disk disk = initiator::make_disk(*session, config_.options);
  std::vector<Buffer> buffers(buffers_.size());
  for (const auto& [slot, memory] : memory_) {
    FARBLOCK_TRY(assign(buffers[slot], register_with(**session, memory)));
  }
  buffers_ = std::move(buffers);
  disk_ = std::move(disk);
  const std::uint64_t served = identity();
  session_ = *session;
  if (identity() != served) fail_identity_mismatch();
  return {};
}

}  // namespace farblock::bridge
