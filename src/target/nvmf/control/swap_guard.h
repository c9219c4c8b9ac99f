// Keeps a host's I/O for one volume away from another that has taken over its NQN.
#pragma once

#include <atomic>
#include <cstdint>

#include "protocol/nvme/command.h"

namespace farblock::target::nvmf {

/// After a reconnect, Linux sends its waiting I/O while it checks that the namespace is still the
/// same. So a host that has I/O queues before it has looked is first shown no namespace. That scan
/// removes its old disk and waits for that disk's I/O. The namespace then appears, and I/O is
/// allowed from the start of the host's next scan.
/// Thread: the control thread, but any for allows_io().
class SwapGuard {
 public:
  [[nodiscard]] bool allows_io() const { return state_ == State::kLifted; }
  [[nodiscard]] bool hides_namespace() const { return state_ == State::kHiding; }

  /// Returns whether this has hidden the namespace.
  bool on_io_queue() { return change(State::kNoQueueYet, State::kHiding); }
  void on_namespace_identified() { change(State::kNoQueueYet, State::kLifted); }
  /// For each admin command that has succeeded, before the host gets the answer.
  void on_answered(const nvme::Command& command) {
    const std::uint8_t page = command.cdw10 & 0xff;
    const bool lists = command.opcode == nvme_admin_identify && command.nsid == 0 &&
                       page == NVME_IDENTIFY_CNS_NS_ACTIVE_LIST;
    const bool reads_changes =
        command.opcode == nvme_admin_get_log_page && page == NVME_LOG_LID_CHANGED_NS;
    if (lists || reads_changes) change(State::kAnnounced, State::kLifted);
    if (lists) change(State::kHiding, State::kAnnounced);
  }

 private:
  enum class State : std::uint8_t { kNoQueueYet, kHiding, kAnnounced, kLifted };

  bool change(State from, State to) { return state_.compare_exchange_strong(from, to); }

  std::atomic<State> state_{State::kNoQueueYet};
};

}  // namespace farblock::target::nvmf
