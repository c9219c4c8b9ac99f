// What a worker and its links share. Its lists keep a poll's cost from growing with idle links.
#pragma once

#include <ucp/api/ucp.h>

#include <unordered_map>
#include <vector>

#include "fabric/provider.h"
#include "fabric/providers/ucx/ucp/ucp_worker.h"
#include "os/fd.h"
#include "os/intrusive_list.h"

namespace farblock::fabric::ucx {

class UcxLink;

struct PollGroup {
  Counters& counters;
  os::Epoll epoll;
  std::unordered_map<ucp_ep_h, UcxLink*> by_endpoint;
  std::vector<UcpWorker*> ucp_workers;  ///< The worker's, and those that links own.
  os::IntrusiveList<UcxLink> to_submit;
  os::IntrusiveList<UcxLink> changed;
  os::IntrusiveList<UcxLink> in_transition;  ///< Connecting or closing: checked at every poll.
  /// Set inside poll(), outside calls to the core. UCX's loopback also delivers at other times.
  bool may_deliver = false;
  /// UCX has found nothing to do since it was last given something. Only then may it be armed.
  bool idle = false;
};

}  // namespace farblock::fabric::ucx
