#include "target/nvmf/control/association.h"

#include <algorithm>

#include "os/error.h"

namespace farblock::target::nvmf {
namespace {

using SessionState = VolumeSession::State;

// The specification's advice for a discovery controller whose host has asked for no timer.
constexpr Duration kDiscoveryIdleTimeout = std::chrono::minutes(2);
// The timer runs for this many times the host's timeout, so that a short stall of either side does
// not cost the host its claim.
constexpr int kKeepAliveGraceFactor = 2;
// Linux moves its I/O to another path before it resets or shuts down a controller, so the takeover
// can come first. It does not notice a closed admin queue then, and would wait a minute for an
// answer.
constexpr Duration kEvictedAdminQueueTime = std::chrono::seconds(15);
// Linux sends new I/O down another path as soon as it begins to disconnect the active one. If a
// fence dropped the commands that are still under way there, it would wait 30 s for them. So the
// host gets this long to end the active path itself.
constexpr Duration kHandOverTime = std::chrono::seconds(2);
// The least time that a host gets to answer after a takeover. SPDK's programs may poll their admin
// queue only once in a second, or for each keep-alive.
constexpr Duration kMinProbeTimeout = std::chrono::seconds(10);
// For a host that cannot answer. The end of a connection that it has given up can arrive meanwhile.
constexpr Duration kBlindTakeoverDelay = std::chrono::seconds(1);

ControllerInfo describe_controller(const HostQueue& admin, const exports::ExportedVolume* volume) {
  const Host& host = admin.host();
  ControllerInfo info{.id = admin.controller_id(),
                      .transport = host.link.transport,
                      .subsystem_nqn = host.names.subsystem_nqn,
                      .host_id = host.names.host_id,
                      .keep_alive_ms = admin.connect().keep_alive_ms};
  if (volume != nullptr) {
    info.identity = volume->volume->info().identity;
    info.block_size_bytes = volume->volume->info().block_size_bytes;
  }
  return info;
}

}  // namespace

Association::Association(ControlContext& context, HostQueue& admin,
                         const exports::ExportedVolume* volume)
    : context_(context),
      admin_(admin),
      volume_name_(volume != nullptr ? volume->name : ""),
      volume_id_(volume != nullptr ? volume->id : 0),
      controller_(describe_controller(admin, volume), *this),
      session_(context, admin.id()) {
  admin_.wait();
  if (volume != nullptr) session_.attach(admin_.host(), volume_name_);
  wake();
}

bool Association::belongs_to(const Host& host) const {
  const Host& own = admin_.host();
  return !ended_ && !evicted_ && host.names.subsystem_nqn == own.names.subsystem_nqn &&
         host.names.host_nqn == own.names.host_nqn && host.names.host_id == own.names.host_id &&
         host.key_name() == own.key_name();
}

std::size_t Association::missing_queues() const {
  if (ended_ || evicted_ || is_discovery() || !controller_.is_ready()) return 0;
  return controller_.io_queues() -
         std::min<std::size_t>(controller_.io_queues(), io_queues_.size());
}

void Association::on_command(const nvme::Command& command) {
  if (is_discovery() && controller_.keep_alive_timeout().count() == 0) restarts_timer_ = true;
  controller_.on_command(command);
  wake();
}

void Association::add_queue(HostQueue& queue) {
  const std::uint16_t queue_id = queue.connect().queue_id;
  if (is_discovery() || queue_id > controller_.io_queues()) {
    return queue.refuse(
        nvme::invalid_parameter(nvme::ConnectField::kQueueId),
        make_error(Errc::kProtocol, "it asks for I/O queue {}, and its controller has {}", queue_id,
                   is_discovery() ? 0 : controller_.io_queues()));
  }
  if (!controller_.is_ready()) {
    return queue.refuse({nvme::error(NVME_SC_CMD_SEQ_ERROR), 0, {}},
                        {Errc::kProtocol, "it asks for an I/O queue of a disabled controller"});
  }
  // The host may have closed the earlier queue, whose last command is still running.
  if (!io_queues_.emplace(queue_id, &queue).second) {
    return queue.refuse({nvme::transient_error(NVME_SC_CMD_SEQ_ERROR), 0, {}},
                        make_error(Errc::kBusy, "its I/O queue {} is still connected", queue_id));
  }
  controller_.on_io_queue_connected();
  has_had_io_queues_ = true;
  queue.wait();
  wake();
}

// The controller stays, because Linux closes its I/O queues before it asks for the shutdown.
void Association::on_queue_closed(const HostQueue& queue) {
  const auto found = io_queues_.find(queue.connect().queue_id);
  if (found != io_queues_.end() && found->second == &queue) io_queues_.erase(found);
  wake();
}

void Association::on_write_wanted() {
  if (resetting_) return;  // That queue is closing.
  wants_write_ = true;
  wake();
}

Result<> Association::check_access() const {
  const Host& host = admin_.host();
  const Subsystems& subsystems = context_.subsystems;
  FARBLOCK_TRY(context_.admission.check(host, subsystems.port_of(host)));
  for (const auto& [queue_id, queue] : io_queues_) {
    FARBLOCK_TRY(context_.admission.check(queue->host(), subsystems.port_of(queue->host())));
  }
  if (!is_discovery()) {
    const exports::ExportedVolume* volume = subsystems.volume_of(host.names.subsystem_nqn);
    if (volume == nullptr || volume->id != volume_id_) {
      return fail(Errc::kNotFound, "the volume no longer has that NQN");
    }
  }
  if (subsystems.asks_for_key(host)) return fail(Errc::kAccessDenied, "it now needs a key");
  if (is_discovery()) return {};
  if (!context_.admission.may_use(host, volume_name_) ||
      (session_.was_listed() && !context_.admission.may_write(host, volume_name_))) {
    return fail(Errc::kAccessDenied, "the volume no longer lists it");
  }
  return {};
}

std::uint64_t Association::failed_syncs() const {
  const auto* volume = context_.subsystems.volume_of(controller_.info().subsystem_nqn);
  return volume != nullptr ? volume->failed_syncs() : 0;
}

void Association::recheck() {
  if (ended_) return;
  const Result<> allowed = check_access();
  if (!allowed) return end(allowed.error().message);
  if (is_discovery()) controller_.refresh();
}

void Association::recheck_pool() {
  if (!is_discovery() || context_.subsystems.has_pool_changed_for(admin_.host())) recheck();
}

void Association::end(const std::string& why) {
  wake();
  if (std::exchange(ended_, true)) return;
  close_io_queues();
  admin_.close();
  if (!shutting_down_) session_.end(why);
}

void Association::close_io_queues() {
  wants_write_ = false;
  takeover_by_.reset();
  probed_at_.reset();
  for (const auto& [queue_id, queue] : io_queues_) queue->close();
}

void Association::advance(TimePoint now) {
  if (!is_discovery()) {
    advance_session(now);
    update_active_path();
  }
  if (took_over_early_ && (ended_ || !session_.is_open() || controller_.has_ana_notices())) {
    took_over_early_ = false;
    context_.early_takeovers.erase(host_on_volume());
  }
  if (ended_) return;
  if (admin_.is_waiting()) {
    if (!is_discovery() && !session_.is_open()) return;
    admin_.accept();
  }
  if (!is_discovery()) {
    advance_takeover(now);
    advance_queues();
    controller_.refresh();
  }
  advance_timer(now);
}

void Association::advance_session(TimePoint now) {
  switch (session_.state()) {
    case SessionState::kAttached:
      if (shutting_down_) return session_.leave();
      if (wants_write_ && session_.access() == WriteAccess::kStandby) begin_takeover(now);
      return;
    case SessionState::kFailed: {
      const Error& why = session_.failure();
      session_.end(why.message);
      if (admin_.is_waiting()) {
        ended_ = true;
        return admin_.refuse(busy_reply(), why);
      }
      admin_.drop(why);
      return end(why.message);
    }
    case SessionState::kEvicted: return on_evicted();
    case SessionState::kLeft: session_.end("it has shut down"); [[fallthrough]];
    case SessionState::kNone:
      if (std::exchange(shutting_down_, false)) {
        controller_.finish_shutdown(!evicted_ && failed_syncs() == failed_syncs_before_shutdown_);
      }
      // After a shutdown, a host may reset the controller and enable it again.
      if (!ended_ && !evicted_ && controller_.is_ready()) {
        recheck();  // A pool's volume may have been closed meanwhile.
        if (!ended_) session_.attach(admin_.host(), volume_name_);
      }
      return;
    case SessionState::kAttaching:
    case SessionState::kTakingOver:
    case SessionState::kLeaving: return;
  }
}

ControlContext::HostOnVolume Association::host_on_volume() const {
  return {volume_id_, admin_.host().names.host_nqn, admin_.host().key_name()};
}

void Association::update_active_path() {
  if (shutting_down_) return;
  if (!ended_ && session_.is_open() && session_.access() == WriteAccess::kGranted &&
      controller_.is_ready()) {
    context_.active_paths[host_on_volume()].admin = admin_.id();
    return;
  }
  const auto found = context_.active_paths.find(host_on_volume());
  if (found == context_.active_paths.end() || found->second.admin != admin_.id()) return;
  for (const ConnectionId successor : found->second.successors) context_.due.add(successor);
  context_.active_paths.erase(found);
}

// At a reset, Linux sends the requests that were still queued, and turns on notices only once they
// have ended. If that controller is fenced meanwhile, Linux does not notice for 30 s.
void Association::begin_takeover(TimePoint now) {
  constexpr Duration kLookAgainAfter = std::chrono::milliseconds(50);
  const auto other = context_.early_takeovers.find(host_on_volume());
  if (other != context_.early_takeovers.end() && now < other->second) {
    return context_.due.add(admin_.id(), now + kLookAgainAfter);
  }
  if (!takeover_by_) takeover_by_ = now + kHandOverTime;
  const auto active = context_.active_paths.find(host_on_volume());
  if (active != context_.active_paths.end() && now < *takeover_by_) {
    active->second.successors.insert(admin_.id());
    return context_.due.add(admin_.id(), *takeover_by_);
  }
  took_over_early_ = !controller_.has_ana_notices();
  if (took_over_early_) context_.early_takeovers[host_on_volume()] = now + kMinProbeTimeout;
  session_.take_over();
}

void Association::on_evicted() {
  session_.end("");
  // The end of its I/O queues tells the host to reconnect.
  if (!has_had_io_queues_) return end("");
  evicted_ = restarts_timer_ = true;
  close_io_queues();
  wake();
}

void Association::advance_queues() {
  if (resetting_ && io_queues_.empty()) {
    resetting_ = false;
    controller_.finish_reset();
    wake();  // The host may have enabled it again already.
  }
  if (!session_.is_open()) return;
  for (const auto& [queue_id, queue] : io_queues_) {
    if (!queue->is_waiting()) continue;
    if (auto grant = session_.open_queue(queue->connect().entries)) {
      queue->accept(std::move(*grant));
    } else {
      queue->refuse(busy_reply(), grant.error());
    }
  }
}

// The waiting commands may be ones that the host gave up with this controller, and has since sent
// on the path that was active. That path is fenced now, so they are safe if the host is still here.
// A queue that connects from now on needs no such proof.
void Association::advance_takeover(TimePoint now) {
  if (!wants_write_ || !session_.is_open() || session_.access() != WriteAccess::kGranted) return;
  controller_.probe_host();
  if (!probed_at_) probed_at_ = now;
  if (!controller_.has_answered_probe()) {
    const Duration keep_alive = controller_.keep_alive_timeout() * kKeepAliveGraceFactor;
    const Duration timeout = controller_.can_answer_probe() ? std::max(kMinProbeTimeout, keep_alive)
                                                            : kBlindTakeoverDelay;
    if (now < *probed_at_ + timeout) return context_.due.add(admin_.id(), *probed_at_ + timeout);
    if (controller_.can_answer_probe()) {
      session_.end(fmt::format(
          "it has not answered for {:g} s after a failover, so its writes may be old ones",
          in_seconds(timeout)));
      return on_evicted();
    }
    log(context_.log, LogLevel::kWarning,
        "host {} has failed over on volume {} with no guard against a late write; turn on its ANA "
        "change notices or its keep-alive",
        printable(admin_.host().names.host_nqn), volume_name_);
  }
  wants_write_ = false;
  probed_at_.reset();
  for (const auto& [queue_id, queue] : io_queues_) {
    if (!queue->is_waiting()) context_.effects.set_write_access(queue->id(), WriteAccess::kGranted);
  }
}

void Association::advance_timer(TimePoint now) {
  Duration timeout = controller_.keep_alive_timeout() * kKeepAliveGraceFactor;
  if (timeout == Duration::zero())
    timeout = is_discovery() ? kDiscoveryIdleTimeout : Duration::max();
  if (evicted_) timeout = kEvictedAdminQueueTime;
  if (std::exchange(restarts_timer_, false)) expires_ = after(now, timeout);
  if (now >= expires_) {
    return end(fmt::format("it has sent no keep-alive for {:g} s", in_seconds(timeout)));
  }
  if (expires_ != TimePoint::max()) context_.due.add(admin_.id(), expires_);
}

void Association::complete(const nvme::Command& command, nvme::Reply reply) {
  if (reply.status == nvme::Status::kSuccess) session_.on_answered(command);
  context_.effects.complete(admin_.id(), command, std::move(reply));
}

NamespaceState Association::namespace_state() {
  return {session_.size_bytes(), session_.access() == WriteAccess::kProtected,
          session_.access() != WriteAccess::kStandby, !session_.hides_namespace()};
}

// A pool's volume is closed under a controller that has been shut down.
block::IoCounts Association::io_counts() {
  const auto* volume = context_.subsystems.volume_of(controller_.info().subsystem_nqn);
  return volume != nullptr ? volume->counts() : block::IoCounts{};
}

PoolDiscovery Association::pool_discovery() {
  return context_.subsystems.pool_discovery(admin_.host());
}

std::vector<DiscoveryEntry> Association::discovery_entries() {
  return context_.subsystems.discovery_entries(admin_.host());
}

void Association::on_keep_alive() { restarts_timer_ |= !evicted_; }

void Association::on_reset() {
  resetting_ = true;
  close_io_queues();
}

void Association::on_shutdown() {
  shutting_down_ = true;
  failed_syncs_before_shutdown_ = failed_syncs();
  close_io_queues();
}

}  // namespace farblock::target::nvmf
