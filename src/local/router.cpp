#include "local/router.h"

#include <unistd.h>

#include <future>
#include <optional>

#include "initiator/address.h"
#include "os/error.h"

namespace farblock::local {

using protocol::Control;
using target::ControlPlane;

Router::ConnectionId Router::connect(Receiver receiver) {
  const ConnectionId id{.number = ++last_number_};
  post_event([this, id, kept = std::move(receiver)](ControlPlane& control) {
    receivers_[id] = kept;
    control.handler.on_connected(
        id, {fmt::format("process {}", getpid()), std::string(initiator::kLocalScheme)}, {});
  });
  return id;
}

void Router::send(ConnectionId id, Control request) {
  post_event([id, sent = std::move(request)](ControlPlane& control) {
    control.handler.on_request(id, sent);
  });
}

void Router::disconnect(ConnectionId id) {
  post_event([this, id](ControlPlane& control) {
    receivers_.erase(id);
    control.handler.on_disconnected(id, "it has left");
  });
}

Result<Control> Router::call(const std::vector<Control>& requests, Duration timeout) {
  const auto outcome = std::make_shared<std::optional<std::promise<Result<Control>>>>();
  auto future = outcome->emplace().get_future();
  const protocol::Step last = requests.back().step;
  const ConnectionId id = connect([outcome, last](ConnectionId /*id*/, Result<Control> reply) {
    if (reply && reply->status != Errc::kOk) reply = fail(reply->status, "{}", reply->text);
    if (!*outcome || (reply && reply->step != last)) return;
    std::exchange(*outcome, std::nullopt)->set_value(std::move(reply));
  });
  for (const Control& request : requests) send(id, request);
  const bool answered = future.wait_until(after(os::now(), timeout)) == std::future_status::ready;
  disconnect(id);
  if (answered) return future.get();
  return fail(Errc::kTimedOut, "the {} has not ended within {:g} s; check the storage",
              protocol::name_of(last), in_seconds(timeout));
}

void Router::reply(ConnectionId id, Control reply) {
  const auto found = receivers_.find(id);
  if (found != receivers_.end()) found->second(id, std::move(reply));
}

void Router::hang_up(ConnectionId id) {
  const auto entry = receivers_.extract(id);
  if (entry) entry.mapped()(id, fail(Errc::kDisconnected, "its session was ended"));
}

void Router::admit(ConnectionId id, Result<exports::QueueGrant> grant) {
  Worker& worker = *workers[id.worker];
  worker.loop().post([&worker, id, given = std::move(grant)] { worker.admit(id.number, given); });
}

void Router::close_queues(std::uint64_t session) {
  for (const auto& worker : workers) {
    worker->loop().post([&each = *worker, session] { each.close_executors(session); });
  }
}

}  // namespace farblock::local
