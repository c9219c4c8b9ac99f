// The conversions that a worker's connections share with a worker pool's.
#pragma once

#include "capi/memory.h"

namespace farblock::capi {

// What kInvalidArgument means for each kind of post.
inline constexpr const char* kMessageRule =
    "a slice that names a region must lie inside it, and a header may have at most "
    "FARBLOCK_MAX_HEADER_BYTES";
inline constexpr const char* kAccessRule =
    "each slice must lie inside its region, which must be of this endpoint's domain and not "
    "withdrawn, and each range of a batch needs its remote region";
inline constexpr const char* kAcceptRule =
    "the slices must hold the whole payload, which can be accepted only once";
inline constexpr const char* kWordRule = "the word's offset must be a multiple of 8";

fabric::EndpointOptions to_endpoint_options(const farblock_endpoint_options* given,
                                            const char* name);
fabric::ConnectOptions to_connect_options(const farblock_connect_options* given);

[[gnu::always_inline]] inline fabric::Post to_post(std::uint64_t context, std::uint32_t flags) {
  check_flags(flags, FARBLOCK_POST_SILENT | FARBLOCK_POST_FENCE);
  return {context, has(flags, FARBLOCK_POST_SILENT), has(flags, FARBLOCK_POST_FENCE)};
}

inline farblock_completion to_completion(const fabric::Completion& from) {
  return {.operation = static_cast<farblock_operation>(from.operation),
          .status = static_cast<farblock_status>(from.status),
          .context = from.context,
          .size_bytes = from.size_bytes,
          .tag = from.tag,
          .old_value = from.old_value};
}

inline farblock_message to_message(fabric::Message& from) {
  return {.header = from.header().data(),
          .header_bytes = from.header().size(),
          .payload = from.payload().empty() ? nullptr : from.payload().data(),
          .payload_bytes = from.payload_bytes(),
          .internal = &from};
}

/// The code to reject a peer with: `status`, or kRefused if that is no error's code.
Errc to_refusal(farblock_status status);

/// The members that a Request, an Endpoint and a SharedEndpoint all know.
template <typename Connection>
farblock_connection_info to_connection_info(const Connection& from,
                                            std::span<const std::byte> peer_data) {
  return {.peer_data = peer_data.data(),
          .peer_data_bytes = peer_data.size(),
          .peer_address = from.peer_address().c_str(),
          .local_address = from.local_address().c_str(),
          .key_name = from.key_name().c_str(),
          .client_id = from.client_id()};
}

}  // namespace farblock::capi
