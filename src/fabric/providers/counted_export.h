// An export that its registration counts, so that revoke() can wait until none is left.
#pragma once

#include <atomic>

#include "fabric/provider.h"

namespace farblock::fabric {

class CountedExport final : public Export {
 public:
  explicit CountedExport(std::atomic<std::size_t>& count) : count_(count) { ++count_; }
  ~CountedExport() override { --count_; }

 private:
  std::atomic<std::size_t>& count_;
};

}  // namespace farblock::fabric
