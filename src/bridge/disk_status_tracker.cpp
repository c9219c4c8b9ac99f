#include "bridge/disk_status_tracker.h"

#include <algorithm>

#include "os/error.h"

namespace farblock::bridge {
namespace {

using initiator::Session;

// Failures of one cause that follow each other this closely are one failure.
constexpr Duration kSameFailureWithin = std::chrono::seconds(60);

Result<std::shared_ptr<Session>> open_remote(const std::vector<std::string>& addresses,
                                             const initiator::LastKnownPath& last_path,
                                             const DiskOptions& options,
                                             initiator::SessionOptions session_options) {
  const auto paths = initiator::parse_paths(addresses);
  FARBLOCK_TRY(paths);
  const auto is_last = [&](const auto& path) { return path.to_string() == last_path.address; };
  if (std::ranges::any_of(*paths, is_last)) session_options.last_path = last_path;
  return initiator::open_session(addresses, options, std::move(session_options));
}

Result<std::string> transport_of(const DiskSettings& disk) {
  if (!disk.volume.empty() && disk.addresses.size() == 1)
    return std::string(initiator::kLocalScheme);
  const auto paths = initiator::parse_paths(disk.addresses);
  FARBLOCK_TRY(paths);
  return paths->front().scheme;
}

}  // namespace

Result<std::shared_ptr<Session>> DiskStatusTracker::start_session(DiskOptions options,
                                                                  int client_socket) {
  std::unique_lock lock(mutex_);
  const DiskSettings used = settings_;
  initiator::SessionOptions session_options{
      .claim_at_once = false, .wait_for_target = true, .on_change = [this] { event_fd_.signal(); }};
  if (session_ != nullptr) record_session_end(*session_);
  const initiator::LastKnownPath last_path = last_path_;
  session_options.logged_problem = last_problem_;
  session_options.new_volume_remedy = "restart the client";
  lock.unlock();

  options.key = used.key;
  auto started = is_local()
                     ? host_->open_session({used.volume, used.addresses.front(), client_socket},
                                           options, std::move(session_options))
                     : open_remote(used.addresses, last_path, options, std::move(session_options));
  FARBLOCK_TRY(started);
  Session* const session = started->get();

  lock.lock();
  session_ = session;
  if (settings_ != used) redirect_session();
  lock.unlock();
  return std::shared_ptr<Session>(session, [this, owner = std::move(*started)](Session*) mutable {
    const auto last = std::move(owner);  // Its destructor may block, so it runs after the unlock.
    const std::lock_guard held(mutex_);
    if (session_ == last.get()) record_session_end(*last);
  });
}

void DiskStatusTracker::record_session_end(const Session& session) {
  const initiator::SessionStatus last = session.status();
  const bool has_attached = last.last_path.identity != 0;
  if (has_attached) {
    last_path_ = last.last_path;
    size_bytes_ = session.info().size_bytes;
  }
  reconnects_ += last.reconnects;
  refusal_ = last.ended && !has_attached ? last.problem : "";
  if (has_attached || !last.problem.empty()) last_problem_ = last.problem;
  session_ = nullptr;
}

Result<> DiskStatusTracker::change(const DiskSettings& settings) {
  const auto transport = transport_of(settings);
  FARBLOCK_TRY(transport);
  const std::lock_guard lock(mutex_);
  if (settings.volume != settings_.volume) {
    return fail(
        Errc::kInvalidArgument,
        "the volume of {} cannot change while it is served; remove the disk and add it again",
        settings.socket);
  }
  if (transport_of(settings_).value_or("") != *transport || settings.access != settings_.access) {
    return fail(Errc::kInvalidArgument,
                "the transport and the socket's mode and group of {} cannot change while it is "
                "served; remove the disk and add it again",
                settings.socket);
  }
  if (settings == settings_) return {};
  if (settings.force != settings_.force) force_changed_ = true;
  settings_ = settings;
  redirect_session();
  return {};
}

void DiskStatusTracker::redirect_session() const {
  if (session_ == nullptr || is_local()) return;
  auto paths = initiator::parse_paths(settings_.addresses);
  if (paths) session_->redirect(std::move(*paths), settings_.key);
}

DiskSettings DiskStatusTracker::settings_for_client(DiskOptions& options) {
  const std::lock_guard lock(mutex_);
  options.writable = !settings_.read_only;
  options.io_timeout = settings_.io_timeout;
  if (std::exchange(force_changed_, false)) options.force = settings_.force;
  return settings_;
}

void DiskStatusTracker::set_client(std::string name) {
  const std::lock_guard lock(mutex_);
  client_ = std::move(name);
  memory_use_ = MemoryUse::kNone;
}

void DiskStatusTracker::set_memory_use(MemoryUse use) {
  const std::lock_guard lock(mutex_);
  memory_use_ = use;
}

DiskStatus DiskStatusTracker::status() const {
  const std::lock_guard lock(mutex_);
  DiskStatus status{.socket = settings_.socket,
                    .name = name_,
                    .addresses = settings_.addresses,
                    .state = refusal_.empty() ? DiskState::kIdle : DiskState::kFailed,
                    .error = refusal_,
                    .client = client_,
                    .guest_memory = memory_use_,
                    .size_bytes = size_bytes_,
                    .reconnects = reconnects_};
  for (const block::IoStats& stats : stats_) stats.add_to(status.io);
  if (session_ == nullptr) return status;

  const initiator::SessionStatus now = session_->status();
  const bool has_attached = now.last_path.identity != 0;
  status.state = now.ended       ? DiskState::kFailed
                 : now.connected ? DiskState::kConnected
                 : has_attached  ? DiskState::kReconnecting
                                 : DiskState::kConnecting;
  if (now.connected) status.address_in_use = now.last_path.address;
  status.error = now.problem;
  status.holds_claim = now.holds_claim;
  if (const std::uint64_t size = session_->info().size_bytes; size != 0) status.size_bytes = size;
  status.reconnects += now.reconnects;
  return status;
}

std::uint64_t DiskStatusTracker::reads() const {
  block::IoCounts counts;
  for (const block::IoStats& stats : stats_) stats.add_to(counts);
  return counts.operations[index_of(block::Op::kRead)];
}

bool DiskStatusTracker::first_failure_of_its_kind(Errc cause) {
  const TimePoint now = os::coarse_now();
  const TimePoint last =
      last_failures_[static_cast<std::size_t>(cause) % block::kErrorCauses].exchange(
          now, std::memory_order_relaxed);
  return last == TimePoint() || now - last > kSameFailureWithin;
}

}  // namespace farblock::bridge
