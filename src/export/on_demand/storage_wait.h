// A caller's wait for a pool's storage.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "farblock/result.h"

namespace farblock::exports {

/// The caller owns it, and gives up by dropping it. Thread: the tables'.
struct StorageWait {
  /// Tells the caller to ask again. It must not call a table.
  std::function<void()> wake;
  bool pending = false;
  std::optional<Error> error;  ///< Of what it has last waited for.

  void end(const Result<>& outcome) {
    pending = false;
    error = outcome ? std::nullopt : std::optional(outcome.error());
    wake();
  }
};

/// The waits for one event.
class StorageWaits {
 public:
  void add(const std::shared_ptr<StorageWait>& wait) {
    // Clients come again and again while a storage hangs.
    if (waits_.size() == waits_.capacity()) prune();
    wait->pending = true;
    waits_.push_back(wait);
  }
  [[nodiscard]] bool any() {
    prune();
    return !waits_.empty();
  }
  void end(const Result<>& outcome = {}) {
    for (const std::weak_ptr<StorageWait>& each : std::exchange(waits_, {})) {
      if (const auto wait = each.lock()) wait->end(outcome);
    }
  }

 private:
  void prune() {
    std::erase_if(waits_, [](const std::weak_ptr<StorageWait>& wait) { return wait.expired(); });
  }

  std::vector<std::weak_ptr<StorageWait>> waits_;
};

}  // namespace farblock::exports
