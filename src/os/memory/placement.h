// Keeps what a pinned worker uses close to its core, even if another thread sets it up.
#pragma once

#include <optional>

namespace farblock::os {

/// While it lives, this thread sets things up for the worker on `cpu`: the pages that it touches or
/// pins first come from that core's NUMA node, if the node has room. A memory policy that the
/// operator has set, as with numactl, stays in force. With no `cpu` it does nothing.
/// Start no thread meanwhile, since that would inherit the node.
class NumaScope {
 public:
  explicit NumaScope(std::optional<unsigned> cpu);
  NumaScope(const NumaScope&) = delete;
  NumaScope& operator=(const NumaScope&) = delete;
  ~NumaScope();

  /// That of this thread's present NumaScope. A plug-in does not see it.
  static std::optional<unsigned> cpu();

 private:
  std::optional<unsigned> outer_cpu_;
  bool set_policy_ = false;
};

/// The core that this thread is pinned to, if there is just one.
std::optional<unsigned> pinned_cpu();

}  // namespace farblock::os
