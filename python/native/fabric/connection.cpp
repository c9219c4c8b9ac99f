#include "connection.h"

#include <utility>

namespace farblock::fabric::python {

EndpointOptions EndpointSettings::with_private_data() const {
  EndpointOptions whole = options;
  whole.private_data = std::as_bytes(std::span(private_data));
  return whole;
}

void Transfer::start() {
  if (const std::optional<Error> refusal = connection_->refusal()) return finish(refusal);
  queued_ = true;
  connection_->queued_.push_back(shared(this));
  connection_->post_queued();
}

void Transfer::cancel() {
  if (done()) return;
  cancelled_ = true;
  if (posts_ != 0 && writes()) ++connection_->loose_writes_;
  connection_->finish_if_over(*this);
}

void Transfer::abort() {
  if (done()) return;
  connection_->abort(
      {Errc::kDisconnected, "the connection with " + connection_->peer.address +
                                " was ended, to stop a read or write that had been cancelled"});
}

Errc Transfer::post_first(Endpoint& endpoint, Post post) {
  const Slice message(payload.data(), payload.size());
  const BatchRange* const only = ranges.size() == 1 ? ranges.data() : nullptr;
  switch (kind_) {
    case kSend: return endpoint.send(message, post);
    case kSendTagged: return endpoint.send_tagged(value, message, post);
    case kSendActive: return endpoint.send_active(header, message, post);
    case kFlush: return endpoint.flush(post);
    case kFlushPersistent: return endpoint.flush_persistent(regions[0], offset_bytes, value, post);
    case kAtomicWrite: return endpoint.atomic_write(value, regions[0], offset_bytes, post);
    case kCompareSwap: return endpoint.compare_swap(regions[0], offset_bytes, value, desired, post);
    case kFetchAdd: return endpoint.fetch_add(regions[0], offset_bytes, value, post);
    case kRead:
      return only != nullptr ? endpoint.read(only->local, *only->region, only->offset_bytes, post)
                             : endpoint.read_batch(ranges, post);
    case kWrite:
      return only != nullptr ? endpoint.write(only->local, *only->region, only->offset_bytes, post)
                             : endpoint.write_batch(ranges, post);
  }
  return Errc::kInvalidArgument;
}

Error Transfer::explain_refusal(Errc code) const {
  const bool moves_data = kind_ >= kRead;
  switch (code) {
    case Errc::kDisconnected: return connection_->explain_end();
    case Errc::kOutOfRange:
      return {code, regions.size() != 1 ? "a range goes past the end of its region"
                                        : "a range goes past the end of the peer's region of " +
                                              std::to_string(regions[0].size_bytes) + " bytes"};
    case Errc::kAccessDenied:
      return {code, std::string("this needs a region whose owner has granted Access.") +
                        (kind_ == kRead ? "READ" : (writes() ? "WRITE" : "READ_WRITE"))};
    case Errc::kUnsupported:
      return {code, kind_ == kFlushPersistent
                        ? "the region is not persistent; its owner must map a file on a disk"
                        : "the peer's farblock is too old for this operation; upgrade it"};
    case Errc::kInvalidArgument:
      if (moves_data) return {code, "the buffer's Region has been closed"};
      if (kind_ >= kAtomicWrite) return {code, "an atomic needs an offset that is a multiple of 8"};
      [[fallthrough]];
    default: return {code, std::string(describe(code))};
  }
}

void Connection::attach(Endpoint& endpoint, Connections& owner, std::shared_ptr<Task> connecting) {
  endpoint_ = &endpoint;
  owner_ = &owner;
  connecting_ = std::move(connecting);
  owner.insert(shared_from_this());
  learn_peer();
}

void Connection::learn_peer() {
  const std::span<const std::byte> data = endpoint_->peer_data();
  peer = {.data = {reinterpret_cast<const char*>(data.data()), data.size()},
          .address = endpoint_->peer_address(),
          .local_address = endpoint_->local_address(),
          .key_name = endpoint_->key_name(),
          .instance = endpoint_->peer_instance(),
          .client_id = endpoint_->client_id()};
}

std::optional<Error> Connection::refusal() const {
  if (!closing_) return std::nullopt;
  return Error{Errc::kInvalidArgument, "the endpoint or its domain has been closed"};
}

Error Connection::explain_end() const {
  if (error_) return *error_;
  if (closing_) return {Errc::kCancelled, "the endpoint or its domain was closed during the call"};
  return {Errc::kDisconnected, "the peer " + peer.address + " has closed the connection"};
}

void Connection::post_queued() {
  while (!queued_.empty() && post(*queued_.front())) {
    const std::shared_ptr<Transfer> transfer = std::move(queued_.front());
    queued_.pop_front();
    transfer->queued_ = false;
    finish_if_over(*transfer);
  }
  if (closing_ && queued_.empty() && endpoint_ != nullptr) endpoint_->close();
}

// Makes the transfer's remaining posts. Returns false if one has to wait for a place.
bool Connection::post(Transfer& transfer) {
  const Transfer::Kind kind = transfer.kind_;
  const bool is_loose = transfer.writes() && !transfer.then_flush;
  const bool is_flush = kind == Transfer::kFlush || kind == Transfer::kFlushPersistent;
  const int posts = transfer.then_flush ? 2 : 1;
  while (transfer.posts_ < posts && !transfer.cancelled_ && !transfer.failure_) {
    Post how{.context = reinterpret_cast<std::uintptr_t>(&transfer)};
    Errc status = Errc::kDisconnected;
    if (endpoint_ != nullptr && transfer.posts_ == 0) {
      // No earlier write may land on top of one that has been proved to be there.
      how.fence = transfer.then_flush && settled_writes_ != loose_writes_;
      if (how.fence || is_flush) transfer.settles_ = loose_writes_;
      status = transfer.post_first(*endpoint_, how);
      if (status == Errc::kOk && is_loose) ++loose_writes_;
    } else if (endpoint_ != nullptr) {
      status = endpoint_->flush(how);
    }
    if (status == Errc::kQueueFull) return false;
    if (status == Errc::kOk) {
      ++transfer.posts_;
      transfer.self_ = transfer.shared(&transfer);
    } else {
      transfer.failure_ = transfer.explain_refusal(status);
    }
  }
  return true;
}

void Connection::finish_if_over(Transfer& transfer) {
  const bool in_library = transfer.completions_ != transfer.posts_;
  // Only the first post of a read or write uses the caller's memory.
  const bool borrows =
      transfer.kind_ >= Transfer::kRead && in_library && transfer.completions_ == 0;
  if (transfer.cancelled_ && !borrows) transfer.finish_cancelled();
  if (in_library || transfer.queued_) return;
  if (!transfer.failure_) settled_writes_ = std::max(settled_writes_, transfer.settles_);
  transfer.finish(transfer.failure_);
  transfer.self_ = nullptr;
}

void Connection::on_completion(Endpoint& /*endpoint*/, const Completion& completion) {
  if (completion.operation == Operation::kReceive) return inbox.on_completion(completion);
  const std::shared_ptr<Transfer> transfer = reinterpret_cast<Transfer*>(completion.context)->self_;
  if (transfer->completions_++ == 0) transfer->old_value = completion.old_value;
  if (completion.status != Errc::kOk && !transfer->failure_) {
    if (completion.status == Errc::kAccessDenied && !error_) {
      transfer->failure_ = Error{completion.status,
                                 "the peer has closed the region of this operation, or of an "
                                 "earlier write that was not flushed"};
    } else if (completion.status == Errc::kUnsupported && !error_) {
      transfer->failure_ = transfer->explain_refusal(completion.status);
    } else {
      transfer->failure_ = explain_end();
    }
  }
  finish_if_over(*transfer);
  if (!queued_.empty()) post_queued();
}

void Connection::on_message(Endpoint& /*endpoint*/, Message& message) { inbox.on_message(message); }

void Connection::on_connected(Endpoint& /*endpoint*/) {
  if (!connecting_) return;
  learn_peer();
  std::exchange(connecting_, nullptr)->finish();
}

void Connection::on_error(Endpoint& /*endpoint*/, const Error& error) {
  if (!error_) error_ = error;
  if (connecting_) std::exchange(connecting_, nullptr)->finish(error);
  finish_closers();  // What is left can take as long as a stopped peer stays in mid-access.
}

void Connection::on_closed(Endpoint& /*endpoint*/) {
  const std::shared_ptr<Connection> self = shared_from_this();
  endpoint_ = nullptr;
  owner_->erase(self);
  if (connecting_) std::exchange(connecting_, nullptr)->finish(explain_end());
  post_queued();
  inbox.on_closed();
  finish_closers();
}

void Connection::finish_closers() {
  for (const std::shared_ptr<Task>& closer : std::exchange(closers_, {})) closer->finish();
}

void Connection::close(std::shared_ptr<Task> closer) {
  closing_ = true;
  if (closer) closers_.push_back(std::move(closer));
  if (endpoint_ == nullptr || error_) finish_closers();
  if (connecting_) return abort(explain_end());
  post_queued();
}

void Connection::abort(Error reason) {
  if (!error_) error_ = std::move(reason);
  if (endpoint_ != nullptr) endpoint_->abort();
  finish_closers();
}

void CloseConnection::cancel() {
  connection_->abort(connection_->explain_end());
  finish_cancelled();
}

}  // namespace farblock::fabric::python
