#include "initiator/native/mark_client.h"

#include "os/error.h"
#include "protocol/native/history.h"

namespace farblock::initiator::native {

protocol::Control mark_request() {
  protocol::Control request{.step = protocol::Step::kMark};
  request.set_body(protocol::MarkRequest{protocol::MarkRequest::kLasting});
  return request;
}

Result<block::WriteMark> parse_mark(const protocol::Control& reply) {
  if (reply.status != Errc::kOk) return fail(Error{reply.status, printable(reply.text)});
  if (const auto mark = reply.body_as<block::WriteMark>()) return *mark;
  return fail(Errc::kProtocol, "the target's write mark is malformed");
}

Result<> MarkClient::send_next(const std::optional<block::WriteMark>& known) {
  const std::optional<std::uint64_t> request = asked_ ? std::nullopt : state_.pending_mark();
  if (!request) return {};
  if (known) {
    state_.answer_mark(*request, *known);
    return {};
  }
  FARBLOCK_TRY(assign(sequence_, link_.send(mark_request())));
  asked_ = request;
  return {};
}

Result<> MarkClient::take_reply(const protocol::Control& reply) {
  const auto mark = parse_mark(reply);
  FARBLOCK_TRY(mark);
  if (const auto request = std::exchange(asked_, std::nullopt)) state_.answer_mark(*request, *mark);
  return {};
}

}  // namespace farblock::initiator::native
