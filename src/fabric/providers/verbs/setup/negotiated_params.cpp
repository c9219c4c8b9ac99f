#include "fabric/providers/verbs/setup/negotiated_params.h"

#include <algorithm>

#include "os/error.h"

namespace farblock::fabric::verbs {

Result<Hello> parse_hello(Bytes private_data) {
  const std::optional<Hello> hello = take<Hello>(private_data);
  if (!hello || hello->magic != kMagic) {
    return fail(Errc::kProtocol, "the peer does not speak farblock's rdma protocol");
  }
  if (hello->version != kVersion) {
    return fail(Errc::kUnsupported,
                "the peer speaks version {} of farblock's rdma protocol, and we speak {}; "
                "run the same release on both sides",
                hello->version.get(), kVersion);
  }
  return *hello;
}

Cookie parse_cookie(Bytes private_data) {
  return take<PrivateData>(private_data).value_or(PrivateData{}).cookie;
}

Result<NegotiatedParams> negotiate(const Hello& ours, const Hello& theirs) {
  if (theirs.credits == 0 || theirs.read_depth == 0 || theirs.mtu < IBV_MTU_256) {
    return fail(Errc::kProtocol, "the peer offers no receives, no reads or no MTU");
  }
  const unsigned shared = ours.capabilities & theirs.capabilities;
  return NegotiatedParams{.mtu = static_cast<ibv_mtu>(std::min(ours.mtu, theirs.mtu)),
                          .read_depth = std::min(ours.read_depth, theirs.read_depth),
                          .immediates = (shared & kHasImmediates) != 0,
                          .roce_v2 = (shared & kHasRoceV2) != 0,
                          .atomics = (shared & kHasAtomics) != 0};
}

Error explain_reject(Bytes private_data) {
  const Result<Hello> hello = parse_hello(private_data);
  if (!hello) {
    if (hello.error().code == Errc::kUnsupported) return hello.error();
    return {Errc::kRefused, "connection refused: no farblock listens there on rdma"};
  }
  switch (static_cast<RejectReason>(hello->reject_reason.get())) {
    case RejectReason::kDevice:
      return {Errc::kRefused,
              "the peer does not listen on the RDMA device of that address; see its --device"};
    case RejectReason::kNoResources:
      return {Errc::kNoResources,
              "the peer has run out of RDMA resources, such as locked memory; see its log"};
    default: return {Errc::kRefused, "the peer refused the connection"};
  }
}

}  // namespace farblock::fabric::verbs
