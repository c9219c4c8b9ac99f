#include "fabric/providers/verbs/link.h"

#include <endian.h>

#include "os/error.h"

namespace farblock::fabric::verbs {
namespace {

constexpr unsigned kMaxStaleRejects = 5;
/// It doubles with each reject.
constexpr Duration kFirstStalePause = std::chrono::milliseconds(10);

}  // namespace

LinkLimits VerbsLink::limits() const {
  return {.one_sided = !resources_.isolated, .immediates = handshake_.params().immediates};
}

[[gnu::flatten]] Posted VerbsLink::send(WorkId /*id*/, const Frame& frame) {
  return after_post(state_ == State::kOpen ? resources_.sender->send(frame) : Posted::kBusy);
}

[[gnu::flatten]] Posted VerbsLink::write(WorkId id, const Transfer& transfer) {
  return after_post(state_ == State::kOpen ? resources_.sender->write(id, transfer)
                                           : Posted::kBusy);
}

[[gnu::flatten]] Posted VerbsLink::read(WorkId id, const Transfer& transfer) {
  return after_post(state_ == State::kOpen ? resources_.sender->read(id, transfer) : Posted::kBusy);
}

Posted VerbsLink::write_word(WorkId /*id*/, Import& region, std::uint64_t offset_bytes,
                             std::uint64_t word) {
  return after_post(state_ == State::kOpen
                        ? resources_.sender->write_word(region, offset_bytes, word)
                        : Posted::kBusy);
}

Posted VerbsLink::atomic(WorkId id, Import& region, std::uint64_t offset_bytes,
                         const Atomic& change, std::uint64_t& old_value) {
  return after_post(state_ == State::kOpen
                        ? resources_.sender->atomic(id, region, offset_bytes, change, old_value)
                        : Posted::kBusy);
}

Result<std::uint64_t> VerbsLink::apply_atomic(Registration& region, std::uint64_t offset_bytes,
                                              const Atomic& change) {
  const ProtectionDomain& pd = resources_.group->pd();
  const auto& own = static_cast<const VerbsRegistration&>(region);
  return resources_.loopback.apply(pd, *resources_.pair, change, own.address() + offset_bytes,
                                   own.mr_keys(pd).rkey);
}

Posted VerbsLink::after_post(Posted outcome) {
  if (outcome == Posted::kBusy) {
    owes_writable_ = true;
  } else {
    worker_.to_flush.add(to_flush_);
  }
  return outcome;
}

void VerbsLink::notify_writable() {
  if (state_ == State::kOpen && std::exchange(owes_writable_, false)) events_.on_writable();
}

void VerbsLink::flush() {
  to_flush_.unlink();
  if (state_ != State::kOpen) return;
  int error = resources_.receives->post(resources_.pair->get());
  if (error == 0) error = resources_.sender->ring_doorbell(resources_.pair->get());
  if (error != 0) on_refused_post(error);
}

[[gnu::cold]] void VerbsLink::on_refused_post(int error) {
  fail(net::rdma::refused_post(*resources_.group->pd().device, error));
  cause_is_a_guess_ = true;
}

void VerbsLink::on_sent(const ibv_wc& completion, std::uint32_t number) {
  if (state_ > State::kFailing) return;
  if (completion.status != IBV_WC_SUCCESS) return on_bad_completion(completion.status);
  resources_.sender->complete(number, events_);
  if (resources_.sender->wants_doorbell()) worker_.to_flush.add(to_flush_);
  notify_writable();
}

void VerbsLink::on_received(const ibv_wc& completion, std::uint32_t buffer) {
  if (state_ == State::kAccepted && completion.status == IBV_WC_SUCCESS) open();
  if (state_ > State::kFailing || completion.status != IBV_WC_SUCCESS ||
      completion.opcode == IBV_WC_RECV_RDMA_WITH_IMM) [[unlikely]] {
    return handle_empty_receive(completion, buffer);
  }
  handle_message(buffer, completion.byte_len);
}

/// Handles a receive that leaves nothing to read in its buffer.
void VerbsLink::handle_empty_receive(const ibv_wc& completion, std::uint32_t buffer) {
  resources_.receives->release(buffer);
  if (state_ > State::kFailing) return;
  if (completion.status != IBV_WC_SUCCESS) return on_bad_completion(completion.status);
  if (!check_credit()) return;
  release_credit();
  events_.on_immediate(be32toh(completion.imm_data), completion.byte_len);
}

/// A handler may submit, so a frame's buffer and its credit are released only after it returns.
inline void VerbsLink::handle_message(std::uint32_t buffer, std::size_t size_bytes) {
  Bytes message(resources_.receives->data(buffer), size_bytes);
  const std::optional<MessageHeader> header = take<MessageHeader>(message);
  if (!header) {
    resources_.receives->release(buffer);
    return fail_protocol("a message is too short");
  }
  const std::uint32_t credits = header->credits;
  resources_.credits.earn(credits);
  if (static_cast<MessageKind>(header->kind.get()) != MessageKind::kCredits && check_credit()) {
    deliver(*header, message);
    release_credit();
  }
  resources_.receives->release(buffer);
  if (owes_writable_ && credits > 0) notify_writable();
}

inline void VerbsLink::deliver(const MessageHeader& header, Bytes rest) {
  const auto kind = static_cast<MessageKind>(header.kind.get());
  const std::size_t head_bytes = header.head_bytes;
  if (kind == MessageKind::kFrame && head_bytes <= kMaxFrameHeadBytes &&
      head_bytes <= rest.size() && rest.size() - head_bytes <= kMinFramePayloadBytes) [[likely]] {
    return events_.on_frame(rest.first(head_bytes), rest.subspan(head_bytes));
  }
  deliver_immediate(kind, rest);
}

void VerbsLink::deliver_immediate(MessageKind kind, Bytes rest) {
  const std::optional<ImmediateBody> body = take<ImmediateBody>(rest);
  if (kind != MessageKind::kImmediate || !body) return fail_protocol("a message is malformed");
  events_.on_immediate(body->immediate, body->size_bytes);
}

bool VerbsLink::check_credit() {
  const bool had_credit = resources_.credits.count_arrival();
  if (!had_credit) fail_protocol("it sent with no credit");
  return had_credit;
}

inline void VerbsLink::release_credit() {
  if (resources_.shared != nullptr) {
    resources_.credits.release(resources_.shared->credit_pool.adjust(resources_.credits));
  } else {
    resources_.credits.release();
  }
  if (resources_.credits.update_due()) worker_.to_flush.add(to_flush_);
}

void VerbsLink::on_bad_completion(ibv_wc_status status) {
  const bool flushed = status == IBV_WC_WR_FLUSH_ERR;
  if (flushed && state_ >= State::kFailing) return;
  fail(net::rdma::explain(status));
  // A flush only shows that the pair has failed. An event may yet tell why.
  if (flushed) cause_is_a_guess_ = true;
}

[[gnu::cold]] void VerbsLink::fail_protocol(const char* how) {
  state_ = State::kFailed;
  in_teardown_.unlink();
  events_.on_failed(make_error(Errc::kProtocol, "the peer broke the rdma protocol: {}", how));
}

std::unique_ptr<Export> VerbsLink::export_region(Registration& region) {
  return static_cast<VerbsRegistration&>(region).export_on(resources_.group->pd());
}

Result<std::unique_ptr<Import>> VerbsLink::import_region(Bytes rkey, std::uint64_t size_bytes,
                                                         Access /*access*/) {
  const std::optional<PackedRkey> fields = take<PackedRkey>(rkey);
  if (!fields || !rkey.empty() || !within(fields->address, size_bytes, UINT64_MAX)) {
    return farblock::fail(Errc::kProtocol, "the peer's RDMA key is malformed");
  }
  auto imported = std::make_unique<VerbsImport>();
  imported->address = fields->address;
  imported->rkey = fields->rkey;
  imported->takes_atomics =
      handshake_.params().atomics && (fields->flags & PackedRkey::kTakesAtomics) != 0;
  return imported;
}

Result<> VerbsLink::connect(const os::IpAddress& peer, const std::optional<os::IpAddress>& source) {
  peer_ = peer;
  source_ = source;
  FARBLOCK_TRY(cm_events_.start(id_.fd()));
  return handshake_.connect(peer, source);
}

void VerbsLink::accept(const Hello& theirs) {
  Result<> step = cm_events_.start(id_.fd());
  if (step) step = handshake_.accept(theirs);
  if (step) {
    state_ = State::kAccepted;
  } else {
    const bool exhausted = step.error().code == Errc::kNoResources;
    id_.reject(
        bytes_of(rejection(exhausted ? RejectReason::kNoResources : RejectReason::kUnstated)));
    fail(step.error());
  }
}

void VerbsLink::on_cm_event() {
  const std::optional<CmEvent> event = id_.next_event();
  if (!event) return;
  const bool connecting = state_ == State::kConnecting;
  if (connecting && is_stale_reject(*event) && stale_rejects_ < kMaxStaleRejects) {
    return reconnect_after(kFirstStalePause * (1 << stale_rejects_++));
  }
  const Result<bool> established = handshake_.on_event(*event, connecting);
  if (!established) return fail(established.error());
  if (*established) open();
}

void VerbsLink::open() {
  state_ = State::kOpen;
  if (const LogCallback& on_log = worker_.options().log;
      on_log && handshake_.is_last_connection()) {
    log(on_log, LogLevel::kInfo, "rdma connection with {}: {}", peer_name(),
        resources_.pair->describe());
  }
  notify_writable();
}

Result<> VerbsLink::on_authenticated() {
  if (state_ != State::kOpen) return {};  // It has failed, which the core is about to hear.
  handshake_.mark_authenticated();
  if (handshake_.request_cookie() == 0) {
    if (!resources_.isolated) return resources_.pair->allow_access();
    log(worker_.options().log, LogLevel::kWarning,
        "{} runs an older farblock, with which {} cannot guard its memory, so data moves in "
        "messages, which is slow; upgrade that peer",
        peer_name(), resources_.group->pd().device->name());
  } else if (peer_) {
    reconnect_after({});
  } else {
    cookie_receiver_ = std::make_shared<CookieRegistry::Receiver>(
        [this](VerbsIncoming& incoming) { take_second_connection(incoming); });
    worker_.cookies().add(handshake_.request_cookie(), worker_.mailbox(), cookie_receiver_);
    flush();  // Sends our own proof, after which the client connects again.
    if (state_ == State::kOpen) state_ = State::kAuthenticated;
  }
  return {};
}

void VerbsLink::take_second_connection(VerbsIncoming& incoming) {
  if (state_ != State::kAuthenticated) return;
  second_connection_ = std::make_unique<VerbsIncoming>(incoming.take_id(), incoming.hello());
  reconnect_after({});
}

/// Drains the queue pair, and then creates another. The core gets no event for this.
void VerbsLink::reconnect_after(Duration pause) {
  reconnect_at_ = os::now() + pause;
  disconnect();
}

void VerbsLink::reconnect() {
  reconnect_at_.reset();
  resources_.reset();
  last_wqe_reached_ = false;
  state_ = State::kConnecting;
  if (const std::unique_ptr<VerbsIncoming> incoming = std::move(second_connection_)) {
    id_ = incoming->take_id();
    return accept(incoming->hello());
  }
  // This destroys the old identifier, which holds the source port.
  Result<> step = assign(id_, CmId::create());
  if (step) step = connect(*peer_, source_);
  if (!step) fail(step.error());
}

void VerbsLink::on_pair_event(ibv_event_type type) {
  if (type == IBV_EVENT_COMM_EST) {
    rdma_notify(id_.get(), type);  // A message has overtaken the handshake's last step.
  } else if (type == IBV_EVENT_QP_LAST_WQE_REACHED) {
    last_wqe_reached_ = true;
    // With no receives of its own to flush, this is the only sign that the pair has failed.
    on_bad_completion(IBV_WC_WR_FLUSH_ERR);
  } else {
    fail(net::rdma::explain_pair_event(*resources_.group->pd().device, type));
  }
}

bool VerbsLink::uses(const void* queue) const {
  return queue == resources_.reservation->completions->get() ||
         (resources_.shared != nullptr && queue == resources_.shared->get());
}

void VerbsLink::fail(Error error) {
  if (state_ < State::kFailing) {
    cause_ = std::move(error);
    wait_for_completions(State::kFailing);
  } else if (state_ == State::kFailing && std::exchange(cause_is_a_guess_, false)) {
    cause_ = std::move(error);
  }
}

void VerbsLink::wait_for_completions(State next) {
  state_ = next;
  if (resources_.reservation) position_ = resources_.reservation->completions->position();
  worker_.in_teardown().add(in_teardown_);
}

/// No doorbell may follow, since it would send the chain and copy a small write's data. Nor may a
/// completion copy a bounced read's.
void VerbsLink::drop_work() {
  if (resources_.sender) resources_.sender->drop_work();
  if (state_ > State::kFailing) return;
  state_ = State::kFailed;
  in_teardown_.unlink();
}

void VerbsLink::close() {
  reconnect_at_.reset();
  second_connection_.reset();
  disconnect();
}

/// Counting flushed completions would not do: soft-iWARP loses some. Once the pair is destroyed,
/// the device can touch no memory on its behalf.
void VerbsLink::disconnect() {
  cm_events_.stop();
  id_.disconnect();
  if (resources_.pair) resources_.pair->stop();
  if (resources_.pair && resources_.shared != nullptr) {
    // Destroying it now could discard completions, and so lose their shared buffers.
    stop_deadline_ = os::now() + kLastWqeWait;
    wait_for_completions(State::kStopping);
  } else {
    resources_.destroy_pair();
    wait_for_completions(State::kDestroyed);
  }
}

std::optional<TimePoint> VerbsLink::waits_until() const {
  if (state_ == State::kPausing) return reconnect_at_;
  if (state_ != State::kStopping || last_wqe_reached_) return std::nullopt;
  return stop_deadline_;
}

bool VerbsLink::advance_teardown() {
  if (state_ == State::kStopping) {
    if (!last_wqe_reached_ && os::now() < stop_deadline_) return false;
    wait_for_completions(State::kReturning);
    return true;
  }
  const auto& reservation = resources_.reservation;
  if (reservation && !reservation->completions->has_passed(position_)) return true;
  if (state_ == State::kReturning) {
    resources_.destroy_pair();
    wait_for_completions(State::kDestroyed);
    return true;
  }
  if (reconnect_at_) {
    state_ = State::kPausing;
    resources_.leave_group();
    if (os::now() < *reconnect_at_) return false;
    in_teardown_.unlink();
    reconnect();
    return true;
  }
  in_teardown_.unlink();
  if (state_ == State::kFailing) {
    state_ = State::kFailed;
    events_.on_failed(std::move(cause_));
  } else {
    state_ = State::kDrained;
    resources_.leave_group();
    // Before the handshake's last step has arrived, only this tells the peer. The link itself may
    // live on, while its last messages wait to be received.
    id_.destroy();
    events_.on_drained();
  }
  return true;
}

}  // namespace farblock::fabric::verbs
