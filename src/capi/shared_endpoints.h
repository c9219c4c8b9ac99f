// What is behind the handles of a worker pool's connections and messages.
#pragma once

#include "capi/connections.h"
#include "farblock/fabric_pool.h"

namespace farblock::capi {

// The handle is the address of a SharedEndpoint, because the pool owns those that handlers get.

inline const farblock_shared_endpoint* handle_of(const fabric::SharedEndpoint& endpoint) {
  return reinterpret_cast<const farblock_shared_endpoint*>(&endpoint);
}

inline farblock_shared_endpoint* new_handle(fabric::SharedEndpoint endpoint) {
  return reinterpret_cast<farblock_shared_endpoint*>(
      new fabric::SharedEndpoint(std::move(endpoint)));
}

inline const fabric::SharedEndpoint* endpoint_of(const farblock_shared_endpoint* handle) {
  return reinterpret_cast<const fabric::SharedEndpoint*>(handle);
}

inline const fabric::SharedEndpoint& need_endpoint(const farblock_shared_endpoint* handle) {
  return need(endpoint_of(handle), "endpoint");
}

/// A message's C form, which points into the message that it owns.
struct SharedMessage : farblock_shared_message {
  explicit SharedMessage(fabric::PoolMessage message) : owned(std::move(message)) {
    header = owned->header().data();
    header_bytes = owned->header().size();
    payload = owned->payload().empty() ? nullptr : owned->payload().data();
    payload_bytes = owned->payload_bytes();
    endpoint = handle_of(owned->endpoint());
    internal = this;
  }
  SharedMessage(const SharedMessage&) = delete;

  std::optional<fabric::PoolMessage> owned;  ///< Empty once it has been moved to a kept one.
};

}  // namespace farblock::capi
