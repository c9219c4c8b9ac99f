// Opens, claims, releases and renews a client's session.
#include "bridge/backing.h"

#include "initiator/handover.h"
#include "os/error.h"
#include "os/thread.h"

namespace farblock::bridge {
namespace {

using initiator::Session;

constexpr Duration kAttachLookEvery = std::chrono::milliseconds(50);
// No other cause ends a session with it while the session is still held.
constexpr Errc kAbandoned = Errc::kCancelled;

// Anything else is the answer of a target that is up, which waiting would not change.
bool may_pass(Errc code) {
  return code == Errc::kRefused || code == Errc::kTimedOut || code == Errc::kDisconnected ||
         code == Errc::kBusy;
}

Result<std::shared_ptr<Session>> attach(const DiskPlan& plan, const std::function<bool()>& wanted) {
  bool told = false;
  std::shared_ptr<Session> session;
  while (wanted()) {
    if (!session) {
      auto started =
          Session::start(plan.settings.addresses, plan.options, {.claim_at_once = false});
      FARBLOCK_TRY(started);
      session = std::move(*started);
    }
    const bool ended = session->ended();
    const auto attached = session->wait_attached(kAttachLookEvery);
    if (attached) return session;
    if (!ended) continue;
    if (!may_pass(attached.error().code)) return fail(attached.error());
    if (!std::exchange(told, true)) {
      log(plan.options.log, LogLevel::kWarning, "{}; the client waits", attached.error().message);
    }
    session.reset();
    std::this_thread::sleep_for(kAttachLookEvery);
  }
  return fail(Errc::kCancelled, "the target did not come up");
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
  auto session = attach(plan, wanted);
  FARBLOCK_TRY(session);
  return std::unique_ptr<Backing>(new Backing(plan, std::move(*session), memory_slots));
}

Backing::Backing(DiskPlan& plan, std::shared_ptr<Session> session, std::size_t memory_slots)
    : plan_(plan),
      session_(std::move(session)),
      disk_(initiator::make_disk(session_, plan.options)),
      buffers_(memory_slots) {}

std::string Backing::explain(Errc status) const {
  std::string cause = session_->explain(status);
  return cause.empty() ? std::string(describe(status)) : cause;
}

Result<> Backing::add_memory(std::uint32_t slot, std::span<std::byte> memory, int fd,
                             std::uint64_t fd_offset_bytes) {
  auto copy = os::Fd::duplicate(fd);
  FARBLOCK_TRY(copy);
  auto buffer = disk_.register_memory(memory, fd, fd_offset_bytes);
  FARBLOCK_TRY(buffer);
  buffers_[slot] = std::move(*buffer);
  memory_[slot] = {memory, std::move(*copy), fd_offset_bytes};
  return {};
}

Result<> Backing::remove_memory(std::uint32_t slot) {
  FARBLOCK_TRY(buffers_[slot].release());
  memory_.erase(slot);
  return {};
}

Result<> Backing::claim(initiator::ResumeState* resume) {
  const auto ask = [&] { return session_->claim(resume); };
  // Only the first time: reads wait meanwhile.
  FARBLOCK_TRY(std::exchange(claim_asked_, true) ? ask() : initiator::await_handover(ask));
  plan_.options.force = false;
  return {};
}

Result<> Backing::release() {
  if (!std::exchange(claim_asked_, false)) return {};
  const Watchdog limit = watchdog();
  const auto released = session_->release();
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
    auto buffer = disk.register_memory(memory.bytes, memory.fd.get(), memory.fd_offset_bytes);
    FARBLOCK_TRY(buffer);
    buffers[slot] = std::move(*buffer);
  }
  buffers_ = std::move(buffers);
  disk_ = std::move(disk);
  session_ = *session;
  return {};
}

}  // namespace farblock::bridge
