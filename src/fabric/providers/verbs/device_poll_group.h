// What the links of one worker share on one device: completion queues, their channel, the shared
// receive queue, and the device's events.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "fabric/providers/verbs/completion_queue.h"
#include "fabric/providers/verbs/epoll_registration.h"
#include "fabric/providers/verbs/memory.h"
#include "fabric/providers/verbs/receive_pool.h"
#include "os/thread/thread.h"

namespace farblock::fabric::verbs {

class VerbsLink;

/// Thread: its worker's. Outlives its links.
class Hub {
 public:
  /// What a link has of the hub, from before its first request until after its last completion.
  struct Seat {
    std::uint32_t number = 0;
    CompletionQueue* completions = nullptr;
    std::uint32_t entries = 0;
    SharedReceives* shared = nullptr;  ///< Null: it has receives of its own.
  };

  /// The device's events come through `mailbox`, which must be closed before the hub goes.
  /// `cpu` is the worker's core, if it is pinned.
  static Result<std::unique_ptr<Hub>> create(const Adapter& adapter, const DomainOptions& options,
                                             const os::Epoll& epoll,
                                             const std::shared_ptr<os::Mailbox>& mailbox,
                                             std::optional<unsigned> cpu);
  Hub(const Adapter& adapter, const DomainOptions& options, const os::Epoll& epoll);
  ~Hub();

  [[nodiscard]] const Adapter& adapter() const { return adapter_; }

  /// For a link that can have up to `requests` posted. One that is `isolated` is outside the
  /// protection domain of the shared receive queue.
  Result<Seat> join(VerbsLink& link, std::uint32_t requests, bool isolated);
  void leave(const Seat& seat);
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
  template <typename Affected>
  void fail_links(const Error& error, Affected affected);
  [[nodiscard]] VerbsLink* link_of_pair(std::uint32_t number) const;

  const Adapter& adapter_;
  const DomainOptions& options_;
  std::optional<unsigned> cpu_;
  Owned<ibv_comp_channel> channel_;
  std::vector<std::unique_ptr<CompletionQueue>> queues_;
  std::unique_ptr<SharedReceives> shared_;
  std::vector<VerbsLink*> seats_;  // Null where free.
  std::unordered_map<std::uint32_t, VerbsLink*> by_pair_;
  Watcher channel_watcher_;
  Watcher device_watcher_;
};

}  // namespace farblock::fabric::verbs
