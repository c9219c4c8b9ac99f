// What the links of one worker share on one device: completion queues, the shared receive queue,
// and the device's events.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "net/rdma/epoll_registration.h"
#include "net/rdma/options.h"
#include "net/rdma/queues/completion_queues.h"
#include "net/rdma/queues/receive_pool.h"
#include "os/error.h"
#include "os/thread/thread.h"

namespace farblock::net::rdma {

/// A link holds one from before its first work request until after its last completion.
struct CqReservation {
  std::uint32_t link_index = 0;
  CompletionQueue* completions = nullptr;
  std::uint32_t entries = 0;
};

/// `Link` is one connection. It provides these:
///
///   void on_sent(const ibv_wc&, std::uint32_t number)
///   void on_received(const ibv_wc&, std::uint32_t buffer)   It releases the buffer.
///   void on_pair_event(ibv_event_type), void fail(Error)
///   bool uses(const void* queue)   Whether that is its completion or shared receive queue.
///   std::uint32_t port()
///
/// `Shared` derives from SharedReceiveQueue. Thread: its worker's. It outlives its links.
template <typename Link, typename Shared>
class DevicePollGroup {
 public:
  /// `shared` may be null. `cpu` is the worker's core, if it is pinned.
  DevicePollGroup(const ProtectionDomain& pd, std::unique_ptr<Shared> shared,
                  const os::Epoll& epoll, std::optional<unsigned> cpu)
      : pd_(pd),
        queues_(*pd.device, cpu),
        shared_(std::move(shared)),
        channel_events_(epoll, [this] { take_channel_event(); }),
        device_events_(epoll, [this] {
          if (!pd_.device->dispatch_events()) device_events_.stop();
        }) {}
  ~DevicePollGroup() { pd_.device->unsubscribe(this); }

  /// The device's events come through `mailbox`, which must be closed before the destructor.
  Result<> start(const std::shared_ptr<os::Mailbox>& mailbox) {
    FARBLOCK_TRY(queues_.open());
    FARBLOCK_TRY(channel_events_.start(queues_.fd()));
    FARBLOCK_TRY(device_events_.start(pd_.device->event_fd()));
    pd_.device->subscribe(this, [this, mailbox](const DeviceEvent& event) {
      mailbox->post([this, event] { on_event(event); });
    });
    return {};
  }

  [[nodiscard]] const ProtectionDomain& pd() const { return pd_; }
  /// May be null.
  [[nodiscard]] Shared* shared() const { return shared_.get(); }

  /// Adds a link that can have up to `requests` posted.
  Result<CqReservation> join(Link& link, std::uint32_t requests) {
    CqReservation reservation{.entries = requests};
    // One peer can put every shared receive into one completion queue.
    const std::uint32_t headroom = shared_ ? shared_->capacity() : 0;
    FARBLOCK_TRY(assign(reservation.completions, queues_.reserve(requests, headroom)));
    reservation.link_index = std::find(links_.begin(), links_.end(), nullptr) - links_.begin();
    if (reservation.link_index == links_.size()) links_.emplace_back();
    links_[reservation.link_index] = &link;
    return reservation;
  }

  void leave(const CqReservation& reservation) {
    links_[reservation.link_index] = nullptr;
    reservation.completions->unreserve(reservation.entries);
  }

  /// Shared receives and the device's events know a link only by its queue pair's number.
  void add_pair(std::uint32_t number, Link& link) { by_pair_[number] = &link; }
  void remove_pair(std::uint32_t number) { by_pair_.erase(number); }

  bool poll() {
    bool worked = false;
    for (const auto& queue : queues_.all()) {
      if (!queue->in_use()) continue;
      worked |= queue->poll([this](const ibv_wc& completion) { dispatch(completion); });
      if (queue->broken) on_event({IBV_EVENT_CQ_ERR, 0, queue->get()});
    }
    return worked;
  }

  bool arm() { return queues_.arm(); }

 private:
  [[nodiscard]] Link* link_of_pair(std::uint32_t number) const {
    const auto found = by_pair_.find(number);
    return found == by_pair_.end() ? nullptr : found->second;
  }

  void dispatch(const ibv_wc& completion) {
    const WorkTag tag = WorkTag::unpack(completion.wr_id);
    if (tag.kind == WorkTag::Kind::kSharedReceive) {
      dispatch_shared(completion, tag.number);
    } else if (Link* link = links_[tag.link_index]) {
      if (tag.kind == WorkTag::Kind::kSend) {
        link->on_sent(completion, tag.number);
      } else {
        link->on_received(completion, tag.number);
      }
    }
  }

  void dispatch_shared(const ibv_wc& completion, std::uint32_t buffer) {
    // A flush may be that of a pair that has gone, and whose number is in use again.
    const bool flushed = completion.status == IBV_WC_WR_FLUSH_ERR;
    if (Link* link = flushed ? nullptr : link_of_pair(completion.qp_num)) {
      link->on_received(completion, buffer);
    } else {
      shared_->pool.release(buffer);
    }
  }

  void take_channel_event() {
    if (queues_.take_event()) return;
    channel_events_.stop();
    on_event({IBV_EVENT_DEVICE_FATAL});
  }

  void fail_links(const Error& error, const auto& affected) {
    for (Link* link : links_) {
      if (link != nullptr && affected(*link)) link->fail(error);
    }
  }

  void on_event(const DeviceEvent& event) {
    const auto fault = [&] {
      return make_error(Errc::kDisconnected, "{} reports: {}", pd_.device->name(),
                        ibv_event_type_str(event.type));
    };
    switch (event.type) {
      case IBV_EVENT_PORT_ERR: return on_port_event(event.number);
      case IBV_EVENT_DEVICE_FATAL: return fail_links(fault(), [](const Link&) { return true; });
      case IBV_EVENT_CQ_ERR:
      case IBV_EVENT_SRQ_ERR:
        for (const auto& queue : queues_.all()) queue->broken |= queue->get() == event.queue;
        if (shared_) shared_->broken |= shared_->get() == event.queue;
        return fail_links(fault(), [&](const Link& link) { return link.uses(event.queue); });
      case IBV_EVENT_QP_FATAL:
      case IBV_EVENT_QP_REQ_ERR:
      case IBV_EVENT_QP_ACCESS_ERR:
      case IBV_EVENT_QP_LAST_WQE_REACHED:
      case IBV_EVENT_COMM_EST:
        if (Link* link = link_of_pair(event.number)) link->on_pair_event(event.type);
        return;
      default: return;
    }
  }

  void on_port_event(std::uint32_t port) {
    // The event may be from before any worker listened, and the port long since back.
    const Result<ibv_port_attr> now = pd_.device->port(port);
    if (now && now->state == IBV_PORT_ACTIVE) return;
    fail_links(
        make_error(Errc::kDisconnected, "port {} of {} is down; check its cable and interface",
                   port, pd_.device->name()),
        [&](const Link& link) { return link.port() == port; });
  }

  const ProtectionDomain& pd_;
  CompletionQueues queues_;
  std::unique_ptr<Shared> shared_;
  std::vector<Link*> links_;  // Null where free.
  std::unordered_map<std::uint32_t, Link*> by_pair_;
  EpollRegistration channel_events_;
  EpollRegistration device_events_;
};

}  // namespace farblock::net::rdma
