// A link's traffic: posts, completions, arriving messages and keys.
#include "fabric/providers/verbs/link.h"

#include <endian.h>

#include "fabric/providers/verbs/worker.h"
#include "os/error.h"

namespace farblock::fabric::verbs {
namespace {

Error explain(ibv_wc_status status) {
  const char* words = ibv_wc_status_str(status);
  switch (status) {
    case IBV_WC_WR_FLUSH_ERR: return {Errc::kDisconnected, "the connection was closed or broken"};
    case IBV_WC_REM_ACCESS_ERR:
      return make_error(Errc::kAccessDenied,
                        "the peer's device refused a key that is wrong or withdrawn ({})", words);
    case IBV_WC_RETRY_EXC_ERR:
      return make_error(Errc::kDisconnected, "the peer's device has stopped answering ({})", words);
    case IBV_WC_LOC_PROT_ERR:
      return make_error(Errc::kAccessDenied,
                        "our own buffer is read-only or no longer registered ({})", words);
    case IBV_WC_LOC_LEN_ERR:
    case IBV_WC_REM_INV_REQ_ERR:
    case IBV_WC_BAD_RESP_ERR:
      return make_error(Errc::kProtocol, "a work request was malformed ({})", words);
    default: return make_error(Errc::kIo, "a work request failed ({})", words);
  }
}

}  // namespace

LinkLimits VerbsLink::limits() const {
  return {.one_sided = !isolated_, .immediates = terms_.immediates};
}

[[gnu::flatten]] Posted VerbsLink::send(WorkId /*id*/, const Frame& frame) {
  return note(state_ == State::kOpen ? sender_->send(frame) : Posted::kBusy);
}

[[gnu::flatten]] Posted VerbsLink::write(WorkId id, const Transfer& transfer) {
  return note(state_ == State::kOpen ? sender_->write(id, transfer) : Posted::kBusy);
}

[[gnu::flatten]] Posted VerbsLink::read(WorkId id, const Transfer& transfer) {
  return note(state_ == State::kOpen ? sender_->read(id, transfer) : Posted::kBusy);
}

Posted VerbsLink::write_word(WorkId /*id*/, Import& region, std::uint64_t offset_bytes,
                             std::uint64_t word) {
  return note(state_ == State::kOpen ? sender_->write_word(region, offset_bytes, word)
                                     : Posted::kBusy);
}

Posted VerbsLink::note(Posted outcome) {
  if (outcome == Posted::kBusy) {
    blocked_ = true;
  } else {
    worker_.to_flush.add(to_flush_);
  }
  return outcome;
}

void VerbsLink::tell_if_writable() {
  if (state_ == State::kOpen && std::exchange(blocked_, false)) sink_.on_writable();
}

void VerbsLink::flush() {
  to_flush_.unlink();
  if (state_ != State::kOpen) return;
  int error = receives_->post(pair_->get());
  if (error == 0) error = sender_->ring_doorbell(pair_->get());
  if (error != 0) on_refused_post(error);
}

[[gnu::cold]] void VerbsLink::on_refused_post(int error) {
  // Some devices refuse posts once the peer has gone.
  fail(make_error(Errc::kDisconnected, "{} takes no more work: {}", hub_->adapter().device->name(),
                  errno_error(error).message));
  cause_is_a_guess_ = true;
}

void VerbsLink::on_sent(const ibv_wc& completion, std::uint32_t number) {
  if (state_ > State::kFailing) return;
  if (completion.status != IBV_WC_SUCCESS) return on_bad_completion(completion.status);
  sender_->complete(number, sink_);
  if (sender_->wants_doorbell()) worker_.to_flush.add(to_flush_);
  tell_if_writable();
}

void VerbsLink::on_received(const ibv_wc& completion, std::uint32_t buffer) {
  if (state_ == State::kAccepted && completion.status == IBV_WC_SUCCESS) open();
  if (state_ > State::kFailing || completion.status != IBV_WC_SUCCESS ||
      completion.opcode == IBV_WC_RECV_RDMA_WITH_IMM) [[unlikely]] {
    return take_other(completion, buffer);
  }
  take_message(buffer, completion.byte_len);
}

/// A receive that leaves nothing to read in its buffer.
void VerbsLink::take_other(const ibv_wc& completion, std::uint32_t buffer) {
  receives_->release(buffer);
  if (state_ > State::kFailing) return;
  if (completion.status != IBV_WC_SUCCESS) return on_bad_completion(completion.status);
  if (!admit()) return;
  release_credit();
  sink_.on_immediate(be32toh(completion.imm_data), completion.byte_len);
}

/// A handler may submit, so a frame's buffer and its credit are released only after it returns.
inline void VerbsLink::take_message(std::uint32_t buffer, std::size_t size_bytes) {
  Bytes message(receives_->data(buffer), size_bytes);
  const std::optional<MessageHeader> header = take<MessageHeader>(message);
  if (!header) {
    receives_->release(buffer);
    return violated("a message is too short");
  }
  const std::uint32_t credits = header->credits;
  credits_.earn(credits);
  if (static_cast<MessageKind>(header->kind.get()) != MessageKind::kCredits && admit()) {
    deliver(*header, message);
    release_credit();
  }
  receives_->release(buffer);
  if (blocked_ && credits > 0) tell_if_writable();
}

inline void VerbsLink::deliver(const MessageHeader& header, Bytes rest) {
  const auto kind = static_cast<MessageKind>(header.kind.get());
  const std::size_t head_bytes = header.head_bytes;
  if (kind == MessageKind::kFrame && head_bytes <= kMaxFrameHeadBytes &&
      head_bytes <= rest.size() && rest.size() - head_bytes <= kMinFramePayloadBytes) [[likely]] {
    return sink_.on_frame(rest.first(head_bytes), rest.subspan(head_bytes));
  }
  deliver_immediate(kind, rest);
}

void VerbsLink::deliver_immediate(MessageKind kind, Bytes rest) {
  const std::optional<ImmediateBody> body = take<ImmediateBody>(rest);
  if (kind != MessageKind::kImmediate || !body) return violated("a message is malformed");
  sink_.on_immediate(body->immediate, body->size_bytes);
}

bool VerbsLink::admit() {
  const bool had_credit = credits_.note_arrival();
  if (!had_credit) violated("it sent with no credit");
  return had_credit;
}

inline void VerbsLink::release_credit() {
  if (seat_->shared != nullptr) {
    credits_.release(seat_->shared->lender.adjust(credits_));
  } else {
    credits_.release();
  }
  if (credits_.update_due()) worker_.to_flush.add(to_flush_);
}

void VerbsLink::on_bad_completion(ibv_wc_status status) {
  const bool flushed = status == IBV_WC_WR_FLUSH_ERR;
  if (flushed && state_ >= State::kFailing) return;
  fail(explain(status));
  // A flush only shows that the pair has failed. An event may yet tell why.
  if (flushed) cause_is_a_guess_ = true;
}

[[gnu::cold]] void VerbsLink::violated(const char* how) {
  state_ = State::kFailed;
  to_wind_down_.unlink();
  sink_.on_failed(make_error(Errc::kProtocol, "the peer broke the rdma protocol: {}", how));
}

std::unique_ptr<Export> VerbsLink::export_region(Registration& region) {
  return static_cast<VerbsRegistration&>(region).export_on(hub_->adapter());
}

Result<std::unique_ptr<Import>> VerbsLink::import_region(Bytes key, std::uint64_t size_bytes,
                                                         Access /*access*/) {
  const std::optional<RegionKey> fields = take<RegionKey>(key);
  if (!fields || !key.empty() || !within(fields->address, size_bytes, UINT64_MAX)) {
    return farblock::fail(Errc::kProtocol, "the peer's RDMA key is malformed");
  }
  auto imported = std::make_unique<VerbsImport>();
  imported->address = fields->address;
  imported->remote_key = fields->remote_key;
  return imported;
}

}  // namespace farblock::fabric::verbs
