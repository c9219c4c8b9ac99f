// A remote queue's connection: making it, losing it, and what becomes of the requests then.
#include <algorithm>

#include "fabric/setup/providers.h"
#include "initiator/native/io_queue.h"
#include "os/error.h"
#include "os/fd.h"
#include "os/memory/bus_guard.h"
#include "os/process/spare_descriptors.h"

namespace farblock::initiator {
namespace {

// Where requests wait without limit, a queue whose link has silently died is still replaced.
constexpr Duration kFirstPatience = std::chrono::seconds(30);
// Room on the endpoint for naming regions.
constexpr std::uint32_t kSpareDepth = 16;
constexpr Duration kLookAgainAfter = std::chrono::milliseconds(100);
constexpr std::size_t kDescriptorsToConnect = 4;

}  // namespace

Result<std::unique_ptr<RemoteQueue>> RemoteQueue::open(QueueContext context,
                                                       const fabric::Domain& domain,
                                                       std::uint32_t depth) {
  auto worker = fabric::Worker::create(domain);
  FARBLOCK_TRY(worker);
  SessionState& state = context.state;
  auto queue = std::make_unique<RemoteQueue>(std::move(context), std::move(*worker), depth);
  if (const std::uint32_t limit = state.facts().max_queues; !state.add(*queue, limit)) {
    return fail(Errc::kNoResources, "this disk allows {} queues; close one first", limit);
  }
  const auto lock = queue->exclude_helpers();
  queue->catch_up();
  queue->opening_ = true;
  queue->connect();
  while (queue->link_ == Link::kConnecting) queue->sleep_until(TimePoint::max());
  queue->opening_ = false;
  if (const auto& failure = queue->open_failure_) return fail(*failure);
  return queue;
}

RemoteQueue::RemoteQueue(QueueContext context, std::unique_ptr<fabric::Worker> worker,
                         std::uint32_t depth)
    : QueueBackend(depth, protocol::kMaxSegments),
      context_(std::move(context)),
      slots_(depth),
      lists_(new protocol::Segment[std::size_t{depth} * protocol::kMaxSegments]),
      free_(depth),
      done_(depth),
      patience_(kFirstPatience),
      helped_(fabric::capabilities_of(worker->domain().scheme()).withdrawal_needs_polling),
      worker_(std::move(worker)) {
  waiting_.reserve(depth);
  for (std::uint32_t index = depth; index-- > 0;) {
    slots_[index].request.id = index;
    slots_[index].buffers = &buffers[index];
    free_.push_back(&slots_[index]);
  }
}

RemoteQueue::~RemoteQueue() {
  {
    const auto lock = exclude_helpers();
    for (Slot* slot : waiting_) complete(*slot, Errc::kCancelled);
    waiting_.clear();
    const TimePoint deadline = after(os::now(), context_.options.control_timeout);
    while (link_ == Link::kUp && pending() && os::now() < deadline) sleep_until(deadline);
    // A write that is still on its way must not land after one that comes later.
    if (link_ == Link::kUp && pending()) {
      lose({Errc::kTimedOut, "a queue was closed with requests that the target did not answer"});
    }
    disconnect();
    // Only for an abandoned disk is the wait for a target in mid-access ever given up.
    while (link_ != Link::kNone &&
           (os::now() < deadline || (pending() && route_.ended == Errc::kOk))) {
      sleep_until(TimePoint::max());
    }
  }
  // Until here another thread's help_withdraw() could complete requests.
  context_.state.remove(*this);
  // Results that are dropped have told nobody.
  for (const Slot* slot : done_) {
    if (!slot->failed_flush) continue;
    context_.flush_tracker.note_loss();
    ++failed_flushes_given_;
  }
  confirm_failed_flushes();
}

void RemoteQueue::sleep_until(TimePoint deadline) {
  worker_->wait(std::clamp(deadline - os::now(), Duration::zero(), kLookAgainAfter));
  if (context_.state.news() != news_) catch_up();
}

void RemoteQueue::catch_up() {
  SessionState& state = context_.state;
  news_ = state.news();
  if (const std::uint64_t version = state.route_version(); version != route_version_) {
    route_version_ = version;
    route_ = state.route();
    if (route_.session != link_route_.session) disconnect();
  }
  if (const TimePoint now = state.time(); now != time_.load()) check_deadlines(now);
}

void RemoteQueue::check_deadlines(TimePoint now) {
  time_.store(now);
  if (link_ == Link::kUp && up_since_ == TimePoint()) up_since_ = now;
  const Duration timeout = context_.options.io_timeout;
  const bool limited = timeout != Duration::zero();
  Duration longest{};
  for (Slot& slot : pending() ? std::span(slots_) : std::span<Slot>()) {
    if (slot.since == TimePoint()) slot.since = now;
    if (slot.state != State::kSent || link_ != Link::kUp) continue;
    // The wait for a target counts towards a request's deadline, but is no stall of this link.
    longest = std::max(longest, now - (limited ? slot.since : std::max(slot.since, up_since_)));
  }
  if (const Duration limit = limited ? timeout : patience_; longest > limit) {
    lose(make_error(Errc::kTimedOut, "a request had no answer for {:g} s", in_seconds(limit)));
    // A request that simply takes this long gets through in the end.
    if (!limited) patience_ *= 2;
  } else if (patience_ != kFirstPatience && !has_request_older_than(kFirstPatience)) {
    patience_ = kFirstPatience;
  }
  fail_hopeless();
}

bool RemoteQueue::has_request_older_than(Duration age) const {
  return pending() && std::any_of(slots_.begin(), slots_.end(), [&](const Slot& slot) {
           return (slot.state == State::kWaiting || slot.state == State::kSent) &&
                  time_.load() - slot.since > age;
         });
}

bool RemoteQueue::expired(const Slot& slot) const {
  const Duration timeout = context_.options.io_timeout;
  return timeout != Duration::zero() && slot.since != TimePoint() &&
         time_.load() - slot.since > timeout;
}

void RemoteQueue::fail_hopeless() {
  const bool ended = route_.ended != Errc::kOk;
  const std::size_t count = std::erase_if(waiting_, [&](Slot* slot) {
    if (!ended && !expired(*slot)) return false;
    complete(*slot, ended ? route_.ended : Errc::kTimedOut);
    return true;
  });
  if (count == 0 || ended || !context_.state.first_to_time_out()) return;
  log(context_.options.log, LogLevel::kError, "{} {} timed out after {:g} s: {}", count,
      count == 1 ? "request" : "requests", in_seconds(context_.options.io_timeout),
      context_.state.cause().message);
}

void RemoteQueue::connect() {
  if (route_.session == 0) return;
  protocol::Hello hello;
  hello.role = static_cast<std::uint16_t>(protocol::Role::kQueue);
  hello.session = route_.session;
  hello.depth = static_cast<std::uint32_t>(slots_.size());
  fabric::ConnectOptions options;
  options.timeout = context_.options.control_timeout;
  options.key = route_.key;
  options.endpoint.private_data = bytes_of(hello);
  options.endpoint.depth = hello.depth + kSpareDepth;
  link_route_ = route_;
  const auto endpoint = worker_->connect(route_.target, *this, options);
  if (!endpoint) return fail_link(endpoint.error());
  endpoint_ = *endpoint;
  link_ = Link::kConnecting;
}

void RemoteQueue::on_connected(fabric::Endpoint& endpoint) {
  if (link_ != Link::kConnecting) return;
  link_ = Link::kUp;
  up_since_ = {};
  const fabric::Limits limits = endpoint.limits();
  inline_write_bytes_ = limits.one_sided ? 0 : limits.inline_bytes;
  for (Name& known : names_) known.sent = false;
}

// A new queue waits for a target that is away, but no new session would bring it descriptors. The
// cause's code cannot tell: a busy target refuses with kNoResources too, and UCX reports kIo.
void RemoteQueue::fail_link(const Error& cause) {
  if (!opening_ || link_ == Link::kUp) return lose(cause);
  const Result<> spare = os::check_spare_descriptors(kDescriptorsToConnect);
  if (spare) return lose(cause);
  open_failure_ = fail(spare.error(), "cannot connect a queue").value();
  disconnect();
}

// Ends the whole session: only its fence proves that what was sent can no longer land.
void RemoteQueue::lose(Error cause) {
  context_.state.lose(link_route_.session, std::move(cause));
  disconnect();
}

void RemoteQueue::disconnect() {
  if (link_ == Link::kNone || link_ == Link::kClosing) return;
  link_ = Link::kClosing;
  endpoint_->abort();
}

void RemoteQueue::on_error(fabric::Endpoint& /*endpoint*/, const Error& error) {
  if (link_ != Link::kClosing) fail_link(error);
}

// Such a request ends the connection, and would end the next one too if it were replayed.
bool RemoteQueue::lacks_a_page(Slot& slot) {
  for (const protocol::Segment& segment : segments_of(slot)) {
    const Bytes memory =
        names_[segment.region].memory->bytes.subspan(segment.offset_bytes, segment.length_bytes);
    if (os::pages_present(memory, slot.request.opcode == block::Op::kRead)) continue;
    log(context_.options.log, LogLevel::kError,
        "a request failed, because a page of the client's memory is missing: {}",
        os::why_missing(memory.data()));
    return true;
  }
  return false;
}

void RemoteQueue::on_closed(fabric::Endpoint& /*endpoint*/) {
  if (std::exchange(link_, Link::kNone) != Link::kClosing) {
    lose({Errc::kDisconnected, "the target closed a queue"});
  }
  endpoint_ = nullptr;
  for (Slot& slot : slots_) {
    if (slot.state != State::kSent) continue;
    if (lacks_a_page(slot)) {
      complete(slot, Errc::kIo);
    } else if (link_route_.shared && block::changes_volume(slot.request.opcode)) {
      // It may have landed, and another writer may have overwritten it since.
      complete(slot, expired(slot) ? Errc::kTimedOut : Errc::kDisconnected);
    } else {
      slot.state = State::kWaiting;
      waiting_.push_back(&slot);
    }
  }
  fail_hopeless();
}

void RemoteQueue::wake() {
  worker_->post([] {});
}

bool RemoteQueue::sleeps_through(TimePoint tick) const {
  return slept_with_requests_.load(std::memory_order_relaxed) && time_.load() != tick;
}

void RemoteQueue::help_withdraw() {
  if (!helped_) return;
  const std::unique_lock lock(helper_mutex_, std::try_to_lock);
  if (!lock) return;
  worker_->poll();
  wake();  // Its owner may be asleep, and that poll has disarmed the worker.
}

}  // namespace farblock::initiator
