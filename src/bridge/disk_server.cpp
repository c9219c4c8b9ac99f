// Takes a disk's clients in turn, and sees each from its attach to its detach.
#include "bridge/disk_server.h"

#include <poll.h>

#include <algorithm>
#include <array>

#include "fabric/setup/providers.h"
#include "os/error.h"
#include "os/text/units.h"
#include "os/thread/thread.h"

namespace farblock::bridge {
namespace {

using std::chrono::milliseconds;

// A client may connect a moment before its predecessor has hung up.
constexpr milliseconds kHandOverWithin{250};
constexpr milliseconds kLookEvery{20};

// A descriptor of -1 is left out.
void sleep_until_readable(const std::array<int, 3>& fds, milliseconds timeout) {
  std::array<pollfd, 3> watched{};
  for (std::size_t i = 0; i < fds.size(); ++i) watched[i] = {.fd = fds[i], .events = POLLIN};
  poll(watched.data(), watched.size(), static_cast<int>(timeout.count()));
}

Result<std::shared_ptr<initiator::Session>> start_probe(const DiskPlan& plan) {
  return plan.record->start_session({.control_timeout = plan.options.control_timeout,
                                     .fabric = plan.options.fabric,
                                     .log = plan.options.log});
}

}  // namespace

Result<std::unique_ptr<DiskServer>> DiskServer::start(DiskPlan plan,
                                                      std::unique_ptr<Channel> channel,
                                                      std::vector<Worker*> workers) {
  const auto address = initiator::DiskAddress::parse(plan.first_address);
  FARBLOCK_TRY(address);
  // A session may wait for the name server as it starts, which other disks must not.
  Result<std::shared_ptr<initiator::Session>> probe;
  if (address->has_host_name()) {
    FARBLOCK_TRY(fabric::find_provider(address->scheme));
  } else {
    probe = start_probe(plan);
  }
  FARBLOCK_TRY(probe);
  auto stop = os::EventFd::create();
  FARBLOCK_TRY(stop);
  std::unique_ptr<DiskServer> server(
      new DiskServer(std::move(plan), std::move(channel), std::move(workers), std::move(*stop)));
  std::promise<Result<>> outcome;
  server->outcome_ = outcome.get_future();
  auto thread = os::start_thread("fb-disk", [running = server.get(), session = std::move(*probe),
                                             promise = std::move(outcome)]() mutable {
    running->describe_volume(std::move(session));
    promise.set_value(running->run());
  });
  FARBLOCK_TRY(thread);
  server->thread_ = std::move(*thread);
  return server;
}

DiskServer::DiskServer(DiskPlan plan, std::unique_ptr<Channel> channel,
                       std::vector<Worker*> workers, os::EventFd stop)
    : plan_(std::move(plan)),
      channel_(std::move(channel)),
      workers_(std::move(workers)),
      stop_(std::move(stop)) {}

std::optional<Result<>> DiskServer::await_stop(TimePoint deadline) const {
  if (outcome_.wait_until(deadline) != std::future_status::ready) return std::nullopt;
  return outcome_.get();
}

DiskStatus DiskServer::status() const {
  DiskStatus status = plan_.record->status();
  status.name = plan_.options.name;
  return status;
}

Result<> DiskServer::run() {
  while (!stopping()) {
    sleep_until_readable({stop_.fd(), channel_->fd(), -1}, milliseconds(-1));
    std::unique_ptr<Client> client = accept();
    if (!client) continue;
    plan_.record->set_client(client->name());
    const auto stopped = attend(*client);
    client.reset();
    plan_.record->set_client("");
    if (stopped) return *stopped;
  }
  channel_.reset();
  return {};
}

std::optional<Result<>> DiskServer::attend(Client& client) {
  const LogCallback& sink = plan_.options.log;
  const std::string name = client.name();
  if (const auto attached = attach(client); !attached) {
    log(sink, LogLevel::kError, "cannot serve {}: {}", name, attached.error().message);
    return std::nullopt;
  }
  log(sink, LogLevel::kInfo, "{} has attached", name);
  const auto served = serve(client);
  if (!served && served.error().code != Errc::kDisconnected) {
    log(sink, LogLevel::kError, "ending the connection of {}: {}", name, served.error().message);
  }
  if (served) channel_.reset();
  auto detached = client.detach();
  log(sink, LogLevel::kInfo, "{} has detached", name);
  if (served) return detached;
  if (!detached) log(sink, LogLevel::kError, "{}", detached.error().message);
  return std::nullopt;
}

// Shows a wrong address or key at once, not when the first client comes.
void DiskServer::describe_volume(std::shared_ptr<initiator::Session> session) const {
  if (!session) {
    auto started = start_probe(plan_);
    if (!started) {
      return log(plan_.options.log, LogLevel::kWarning, "{}; each client will try again",
                 started.error().message);
    }
    session = std::move(*started);
  }
  const initiator::Session& probe = *session;
  const os::EventFd& news = plan_.record->news();
  for (news.clear(); probe.info().size_bytes == 0; news.clear()) {
    if (probe.ended()) {
      return log(plan_.options.log, LogLevel::kWarning, "{}; each client will try again",
                 probe.status().problem);
    }
    // A client lets the first attempt end: the target would warn of one that is broken off.
    const int clients = probe.status().problem.empty() ? -1 : channel_->fd();
    if (stopping() || (clients >= 0 && os::wait_readable(clients, {}))) return;
    sleep_until_readable({stop_.fd(), clients, news.fd()}, milliseconds(-1));
  }
  const DiskInfo info = probe.info();
  log(plan_.options.log, LogLevel::kInfo, "the volume has {} in blocks of {} bytes{}, over {}",
      format_size(info.size_bytes), info.block_size_bytes, info.read_only ? ", read-only" : "",
      info.transport);
}

std::unique_ptr<Client> DiskServer::accept() {
  turn_away_at_.reset();
  auto client = channel_->accept();
  if (client) return std::move(*client);
  log(plan_.options.log, LogLevel::kError, "{}", client.error().message);
  return nullptr;
}

Result<> DiskServer::attach(Client& client) {
  auto backing = Backing::open(plan_, client.memory_slots(), [&] {
    turn_away_others(client);
    return !stopping() && !client.gone();
  });
  FARBLOCK_TRY(backing);
  return client.attach(std::move(*backing), workers_);
}

// Succeeds when the bridge stops.
Result<> DiskServer::serve(Client& client) {
  while (!stopping()) {
    const auto longest = std::chrono::ceil<milliseconds>(client.look_again_after());
    sleep_until_readable({stop_.fd(), client.fd(), turn_away_at_ ? -1 : channel_->fd()},
                         turn_away_at_ ? std::min(kLookEvery, longest) : longest);
    FARBLOCK_TRY(client.advance());
    turn_away_others(client);
  }
  return {};
}

void DiskServer::turn_away_others(const Client& present) {
  if (!os::wait_readable(channel_->fd(), {})) return;
  if (!turn_away_at_) turn_away_at_ = os::now() + kHandOverWithin;
  if (os::now() < *turn_away_at_ || present.gone()) return;
  if (const auto other = accept()) {
    log(plan_.options.log, LogLevel::kWarning,
        "refused {}: {} is using the disk, which takes one client at a time", other->name(),
        present.name());
  }
}

}  // namespace farblock::bridge
