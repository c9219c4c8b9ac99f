#include "bridge/vhost/disk_server.h"

#include <poll.h>

#include <algorithm>
#include <array>

#include "bridge/vhost/blk_device.h"
#include "fabric/setup/providers.h"
#include "os/error.h"
#include "os/text/units.h"
#include "os/thread/thread.h"
#include "virtio/vhost_user/back_end.h"

namespace farblock::bridge::vhost {
namespace {

using std::chrono::milliseconds;

// A client may connect a moment before its predecessor has hung up.
constexpr milliseconds kHandOverWithin{250};
constexpr milliseconds kHandOverPollInterval{20};
// QEMU answers a change notice with a query, even while it waits for the reply to another request.
constexpr Duration kQuietBeforeNotice = milliseconds(100);

// A descriptor of -1 is ignored.
void sleep_until_readable(const std::array<int, 4>& fds, Duration timeout = milliseconds(-1)) {
  std::array<pollfd, 4> watched{};
  for (std::size_t i = 0; i < fds.size(); ++i) watched[i] = {.fd = fds[i], .events = POLLIN};
  poll(watched.data(), watched.size(),
       static_cast<int>(std::chrono::ceil<milliseconds>(timeout).count()));
}

bool has_hung_up(int client) {
  pollfd watched{.fd = client, .events = POLLRDHUP};
  return poll(&watched, 1, 0) > 0;
}

// Firecracker does not pass the block size on, so its guests would send parts of blocks.
virtio::RequiredFeature required_for(const DiskInfo& info) {
  if (info.block_size_bytes == virtio::blk::kSectorBytes) return {};
  return {virtio::blk::kFeatureBlockSize,
          fmt::format("the volume has blocks of {} bytes, and this client ignores the block size, "
                      "as Firecracker does; serve the volume with block-size=512",
                      info.block_size_bytes)};
}

Result<std::shared_ptr<initiator::Session>> start_probe(const DiskConfig& config) {
  return config.tracker->start_session({.control_timeout = config.options.control_timeout,
                                        .fabric = config.options.fabric,
                                        .log = config.options.log});
}

// Returns null if a host name must be resolved. That may block, so it is left to the disk's thread.
Result<std::shared_ptr<initiator::Session>> start_probe_at_once(const DiskConfig& config) {
  if (config.tracker->is_local()) return start_probe(config);
  const auto address = initiator::DiskAddress::parse(config.first_address);
  FARBLOCK_TRY(address);
  if (!address->has_host_name()) return start_probe(config);
  FARBLOCK_TRY(fabric::find_provider(address->scheme));
  return nullptr;
}

}  // namespace

Result<std::unique_ptr<DiskServer>> DiskServer::start(DiskConfig config,
                                                      const os::SocketAccess& access,
                                                      std::vector<Worker*> workers) {
  auto listener = os::UnixListener::open(config.socket, SOCK_STREAM, access);
  FARBLOCK_TRY(listener);
  auto probe = start_probe_at_once(config);
  FARBLOCK_TRY(probe);
  auto stop = os::EventFd::create();
  FARBLOCK_TRY(stop);
  std::unique_ptr<DiskServer> server(new DiskServer(std::move(config), std::move(*listener),
                                                    std::move(workers), std::move(*stop)));
  std::promise<Result<>> outcome;
  server->outcome_ = outcome.get_future();
  auto thread = os::start_thread("fb-disk", [running = server.get(), session = std::move(*probe),
                                             promise = std::move(outcome)]() mutable {
    running->describe_volume(session ? std::move(session) : start_probe(running->config_));
    promise.set_value(running->run());
  });
  FARBLOCK_TRY(thread);
  server->thread_ = std::move(*thread);
  return server;
}

DiskServer::DiskServer(DiskConfig config, os::UnixListener listener, std::vector<Worker*> workers,
                       os::EventFd stop)
    : config_(std::move(config)),
      listener_(std::move(listener)),
      workers_(std::move(workers)),
      stop_(std::move(stop)) {}

std::optional<Result<>> DiskServer::await_stop(TimePoint deadline) const {
  if (outcome_.wait_until(deadline) != std::future_status::ready) return std::nullopt;
  return outcome_.get();
}

Result<> DiskServer::run() {
  while (!stopping()) {
    sleep_until_readable({stop_.fd(), listener_->fd(), -1, -1});
    os::Fd client = accept();
    if (!client) continue;
    tracker().set_client(os::peer_process_name(client.get()));
    const auto stopped = serve(client.get());
    client.reset();  // Last, so that a front end which sees the close finds its rings idle.
    tracker().set_client("");
    if (stopped) return *stopped;
  }
  listener_.reset();
  return {};
}

// Returns the result of the last flush if the bridge stops, and nothing if the client leaves.
std::optional<Result<>> DiskServer::serve(int client) {
  const LogCallback& sink = log_sink();
  const std::string name = os::peer_process_name(client);
  config_.client_socket = client;
  auto attachment = DiskAttachment::open(config_, virtio::kMemorySlots, [&] {
    refuse_others(client);
    return !stopping() && !has_hung_up(client);
  });
  if (!attachment) {
    log(sink, LogLevel::kError, "cannot serve {}: {}", name, attachment.error().message);
    return std::nullopt;
  }
  virtio::RequiredFeature required = required_for((*attachment)->info());
  std::optional<virtio::BackEnd> back_end;  // It maps the guest's memory, so it must go last.
  BlkDevice device(std::move(*attachment), workers_);
  back_end.emplace(client, device, sink, std::move(required));
  log(sink, LogLevel::kInfo, "{} has attached", name);
  const auto served = handle_messages(client, *back_end, device);
  if (!served && served.error().code != Errc::kDisconnected) {
    log(sink, LogLevel::kError, "ending the connection of {}: {}", name, served.error().message);
  }
  if (served) listener_.reset();
  auto detached = device.finish();
  log(sink, LogLevel::kInfo, "{} has detached", name);
  if (served) return detached;
  if (!detached) log(sink, LogLevel::kError, "{}", detached.error().message);
  return std::nullopt;
}

// Succeeds when the bridge stops. Any error ends the connection.
Result<> DiskServer::handle_messages(int client, virtio::BackEnd& back_end, BlkDevice& device) {
  bool must_announce_resize = false;
  TimePoint last_message;
  while (!stopping()) {
    Duration timeout = device.next_timeout();
    if (must_announce_resize) timeout = std::min(timeout, kQuietBeforeNotice);
    if (refuse_at_) timeout = std::min<Duration>(timeout, kHandOverPollInterval);
    const int listener = refuse_at_ ? -1 : listener_->fd();
    sleep_until_readable({stop_.fd(), client, tracker().event_fd().fd(), listener}, timeout);
    FARBLOCK_TRY(back_end.check_memory());
    device.advance();
    if (device.take_resize()) must_announce_resize = true;
    if (os::wait_readable(client, {})) {
      last_message = os::now();
    } else if (must_announce_resize && os::now() - last_message >= kQuietBeforeNotice) {
      must_announce_resize = !back_end.announce_config_change();
    }
    FARBLOCK_TRY(back_end.serve());
    refuse_others(client);
  }
  return {};
}

// Reports a wrong address or key at once, and not only when the first client comes.
void DiskServer::describe_volume(const Result<std::shared_ptr<initiator::Session>>& started) const {
  const auto warn = [&](const std::string& why) {
    log(log_sink(), LogLevel::kWarning, "{}; each client will try again", why);
  };
  if (!started) return warn(started.error().message);
  const initiator::Session& probe = **started;
  const os::EventFd& event = tracker().event_fd();
  for (event.clear(); probe.info().size_bytes == 0; event.clear()) {
    if (probe.ended()) return warn(probe.status().problem);
    // A client waits for the first attempt to end: the target would warn of one that is broken off.
    const int clients = probe.status().problem.empty() ? -1 : listener_->fd();
    if (stopping() || (clients >= 0 && os::wait_readable(clients, {}))) return;
    sleep_until_readable({stop_.fd(), clients, event.fd(), -1});
  }
  const DiskInfo info = probe.info();
  log(log_sink(), LogLevel::kInfo, "the volume has {} in blocks of {} bytes{}{}",
      format_size(info.size_bytes), info.block_size_bytes, info.read_only ? ", read-only" : "",
      tracker().is_local() ? "" : ", over " + info.transport);
}

// Returns an empty descriptor if no client is waiting, or if it was refused.
os::Fd DiskServer::accept() {
  refuse_at_.reset();
  auto client = os::accept_connection(listener_->fd());
  if (!client) log(log_sink(), LogLevel::kError, "{}", client.error().message);
  if (!client || !*client) return {};
  // An abstract socket has no file mode to keep other users out.
  const uid_t user = os::peer_credentials(client->get()).uid;
  if (!socket().starts_with('@') || os::is_own_user_or_root(user)) return std::move(*client);
  log(log_sink(), LogLevel::kError,
      "refused user {}; to admit others, give the socket a path and set its mode", user);
  return {};
}

void DiskServer::refuse_others(int client) {
  if (!os::wait_readable(listener_->fd(), {})) return;
  if (!refuse_at_) refuse_at_ = os::now() + kHandOverWithin;
  if (os::now() < *refuse_at_ || has_hung_up(client)) return;
  if (const auto other = accept()) {
    log(log_sink(), LogLevel::kWarning,
        "refused {}: {} is using the disk, which takes one client at a time",
        os::peer_process_name(other.get()), os::peer_process_name(client));
  }
}

}  // namespace farblock::bridge::vhost
