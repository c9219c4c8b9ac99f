#include "target/nvmf/control/volume_session.h"

#include "os/error.h"

namespace farblock::target::nvmf {
namespace {

// nvme-cli makes a host's NQN from the machine's UUID, and QEMU's default for that is all zeros.
// Such hosts must not be taken for paths of one writer, so they go by their host ids.
std::string choose_writer_name(const nvme::ConnectData& names, const LogCallback& sink) {
  if (names.host_nqn != nvme::nqn_of({})) return names.host_nqn;
  std::string name = nvme::nqn_of(names.host_id);
  log(sink, LogLevel::kWarning,
      "a host has the NQN of zeros that all machines without a UUID get, so it goes by its host "
      "id, as {}; write a name of its own to its /etc/nvme/hostnqn",
      name);
  return name;
}

}  // namespace

void VolumeSession::attach(const Host& host, const std::string& volume) {
  state_ = State::kAttaching;
  exports::Peer peer = host.peer();
  was_listed_ = context_.admission.is_listed(host, volume);
  if (was_listed_) peer.writer_of = volume;
  context_.sessions.connect(id_, std::move(peer), *this);
  const auto view = context_.sessions.query(id_, volume);
  if (!view) return fail_with(view.error());
  size_bytes_ = view->size_bytes;
  // A pool's volume keeps its NQN when its file is restored.
  const std::string& alias = context_.volumes.offers().find(volume)
                                 ? host.names.subsystem_nqn
                                 : context_.admission.chosen_nqn(volume);
  const std::string name = choose_writer_name(host.names, context_.log);
  swap_warning_ = fmt::format(
      "host {} last used {} for another volume than {}; any I/O to its old disk fails, and it gets "
      "the new volume as a new disk",
      printable(name), alias, volume);
  context_.sessions.submit(id_, exports::PathRequest{name, path_of(host.link), alias});
}

void VolumeSession::take_over() {
  state_ = State::kTakingOver;
  context_.sessions.submit(id_, exports::TakeOverRequest{});
}

void VolumeSession::leave() {
  if (guard_) drop_guard();  // The host has given up the old disk. Its queues keep the guard.
  state_ = State::kLeaving;
  context_.sessions.submit(id_, exports::LeaveRequest{});
}

void VolumeSession::end(const std::string& why) {
  const State old = std::exchange(state_, State::kNone);
  if (old != State::kNone && old != State::kEvicted) context_.sessions.disconnect(id_, why);
}

Result<IoGrant> VolumeSession::open_queue(std::uint32_t entries) {
  auto queue = context_.sessions.open_queue(session_, nvme::kMaxIoQueues);
  FARBLOCK_TRY(queue);
  if (guard_ && guard_->on_io_queue()) log(context_.log, LogLevel::kWarning, "{}", swap_warning_);
  return IoGrant{std::move(*queue), entries, access_, guard_};
}

void VolumeSession::on_namespace_identified() {
  if (guard_) guard_->on_namespace_identified();
}

void VolumeSession::on_answered(const nvme::Command& command) {
  if (!guard_ || !is_open()) return;
  guard_->on_answered(command);
  if (guard_->allows_io()) drop_guard();
}

void VolumeSession::drop_guard() {
  guard_.reset();
  context_.sessions.confirm_volume(id_);
}

void VolumeSession::on_reply(ConnectionId /*id*/, const Result<exports::ControlReply>& reply) {
  if (!reply) return fail_with(reply.error());
  context_.due.add(id_);
  const auto* attached = std::get_if<exports::PathAttached>(&*reply);
  if (attached == nullptr) {
    state_ = State::kLeft;
    return;
  }
  if (state_ == State::kAttaching && attached->expects_other_volume) {
    guard_ = std::make_shared<SwapGuard>();
  }
  state_ = State::kAttached;
  session_ = attached->session;
  access_ = attached->role == exports::Role::kActive    ? WriteAccess::kGranted
            : attached->role == exports::Role::kStandby ? WriteAccess::kStandby
                                                        : WriteAccess::kProtected;
}

void VolumeSession::on_grown(ConnectionId /*id*/, const exports::VolumeView& volume) {
  size_bytes_ = volume.size_bytes;
  context_.due.add(id_);
}

void VolumeSession::on_evicted(ConnectionId /*id*/) {
  state_ = State::kEvicted;
  context_.due.add(id_);
}

void VolumeSession::fail_with(const Error& error) {
  state_ = State::kFailed;
  failure_ = error;
  context_.due.add(id_);
}

}  // namespace farblock::target::nvmf
