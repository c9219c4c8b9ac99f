// Passes an authenticated peer's second connection to the link that awaits it; see cm_handshake.h.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "fabric/providers/verbs/setup/listener.h"
#include "os/thread/thread.h"

namespace farblock::fabric::verbs {

/// Thread: any. The listener's worker need not be the link's.
class CookieRegistry {
 public:
  using Receiver = std::function<void(VerbsIncoming&)>;

  /// Makes `number` valid for one connection, for as long as `receiver` lives. The receiver is
  /// called through `mailbox`, and must be destroyed on that mailbox's thread.
  void add(std::uint64_t number, std::shared_ptr<os::Mailbox> mailbox,
           std::weak_ptr<Receiver> receiver) {
    const std::lock_guard lock(mutex_);
    std::erase_if(valid_, [](const auto& entry) { return entry.second.receiver.expired(); });
    valid_[number] = {std::move(mailbox), std::move(receiver)};
  }

  /// Returns false, and refuses the connection, if `number` is not valid.
  bool consume(std::uint64_t number, std::unique_ptr<VerbsIncoming> incoming) {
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
