// Opens, claims, releases and renews a client's session.
#include "bridge/disk_attachment.h"

#include <algorithm>

#include "bridge/names.h"
#include "fabric/setup/providers.h"
#include "initiator/recovery/handover.h"
#include "os/error.h"
#include "os/thread/thread.h"

namespace farblock::bridge {
namespace {

using initiator::Session;

constexpr Duration kAttachLookEvery = std::chrono::milliseconds(50);
// No other cause ends a session with it while the session is still held.
constexpr Errc kAbandoned = Errc::kCancelled;

constexpr Duration kShortestClaimPause = std::chrono::milliseconds(10);
constexpr Duration kMaxClaimPause = std::chrono::milliseconds(500);

Result<std::shared_ptr<Session>> attach(const DiskPlan& plan, const std::function<bool()>& wanted) {
  auto session = plan.record->start_session(plan.options);
  FARBLOCK_TRY(session);
  for (bool told = false; wanted();) {
    if ((*session)->wait_attached(kAttachLookEvery)) return session;
    const initiator::SessionStatus status = (*session)->status();
    if (status.ended) FARBLOCK_TRY((*session)->wait_attached());
    if (!status.problem.empty() && !std::exchange(told, true)) {
      log(plan.options.log, LogLevel::kInfo, "the client waits: {}", status.problem);
    }
  }
  const std::string problem = (*session)->status().problem;
  return fail(Errc::kCancelled, "{}", problem.empty() ? "the target has not answered" : problem);
}

}  // namespace

Watchdog::Watchdog(std::shared_ptr<Session> session, const DiskPlan& plan)
    : done_(os::EventFd::create()) {
  const auto watch = [this, &plan, watched = std::move(session)] {
    if (os::wait_readable(done_->fd(), plan.stop_timeout)) return;
    const Error why = make_error(
        kAbandoned, "the target kept a stopping device waiting for {:g} s (--stop-timeout)",
        in_seconds(plan.stop_timeout));
    log(plan.options.log, LogLevel::kError, "{}; its requests fail", why.message);
    watched->abandon(why);
  };
  auto thread = done_ ? os::start_thread("fb-watchdog", watch) : fail(done_.error());
  if (thread) {
    thread_ = std::move(*thread);
  } else {
    log(plan.options.log, LogLevel::kWarning, "this stop has no deadline: {}",
        thread.error().message);
  }
}

Watchdog::~Watchdog() {
  if (done_) done_->signal();
}

Result<std::unique_ptr<Backing>> Backing::open(DiskPlan& plan, std::size_t memory_slots,
                                               const std::function<bool()>& wanted) {
  plan.record->update(plan.options, plan.serial);
  auto session = attach(plan, wanted);
  FARBLOCK_TRY(session);
  return std::unique_ptr<Backing>(new Backing(plan, std::move(*session), memory_slots));
}

Backing::Backing(DiskPlan& plan, std::shared_ptr<Session> session, std::size_t memory_slots)
    : plan_(plan),
      fixed_memory_(plan.record->has_fixed_memory()),
      session_(std::move(session)),
      disk_(initiator::make_disk(session_, plan.options)),
      buffers_(memory_slots) {}

DiskInfo Backing::info() const {
  DiskInfo info = session_->info();
  if (!plan_.options.writable) info.read_only = true;
  return info;
}

std::string Backing::serial() const {
  return plan_.serial.empty() ? serial_number(plan_.first_address, info().in_ram) : plan_.serial;
}

std::string Backing::explain(Errc status) const {
  if (status == Errc::kTimedOut || session_->ended()) return "";
  std::string cause = session_->explain(status);
  return cause.empty() ? std::string(describe(status)) : cause;
}

Result<> Backing::add_memory(std::uint32_t slot, std::span<std::byte> memory, int fd,
                             std::uint64_t fd_offset_bytes) {
  auto copy = os::Fd::duplicate(fd);
  FARBLOCK_TRY(copy);
  ClientMemory added{memory, std::move(*copy), fd_offset_bytes};
  auto buffer = register_with(*session_, added);
  FARBLOCK_TRY(buffer);
  buffers_[slot] = std::move(*buffer);
  memory_[slot] = std::move(added);
  return {};
}

Result<Buffer> Backing::register_with(Session& session, const ClientMemory& memory) {
  if (copies()) return Buffer();
  fabric::RegionOptions options{.fd = memory.fd.get(), .fd_offset_bytes = memory.fd_offset_bytes};
  options.may_pin = false;
  Result<Buffer> buffer = session.register_buffer(memory.bytes, options);
  if (buffer) {
    const bool on_demand = fabric::capabilities_of(session.info().transport).pages_on_demand;
    note_memory_use(on_demand ? MemoryUse::kOnDemand : MemoryUse::kDirect);
  }
  if (buffer || buffer.error().code != Errc::kUnsupported) return buffer;
  if (!fixed_memory_) {
    note_memory_use(MemoryUse::kCopied, buffer.error().message);
    return Buffer();
  }
  options.may_pin = true;
  buffer = session.register_buffer(memory.bytes, options);
  if (buffer) note_memory_use(MemoryUse::kPinned);
  return buffer;
}

void Backing::note_memory_use(MemoryUse use, std::string_view why) {
  if (use <= memory_use_) return;
  memory_use_ = use;
  plan_.record->set_memory_use(use);
  const LogCallback& sink = plan_.options.log;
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

Result<std::unique_ptr<BounceBuffer>> Backing::make_bounce_buffer() {
  auto buffer = disk_.allocate(BounceBuffer::kBytes);
  if (!buffer) return fail(buffer.error(), "cannot make a buffer for the guest's data");
  return std::make_unique<BounceBuffer>(std::move(*buffer));
}

Result<> Backing::remove_memory(std::uint32_t slot) {
  FARBLOCK_TRY(buffers_[slot].release());
  memory_.erase(slot);
  return {};
}

void Backing::disown() {
  const Error why{
      Errc::kDataLost,
      "the volume is not the one that was open (a new RAM volume, or a replaced or restored file); "
      "restart the client to use it"};
  if (!ended()) log(plan_.options.log, LogLevel::kError, "{}", why.message);
  session_->abandon(why);
}

void Backing::begin_claim(initiator::ResumeState& resume, initiator::AttachOptions options) {
  const TimePoint now = os::now();
  claim_ = {&resume, std::move(options), !std::exchange(claim_asked_, true), now, now};
  session_->begin_claim(&resume, claim_.options);
  if (claim_.options.migrated || !session_->status().connected) return;
  static_cast<void>(
      session_->await_claim(std::min<Duration>(plan_.options.control_timeout, plan_.stop_timeout)));
}

std::optional<Result<>> Backing::claim_outcome() {
  const TimePoint now = os::now();
  if (claim_.ask_again) {
    if (now < *claim_.ask_again) return std::nullopt;
    claim_.ask_again.reset();
    claim_.asked = now;
    session_->begin_claim(claim_.resume, claim_.options);
  }
  Result<> claimed = session_->await_claim(Duration::zero());
  if (claimed) {
    plan_.options.force = false;
    return claimed;
  }
  if (claimed.error().code == Errc::kTimedOut) {
    const Duration timeout = plan_.options.io_timeout;
    if (timeout == Duration::zero() || now - claim_.asked < timeout) return std::nullopt;
    return fail(Errc::kTimedOut, "the claim timed out after {:g} s: {}", in_seconds(timeout),
                session_->status().problem);
  }
  const Duration waited = now - claim_.since;
  if (claimed.error().code != Errc::kBusy || !claim_.first ||
      waited >= initiator::kHandoverWithin) {
    return claimed;
  }
  claim_.ask_again = now + std::clamp(waited, kShortestClaimPause, kMaxClaimPause);
  return std::nullopt;
}

Duration Backing::look_again_after() const {
  if (!claim_.ask_again) return Duration::max();
  return std::max(*claim_.ask_again - os::now(), Duration::zero());
}

Result<> Backing::release(initiator::AttachOptions options) {
  if (!std::exchange(claim_asked_, false)) return {};
  claim_ = {};
  const Watchdog limit = watchdog();
  const auto released = session_->release(std::move(options));
  owes_flush_ = !released;
  if (!released) return fail(released.error(), "the last writes may not be durable");
  return {};
}

bool Backing::abandoned() const {
  if (!session_->ended()) return false;
  const auto state = session_->wait_attached(Duration::zero());
  return !state && state.error().code == kAbandoned;
}

Result<> Backing::renew() {
  const TimePoint deadline = after(os::now(), plan_.stop_timeout);
  const auto session = attach(plan_, [&] { return os::now() < deadline; });
  FARBLOCK_TRY(session);
  Disk disk = initiator::make_disk(*session, plan_.options);
  std::vector<Buffer> buffers(buffers_.size());
  for (const auto& [slot, memory] : memory_) {
    auto buffer = register_with(**session, memory);
    FARBLOCK_TRY(buffer);
    buffers[slot] = std::move(*buffer);
  }
  buffers_ = std::move(buffers);
  disk_ = std::move(disk);
  const std::uint64_t served = identity();
  session_ = *session;
  if (identity() != served) disown();
  return {};
}

}  // namespace farblock::bridge
