// Keeps a host's I/O for one volume away from another that has taken over its NQN.
#pragma once

#include <atomic>
#include <cstdint>

namespace farblock::target::nvmf {

/// After a reconnect, Linux sends its waiting I/O before it checks that the namespace is still the
/// same. A host that is new to a namespace identifies it first. So whichever comes first decides
/// for the rest of the controller's life. Thread: any.
class SwapGuard {
 public:
  /// Both return whether the controller may do I/O.
  bool on_identified() { return decide(State::kAllowed); }
  bool on_io() { return decide(State::kRefused); }

 private:
  enum class State : std::uint8_t { kUndecided, kAllowed, kRefused };

  bool decide(State wanted) {
    State found = State::kUndecided;
    return (state_.compare_exchange_strong(found, wanted) ? wanted : found) == State::kAllowed;
  }

  std::atomic<State> state_{State::kUndecided};
};

}  // namespace farblock::target::nvmf
