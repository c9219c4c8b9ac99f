// What a connection's two ends negotiate: GID, MTU, read depth and immediates. No I/O here.
#pragma once

#include "fabric/providers/verbs/common.h"
#include "fabric/providers/verbs/wire.h"
#include "farblock/result.h"

namespace farblock::fabric::verbs {

/// Both ends compute the same values.
struct NegotiatedParams {
  ibv_mtu mtu = IBV_MTU_256;
  std::uint8_t read_depth = 0;
  bool immediates = false;
  bool roce_v2 = false;
  bool atomics = false;
};

/// Parses a peer's private data, which the transport may have padded.
/// Errors: kProtocol if it is not farblock's; kUnsupported for another version.
Result<Hello> parse_hello(Bytes private_data);

/// Returns zeros if the private data has no cookie.
Cookie parse_cookie(Bytes private_data);

/// Errors: kProtocol if the peer's offer cannot work.
Result<NegotiatedParams> negotiate(const Hello& ours, const Hello& theirs);

Error explain_reject(Bytes private_data);

}  // namespace farblock::fabric::verbs
