// A link's life: connecting, posting, failing, and leaving.
#include "fabric/providers/ucx/link.h"

#include <sys/epoll.h>

#include <algorithm>

#include "fabric/providers/ucx/memory.h"
#include "fabric/providers/ucx/runtime.h"
#include "os/error.h"

namespace farblock::fabric::ucx {
namespace {

// UCX's word of a closed endpoint can overtake its last messages, and by worker address there is
// none. So a link says goodbye, and waits this long for the peer's.
constexpr Duration kLinger = std::chrono::milliseconds(200);

}  // namespace

UcxLink::UcxLink(Agenda& agenda, LinkEvents& sink, std::string peer_name)
    : agenda_(agenda), sink_(sink), peer_name_(std::move(peer_name)) {
  ++agenda_.link_count;
  for (LinkList* list : {&agenda_.to_submit, &agenda_.to_serve, &agenda_.to_watch}) {
    list->reserve(agenda_.link_count);
  }
}

UcxLink::~UcxLink() {
  hang_up();
  if (to_submit_) agenda_.to_submit.remove(this);
  if (to_serve_) agenda_.to_serve.remove(this);
  if (to_watch_) agenda_.to_watch.remove(this);
  if (own_engine_) {
    agenda_.epoll.remove(own_engine_->fd());
    std::erase(agenda_.engines, own_engine_.get());
  }
  --agenda_.link_count;
}

Result<> UcxLink::enlist(Result<> opened) {
  if (!opened) return opened;
  if (!own_engine_) agenda_.by_endpoint[channel_.endpoint()] = this;
  agenda_.to_watch.add(this, to_watch_);
  agenda_.settled = false;
  return {};
}

Result<> UcxLink::connect(Engine& engine, const os::IpAddress& peer,
                          const std::optional<os::IpAddress>& source) {
  called_ = true;
  engine_ = &engine;
  if (source) source_name_ = source->to_string();
  return enlist(channel_.connect(engine, peer, source));
}

Result<> UcxLink::accept(Engine& engine, ucp_conn_request_h request) {
  engine_ = &engine;
  return enlist(channel_.accept(engine, request));
}

Result<> UcxLink::knock(const Context& context, const Sealed& listener) {
  called_ = true;
  stage_ = Stage::kKnocking;
  auto engine = Engine::create(context, *this);
  FARBLOCK_TRY(engine);
  own_engine_ = std::move(*engine);
  engine_ = own_engine_.get();
  agenda_.engines.push_back(own_engine_.get());
  FARBLOCK_TRY(agenda_.epoll.add(own_engine_->fd(), EPOLLIN, nullptr));
  if (auto opened = enlist(channel_.connect(*own_engine_, listener.content)); !opened) {
    return fail(Errc::kRefused, "cannot reach that UCX worker: {}", opened.error().message);
  }
  listener_address_.assign(listener.content.begin(), listener.content.end());
  greeting_ = seal(kAddressLabel, {listener.number, own_engine_->address()});
  channel_.send(greeting_request_, Topic::kKnock, greeting_);
  return {};
}

Result<> UcxLink::welcome(Engine& engine, Bytes caller) {
  engine_ = &engine;
  FARBLOCK_TRY(enlist(channel_.connect(engine, caller)));
  greeting_ = seal(kAddressLabel, {0, engine.address()});
  channel_.send(greeting_request_, Topic::kWelcome, greeting_);
  return {};
}

Result<> UcxLink::follow_welcome() {
  const std::optional<Sealed> taker = unseal(kAddressLabel, *answer_);
  if (!taker) return fail(Errc::kRefused, "that UCX worker no longer listens");
  if (!std::equal(taker->content.begin(), taker->content.end(), listener_address_.begin(),
                  listener_address_.end())) {
    hang_up();
    if (!channel_.drained()) return {};
    FARBLOCK_TRY(channel_.connect(*own_engine_, taker->content));
  }
  stage_ = Stage::kOpen;
  return {};
}

void UcxLink::learn_transport() {
  if (has_rdma_.has_value() || !takes_posts()) return;
  has_rdma_ = channel_.has_rdma();
  if (!*has_rdma_) outbox_.use_long_messages();
}

// With no device for them, UCX emulates puts and gets. The owner then checks nothing, and aborts if
// it cannot answer because the peer has died. The core's frames do that job safely.
LinkLimits UcxLink::limits() const {
  return {.frame_payload_bytes = kFramePayloadBytes, .one_sided = has_rdma_.value_or(false)};
}

std::uint64_t UcxLink::headway() const {
  return transfers_.headway() + outbox_.headway() + (stage_ == Stage::kKnocking ? 0 : 1);
}

Posted UcxLink::posted(Posted outcome) {
  if (outcome == Posted::kBusy && !refused_at_) refused_at_ = headway();
  if (takes_posts()) agenda_.to_submit.add(this, to_submit_);
  return outcome;
}

Posted UcxLink::send(WorkId /*id*/, const Frame& frame) {
  return posted(takes_posts() && outbox_.add(frame) ? Posted::kDone : Posted::kBusy);
}

Posted UcxLink::write(WorkId id, const Transfer& transfer) {
  return posted(takes_posts() ? transfers_.write(id, transfer) : Posted::kBusy);
}

Posted UcxLink::read(WorkId id, const Transfer& transfer) {
  return posted(takes_posts() ? transfers_.read(id, transfer) : Posted::kBusy);
}

Posted UcxLink::write_word(WorkId id, Import& region, std::uint64_t offset_bytes,
                           std::uint64_t word) {
  return posted(takes_posts() ? transfers_.write_word(id, region, offset_bytes, word)
                              : Posted::kBusy);
}

std::unique_ptr<Export> UcxLink::export_region(Registration& region) {
  return static_cast<UcxRegistration&>(region).export_under(outbox_.label());
}

Result<std::unique_ptr<Import>> UcxLink::import_region(Bytes key, std::uint64_t size_bytes,
                                                       Access /*access*/) {
  if (!takes_posts()) return std::unique_ptr<Import>();
  return UcxImport::create(channel_.endpoint(), inbox_.peer_label(), key, size_bytes);
}

void UcxLink::on_message(Topic topic, ucp_ep_h /*sender*/, Bytes message) {
  if (topic == Topic::kFrames) {
    learn_transport();
    const bool may_deliver = std::exchange(agenda_.may_deliver, false);
    inbox_.receive(message, may_deliver && stage_ != Stage::kKnocking && !engine_->paused());
    agenda_.may_deliver = may_deliver;
    if (inbox_.state() != Inbox::State::kOpen || inbox_.keeps_any()) on_change();
  } else if (topic == Topic::kWelcome && stage_ == Stage::kKnocking && !answer_) {
    answer_.emplace(message.begin(), message.end());
    on_change();
  }
}

void UcxLink::on_change() { agenda_.to_serve.add(this, to_serve_); }

void UcxLink::advance() {
  transfers_.advance();
  outbox_.advance();
  agenda_.settled = false;
}

void UcxLink::submit() {
  to_submit_ = false;
  if (stage_ != Stage::kOpen) return;
  advance();
  if (transfers_.any_done() || (refused_at_ && headway() != *refused_at_)) on_change();
}

void UcxLink::serve() {
  to_serve_ = false;
  if (stage_ == Stage::kKnocking && answer_) {
    if (auto followed = follow_welcome(); !followed) give_up(std::move(followed.error()));
    if (stage_ == Stage::kKnocking) return;
  }
  if (stage_ == Stage::kOpen) {
    if (inbox_.keeps_any()) learn_transport();
    inbox_.deliver_kept();
    advance();
    while (const std::optional<WorkId> id = transfers_.take_done()) sink_.on_done(*id);
  } else if (stage_ != Stage::kKnocking) {
    return;
  }
  if (std::optional<Error> error = problem()) {
    give_up(std::move(*error));
  } else if (refused_at_ && headway() != *refused_at_) {
    refused_at_.reset();
    sink_.on_writable();
  }
}

std::optional<Error> UcxLink::problem() const {
  if (inbox_.state() == Inbox::State::kBroken) {
    return make_error(Errc::kProtocol, "the peer sent a malformed UCX message");
  }
  if (inbox_.state() == Inbox::State::kEnded) {
    return make_error(Errc::kDisconnected, "the peer closed the connection");
  }
  if (channel_.status() == UCS_OK) return std::nullopt;
  const std::string cause = error_of(channel_.status()).message;
  if (called_ && inbox_.state() == Inbox::State::kSilent) {
    // UCX has no status of its own for a socket that it cannot bind.
    if (!source_name_.empty() && channel_.status() == UCS_ERR_IO_ERROR) {
      return make_error(Errc::kIo,
                        "cannot connect from {} ({}); check that the address is this machine's "
                        "and not in use",
                        source_name_, cause);
    }
    return make_error(Errc::kRefused,
                      "connection refused: nothing takes UCX connections there ({}){}", cause,
                      own_engine_ ? "" : engine_->context().hint());
  }
  return make_error(Errc::kDisconnected, "the connection was lost: {}", cause);
}

void UcxLink::give_up(Error error) {
  stage_ = Stage::kFailed;
  inbox_.mute();
  sink_.on_failed(std::move(error));
}

// UCX copies a short put or get with the processor, when the device has room for it.
void UcxLink::drop_work() {
  transfers_.abandon_reads();
  if (transfers_.any_posted()) hang_up();
}

void UcxLink::close() {
  if (stage_ >= Stage::kLeaving) return;
  inbox_.mute();
  transfers_.abandon_reads();
  leave_by_ = os::now() + kLinger;
  stage_ = Stage::kLeaving;
  agenda_.to_watch.add(this, to_watch_);
  leave();
}

void UcxLink::leave() {
  inbox_.deliver_kept();
  advance();
  if (!said_goodbye_ && outbox_.add_last()) {
    said_goodbye_ = true;
    outbox_.advance();
  }
  const bool parted = said_goodbye_ && outbox_.empty() && inbox_.state() == Inbox::State::kEnded;
  if (parted || !channel_.usable() || os::now() >= leave_by_) {
    hang_up();
    stage_ = Stage::kDraining;
  }
}

void UcxLink::hang_up() {
  agenda_.by_endpoint.erase(channel_.endpoint());
  channel_.close();
  agenda_.settled = false;
}

bool UcxLink::watch() {
  to_watch_ = false;
  // Not in the poll that hangs up: UCX finishes closing in its next round of progress.
  if (stage_ == Stage::kDraining && channel_.drained()) {
    stage_ = Stage::kDrained;
    sink_.on_drained();
    return true;
  }
  if (stage_ == Stage::kLeaving) {
    const bool settled = agenda_.settled;
    leave();
    if (stage_ == Stage::kLeaving) agenda_.settled = settled;  // The timer covers the wait.
  }
  if (stage_ >= Stage::kLeaving || inbox_.state() == Inbox::State::kSilent) {
    agenda_.to_watch.add(this, to_watch_);
  }
  return false;
}

}  // namespace farblock::fabric::ucx
