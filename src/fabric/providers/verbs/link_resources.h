// A link's queue pair, with the buffers, credits and completion queue entries that it uses.
#pragma once

#include "fabric/providers/verbs/queues/atomic_loopback.h"
#include "fabric/providers/verbs/queues/sender.h"
#include "fabric/providers/verbs/worker.h"

namespace farblock::fabric::verbs {

/// The link releases these in steps: destroy_pair(), then leave_group() once the pair's last
/// completion has been polled, and then reset() if it connects again. Thread: its worker's.
struct LinkResources {
  ~LinkResources() {
    destroy_pair();
    leave_group();
  }

  /// Creates the queue pair and its buffers on the device of `id`, and posts the receives.
  Result<> create(const CmId& id, bool needs_authentication);
  void destroy_pair();
  void leave_group();
  void reset();

  VerbsWorker& worker;
  VerbsLink& link;  ///< The poll group passes the pair's completions and events to it.
  Credits credits{kMinWindow};
  bool isolated = false;  ///< See cm_handshake.h.
  DevicePollGroup* group = nullptr;
  std::optional<CqReservation> reservation;
  CreditedReceives* shared = nullptr;  ///< Null if the link has receives of its own.
  std::optional<ReceivePool> own_receives;
  ReceivePool* receives = nullptr;  ///< `own_receives`, or the shared pool.
  std::unique_ptr<Sender> sender;
  std::optional<QueuePair> pair;
  AtomicLoopback loopback;
};

}  // namespace farblock::fabric::verbs
