// Fills in the work request for an atomic.
#pragma once

#include <infiniband/verbs.h>

#include "fabric/provider.h"

namespace farblock::fabric::verbs {

inline ibv_wr_opcode opcode_of(const Atomic& change) {
  return change.kind == Atomic::Kind::kFetchAdd ? IBV_WR_ATOMIC_FETCH_AND_ADD
                                                : IBV_WR_ATOMIC_CMP_AND_SWP;
}

/// The operands, and the result that the device stores, are in the host's byte order.
inline void set_operands(ibv_send_wr& request, const Atomic& change, std::uint64_t address,
                         std::uint32_t rkey) {
  const bool adds = change.kind == Atomic::Kind::kFetchAdd;
  request.wr.atomic = {.remote_addr = address,
                       .compare_add = adds ? change.operand : change.expected,
                       .swap = adds ? 0 : change.operand,
                       .rkey = rkey};
}

}  // namespace farblock::fabric::verbs
