#include "fabric/core/receive_matcher.h"

#include "fabric/core/internals.h"

namespace farblock::fabric::detail {

using wire::Type;

ReceiveMatcher::Receive& ReceiveMatcher::make_receive(std::span<const Slice> buffer,
                                                      std::uint64_t room_bytes,
                                                      std::uint64_t context) {
  Receive& made = pool_.acquire(*this);
  made.arguments.keep(buffer, connection_.argument_store());
  made.completion = {Operation::kReceive, Errc::kOk, context, 0, 0};
  made.room_bytes = room_bytes;
  made.state = Receive::State::kPosted;
  return made;
}

std::optional<std::size_t> ReceiveMatcher::find_unexpected(MatchQueues& queues, std::uint64_t tag,
                                                           std::uint64_t mask) {
  const bool alive = connection_.alive();
  if (!alive && !connection_.keeps_messages()) return std::nullopt;
  for (std::size_t i = 0; i < queues.unexpected.size(); ++i) {
    const Arrival& arrival = queues.unexpected[i].arrival;
    if (((arrival.tag ^ tag) & mask) == 0 && (alive || !arrival.offer)) return i;
  }
  return std::nullopt;
}

void ReceiveMatcher::match_unexpected(Receive& receive, MatchQueues& queues, std::size_t index) {
  const Arrival arrival = queues.unexpected.take(index).arrival;
  match(receive, arrival);
  return_credit(arrival);
  free_copy(arrival);
  connection_.schedule();
}

Errc ReceiveMatcher::receive(bool tagged, std::uint64_t tag, std::uint64_t mask,
                             std::span<const Slice> buffer, std::uint64_t context) {
  const std::optional<std::uint64_t> room_bytes = total_size(buffer);
  if (!room_bytes) return Errc::kInvalidArgument;
  MatchQueues& queues = queues_[tagged ? 1 : 0];
  const std::optional<std::size_t> waiting = find_unexpected(queues, tag, mask);
  if (!waiting && !connection_.alive()) return Errc::kDisconnected;
  if (slots_ >= connection_.options().depth) return Errc::kQueueFull;
  Receive& receive = make_receive(buffer, *room_bytes, context);
  receive.has_slot = true;
  ++slots_;
  if (waiting) {
    match_unexpected(receive, queues, *waiting);
    return Errc::kOk;
  }
  receive.completion.tag = tag;
  receive.mask = mask;
  queues.posted.push(&receive);
  return Errc::kOk;
}

std::optional<ReceiveMatcher::Waiting> ReceiveMatcher::oldest_tagged(std::uint64_t tag,
                                                                     std::uint64_t mask) {
  MatchQueues& queues = queues_[1];
  if (queues.unexpected.empty()) has_tagged_.unlink();
  const std::optional<std::size_t> index = find_unexpected(queues, tag, mask);
  if (!index) return std::nullopt;
  return Waiting{*index, queues.unexpected[*index].number};
}

void ReceiveMatcher::receive_for_worker(Waiting waiting, std::span<const Slice> buffer,
                                        std::uint64_t room_bytes, std::uint64_t context) {
  match_unexpected(make_receive(buffer, room_bytes, context), queues_[1], waiting.index);
}

// This takes no slot: the send holds one of the peer's until it is done, which bounds them.
Errc ReceiveMatcher::accept(Arrival& arrival, std::span<const Slice> buffer,
                            std::uint64_t context) {
  if (!connection_.worker_state().admit()) return Errc::kDisconnected;
  const std::optional<std::uint64_t> room_bytes = total_size(buffer);
  if (arrival.accepted || !room_bytes || *room_bytes < arrival.size_bytes) {
    return Errc::kInvalidArgument;
  }
  if (fetching_ > kMaxDepth)
    connection_.fail_for_violation("it has more sends under way than it can have");
  if (!connection_.alive() && (arrival.offer || !connection_.keeps_messages())) {
    return Errc::kDisconnected;
  }
  arrival.accepted = true;
  match(make_receive(buffer, *room_bytes, context), arrival);
  return Errc::kOk;
}

void ReceiveMatcher::on_kept(std::size_t cost_bytes, bool is_inline) {
  if (is_inline) ++kept_inline_;
  kept_bytes_ += cost_bytes;
  if (kept_bytes_ > connection_.options().unexpected_bytes &&
      connection_.has_feature(wire::kPauses) && !std::exchange(peer_paused_, true)) {
    control_frames_.send({.type = Type::kPause, .flags = pause_flags_, .value = 1});
  }
}

void ReceiveMatcher::on_no_longer_kept(std::size_t cost_bytes, bool is_inline) {
  if (is_inline) --kept_inline_;
  kept_bytes_ -= cost_bytes;
  if (kept_bytes_ <= connection_.options().unexpected_bytes / 2 &&
      std::exchange(peer_paused_, false)) {
    control_frames_.send({.type = Type::kPause, .value = 0});
  }
}

void ReceiveMatcher::release_offer(std::uint32_t offer_id) {
  control_frames_.send({.type = Type::kTaken, .value = offer_id});
}

Errc ReceiveMatcher::cancel(std::uint64_t context) {
  const auto cancel_one = [&](Receive* receive) {
    if (receive->completion.context != context) return false;
    receive->completion.status = Errc::kCancelled;
    finish(*receive);
    connection_.schedule();
    return true;
  };
  std::size_t cancelled = 0;
  for (MatchQueues& queues : queues_) cancelled += queues.posted.remove_if(cancel_one);
  return cancelled != 0 ? Errc::kOk : Errc::kNotFound;
}

bool ReceiveMatcher::on_message(const wire::Prefix& prefix, Bytes fields, Bytes payload) {
  Arrival arrival{.matcher = this, .size_bytes = payload.size(), .payload = payload};
  if ((prefix.flags & wire::kLarge) != 0) {
    arrival.offer = take<wire::Offer>(fields);
    if (!arrival.offer || !payload.empty() || arrival.offer->size_bytes > kMaxTransferBytes)
      return false;
    arrival.size_bytes = arrival.offer->size_bytes;
    arrival.offer_id = prefix.value;
  }
  if (prefix.type == Type::kActive) {
    if (fields.size() > kMaxHeaderBytes) return false;
    on_active(fields, arrival);
    return true;
  }
  if (prefix.type == Type::kSend) return on_matchable(queues_[0], arrival);
  const auto tag = take<Le64>(fields);
  if (!tag) return false;
  arrival.tag = *tag;
  return on_matchable(queues_[1], arrival);
}

void ReceiveMatcher::on_active(Bytes header, Arrival& arrival) {
  deliver();
  Message message = Internals::make_message(header, arrival.payload, arrival.size_bytes, &arrival);
  if (connection_.alive()) {
    connection_.worker_state().call_user(
        [&] { connection_.handler().on_message(connection_, message); });
  }
  if (arrival.offer && !arrival.accepted) release_offer(arrival.offer_id);
  deliver();
}

ReceiveMatcher::Receive* ReceiveMatcher::take_posted(MatchQueues& queues, std::uint64_t tag) {
  for (std::size_t i = 0; i < queues.posted.size(); ++i) {
    const Receive& posted = *queues.posted[i];
    if (((posted.completion.tag ^ tag) & posted.mask) == 0) return queues.posted.take(i);
  }
  SharedReceives& workers = connection_.worker_state().receives;
  SharedReceives::Receive* shared = &queues == &queues_[1] ? workers.take(tag) : nullptr;
  if (shared == nullptr) return nullptr;
  Receive& receive = make_receive(shared->arguments.slices, shared->room_bytes, shared->context);
  workers.release(*shared);
  return &receive;
}

bool ReceiveMatcher::on_matchable(MatchQueues& queues, Arrival& arrival) {
  charged_bytes_ += arrival.cost_bytes();
  if (charged_bytes_ > connection_.options().unexpected_bytes) return false;
  if (Receive* receive = take_posted(queues, arrival.tag)) {
    match(*receive, arrival);
    return_credit(arrival);
    deliver();
    return true;
  }
  if (const std::size_t size_bytes = arrival.payload.size(); size_bytes != 0) {
    void* copy = connection_.worker_state().copies.allocate(size_bytes);
    std::memcpy(copy, arrival.payload.data(), size_bytes);
    connection_.count_copy(size_bytes);
    arrival.payload = {static_cast<const std::byte*>(copy), size_bytes};
  }
  SharedReceives& workers = connection_.worker_state().receives;
  queues.unexpected.push(
      {arrival, &queues == &queues_[1] ? workers.note_unexpected(has_tagged_) : 0});
  return true;
}

void ReceiveMatcher::free_copy(const Arrival& arrival) {
  if (arrival.payload.empty()) return;
  connection_.worker_state().copies.deallocate(const_cast<std::byte*>(arrival.payload.data()),
                                               arrival.payload.size());
}

void ReceiveMatcher::return_credit(const Arrival& arrival) {
  owed_bytes_ += arrival.cost_bytes();
  if (owed_bytes_ < connection_.options().unexpected_bytes / 4) return;
  control_frames_.send({.type = Type::kCredit, .value = static_cast<std::uint32_t>(owed_bytes_)});
  charged_bytes_ -= std::exchange(owed_bytes_, 0);
}

void ReceiveMatcher::match(Receive& receive, const Arrival& arrival) {
  receive.completion.size_bytes = arrival.size_bytes;
  receive.completion.tag = arrival.tag;
  if (arrival.size_bytes > receive.room_bytes) receive.completion.status = Errc::kTruncated;
  receive.room_bytes = std::min(receive.room_bytes, arrival.size_bytes);
  if (!arrival.offer) {
    connection_.count_copy(scatter(arrival.payload.first(receive.room_bytes), receive.slices(), 0));
    return finish(receive);
  }
  ++fetching_;
  receive.state = Receive::State::kWaiting;
  receive.filled_bytes = 0;
  receive.fetch_number = fetches_so_far_++;
  receive.progress = {};
  receive.offer_id = arrival.offer_id;
  receive.offer_offset_bytes = arrival.offer->offset_bytes;
  if (arrival.offer->region != 0 && connection_.domain().reaches(receive.slices()) &&
      rkeys_.has_room_for(arrival.offer->region)) {
    receive.rkey = &rkeys_.acquire({arrival.offer->region, arrival.offer->secret});
  }
  waiting_.push(&receive);
  resume();
}

void ReceiveMatcher::resume() {
  while (!waiting_.empty() && connection_.alive() && start_fetch(*waiting_.front())) waiting_.pop();
}

void ReceiveMatcher::start_pull(Receive& receive) {
  receive.state = Receive::State::kPulling;
  const std::uint8_t flags = receive.slices().size() == 1 ? wire::kPlaced : 0;
  control_frames_.send({.type = Type::kPull, .flags = flags, .value = receive.offer_id},
                       bytes_of(wire::Pull{receive.room_bytes, receive.index, 0}));
}

bool ReceiveMatcher::start_fetch(Receive& receive) {
  const CachedRkey* rkey = receive.rkey;
  if (receive.room_bytes == 0) {
    finish_fetch(receive);
    return true;
  }
  if (rkey != nullptr && rkey->state == CachedRkey::State::kAsked) return false;
  if (rkey == nullptr || !rkey->direct ||
      rkey->check(receive.offer_offset_bytes, receive.room_bytes, Access::kRead) != Errc::kOk) {
    start_pull(receive);
    return true;
  }
  const SliceRange local(receive.slices(), 0, receive.room_bytes);
  const Posted posted = connection_.with_link([&](Link& link) {
    return link.read(receive.work_id(), {local.pieces(), receive.room_bytes, rkey->direct.get(),
                                         receive.offer_offset_bytes});
  });
  if (posted == Posted::kBusy) return false;
  receive.state = Receive::State::kReading;
  if (posted == Posted::kDone) finish_fetch(receive);
  if (posted == Posted::kWithdrawn) start_pull(receive);  // The send keeps its bytes.
  return true;
}

ReceiveMatcher::Receive* ReceiveMatcher::pulling(std::uint32_t index, std::size_t payload_bytes) {
  Receive* receive = pool_.find(index);
  const bool expected = receive != nullptr && receive->state == Receive::State::kPulling &&
                        payload_bytes <= receive->room_bytes - receive->filled_bytes;
  return expected ? receive : nullptr;
}

std::byte* ReceiveMatcher::payload_destination(std::uint32_t receive, std::size_t payload_bytes) {
  const Receive* found = pulling(receive, payload_bytes);
  if (found == nullptr || found->slices().size() != 1) return nullptr;
  return found->slices().front().data + found->filled_bytes;
}

bool ReceiveMatcher::on_pulled(std::uint32_t receive, Bytes payload) {
  Receive* found = pulling(receive, payload.size());
  if (found == nullptr) return false;
  connection_.count_copy(scatter(payload, found->slices(), found->filled_bytes));
  found->filled_bytes += payload.size();
  if (found->filled_bytes == found->room_bytes) finish_fetch(*found);
  return true;
}

void ReceiveMatcher::finish_fetch(Receive& receive) {
  --fetching_;
  release_offer(receive.offer_id);
  if (receive.rkey != nullptr) rkeys_.release(*std::exchange(receive.rkey, nullptr));
  finish(receive);
  connection_.schedule();
}

void ReceiveMatcher::finish(Receive& receive) {
  receive.state = Receive::State::kFinished;
  finished_.push(&receive);
}

void ReceiveMatcher::complete(Receive& receive) {
  const Completion completion = receive.completion;
  receive.arguments.drop(connection_.argument_store());
  if (std::exchange(receive.has_slot, false)) --slots_;
  pool_.release(receive);
  connection_.complete(completion);
}

void ReceiveMatcher::fail_all(Errc status) {
  const auto fail_one = [&](Receive& receive) {
    receive.completion.status = status;
    complete(receive);
  };
  std::array posted{std::exchange(queues_[0].posted, {}), std::exchange(queues_[1].posted, {})};
  deliver();
  pool_.for_each([&](Receive& receive) {
    if (receive.is_fetching()) fail_one(receive);
  });
  for (Fifo<Receive*>& unmatched : posted) {
    while (!unmatched.empty()) fail_one(*unmatched.pop());
  }
  deliver();  // The handlers may have received messages that were waiting.
}

bool ReceiveMatcher::uses_abandoned_memory() const {
  bool uses = false;
  pool_.for_each([&](const Receive& receive) {
    uses |= receive.state != Receive::State::kFinished && receive.arguments.is_abandoned();
  });
  return uses;
}

std::size_t ReceiveMatcher::unreceived() {
  std::size_t count = kept_inline_;
  for_each_unexpected([&](bool /*tagged*/, const Arrival& arrival) { count += !arrival.offer; });
  return count;
}

void ReceiveMatcher::drop_unexpected() {
  for (MatchQueues& queues : queues_) {
    while (!queues.unexpected.empty()) free_copy(queues.unexpected.pop().arrival);
  }
}

Duration ReceiveMatcher::stalled_for(TimePoint now) const {
  if (!fetching()) return {};
  Receive* oldest = nullptr;
  pool_.for_each([&](Receive& receive) {
    if (!receive.is_fetching()) return;
    if (oldest == nullptr || receive.fetch_number < oldest->fetch_number) oldest = &receive;
  });
  return oldest != nullptr ? oldest->progress.since(oldest->filled_bytes, now) : Duration();
}

}  // namespace farblock::fabric::detail
