#include "fabric/providers/ucx/link.h"

#include <sys/epoll.h>

#include <algorithm>

#include "fabric/providers/ucx/memory.h"
#include "fabric/providers/ucx/ucp/runtime.h"
#include "os/error.h"

namespace farblock::fabric::ucx {

UcxLink::~UcxLink() {
  close_endpoint();
  if (own_ucp_worker_) {
    group_.epoll.remove(own_ucp_worker_->fd());
    std::erase(group_.ucp_workers, own_ucp_worker_.get());
  }
}

Result<> UcxLink::add_to_group(Result<> opened) {
  if (!opened) return opened;
  if (!own_ucp_worker_) group_.by_endpoint[endpoint_.get()] = this;
  group_.in_transition.add(in_transition_);
  group_.idle = false;
  return {};
}

Result<> UcxLink::connect(UcpWorker& ucp_worker, const os::IpAddress& peer,
                          const std::optional<os::IpAddress>& source) {
  is_client_ = true;
  ucp_worker_ = &ucp_worker;
  if (source) source_name_ = source->to_string();
  return add_to_group(endpoint_.connect(ucp_worker, peer, source));
}

Result<> UcxLink::accept(UcpWorker& ucp_worker, ucp_conn_request_h request) {
  ucp_worker_ = &ucp_worker;
  return add_to_group(endpoint_.accept(ucp_worker, request));
}

Result<> UcxLink::connect_to_worker(const Context& context, const CheckedBlob& listener) {
  is_client_ = true;
  state_ = State::kAwaitingReply;
  FARBLOCK_TRY(assign(own_ucp_worker_, UcpWorker::create(context, *this)));
  ucp_worker_ = own_ucp_worker_.get();
  group_.ucp_workers.push_back(own_ucp_worker_.get());
  FARBLOCK_TRY(group_.epoll.add(own_ucp_worker_->fd(), EPOLLIN, nullptr));
  if (auto opened = add_to_group(endpoint_.connect(*own_ucp_worker_, listener.content)); !opened) {
    return fail(Errc::kRefused, "cannot reach that UCX worker: {}", opened.error().message);
  }
  listener_address_.assign(listener.content.begin(), listener.content.end());
  setup_message_ = pack_blob(kAddressLabel, {listener.number, own_ucp_worker_->address()});
  endpoint_.send(setup_request_, AmId::kConnectRequest, setup_message_);
  return {};
}

Result<> UcxLink::accept_from_worker(UcpWorker& ucp_worker, Bytes client) {
  ucp_worker_ = &ucp_worker;
  FARBLOCK_TRY(add_to_group(endpoint_.connect(ucp_worker, client)));
  setup_message_ = pack_blob(kAddressLabel, {0, ucp_worker.address()});
  endpoint_.send(setup_request_, AmId::kConnectReply, setup_message_);
  return {};
}

Result<> UcxLink::handle_reply() {
  const std::optional<CheckedBlob> acceptor = unpack_blob(kAddressLabel, *reply_);
  if (!acceptor) return fail(Errc::kRefused, "that UCX worker no longer listens");
  if (!std::ranges::equal(acceptor->content, listener_address_)) {
    close_endpoint();
    if (!endpoint_.drained()) return {};
    FARBLOCK_TRY(endpoint_.connect(*own_ucp_worker_, acceptor->content));
  }
  state_ = State::kOpen;
  return {};
}

void UcxLink::detect_transport() {
  if (has_rdma_.has_value() || !takes_posts()) return;
  has_rdma_ = endpoint_.has_rdma();
  if (!*has_rdma_) sender_.use_long_messages();
}

// With no device for them, UCX emulates puts and gets. The owner then checks nothing, and aborts if
// it cannot answer because the peer has died. The core's frames do that job safely.
LinkLimits UcxLink::limits() const {
  return {.frame_payload_bytes = kFramePayloadBytes, .one_sided = has_rdma_.value_or(false)};
}

std::uint64_t UcxLink::progress_count() const {
  return transfers_.progress_count() + sender_.progress_count() +
         (state_ == State::kAwaitingReply ? 0 : 1);
}

Posted UcxLink::after_post(Posted outcome) {
  if (outcome == Posted::kBusy && !refused_at_) refused_at_ = progress_count();
  if (takes_posts()) group_.to_submit.add(to_submit_);
  return outcome;
}

Posted UcxLink::send(WorkId /*id*/, const Frame& frame) {
  return after_post(takes_posts() && sender_.add(frame) ? Posted::kDone : Posted::kBusy);
}

Posted UcxLink::write(WorkId id, const Transfer& transfer) {
  return after_post(takes_posts() ? transfers_.write(id, transfer) : Posted::kBusy);
}

Posted UcxLink::read(WorkId id, const Transfer& transfer) {
  return after_post(takes_posts() ? transfers_.read(id, transfer) : Posted::kBusy);
}

Posted UcxLink::write_word(WorkId id, Import& region, std::uint64_t offset_bytes,
                           std::uint64_t word) {
  return after_post(takes_posts() ? transfers_.write_word(id, region, offset_bytes, word)
                                  : Posted::kBusy);
}

std::unique_ptr<Export> UcxLink::export_region(Registration& region) {
  return static_cast<UcxRegistration&>(region).export_under(sender_.label());
}

Result<std::unique_ptr<Import>> UcxLink::import_region(Bytes rkey, std::uint64_t size_bytes,
                                                       Access /*access*/) {
  if (!takes_posts()) return std::unique_ptr<Import>();
  return UcxImport::create(endpoint_.get(), receiver_.peer_label(), rkey, size_bytes);
}

void UcxLink::on_message(AmId am_id, ucp_ep_h /*sender*/, Bytes message) {
  if (am_id == AmId::kFrames) {
    detect_transport();
    const bool may_deliver = std::exchange(group_.may_deliver, false);
    receiver_.receive(message,
                      may_deliver && state_ != State::kAwaitingReply && !ucp_worker_->paused());
    group_.may_deliver = may_deliver;
    if (receiver_.state() != AmReceiver::State::kOpen || receiver_.has_pending()) on_change();
  } else if (am_id == AmId::kConnectReply && state_ == State::kAwaitingReply && !reply_) {
    reply_.emplace(message.begin(), message.end());
    on_change();
  }
}

void UcxLink::advance() {
  transfers_.advance();
  sender_.advance();
  group_.idle = false;
}

void UcxLink::submit() {
  if (state_ != State::kOpen) return;
  advance();
  if (transfers_.any_done() || (refused_at_ && progress_count() != *refused_at_)) on_change();
}

void UcxLink::handle_changes() {
  if (state_ == State::kAwaitingReply && reply_) {
    if (auto handled = handle_reply(); !handled) report_failure(std::move(handled.error()));
    if (state_ == State::kAwaitingReply) return;
  }
  if (state_ == State::kOpen) {
    if (receiver_.has_pending()) detect_transport();
    receiver_.deliver_pending();
    advance();
    while (const std::optional<WorkId> id = transfers_.take_done()) events_.on_done(*id);
  } else if (state_ != State::kAwaitingReply) {
    return;
  }
  if (std::optional<Error> error = problem()) {
    report_failure(std::move(*error));
  } else if (refused_at_ && progress_count() != *refused_at_) {
    refused_at_.reset();
    events_.on_writable();
  }
}

std::optional<Error> UcxLink::problem() const {
  if (receiver_.state() == AmReceiver::State::kBroken) {
    return make_error(Errc::kProtocol, "the peer sent a malformed UCX message");
  }
  if (receiver_.state() == AmReceiver::State::kEnded) {
    return make_error(Errc::kDisconnected, "the peer closed the connection");
  }
  if (endpoint_.status() == UCS_OK) return std::nullopt;
  const std::string cause = error_of(endpoint_.status()).message;
  if (is_client_ && receiver_.state() == AmReceiver::State::kSilent) {
    // UCX has no status of its own for a socket that it cannot bind.
    if (!source_name_.empty() && endpoint_.status() == UCS_ERR_IO_ERROR) {
      return make_error(Errc::kIo,
                        "cannot connect from {} ({}); check that the address is this machine's "
                        "and not in use",
                        source_name_, cause);
    }
    return make_error(Errc::kRefused,
                      "connection refused: nothing takes UCX connections there ({}){}", cause,
                      own_ucp_worker_ ? "" : ucp_worker_->context().hint());
  }
  return make_error(Errc::kDisconnected, "the connection was lost: {}", cause);
}

void UcxLink::report_failure(Error error) {
  state_ = State::kFailed;
  receiver_.discard_frames();
  events_.on_failed(std::move(error));
}

// UCX copies a short put or get with the processor, when the device has room for it.
void UcxLink::drop_work() {
  sender_.drop_unsent();
  transfers_.abandon_reads();
  if (transfers_.any_posted()) close_endpoint();
}

void UcxLink::close() {
  if (state_ >= State::kClosing) return;
  receiver_.discard_frames();
  transfers_.abandon_reads();
  // UCX's report of a closed endpoint can overtake its last messages, and by worker address there
  // is no report. So a link sends a last message, and waits this long for the peer's.
  constexpr Duration kLinger = std::chrono::milliseconds(200);
  close_deadline_ = os::now() + kLinger;
  state_ = State::kClosing;
  group_.in_transition.add(in_transition_);
  continue_closing();
}

void UcxLink::continue_closing() {
  receiver_.deliver_pending();
  advance();
  if (!sent_last_ && sender_.add_last()) {
    sent_last_ = true;
    sender_.advance();
  }
  const bool both_ended =
      sent_last_ && sender_.empty() && receiver_.state() == AmReceiver::State::kEnded;
  if (both_ended || !endpoint_.usable() || os::now() >= close_deadline_) {
    close_endpoint();
    state_ = State::kDraining;
  }
}

void UcxLink::close_endpoint() {
  group_.by_endpoint.erase(endpoint_.get());
  endpoint_.close();
  group_.idle = false;
}

bool UcxLink::poll_transition() {
  // Not in the poll that closes the endpoint: UCX finishes closing in its next round of progress.
  if (state_ == State::kDraining && endpoint_.drained()) {
    state_ = State::kDrained;
    events_.on_drained();
    return true;
  }
  if (state_ == State::kClosing) {
    const bool idle = group_.idle;
    continue_closing();
    if (state_ == State::kClosing) group_.idle = idle;  // The timer covers the wait.
  }
  if (state_ >= State::kClosing || receiver_.state() == AmReceiver::State::kSilent) {
    group_.in_transition.add(in_transition_);
  }
  return false;
}

}  // namespace farblock::fabric::ucx
