#include "fabric/library/pool_inbox.h"

#include "fabric/core/connection.h"
#include "fabric/core/internals.h"
#include "fabric/library/pool_connection.h"

namespace farblock::fabric::detail {
namespace {

// What may still arrive after the peer was told to pause. Sockets can hold a few MiB of tiny
// messages, which cost more here than there.
constexpr std::size_t kMaxBytesAfterPause = std::size_t{64} << 20;
constexpr std::size_t kMaxSpareArrivals = 256;
constexpr std::size_t kMaxSpareArrivalBytes = 8192;

}  // namespace

PoolInbox::PoolInbox(PoolConnection& connection, std::shared_ptr<PoolHandler> handler)
    : connection_(connection),
      thread_(connection.thread()),
      core_ref_(connection.core()->ref()),
      fetch_limit_bytes_(handler->fetch_limit_bytes),
      pause_bytes_(connection.core()->options().unexpected_bytes),
      handler_(std::move(handler)),
      endpoint_(connection.share()) {
  connection.core()->matcher.pause_immediates_too();
}

void PoolInbox::deliver_later() {
  if (handler_) thread_.deliver_later(due_);
}

void PoolInbox::on_connected() {
  connected_ = true;
  deliver_later();
}

// Returns null if the arrival is to be dropped.
std::unique_ptr<PoolArrival> PoolInbox::make_arrival(std::size_t size_bytes) {
  if (held_bytes_ > pause_bytes_ + kMaxBytesAfterPause) {
    give_up(Errc::kNoResources,
            fmt::format("it went on sending while {} MiB of its messages were waiting or kept; "
                        "it must poll its worker, and be newer than 0.1.0, to be slowed down",
                        held_bytes_ >> 20));
  }
  if (discarding_) return nullptr;
  std::unique_ptr<PoolArrival> arrival;
  if (thread_.spare_arrivals.empty()) {
    arrival = std::make_unique<PoolArrival>();
  } else {
    arrival = std::move(thread_.spare_arrivals.back());
    thread_.spare_arrivals.pop_back();
  }
  arrival->size_bytes = size_bytes;
  return arrival;
}

void PoolInbox::on_message(Message& message) {
  std::unique_ptr<PoolArrival> arrival = make_arrival(message.payload_bytes());
  if (!arrival) return;
  auto& original = *static_cast<ReceiveMatcher::Arrival*>(Internals::arrival_of(message));
  original.accepted = true;  // So the core leaves the offer to us.
  arrival->offer = original.offer;
  arrival->offer_id = original.offer_id;

  // Both parts are aligned as the heap is, so that they can be read as structs.
  const Bytes header = message.header();
  const Bytes payload = message.payload();
  constexpr std::size_t kAlignment = alignof(std::max_align_t);
  const std::size_t payload_start = (header.size() + kAlignment - 1) / kAlignment * kAlignment;
  std::vector<std::byte>& bytes = arrival->bytes;
  bytes.reserve(payload_start + payload.size());
  bytes.assign(header.begin(), header.end());
  bytes.resize(payload_start);
  bytes.insert(bytes.end(), payload.begin(), payload.end());
  connection_.core()->count_copy(payload.size());
  arrival->header = Bytes(bytes).first(header.size());
  arrival->payload = Bytes(bytes).subspan(payload_start);
  push(std::move(arrival));
}

void PoolInbox::on_immediate(std::uint32_t immediate, std::size_t size_bytes) {
  std::unique_ptr<PoolArrival> arrival = make_arrival(size_bytes);
  if (!arrival) return;
  arrival->immediate = immediate;
  push(std::move(arrival));
}

void PoolInbox::push(std::unique_ptr<PoolArrival> arrival) {
  held_bytes_ += arrival->cost_bytes();
  connection_.core()->matcher.on_kept(arrival->cost_bytes(), false);
  waiting_.push(*arrival.release());
  ++waiting_count_;
  deliver_later();
}

std::unique_ptr<PoolArrival> PoolInbox::pop() {
  --waiting_count_;
  return std::unique_ptr<PoolArrival>(&waiting_.pop());
}

Errc PoolInbox::fetch(Connection& from, const wire::Offer& offer, std::uint32_t offer_id,
                      std::span<const Slice> buffer, std::uint64_t context) {
  ReceiveMatcher::Arrival offered{.matcher = &from.matcher,
                                  .size_bytes = offer.size_bytes,
                                  .offer = offer,
                                  .offer_id = offer_id};
  const Errc status = from.matcher.accept(offered, buffer, context);
  if (status != Errc::kOk) from.matcher.release_offer(offer_id);
  from.schedule();
  return status;
}

// Returns whether the handler can have it now. If not, deliver_later() is called when that changes.
bool PoolInbox::prepare(PoolArrival& oldest) {
  if (fetch_buffer_ || connection_.has_too_many_copies()) return false;
  if (!oldest.offer || oldest.size_bytes > fetch_limit_bytes_) return true;
  Connection* const core = connection_.core();
  if (core != nullptr && fetched_bytes_ > pause_bytes_) return false;
  // A payload that is lost takes the later messages with it, so that the handler sees no gap.
  if (core == nullptr) {
    discard();
    return false;
  }
  fetch_buffer_.reset(new (std::nothrow) std::byte[oldest.size_bytes]);
  if (!fetch_buffer_) {
    give_up(Errc::kNoResources,
            fmt::format("there is no memory for its message of {} bytes; lower fetch_limit_bytes",
                        oldest.size_bytes));
    return false;
  }
  const Slice buffer(fetch_buffer_.get(), oldest.size_bytes);
  const wire::Offer offer = *std::exchange(oldest.offer, std::nullopt);
  const Errc status = fetch(*core, offer, oldest.offer_id, {&buffer, 1}, fetch_context());
  if (status != Errc::kOk) on_fetched(status);
  return false;
}

void PoolInbox::on_fetched(Errc status) {
  std::unique_ptr<std::byte[]> buffer = std::move(fetch_buffer_);
  if (status != Errc::kOk || discarding_) return discard();
  PoolArrival& oldest = waiting_.front();
  oldest.fetched = std::move(buffer);
  oldest.payload = {oldest.fetched.get(), oldest.size_bytes};
  fetched_bytes_ += oldest.size_bytes;
  connection_.core()->matcher.on_kept(oldest.size_bytes, false);
  deliver_later();
}

void PoolInbox::deliver() {
  if (connected_ && !std::exchange(connect_reported_, true)) {
    call_handler([this] { handler_->on_connected(*endpoint_); });
  }
  // What arrives while the handler waits is left to the next turn, after the other connections'.
  for (std::size_t left = waiting_count_; left != 0 && !waiting_.empty(); --left) {
    if (!prepare(waiting_.front())) break;
    std::unique_ptr<PoolArrival> arrival = pop();
    if (arrival->immediate) {
      call_handler([this, &arrival] {
        handler_->on_immediate(*endpoint_, *arrival->immediate, arrival->size_bytes);
      });
      release(std::move(arrival));
    } else {
      call_handler([this, &arrival] {
        handler_->on_message(*endpoint_, PoolMessage(connection_.share(), std::move(arrival)));
      });
    }
  }
  if (connection_.core() == nullptr && waiting_.empty()) finish();
}

void PoolInbox::call_handler(const std::function<void()>& body) {
  in_handler_ = true;
  const std::optional<std::string> thrown = thread_.call_user(body);
  in_handler_ = false;
  if (!thrown) return;
  log(Internals::state(thread_.worker().domain())->log, LogLevel::kError,
      "the handler for {} threw an exception: {}", connection_.peer.address, *thrown);
  give_up(Errc::kCancelled, "its handler threw an exception: " + *thrown);
}

void PoolInbox::give_up(Errc code, std::string_view why) {
  if (Connection* const core = connection_.core()) core->fail(code, why);
  discard();
}

void PoolInbox::discard() {
  discarding_ = true;
  while (!waiting_.empty()) release(pop());
  deliver_later();
}

void PoolInbox::finish() {
  if (connected_) call_handler([this] { handler_->on_closed(*endpoint_); });
  // The last reference to the connection, and so to this inbox, may be this one.
  const std::optional<SharedEndpoint> last = std::exchange(endpoint_, std::nullopt);
  due_.unlink();
  handler_.reset();
  connection_.on_handler_gone();
}

void PoolInbox::release(std::unique_ptr<PoolArrival> arrival) {
  const Released released{arrival->cost_bytes(), arrival->fetched_bytes(),
                          arrival->offer ? std::optional(arrival->offer_id) : std::nullopt};
  if (PoolThread::current() != &thread_) {
    // The task runs only while the core has the connection, and until then the inbox exists.
    return core_ref_.post([this, released](Connection& /*core*/) { on_released(released); });
  }
  on_released(released);
  if (thread_.spare_arrivals.size() == kMaxSpareArrivals ||
      arrival->bytes.capacity() > kMaxSpareArrivalBytes) {
    return;
  }
  arrival->bytes.clear();
  *arrival = {.bytes = std::move(arrival->bytes)};
  thread_.spare_arrivals.push_back(std::move(arrival));
}

void PoolInbox::on_released(const Released& released) {
  Connection* const core = connection_.core();
  if (core == nullptr) return;
  held_bytes_ -= released.cost_bytes;
  fetched_bytes_ -= released.fetched_bytes;
  if (released.declined_offer) core->matcher.release_offer(*released.declined_offer);
  core->matcher.on_no_longer_kept(released.cost_bytes + released.fetched_bytes, false);
  if (released.fetched_bytes != 0) deliver_later();
}

}  // namespace farblock::fabric::detail
