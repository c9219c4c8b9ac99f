// The forwarders of one client, one for each worker in use, as the disk's thread sees them.
#pragma once

#include <algorithm>
#include <vector>

#include "bridge/io_forwarder.h"
#include "os/error.h"
#include "os/memory/placement.h"

namespace farblock::bridge {

/// It does not own the forwarders. Thread: the disk's. Calls wait for the workers.
class ForwarderGroup {
 public:
  explicit ForwarderGroup(DiskAttachment& attachment) : attachment_(attachment) {}

  void add(IoForwarder& forwarder) { forwarders_.push_back(&forwarder); }
  void clear() { forwarders_.clear(); }

  /// A change takes effect at the next publish_policy(), which also brings the size up to date.
  IoPolicy& policy() { return policy_; }
  void publish_policy() {
    policy_.size_bytes = attachment_.info().size_bytes;
    for (IoForwarder* each : forwarders_) {
      each->worker().thread->call([&] { each->set_policy(policy_); });
    }
  }

  [[nodiscard]] bool any(bool (IoForwarder::*test)() const) const {
    return std::ranges::any_of(forwarders_, [&](const IoForwarder* each) {
      return each->worker().call([&] { return (each->*test)(); });
    });
  }

  /// If the attachment copies, gives a bounce buffer to each forwarder that lacks one.
  Result<> give_bounce_buffers() {
    for (IoForwarder* each : forwarders_) {
      if (!attachment_.copies() || each->copies()) continue;
      const os::NumaScope placement(each->worker().call(os::pinned_cpu));
      auto buffer = attachment_.make_bounce_buffer();
      FARBLOCK_TRY(buffer);
      each->worker().thread->call([&] { each->copy_through(std::move(*buffer)); });
    }
    return {};
  }

 private:
  DiskAttachment& attachment_;
  IoPolicy policy_;
  std::vector<IoForwarder*> forwarders_;
};

}  // namespace farblock::bridge
