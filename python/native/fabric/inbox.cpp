#include "inbox.h"

#include <algorithm>
#include <new>
#include <utility>

#include "connection.h"

namespace farblock::fabric::python {
namespace {

// A message up to this size is copied out of its large buffer, which is then used again.
constexpr std::size_t kMaxCopiedBytes = 64 * 1024;
// Far more than can be on its way when the library asks a sender to hold back.
constexpr std::size_t kMaxActiveBytes = 64 * 1024 * 1024;

MessageBuffer allocate_buffer(std::size_t size_bytes) {
  return MessageBuffer(new (std::nothrow) std::byte[size_bytes]);
}

std::size_t cost_bytes(const Message& message) {
  constexpr std::size_t kOverheadBytes = 64;
  return message.header().size() + message.payload().size() + kOverheadBytes;
}

}  // namespace

void Receive::start() { connection_->inbox.add(shared(this)); }
void Receive::cancel() { connection_->inbox.cancel(*this); }

void Inbox::add(std::shared_ptr<Receive> receive) {
  if (const std::optional<Error> refusal = connection_.refusal()) return receive->finish(refusal);
  waiting_.push_back(std::move(receive));
  update();
}

void Inbox::cancel(Receive& receive) {
  if (receive.message) put_back(*std::exchange(receive.message, std::nullopt));
  if (receive.posted_ != 0 && !take_back(receive)) {
    Posted& posted = *find_posted(std::exchange(receive.posted_, 0));
    posted.receive = nullptr;
    posted.abandoned = true;
    ++abandoned_;
  }
  receive.finish_cancelled();
  update();
}

std::list<Inbox::Posted>::iterator Inbox::find_posted(std::uint64_t context) {
  return std::find_if(posted_.begin(), posted_.end(),
                      [&](const Posted& posted) { return posted.message.number == context; });
}

// Returns false if the library's receive has matched a message already.
bool Inbox::take_back(Receive& receive) {
  if (connection_.endpoint()->cancel_receive(receive.posted_) != Errc::kOk) return false;
  find_posted(std::exchange(receive.posted_, 0))->receive = nullptr;
  return true;
}

void Inbox::put_back(ArrivedMessage message) {
  const auto later = std::ranges::upper_bound(unclaimed_, message.number, {},  //
                                              &ArrivedMessage::number);
  unclaimed_.insert(later, std::move(message));
}

void Inbox::deliver(Receive& receive, ArrivedMessage message) {
  if (message.payload && message.size_bytes <= receive.room_bytes_) {
    receive.message = std::move(message);
    return receive.finish();
  }
  const std::string subject = "a message of " + std::to_string(message.size_bytes) + " bytes";
  if (!message.payload) {
    return receive.finish(Error{
        Errc::kTruncated, subject + " was dropped, because the endpoint's max_message_size is " +
                              std::to_string(max_message_bytes_)});
  }
  put_back(std::move(message));
  receive.finish(Error{Errc::kTruncated, subject + " does not fit a buffer of " +
                                             std::to_string(receive.room_bytes_) +
                                             "; it waits for a receive with a larger one"});
}

void Inbox::update() {
  for (auto next = waiting_.begin(); next != waiting_.end();) {
    next = (*next)->done() || serve(*next) ? waiting_.erase(next) : std::next(next);
  }
}

// Returns whether the receive has ended.
bool Inbox::serve(const std::shared_ptr<Receive>& receive) {
  const auto found = std::ranges::find_if(unclaimed_, [&](const ArrivedMessage& message) {
    return message.kind == receive->kind_ && ((message.tag ^ receive->tag_) & receive->mask_) == 0;
  });
  if (found != unclaimed_.end() && (receive->posted_ == 0 || take_back(*receive))) {
    ArrivedMessage message = std::move(*found);
    unclaimed_.erase(found);
    deliver(*receive, std::move(message));
    return true;
  }
  // An abandoned receive's message comes first, and its tag is not known until it is here.
  if (receive->posted_ != 0 || abandoned_ != 0) return false;
  const Errc status = post(receive);
  if (status == Errc::kOk || status == Errc::kNotFound) return false;
  if (status == Errc::kQueueFull && receive->kind_ == MessageKind::kPlain) return false;
  if (status == Errc::kQueueFull) {
    // Its message could be the one that the others are waiting behind.
    receive->finish(Error{status, "too many receives are waiting; raise the endpoint's depth"});
  } else if (status == Errc::kNoResources) {
    receive->finish(Error{status, "there is no memory for a receive; lower max_message_size"});
  } else if (status != Errc::kTruncated) {
    receive->finish(connection_.explain_end());
  }
  return true;
}

// Errors: kNotFound if no active message has come yet; kTruncated, which has ended the receive.
Errc Inbox::post(const std::shared_ptr<Receive>& receive) {
  Endpoint* const endpoint = connection_.endpoint();
  if (endpoint == nullptr) return Errc::kDisconnected;
  ArrivedMessage message{.kind = receive->kind_, .number = ++last_number_};
  if (message.kind == MessageKind::kActive) {
    const Errc status = accept_active(message);
    if (status == Errc::kTruncated) {
      deliver(*receive, std::move(message));
      return status;
    }
    if (status != Errc::kOk) return status;
  } else {
    if (!spare_) spare_ = allocate_buffer(max_message_bytes_);
    if (!spare_) return Errc::kNoResources;
    const Slice room(spare_.get(), max_message_bytes_);
    const Errc status =
        message.kind == MessageKind::kPlain
            ? endpoint->receive(room, message.number)
            : endpoint->receive_tagged(receive->tag_, receive->mask_, room, message.number);
    if (status != Errc::kOk) return status;
    message.payload = std::move(spare_);
  }
  receive->posted_ = message.number;
  posted_.push_back({std::move(message), receive});
  return Errc::kOk;
}

Errc Inbox::accept_active(ArrivedMessage& message) {
  if (active_.empty()) return Errc::kNotFound;
  Message& oldest = active_.front();
  message.header.assign(oldest.header().begin(), oldest.header().end());
  message.size_bytes = oldest.payload_bytes();
  Errc status = Errc::kTruncated;
  if (message.size_bytes <= max_message_bytes_) {
    message.payload = allocate_buffer(message.size_bytes);
    if (!message.payload) return Errc::kNoResources;
    status = oldest.accept(Slice(message.payload.get(), message.size_bytes), message.number);
  }
  active_bytes_ -= cost_bytes(oldest);
  active_.pop_front();
  return status;
}

void Inbox::shrink(ArrivedMessage& message) {
  if (message.kind == MessageKind::kActive || message.size_bytes > kMaxCopiedBytes) return;
  MessageBuffer copy = allocate_buffer(message.size_bytes);
  if (!copy) return;
  std::copy_n(message.payload.get(), message.size_bytes, copy.get());
  spare_ = std::exchange(message.payload, std::move(copy));
}

void Inbox::on_completion(const Completion& completion) {
  const auto found = find_posted(completion.context);
  Posted posted = std::move(*found);
  posted_.erase(found);
  if (posted.abandoned) --abandoned_;
  if (posted.receive) posted.receive->posted_ = 0;
  ArrivedMessage& message = posted.message;
  message.tag = completion.tag;
  message.size_bytes = completion.size_bytes;
  if (completion.status == Errc::kOk) {
    shrink(message);
  } else if (completion.status == Errc::kTruncated) {
    message.payload = nullptr;
  } else {
    if (message.kind != MessageKind::kActive) spare_ = std::move(message.payload);
    return update();  // A receive that is still waiting fails when it is posted again.
  }
  if (posted.receive) {
    deliver(*posted.receive, std::move(message));
  } else {
    put_back(std::move(message));
  }
  update();
}

void Inbox::on_message(const Message& message) {
  active_.push_back(message.keep());
  active_bytes_ += cost_bytes(active_.back());
  if (active_bytes_ > kMaxActiveBytes) {
    connection_.abort({Errc::kNoResources,
                       "the connection was ended, because the peer's active messages were not "
                       "received and it did not hold them back"});
  }
  update();
}

void Inbox::on_closed() {
  active_.clear();
  spare_ = nullptr;
  update();
}

}  // namespace farblock::fabric::python
