// What the links of one worker share on one device: completion queues, their channel, the shared
// receive queue, and the device's events.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "fabric/providers/verbs/device/memory.h"
#include "fabric/providers/verbs/epoll_registration.h"
#include "fabric/providers/verbs/queues/completion_queue.h"
#include "fabric/providers/verbs/queues/receive_pool.h"
#include "os/thread/thread.h"

namespace farblock::fabric::verbs {

class VerbsLink;

/// Thread: its worker's. It outlives its links.
class DevicePollGroup {
 public:
  /// A link holds one from before its first work request until after its last completion.
  struct CqReservation {
    std::uint32_t link_index = 0;
    CompletionQueue* completions = nullptr;
    std::uint32_t entries = 0;
    SharedReceiveQueue* shared = nullptr;  ///< Null if the link has receives of its own.
  };

  /// `cpu` is the worker's core, if it is pinned.
  DevicePollGroup(const ProtectionDomain& pd, const DomainOptions& options, const os::Epoll& epoll,
                  std::optional<unsigned> cpu);
  ~DevicePollGroup();
  /// The device's events come through `mailbox`, which must be closed before the destructor.
  Result<> start(const std::shared_ptr<os::Mailbox>& mailbox);

  [[nodiscard]] const ProtectionDomain& pd() const { return pd_; }

  /// Adds a link that can have up to `requests` posted. An `isolated` link cannot use the shared
  /// receive queue, which is in another protection domain.
  Result<CqReservation> join(VerbsLink& link, std::uint32_t requests, bool isolated);
  void leave(const CqReservation& reservation);
  /// Shared receives and the device's events know a link only by its queue pair's number.
  void add_pair(std::uint32_t number, VerbsLink& link) { by_pair_[number] = &link; }
  void remove_pair(std::uint32_t number) { by_pair_.erase(number); }

  bool poll();
  bool arm();

 private:
  Result<CompletionQueue*> reserve(std::uint32_t entries);
  void dispatch(const ibv_wc& completion);
  void dispatch_shared(const ibv_wc& completion, std::uint32_t buffer);
  void take_channel_event();
  void on_event(const DeviceEvent& event);
  void on_port_event(std::uint32_t port);
  void fail_links(const Error& error, const auto& affected);
  [[nodiscard]] VerbsLink* link_of_pair(std::uint32_t number) const;

  const ProtectionDomain& pd_;
  const DomainOptions& options_;
  std::optional<unsigned> cpu_;
  Owned<ibv_comp_channel> channel_;
  std::vector<std::unique_ptr<CompletionQueue>> queues_;
  std::unique_ptr<SharedReceiveQueue> shared_;
  std::vector<VerbsLink*> links_;  // Null where free.
  std::unordered_map<std::uint32_t, VerbsLink*> by_pair_;
  EpollRegistration channel_events_;
  EpollRegistration device_events_;
};

}  // namespace farblock::fabric::verbs
