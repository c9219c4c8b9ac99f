#include "net/rdma/server/channel.h"

#include <algorithm>

#include "os/error.h"

namespace farblock::net::rdma {
namespace {

/// The longest that close() lets signalled work take.
constexpr Duration kFinishWait = std::chrono::milliseconds(500);

}  // namespace

Result<api::Accepted> ServerChannel::accept(const api::AcceptOptions& options) {
  FARBLOCK_TRY(
      assign(group_, context_.loop.group_for(id_.get()->verbs, {}, context_.message_bytes)));
  Device& device = *group_->pd().device;
  const bool isolated = device.is_iwarp();
  if (isolated) FARBLOCK_TRY(assign(own_pd_, ProtectionDomain::open_single(device, 0)));
  const ProtectionDomain& pd = own_pd_ ? *own_pd_ : group_->pd();
  const int access = IBV_ACCESS_LOCAL_WRITE | (isolated ? IBV_ACCESS_REMOTE_WRITE : 0);
  FARBLOCK_TRY(assign(buffer_, PinnedBuffer::create(pd, options.buffer_bytes, access)));
  FARBLOCK_TRY(create_pair(pd, options));
  if ((device.limits().device_cap_flags & IBV_DEVICE_MEM_MGT_EXTENSIONS) != 0) {
    opcodes_[static_cast<std::size_t>(api::Work::Kind::kSendAndInvalidate)] = IBV_WR_SEND_WITH_INV;
  }

  const ReadDepths reads{.outgoing = static_cast<std::uint8_t>(
                             std::min<unsigned>(read_depth_, pair_->max_read_depth()))};
  FARBLOCK_TRY(pair_->connect(id_, {.reads = reads}, context_.devices.options(),
                              isolated ? RemoteAccess::kAllowed : RemoteAccess::kNever));
  FARBLOCK_TRY(cm_events_.start(id_.fd()));
  FARBLOCK_TRY(id_.accept(*pair_->get(), reads, options.private_data));
  return api::Accepted{.sends = pair_->limits().depth,
                       .device = group_->pd().index,
                       .packet_bytes = mtu_bytes(pair_->path_mtu()),
                       // On soft-iWARP a send can complete before an earlier read has.
                       .reads_end_in_order = !device.is_iwarp(),
                       .buffer = {buffer_.data(), options.buffer_bytes},
                       .buffer_key = buffer_.range(0, 0).lkey};
}

Result<> ServerChannel::create_pair(const ProtectionDomain& pd, const api::AcceptOptions& options) {
  const std::uint32_t sends = std::min(options.sends, send_depth_for(*pd.device));
  if (context_.chain.size() < sends) {
    context_.chain.resize(sends);
    context_.ranges.resize(sends);
  }
  const bool shares = group_->shared() != nullptr && group_->shared()->has_room();
  FARBLOCK_TRY(assign(reservation_, group_->join(*this, sends + (shares ? 0 : options.receives))));
  if (shares) {
    FARBLOCK_TRY(group_->shared()->join(options.receives));
    shared_ = group_->shared();
    shared_receives_ = options.receives;
    receives_ = &shared_->pool;
  } else {
    receives_ =
        &own_receives_.emplace(pd, WorkTag{WorkTag::Kind::kReceive, reservation_->link_index},
                               options.receives, context_.message_bytes);
    FARBLOCK_TRY(receives_->grow(options.receives));
  }
  FARBLOCK_TRY(assign(pair_, QueuePair::create(pd, id_,
                                               {.completions = reservation_->completions->get(),
                                                .shared = shares ? shared_->get() : nullptr,
                                                .sends = sends,
                                                .receives = options.receives,
                                                .gathers = false})));
  group_->add_pair(pair_->get()->qp_num, *this);
  const int error = receives_->post(pair_->get());
  if (error == 0) return {};
  return farblock::fail(errno_error(error), "cannot post receives to {}", pd.device->name());
}

void ServerChannel::post(std::span<const api::Work> chain, std::uint32_t first_number) {
  if (state_ != State::kOpen || chain.empty()) return;
  const std::uint64_t tag = WorkTag{WorkTag::Kind::kSend, reservation_->link_index}.pack();
  // Soft-iWARP refuses an inline send that invalidates a key.
  const std::uint32_t inline_bytes = own_pd_ ? 0 : pair_->limits().inline_bytes;
  ibv_send_wr* request = context_.chain.data();
  ibv_sge* range = context_.ranges.data();
  std::uint32_t signalled = 0;
  for (const api::Work& work : chain) {
    const bool is_inline = work.kind < api::Work::Kind::kWrite && work.size_bytes <= inline_bytes;
    *range = {reinterpret_cast<std::uintptr_t>(work.local), work.size_bytes, work.local_key};
    request->wr_id = tag | first_number++;
    request->next = request + 1;
    request->sg_list = range++;
    request->num_sge = work.size_bytes != 0 ? 1 : 0;  // Some devices take a size of 0 for 2 GiB.
    request->opcode = opcodes_[static_cast<std::size_t>(work.kind)];
    request->send_flags =
        (work.signalled ? IBV_SEND_SIGNALED : 0) | (is_inline ? IBV_SEND_INLINE : 0);
    request->invalidate_rkey = work.remote_key;
    request->wr.rdma = {work.remote_address, work.remote_key};
    signalled += work.signalled ? 1 : 0;
    ++request;
  }
  request[-1].next = nullptr;
  signalled_ += signalled;
  ibv_send_wr* refused = nullptr;
  if (const int error = ibv_post_send(pair_->get(), context_.chain.data(), &refused)) {
    fail_with_guess(refused_post(*group_->pd().device, error));
  }
}

void ServerChannel::recycle() {
  if (state_ != State::kOpen) return;
  if (const int error = receives_->post(pair_->get())) {
    fail_with_guess(refused_post(*group_->pd().device, error));
  }
}

void ServerChannel::on_sent(const ibv_wc& completion, std::uint32_t number) {
  if (completion.status != IBV_WC_SUCCESS) return on_bad_completion(completion.status);
  --signalled_;
  if (state_ == State::kOpen) {
    context_.events.push_back({&owner_, nullptr, number, api::Event::Kind::kDone});
  }
}

void ServerChannel::on_received(const ibv_wc& completion, std::uint32_t buffer) {
  receives_->release(buffer);
  if (completion.status != IBV_WC_SUCCESS || completion.opcode != IBV_WC_RECV) [[unlikely]] {
    return on_bad_receive(completion);
  }
  if (state_ != State::kOpen) return;
  if (shared_ == nullptr) context_.to_recycle.add(to_recycle_);
  context_.events.push_back(
      {&owner_, receives_->data(buffer), completion.byte_len, api::Event::Kind::kReceived});
}

[[gnu::cold]] void ServerChannel::on_bad_receive(const ibv_wc& completion) {
  if (completion.status == IBV_WC_WR_FLUSH_ERR) return on_bad_completion(completion.status);
  // Such a write completes a receive, whose buffer still holds an earlier message.
  if (completion.status == IBV_WC_SUCCESS) {
    return fail({Errc::kProtocol, "it has sent an RDMA write with immediate data"});
  }
  fail(make_error(Errc::kProtocol,
                  "it has sent a message that is malformed, or longer than {} bytes ({})",
                  context_.message_bytes, ibv_wc_status_str(completion.status)));
}

[[gnu::cold]] void ServerChannel::on_bad_completion(ibv_wc_status status) {
  // A flush only shows that the pair has failed.
  if (status == IBV_WC_WR_FLUSH_ERR) return fail_with_guess(explain(status));
  fail(explain(status));
}

void ServerChannel::on_cm_event() {
  const std::optional<CmEvent> event = id_.next_event();
  if (!event || event->type == RDMA_CM_EVENT_ESTABLISHED) return;
  // A peer may have disconnected because of a fault that a completion is about to name.
  fail_with_guess(explain(*event));
}

void ServerChannel::on_pair_event(ibv_event_type type) {
  if (type == IBV_EVENT_COMM_EST) {
    rdma_notify(id_.get(), type);  // A message has overtaken the handshake's last step.
  } else if (type == IBV_EVENT_QP_LAST_WQE_REACHED) {
    last_wqe_reached_ = true;
    // With no receives of its own to flush, this may be the only sign that the pair has failed.
    on_bad_completion(IBV_WC_WR_FLUSH_ERR);
  } else {
    fail(explain_pair_event(*group_->pd().device, type));
  }
}

bool ServerChannel::uses(const void* queue) const {
  return queue == reservation_->completions->get() ||
         (shared_ != nullptr && queue == shared_->get());
}

void ServerChannel::fail(Error error) {
  if (state_ == State::kOpen) {
    failure_ = std::move(error);
    wait_for_completions(State::kFailing);
  } else if (state_ == State::kFailing && std::exchange(failure_is_a_guess_, false)) {
    failure_ = std::move(error);
  } else if (state_ == State::kFinishing) {
    deadline_ = {};
  }
}

[[gnu::cold]] void ServerChannel::fail_with_guess(Error error) {
  if (state_ == State::kFailing) return;
  fail(std::move(error));
  failure_is_a_guess_ = true;
}

void ServerChannel::wait_for_completions(State next) {
  state_ = next;
  if (reservation_) position_ = reservation_->completions->position();
  context_.loop.in_teardown.add(in_teardown_);
}

void ServerChannel::close(bool let_finish) {
  if (state_ > State::kFailed) return;
  if (!let_finish || state_ != State::kOpen || signalled_ == 0) return disconnect();
  deadline_ = os::now() + kFinishWait;
  wait_for_completions(State::kFinishing);
}

/// Counting flushed completions would not do: soft-iWARP loses some. Once the pair is destroyed,
/// the device can touch no memory on its behalf.
void ServerChannel::disconnect() {
  cm_events_.stop();
  id_.disconnect();
  if (pair_) pair_->stop();
  if (!pair_ || shared_ == nullptr) return destroy_pair();
  // Destroying it now could discard completions, and so lose their shared buffers.
  deadline_ = os::now() + kLastWqeWait;
  wait_for_completions(State::kStopping);
}

void ServerChannel::destroy_pair() {
  if (pair_) group_->remove_pair(pair_->get()->qp_num);
  pair_.reset();
  wait_for_completions(State::kDestroyed);
}

std::optional<TimePoint> ServerChannel::waits_until() const {
  const bool waits = (state_ == State::kFinishing && signalled_ != 0) ||
                     (state_ == State::kStopping && !last_wqe_reached_);
  return waits ? std::optional(deadline_) : std::nullopt;
}

bool ServerChannel::advance_teardown() {
  if (const std::optional<TimePoint> until = waits_until(); until && os::now() < *until)
    return false;
  if (state_ == State::kFinishing) {
    disconnect();
  } else if (state_ == State::kStopping) {
    wait_for_completions(State::kReturning);
  } else if (reservation_ && !reservation_->completions->has_passed(position_)) {
    return true;
  } else if (state_ == State::kReturning) {
    destroy_pair();
  } else if (state_ == State::kFailing) {
    state_ = State::kFailed;
    in_teardown_.unlink();
    context_.events.push_back({.owner = &owner_, .kind = api::Event::Kind::kFailed});
  } else {
    state_ = State::kClosed;
    in_teardown_.unlink();
    if (shared_ != nullptr) shared_->leave(shared_receives_);
    if (reservation_) group_->leave(*reservation_);
    id_.destroy();  // Before the handshake's last step has arrived, only this tells the peer.
    context_.events.push_back({.owner = &owner_, .kind = api::Event::Kind::kClosed});
  }
  return true;
}

}  // namespace farblock::net::rdma
