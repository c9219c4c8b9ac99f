// Keeps what a pinned worker uses close to its core, even if another thread sets it up.
#pragma once

#include <optional>

namespace farblock::os {

/// While the scope exists, the pages that this thread is the first to touch or pin come from the
/// NUMA node of `cpu`, if that node has room. A memory policy that the
/// operator has set, as with numactl, stays in force. With no `cpu` it does nothing.
/// Start no thread within the scope, because it would inherit the policy.
class NumaScope {
 public:
  explicit NumaScope(std::optional<unsigned> cpu);
  NumaScope(const NumaScope&) = delete;
  NumaScope& operator=(const NumaScope&) = delete;
  ~NumaScope();

  /// The core of this thread's innermost scope. A plug-in does not see it.
  static std::optional<unsigned> cpu();

 private:
  std::optional<unsigned> outer_cpu_;
  bool set_policy_ = false;
};

/// The core that this thread is pinned to, if there is just one.
std::optional<unsigned> pinned_cpu();

}  // namespace farblock::os
