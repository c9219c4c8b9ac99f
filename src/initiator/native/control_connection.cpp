#include "initiator/native/control_connection.h"

#include "fabric/setup/dialling.h"
#include "os/error.h"

namespace farblock::initiator::native {

Result<> ControlConnection::connect(const std::string& target, const Options& options,
                                    Events& events) {
  events_ = &events;
  receiving_on_endpoint_ = 0;
  protocol::Hello hello;
  hello.role = static_cast<std::uint16_t>(protocol::Role::kControl);
  hello.features = options.features;
  fabric::ConnectOptions connect;
  connect.key = options.key;
  connect.timeout = std::chrono::ceil<std::chrono::milliseconds>(options.connect_timeout);
  connect.endpoint.private_data = bytes_of(hello);
  connect.endpoint.depth = 8;
  connect.endpoint.timeout = options.timeout;
  connect.endpoint.keep_alive = options.keep_alive;
  FARBLOCK_TRY(assign(endpoint_, worker_.connect(target, *this, connect)));
  ++open_endpoints_;
  return {};
}

Result<std::uint32_t> ControlConnection::send(protocol::Control request) {
  request.sequence = ++sequence_;
  FARBLOCK_TRY(send_numbered(request));
  return sequence_;
}

Result<> ControlConnection::send_numbered(const protocol::Control& request) {
  const std::vector<std::byte>& payload = payloads_[request.sequence] = request.payload();
  const Errc sent = endpoint_->send_active(
      bytes_of(request.head()), fabric::Slice(payload.data(), payload.size()), {request.sequence});
  if (sent == Errc::kOk) return {};
  payloads_.erase(request.sequence);
  return fail(sent, "cannot send the {}: {}", protocol::name_of(request.step), describe(sent));
}

void ControlConnection::abort() {
  if (endpoint_ != nullptr) std::exchange(endpoint_, nullptr)->abort();
}

void ControlConnection::close(std::function<void()> on_closed) {
  abort();
  if (open_endpoints_ == 0) return on_closed();
  on_all_closed_ = std::move(on_closed);
}

std::optional<std::string> ControlConnection::numeric_address() const {
  return fabric::numeric_address(*endpoint_);
}

void ControlConnection::on_connected(fabric::Endpoint& endpoint) {
  if (&endpoint != endpoint_) return;
  const auto hello = protocol::parse_hello(endpoint.peer_data());
  hello ? events_->on_connected(hello->features) : events_->on_failure(hello.error());
}

void ControlConnection::on_completion(fabric::Endpoint& endpoint,
                                      const fabric::Completion& completion) {
  if (completion.operation != fabric::Operation::kReceive) {
    payloads_.erase(completion.context);
    return;
  }
  const auto reply = receiving_.extract(completion.context);
  if (&endpoint != endpoint_) return;
  --receiving_on_endpoint_;
  // A failure also ends the connection, which is reported.
  if (completion.status == Errc::kOk) deliver(reply.mapped().header, reply.mapped().payload);
}

void ControlConnection::on_message(fabric::Endpoint& endpoint, fabric::Message& message) {
  if (&endpoint != endpoint_) return;
  if (message.is_inline()) return deliver(message.header(), message.payload());
  if (const Result<> started = receive_large(message); !started) {
    events_->on_failure(started.error());
  }
}

Result<> ControlConnection::receive_large(fabric::Message& message) {
  if (message.payload_bytes() > protocol::kMaxLargeReplyBytes ||
      receiving_on_endpoint_ == protocol::kMaxLargeReplies) {
    return fail(Errc::kProtocol, "the target's replies are too large");
  }
  LargeReply& reply = receiving_[++receives_];
  reply.header.assign(message.header().begin(), message.header().end());
  reply.payload.resize(message.payload_bytes());
  const Errc status =
      message.accept(fabric::Slice(reply.payload.data(), reply.payload.size()), receives_);
  if (status != Errc::kOk) {
    receiving_.erase(receives_);
    return fail(status, "cannot receive a reply: {}", describe(status));
  }
  ++receiving_on_endpoint_;
  return {};
}

void ControlConnection::deliver(Bytes header, Bytes payload) {
  const auto parsed = protocol::Control::parse(header, payload, protocol::kMaxLargeReplyBytes);
  parsed ? events_->on_message(*parsed) : events_->on_failure(parsed.error());
}

void ControlConnection::on_error(fabric::Endpoint& endpoint, const Error& error) {
  if (&endpoint == endpoint_) events_->on_failure(error);
}

void ControlConnection::on_closed(fabric::Endpoint& endpoint) {
  if (--open_endpoints_ == 0 && on_all_closed_) return on_all_closed_();
  if (&endpoint != endpoint_) return;
  endpoint_ = nullptr;
  events_->on_failure({Errc::kDisconnected, "the target closed the connection"});
}

}  // namespace farblock::initiator::native
