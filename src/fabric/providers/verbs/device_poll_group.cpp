// Seating links, and routing completions and events to them.
#include "fabric/providers/verbs/device_poll_group.h"

#include <algorithm>
#include <bit>

#include "fabric/providers/verbs/link.h"
#include "os/error.h"

namespace farblock::fabric::verbs {
namespace {

/// Not every device can resize a queue. So each new one is four times the last, and a worker with
/// a thousand links polls five.
constexpr std::uint64_t kFirstQueueEntries = 2048;
constexpr std::uint64_t kLargestQueueEntries = 256 * 1024;

}  // namespace

Hub::Hub(const Adapter& adapter, const DomainOptions& options, const os::Epoll& epoll)
    : adapter_(adapter),
      options_(options),
      channel_watcher_(epoll, [this] { take_channel_event(); }),
      device_watcher_(epoll, [this] {
        if (!adapter_.device->dispatch_events()) device_watcher_.stop();
      }) {}

Hub::~Hub() { adapter_.device->unsubscribe(this); }

Result<std::unique_ptr<Hub>> Hub::create(const Adapter& adapter, const DomainOptions& options,
                                         const os::Epoll& epoll,
                                         const std::shared_ptr<os::Mailbox>& mailbox,
                                         std::optional<unsigned> cpu) {
  Device& device = *adapter.device;
  auto hub = std::make_unique<Hub>(adapter, options, epoll);
  hub->cpu_ = cpu;
  hub->channel_.reset(ibv_create_comp_channel(device.context()));
  if (!hub->channel_) return fail_errno("cannot create a completion channel on {}", device.name());
  set_non_blocking(hub->channel_->fd);
  FARBLOCK_TRY(hub->channel_watcher_.start(hub->channel_->fd));
  FARBLOCK_TRY(hub->device_watcher_.start(device.event_fd()));
  if (options.shared_receive_queue) {
    auto shared = SharedReceives::create(adapter);
    FARBLOCK_TRY(shared);
    hub->shared_ = std::move(*shared);
    if (!hub->shared_) {
      log(options.log, LogLevel::kWarning,
          "{} has no shared receive queue, so each connection has its own", device.name());
    }
  }
  device.subscribe(hub.get(), [mailbox, self = hub.get()](const DeviceEvent& event) {
    mailbox->post([self, event] { self->on_event(event); });
  });
  return hub;
}

Result<Hub::Seat> Hub::join(VerbsLink& link, std::uint32_t requests, bool isolated) {
  const Result<CompletionQueue*> queue = reserve(requests);
  FARBLOCK_TRY(queue);
  Seat seat{.completions = *queue, .entries = requests};
  if (shared_ && !isolated && !shared_->broken && shared_->has_room()) {
    if (Result<> joined = shared_->join(); !joined) {
      seat.completions->unreserve(requests);
      return fail(joined.error());
    }
    seat.shared = shared_.get();
  }
  seat.number = std::find(seats_.begin(), seats_.end(), nullptr) - seats_.begin();
  if (seat.number == seats_.size()) seats_.emplace_back();
  seats_[seat.number] = &link;
  return seat;
}

void Hub::leave(const Seat& seat) {
  seats_[seat.number] = nullptr;
  seat.completions->unreserve(seat.entries);
}

Result<CompletionQueue*> Hub::reserve(std::uint32_t entries) {
  for (const auto& queue : queues_) {
    if (queue->reserve(entries)) return queue.get();
  }
  const Device& device = *adapter_.device;
  // A peer that ignores its credits can put every shared receive into one queue.
  const std::uint32_t headroom = shared_ ? shared_->capacity() : 0;
  std::uint64_t wanted = kFirstQueueEntries;
  for (std::size_t count = 0; count < queues_.size(); ++count) {
    wanted = std::min(4 * wanted, kLargestQueueEntries);
  }
  // Drivers add one entry, and round up to a power of two.
  const auto capacity =
      std::min<std::uint64_t>(std::bit_ceil(wanted + headroom) - 1, device.limits().max_cqe);
  auto added = CompletionQueue::create(device, channel_.get(), capacity, headroom, cpu_);
  FARBLOCK_TRY(added);
  if (!(*added)->reserve(entries)) {
    return fail(Errc::kNoResources, "the completion queues of {} are too small", device.name());
  }
  return queues_.emplace_back(std::move(*added)).get();
}

VerbsLink* Hub::link_of_pair(std::uint32_t number) const {
  const auto found = by_pair_.find(number);
  return found == by_pair_.end() ? nullptr : found->second;
}

bool Hub::poll() {
  bool worked = false;
  for (const auto& queue : queues_) {
    if (!queue->in_use()) continue;
    worked |= queue->poll([this](const ibv_wc& completion) { dispatch(completion); });
    if (queue->broken) on_event({IBV_EVENT_CQ_ERR, 0, queue->get()});
  }
  return worked;
}

inline void Hub::dispatch(const ibv_wc& completion) {
  const WorkTag tag = WorkTag::unpack(completion.wr_id);
  if (tag.kind == WorkTag::Kind::kSharedReceive) {
    dispatch_shared(completion, tag.number);
  } else if (VerbsLink* link = seats_[tag.link]) {
    if (tag.kind == WorkTag::Kind::kSend) {
      link->on_sent(completion, tag.number);
    } else {
      link->on_received(completion, tag.number);
    }
  }
}

void Hub::dispatch_shared(const ibv_wc& completion, std::uint32_t buffer) {
  // A flush may be that of a pair that has gone, and whose number is in use again.
  const bool flushed = completion.status == IBV_WC_WR_FLUSH_ERR;
  if (VerbsLink* link = flushed ? nullptr : link_of_pair(completion.qp_num)) {
    link->on_received(completion, buffer);
  } else {
    shared_->pool.release(buffer);
  }
}

bool Hub::arm() {
  return std::all_of(queues_.begin(), queues_.end(),
                     [](const auto& queue) { return !queue->in_use() || queue->arm(); });
}

void Hub::take_channel_event() {
  ibv_cq* queue = nullptr;
  void* owner = nullptr;
  // One at a time: the descriptor stays readable if there are more.
  if (ibv_get_cq_event(channel_.get(), &queue, &owner) == 0) {
    ibv_ack_cq_events(queue, 1);
    static_cast<CompletionQueue*>(owner)->note_event();
  } else if (errno != EAGAIN && errno != EINTR) {
    channel_watcher_.stop();
    on_event({IBV_EVENT_DEVICE_FATAL});
  }
}

template <typename Affected>
void Hub::fail_links(const Error& error, Affected affected) {
  for (VerbsLink* link : seats_) {
    if (link != nullptr && affected(*link)) link->fail(error);
  }
}

void Hub::on_event(const DeviceEvent& event) {
  const auto fault = [&] {
    return make_error(Errc::kDisconnected, "{} reports: {}", adapter_.device->name(),
                      ibv_event_type_str(event.type));
  };
  switch (event.type) {
    case IBV_EVENT_PORT_ERR: return on_port_event(event.number);
    case IBV_EVENT_DEVICE_FATAL: return fail_links(fault(), [](const VerbsLink&) { return true; });
    case IBV_EVENT_CQ_ERR:
    case IBV_EVENT_SRQ_ERR:
      for (const auto& queue : queues_) queue->broken |= queue->get() == event.queue;
      if (shared_) shared_->broken |= shared_->get() == event.queue;
      return fail_links(fault(), [&](const VerbsLink& link) { return link.uses(event.queue); });
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
    case IBV_EVENT_QP_LAST_WQE_REACHED:
    case IBV_EVENT_COMM_EST:
      if (VerbsLink* link = link_of_pair(event.number)) link->on_pair_event(event.type);
      return;
    default: return;
  }
}

void Hub::on_port_event(std::uint32_t port) {
  // The event may be from before any worker listened, and the port long since back.
  const Result<ibv_port_attr> now = adapter_.device->port(port);
  if (now && now->state == IBV_PORT_ACTIVE) return;
  fail_links(make_error(Errc::kDisconnected, "port {} of {} is down; check its cable and interface",
                        port, adapter_.device->name()),
             [&](const VerbsLink& link) { return link.port() == port; });
}

}  // namespace farblock::fabric::verbs
