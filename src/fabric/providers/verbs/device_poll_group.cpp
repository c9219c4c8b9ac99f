#include "fabric/providers/verbs/device_poll_group.h"

#include <algorithm>
#include <bit>

#include "fabric/providers/verbs/link.h"
#include "os/error.h"

namespace farblock::fabric::verbs {

DevicePollGroup::DevicePollGroup(const ProtectionDomain& pd, const DomainOptions& options,
                                 const os::Epoll& epoll, std::optional<unsigned> cpu)
    : pd_(pd),
      options_(options),
      cpu_(cpu),
      channel_events_(epoll, [this] { take_channel_event(); }),
      device_events_(epoll, [this] {
        if (!pd_.device->dispatch_events()) device_events_.stop();
      }) {}

DevicePollGroup::~DevicePollGroup() { pd_.device->unsubscribe(this); }

Result<> DevicePollGroup::start(const std::shared_ptr<os::Mailbox>& mailbox) {
  Device& device = *pd_.device;
  channel_.reset(ibv_create_comp_channel(device.context()));
  if (!channel_) return fail_errno("cannot create a completion channel on {}", device.name());
  set_non_blocking(channel_->fd);
  FARBLOCK_TRY(channel_events_.start(channel_->fd));
  FARBLOCK_TRY(device_events_.start(device.event_fd()));
  if (options_.shared_receive_queue) {
    FARBLOCK_TRY(assign(shared_, SharedReceiveQueue::create(pd_)));
    if (!shared_) {
      log(options_.log, LogLevel::kWarning,
          "{} has no shared receive queue, so each connection has its own", device.name());
    }
  }
  device.subscribe(this, [this, mailbox](const DeviceEvent& event) {
    mailbox->post([this, event] { on_event(event); });
  });
  return {};
}

Result<DevicePollGroup::CqReservation> DevicePollGroup::join(VerbsLink& link,
                                                             std::uint32_t requests,
                                                             bool isolated) {
  CqReservation reservation{.entries = requests};
  FARBLOCK_TRY(assign(reservation.completions, reserve(requests)));
  if (shared_ && !isolated && !shared_->broken && shared_->has_room()) {
    if (Result<> joined = shared_->join(); !joined) {
      reservation.completions->unreserve(requests);
      return fail(joined.error());
    }
    reservation.shared = shared_.get();
  }
  reservation.link_index = std::find(links_.begin(), links_.end(), nullptr) - links_.begin();
  if (reservation.link_index == links_.size()) links_.emplace_back();
  links_[reservation.link_index] = &link;
  return reservation;
}

void DevicePollGroup::leave(const CqReservation& reservation) {
  links_[reservation.link_index] = nullptr;
  reservation.completions->unreserve(reservation.entries);
}

Result<CompletionQueue*> DevicePollGroup::reserve(std::uint32_t entries) {
  for (const auto& queue : queues_) {
    if (queue->reserve(entries)) return queue.get();
  }
  const Device& device = *pd_.device;
  // A peer that ignores its credits can put every shared receive into one queue.
  const std::uint32_t headroom = shared_ ? shared_->capacity() : 0;
  // Not every device can resize a queue. So each new one is four times the last, and a worker with
  // a thousand links polls five.
  constexpr std::uint64_t kFirstQueueEntries = 2048;
  constexpr std::uint64_t kMaxQueueEntries = 256 * 1024;
  std::uint64_t wanted = kFirstQueueEntries;
  for (std::size_t count = 0; count < queues_.size(); ++count) {
    wanted = std::min(4 * wanted, kMaxQueueEntries);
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

VerbsLink* DevicePollGroup::link_of_pair(std::uint32_t number) const {
  const auto found = by_pair_.find(number);
  return found == by_pair_.end() ? nullptr : found->second;
}

bool DevicePollGroup::poll() {
  bool worked = false;
  for (const auto& queue : queues_) {
    if (!queue->in_use()) continue;
    worked |= queue->poll([this](const ibv_wc& completion) { dispatch(completion); });
    if (queue->broken) on_event({IBV_EVENT_CQ_ERR, 0, queue->get()});
  }
  return worked;
}

inline void DevicePollGroup::dispatch(const ibv_wc& completion) {
  const WorkTag tag = WorkTag::unpack(completion.wr_id);
  if (tag.kind == WorkTag::Kind::kSharedReceive) {
    dispatch_shared(completion, tag.number);
  } else if (VerbsLink* link = links_[tag.link_index]) {
    if (tag.kind == WorkTag::Kind::kSend) {
      link->on_sent(completion, tag.number);
    } else {
      link->on_received(completion, tag.number);
    }
  }
}

void DevicePollGroup::dispatch_shared(const ibv_wc& completion, std::uint32_t buffer) {
  // A flush may be that of a pair that has gone, and whose number is in use again.
  const bool flushed = completion.status == IBV_WC_WR_FLUSH_ERR;
  if (VerbsLink* link = flushed ? nullptr : link_of_pair(completion.qp_num)) {
    link->on_received(completion, buffer);
  } else {
    shared_->pool.release(buffer);
  }
}

bool DevicePollGroup::arm() {
  return std::ranges::all_of(queues_,
                             [](const auto& queue) { return !queue->in_use() || queue->arm(); });
}

void DevicePollGroup::take_channel_event() {
  ibv_cq* queue = nullptr;
  void* owner = nullptr;
  // One at a time: the descriptor stays readable if there are more.
  if (ibv_get_cq_event(channel_.get(), &queue, &owner) == 0) {
    ibv_ack_cq_events(queue, 1);
    static_cast<CompletionQueue*>(owner)->on_channel_event();
  } else if (errno != EAGAIN && errno != EINTR) {
    channel_events_.stop();
    on_event({IBV_EVENT_DEVICE_FATAL});
  }
}

void DevicePollGroup::fail_links(const Error& error, const auto& affected) {
  for (VerbsLink* link : links_) {
    if (link != nullptr && affected(*link)) link->fail(error);
  }
}

void DevicePollGroup::on_event(const DeviceEvent& event) {
  const auto fault = [&] {
    return make_error(Errc::kDisconnected, "{} reports: {}", pd_.device->name(),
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

void DevicePollGroup::on_port_event(std::uint32_t port) {
  // The event may be from before any worker listened, and the port long since back.
  const Result<ibv_port_attr> now = pd_.device->port(port);
  if (now && now->state == IBV_PORT_ACTIVE) return;
  fail_links(make_error(Errc::kDisconnected, "port {} of {} is down; check its cable and interface",
                        port, pd_.device->name()),
             [&](const VerbsLink& link) { return link.port() == port; });
}

}  // namespace farblock::fabric::verbs
