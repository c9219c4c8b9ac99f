// What a worker has to do, so that its cost does not grow with idle links.
#pragma once

#include <ucp/api/ucp.h>

#include <algorithm>
#include <unordered_map>
#include <utility>
#include <vector>

#include "fabric/provider.h"
#include "fabric/providers/ucx/ucp_worker.h"
#include "os/fd.h"

namespace farblock::fabric::ucx {

class UcxLink;

/// A set of links. Once it has held them all, adding does not allocate.
class LinkList {
 public:
  /// `listed` is the link's own flag for this list.
  void add(UcxLink* link, bool& listed) {
    if (!std::exchange(listed, true)) links_.push_back(link);
  }
  void remove(UcxLink* link) { std::erase(links_, link); }
  void reserve(std::size_t count) { links_.reserve(2 * count); }
  [[nodiscard]] bool empty() const { return links_.empty(); }

  /// Takes out the links that are in it now. `visit` clears their flag, and may add any link.
  template <typename Visit>
  void drain(Visit visit) {
    const std::size_t count = links_.size();
    for (std::size_t index = 0; index < count; ++index) visit(*links_[index]);
    links_.erase(links_.begin(), links_.begin() + count);
  }

 private:
  std::vector<UcxLink*> links_;
};

/// Shared by a worker and its links.
struct Agenda {
  Counters& counters;
  os::Epoll epoll;
  std::size_t link_count = 0;
  std::unordered_map<ucp_ep_h, UcxLink*> by_endpoint;
  std::vector<Engine*> engines;  ///< The worker's, then those that links have of their own.
  LinkList to_submit;
  LinkList to_serve;
  LinkList to_watch;  ///< Connecting or closing: served at every poll, and on a timer.
  /// Inside poll(), and not inside a sink. UCX's loop-back transport delivers at other times too.
  bool may_deliver = false;
  /// UCX has found nothing to do since it was last given something. Only then may it be armed.
  bool settled = false;
};

}  // namespace farblock::fabric::ucx
