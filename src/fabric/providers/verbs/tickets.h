// Leads a proven peer's second connection to the link that waits for it. See link.h.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "fabric/providers/verbs/listener.h"
#include "os/thread/thread.h"

namespace farblock::fabric::verbs {

/// Thread: any. The listener's worker need not be the link's.
class Tickets {
 public:
  using Receiver = std::function<void(VerbsIncoming&)>;

  /// Makes `number` good for one connection, for as long as `receiver` lives. It is called through
  /// `mailbox`, and must be destroyed on that mailbox's thread.
  void validate(std::uint64_t number, std::shared_ptr<os::Mailbox> mailbox,
                std::weak_ptr<Receiver> receiver) {
    const std::lock_guard lock(mutex_);
    std::erase_if(valid_, [](const auto& entry) { return entry.second.receiver.expired(); });
    valid_[number] = {std::move(mailbox), std::move(receiver)};
  }

  /// False, and the connection is refused, if `number` is not valid.
  bool redeem(std::uint64_t number, std::unique_ptr<VerbsIncoming> incoming) {
    const std::lock_guard lock(mutex_);
    const auto found = valid_.extract(number);
    if (!found) return false;
    return found.mapped().mailbox->post(
        [weak = found.mapped().receiver, request = std::move(incoming)] {
          if (const auto receiver = weak.lock()) (*receiver)(*request);
        });
  }

 private:
  struct Waiting {
    std::shared_ptr<os::Mailbox> mailbox;
    std::weak_ptr<Receiver> receiver;
  };

  std::mutex mutex_;
  std::unordered_map<std::uint64_t, Waiting> valid_;
};

}  // namespace farblock::fabric::verbs
