#include "target/native/control_connection.h"

#include <algorithm>
#include <utility>

#include "os/error.h"
#include "protocol/native/history.h"
#include "target/control_plane.h"

namespace farblock::target::native {
namespace {

// Bounds what a peer can pile up, on the way to the control thread and on the way back.
constexpr std::uint32_t kMaxUnanswered = 16;
constexpr std::uint32_t kRoomForNotices = 8;

// A refusal with a notice's step answers a request that had this step.
bool is_notice(const protocol::Control& message) {
  return message.status == Errc::kOk &&
         (message.step == protocol::Step::kGrown || message.step == protocol::Step::kProgress);
}

}  // namespace

Result<> ControlConnection::accept(fabric::Request& request) {
  protocol::Hello hello;
  hello.role = static_cast<std::uint16_t>(protocol::Role::kControl);
  hello.features = protocol::kFeatureHistory | protocol::kFeatureExtents | protocol::kFeatureViews |
                   protocol::kFeaturePools;
  const std::chrono::milliseconds silence = group_.server.settings.silence_timeout;
  exports::Peer peer{request.peer_address(), std::string(group_.fabric->domain().scheme()),
                     request.key_name()};
  const std::optional<Key> key = request.key();
  const auto endpoint = request.accept(*this, {.private_data = bytes_of(hello),
                                               .depth = kMaxUnanswered + kRoomForNotices,
                                               .timeout = silence,
                                               .keep_alive = silence});
  FARBLOCK_TRY(endpoint);
  endpoint_ = *endpoint;
  group_.server.post_event([id = id_, known = std::move(peer), key](ControlPlane& control) {
    control.handler.on_connected(id, known, key);
  });
  return {};
}

void ControlConnection::on_message(fabric::Endpoint& /*endpoint*/, fabric::Message& message) {
  if (endpoint_ == nullptr) return;
  auto request = protocol::Control::parse(message.header(), message.payload());
  if (!request || !message.is_inline()) {
    return close_for_violation("its control message is malformed");
  }
  if (++unanswered_ > kMaxUnanswered) return close_for_violation("it does not wait for replies");
  group_.server.post_event([id = id_, taken = std::move(*request)](ControlPlane& control) {
    control.handler.on_request(id, taken);
  });
}

void ControlConnection::send(const protocol::Control& reply) {
  if (endpoint_ == nullptr) return;
  if (!is_notice(reply)) --unanswered_;
  // The next one says more, so a slow client loses nothing.
  if (is_notice(reply) && reply.step == protocol::Step::kProgress && sending_.size() > 1) return;
  const auto is_large = [](const auto& entry) {
    return entry.second.size() > protocol::kMaxControlBytes;
  };
  if (reply.is_large && std::cmp_greater_equal(std::ranges::count_if(sending_, is_large),
                                               protocol::kMaxLargeReplies)) {
    return close_for_violation("it does not take its replies");
  }
  const std::vector<std::byte>& payload = sending_[++replies_] = reply.payload();
  const Errc sent = endpoint_->send_active(
      bytes_of(reply.head()), fabric::Slice(payload.data(), payload.size()), {replies_});
  if (sent == Errc::kQueueFull) close_for_violation("it does not take its replies");
  group_.wake();
}

void ControlConnection::on_completion(fabric::Endpoint& /*endpoint*/,
                                      const fabric::Completion& completion) {
  sending_.erase(completion.context);
}

void ControlConnection::hang_up() {
  if (endpoint_ == nullptr) return;
  std::exchange(endpoint_, nullptr)->abort();
  group_.wake();
}

void ControlConnection::close_for_violation(std::string_view why) {
  log(group_.server.settings.log, LogLevel::kWarning, "hung up on {}: {}",
      endpoint_->peer_address(), why);
  report_end(std::string(why));
  hang_up();
}

void ControlConnection::report_end(std::string cause) {
  if (endpoint_ == nullptr) return;
  group_.server.post_event([id = id_, why = std::move(cause)](ControlPlane& control) {
    control.handler.on_disconnected(id, why);
  });
}

void ControlConnection::on_error(fabric::Endpoint& /*endpoint*/, const Error& error) {
  if (error.code == Errc::kProtocol) {
    log(group_.server.settings.log, LogLevel::kWarning, "{}", error.message);
  }
  report_end(error.message);
  endpoint_ = nullptr;
}

void ControlConnection::on_closed(fabric::Endpoint& /*endpoint*/) {
  report_end("it closed the connection");
  endpoint_ = nullptr;
  group_.server.retire_control(id_);
}

}  // namespace farblock::target::native
