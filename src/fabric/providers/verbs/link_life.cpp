// A link's beginning and its end: the handshake, failure, and the drain.
#include <algorithm>

#include "fabric/providers/verbs/link.h"
#include "fabric/providers/verbs/worker.h"
#include "os/error.h"
#include "os/random.h"

namespace farblock::fabric::verbs {
namespace {

/// How long a closed pair is given to say that it takes no more shared receives. Soft-RoCE before
/// Linux 6.12 may never say so.
constexpr Duration kLastReceiveWait = std::chrono::milliseconds(100);

constexpr unsigned kMaxStaleRejects = 5;
/// It doubles with each reject.
constexpr Duration kFirstStalePause = std::chrono::milliseconds(10);

}  // namespace

VerbsLink::VerbsLink(VerbsWorker& worker, CmId id, LinkEvents& sink)
    : worker_(worker),
      sink_(sink),
      id_(std::move(id)),
      watcher_(worker.epoll(), [this] { take_cm_event(); }) {}

VerbsLink::~VerbsLink() {
  destroy_pair();
  leave_hub();
}

Result<> VerbsLink::connect(const os::IpAddress& peer, const std::optional<os::IpAddress>& source) {
  peer_ = peer;
  source_ = source;
  return dial();
}

Result<> VerbsLink::dial() {
  FARBLOCK_TRY(watcher_.start(id_.fd()));
  if (const auto value = worker_.options().traffic_class) {
    FARBLOCK_TRY(id_.set_type_of_service(*value));
  }
  return id_.resolve_address(source_, *peer_);
}

void VerbsLink::accept(const Hello& theirs) {
  Result<> step = watcher_.start(id_.fd());
  if (step) step = build();
  if (step) step = agree_with(theirs);
  if (step) step = pair_->connect(id_, terms_, worker_.options(), guarded());
  if (guarded() && (theirs.capabilities & kTakesTickets) != 0 &&
      (isolated_ || (theirs.capabilities & kIsIsolated) != 0)) {
    ticket_ = {os::random_id(), os::random_id()};
  }
  const Ticket shown = proven_ ? Ticket{.answer = ticket_.answer} : ticket_;
  if (step) step = id_.accept(*pair_->get(), {offer(), shown});
  if (step) {
    state_ = State::kAccepted;
  } else {
    const bool exhausted = step.error().code == Errc::kNoResources;
    id_.reject(exhausted ? Refusal::kNoResources : Refusal::kUnstated);
    fail(step.error());
  }
}

void VerbsLink::take_cm_event() {
  const std::optional<CmEvent> event = id_.next_event();
  if (!event) return;
  if (const Result<> step = advance(*event); !step) fail(step.error());
}

Result<> VerbsLink::advance(const CmEvent& event) {
  const bool connecting = state_ == State::kConnecting;
  if (connecting && is_stale_reject(event) && stale_rejects_ < kMaxStaleRejects) {
    start_over(kFirstStalePause * (1 << stale_rejects_++));
    return {};
  }
  switch (event.type) {
    case RDMA_CM_EVENT_ADDR_RESOLVED: return connecting ? id_.resolve_route() : Result<>();
    case RDMA_CM_EVENT_ROUTE_RESOLVED: return connecting ? ask_to_connect() : Result<>();
    case RDMA_CM_EVENT_CONNECT_RESPONSE:
    case RDMA_CM_EVENT_ESTABLISHED: return connecting ? take_answer(event) : Result<>();
    case RDMA_CM_EVENT_TIMEWAIT_EXIT: return {};
    default: return farblock::fail(explain(event));
  }
}

/// Makes the queue pair and its buffers, and posts the receives.
Result<> VerbsLink::build() {
  const Result<Hub*> hub = worker_.hub_for(id_.get()->verbs);
  FARBLOCK_TRY(hub);
  hub_ = *hub;
  isolated_ = guarded() && hub_->adapter().isolated != nullptr;
  const Adapter& adapter = isolated_ ? *hub_->adapter().isolated : hub_->adapter();
  const auto capacity =
      std::min<std::uint32_t>(kMaxWindow + kUpdateReceives, adapter.device->limits().max_qp_wr);
  const Result<Hub::Seat> seat =
      hub_->join(*this, send_depth_for(*adapter.device) + capacity, isolated_);
  FARBLOCK_TRY(seat);
  seat_ = *seat;
  if (seat->shared == nullptr) {
    credits_ = Credits(capacity - kUpdateReceives);
    own_.emplace(adapter, WorkTag{WorkTag::Kind::kReceive, seat->number}, capacity);
    FARBLOCK_TRY(own_->grow(capacity));
  }
  receives_ = own_ ? &*own_ : &seat->shared->pool;
  auto pair = QueuePair::create(adapter, id_, seat->completions->get(),
                                seat->shared != nullptr ? seat->shared->get() : nullptr, capacity);
  FARBLOCK_TRY(pair);
  auto sender = Sender::create(adapter, pair->limits(), seat->number, credits_, worker_.counters);
  FARBLOCK_TRY(sender);
  sender_ = std::move(*sender);
  pair_ = std::move(*pair);
  hub_->add_pair(pair_->get()->qp_num, *this);
  if (const int error = receives_->post(pair_->get())) {
    return farblock::fail(errno_error(error), "cannot post receives to {}", adapter.device->name());
  }
  return {};
}

Hello VerbsLink::offer() const {
  Hello hello = pair_->offer();
  hello.credits = static_cast<std::uint16_t>(credits_.window());
  hello.capabilities = static_cast<std::uint16_t>(
      hello.capabilities | (guarded() ? kTakesTickets : 0) | (isolated_ ? kIsIsolated : 0));
  // An accept may not promise more reads than were asked for.
  if (terms_.read_depth > 0) hello.read_depth = terms_.read_depth;
  return hello;
}

Result<> VerbsLink::ask_to_connect() {
  FARBLOCK_TRY(build());
  return id_.connect(*pair_->get(), {offer(), {.request = ticket_.request}});
}

Result<> VerbsLink::take_answer(const CmEvent& event) {
  const Result<Hello> theirs = parse_hello(event.private_data);
  FARBLOCK_TRY(theirs);
  const Ticket shown = parse_ticket(event.private_data);
  if (guarded()) {
    ticket_ = shown;
  } else if (proven_ && shown.answer != ticket_.answer) {
    return farblock::fail(Errc::kAccessDenied,
                          "another server has answered than the one that proved its key");
  }
  FARBLOCK_TRY(agree_with(*theirs));
  // On iWARP the kernel has done both.
  if (event.type == RDMA_CM_EVENT_CONNECT_RESPONSE) {
    FARBLOCK_TRY(pair_->connect(id_, terms_, worker_.options(), guarded()));
    FARBLOCK_TRY(id_.establish());
  }
  open();
  return {};
}

Result<> VerbsLink::agree_with(const Hello& theirs) {
  const Result<Terms> terms = agree(offer(), theirs);
  FARBLOCK_TRY(terms);
  terms_ = *terms;
  credits_.earn(theirs.credits);
  return {};
}

void VerbsLink::open() {
  state_ = State::kOpen;
  if (const LogCallback& sink = worker_.options().log; sink && (proven_ || ticket_.request == 0)) {
    log(sink, LogLevel::kInfo, "rdma connection with {}: {}", peer_name(), pair_->describe());
  }
  tell_if_writable();
}

Result<> VerbsLink::on_authenticated() {
  if (state_ != State::kOpen) return {};  // It has failed, and the sink is about to hear that.
  proven_ = true;
  if (ticket_.request == 0) {
    if (!isolated_) return pair_->allow_access();
    log(worker_.options().log, LogLevel::kWarning,
        "{} runs an older farblock, with which {} cannot guard its memory, so data moves in "
        "messages, which is slow; upgrade that peer",
        peer_name(), hub_->adapter().device->name());
  } else if (peer_) {
    start_over({});
  } else {
    ticket_receiver_ = std::make_shared<Tickets::Receiver>(
        [this](VerbsIncoming& incoming) { take_second_connection(incoming); });
    worker_.tickets().validate(ticket_.request, worker_.mailbox(), ticket_receiver_);
    flush();  // Our own proof, on which the client comes.
    if (state_ == State::kOpen) state_ = State::kProven;
  }
  return {};
}

void VerbsLink::take_second_connection(VerbsIncoming& incoming) {
  if (state_ != State::kProven) return;
  second_connection_ = std::make_unique<VerbsIncoming>(incoming.take_id(), incoming.hello());
  start_over({});
}

/// Drains the queue pair, and then makes another. The sink hears nothing of it.
void VerbsLink::start_over(Duration pause) {
  begin_again_at_ = os::now() + pause;
  disconnect();
}

void VerbsLink::begin_again() {
  begin_again_at_.reset();
  sender_.reset();
  receives_ = nullptr;
  own_.reset();
  terms_ = {};
  credits_ = Credits(kMinWindow);
  last_receive_taken_ = false;
  state_ = State::kConnecting;
  if (const std::unique_ptr<VerbsIncoming> incoming = std::move(second_connection_)) {
    id_ = incoming->take_id();
    return accept(incoming->hello());
  }
  {
    // The old one goes with this block, since it holds the source port.
    Result<CmId> id = CmId::create();
    if (!id) return fail(id.error());
    id_ = std::move(*id);
  }
  if (const Result<> dialled = dial(); !dialled) fail(dialled.error());
}

void VerbsLink::on_pair_event(ibv_event_type type) {
  if (type == IBV_EVENT_COMM_EST) {
    rdma_notify(id_.get(), type);  // A message has overtaken the handshake's last step.
  } else if (type == IBV_EVENT_QP_LAST_WQE_REACHED) {
    last_receive_taken_ = true;
    // With no receives of its own to flush, this is the only sign that the pair has failed.
    on_bad_completion(IBV_WC_WR_FLUSH_ERR);
  } else {
    fail(make_error(type == IBV_EVENT_QP_ACCESS_ERR ? Errc::kProtocol : Errc::kDisconnected,
                    "{} reports: {}", hub_->adapter().device->name(), ibv_event_type_str(type)));
  }
}

bool VerbsLink::uses(const void* queue) const {
  return queue == seat_->completions->get() ||
         (seat_->shared != nullptr && queue == seat_->shared->get());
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
  if (seat_) mark_ = seat_->completions->mark();
  worker_.to_wind_down.add(to_wind_down_);
}

/// The doorbell would copy a small write's data, and a completion a staged read's.
void VerbsLink::drop_work() {
  if (sender_) sender_->drop_work();
  if (state_ > State::kFailing) return;
  state_ = State::kFailed;
  to_wind_down_.unlink();
}

void VerbsLink::close() {
  begin_again_at_.reset();
  second_connection_.reset();
  disconnect();
}

/// Counting flushed completions would not do: soft-iWARP loses some. Once the pair is destroyed,
/// the device can touch no memory on its behalf.
void VerbsLink::disconnect() {
  watcher_.stop();
  id_.disconnect();
  if (pair_) pair_->stop();
  if (pair_ && seat_->shared != nullptr) {
    // Destroying it now could discard completions, and so lose their shared buffers.
    stop_deadline_ = os::now() + kLastReceiveWait;
    wait_for_completions(State::kStopping);
  } else {
    destroy_pair();
    wait_for_completions(State::kDestroyed);
  }
}

std::optional<TimePoint> VerbsLink::waits_until() const {
  if (state_ == State::kPausing) return begin_again_at_;
  if (state_ != State::kStopping || last_receive_taken_) return std::nullopt;
  return stop_deadline_;
}

bool VerbsLink::wind_down() {
  if (state_ == State::kStopping) {
    if (!last_receive_taken_ && os::now() < stop_deadline_) return false;
    wait_for_completions(State::kReturning);
    return true;
  }
  if (seat_ && !seat_->completions->passed(mark_)) return true;
  if (state_ == State::kReturning) {
    destroy_pair();
    wait_for_completions(State::kDestroyed);
    return true;
  }
  if (begin_again_at_) {
    state_ = State::kPausing;
    leave_hub();
    if (os::now() < *begin_again_at_) return false;
    to_wind_down_.unlink();
    begin_again();
    return true;
  }
  to_wind_down_.unlink();
  if (state_ == State::kFailing) {
    state_ = State::kFailed;
    sink_.on_failed(std::move(cause_));
  } else {
    state_ = State::kDrained;
    leave_hub();
    // Before the handshake's last step has arrived, only this tells the peer. The link itself may
    // live on, while its last messages wait to be received.
    id_.destroy();
    sink_.on_drained();
  }
  return true;
}

void VerbsLink::destroy_pair() {
  if (pair_) hub_->remove_pair(pair_->get()->qp_num);
  pair_.reset();
}

void VerbsLink::leave_hub() {
  if (!seat_) return;
  if (seat_->shared != nullptr) seat_->shared->lender.leave(credits_);
  hub_->leave(*seat_);
  seat_.reset();
}

}  // namespace farblock::fabric::verbs
