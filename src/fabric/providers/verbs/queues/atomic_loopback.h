// Has our own device do the atomics of a peer whose device has none.
//
// Most devices' atomics are atomic only with each other. So while other peers use the device on a
// region, the CPU may not stand in for it. A queue pair that is connected to itself does.
#pragma once

#include "fabric/provider.h"
#include "fabric/providers/verbs/common.h"

namespace farblock::fabric::verbs {

/// It takes nothing of the device until its first use. Thread: its link's.
class AtomicLoopback {
 public:
  /// Changes the word at `address`, waits for the device, and returns the old value. Whatever the
  /// result, the device has then let go of the word. `beside` is a connected pair, whose port and
  /// source address it uses.
  Result<std::uint64_t> apply(const ProtectionDomain& pd, const QueuePair& beside,
                              const Atomic& change, std::uint64_t address, std::uint32_t rkey);

 private:
  Result<> open(const ProtectionDomain& pd, const QueuePair& beside);
  Result<> run(ibv_send_wr& request);

  PinnedBuffer result_;
  Owned<ibv_cq> completions_;
  Owned<ibv_qp> pair_;
};

}  // namespace farblock::fabric::verbs
