// Takes the parts of a message, or says which is missing.
#pragma once

#include "os/error.h"
#include "virtio/vhost_user/messages.h"

namespace farblock::virtio::vhost {

template <WireStruct T>
Result<T> payload_of(const Message& message) {
  Bytes payload = message.payload;
  if (const auto value = take<T>(payload)) return *value;
  return fail(Errc::kProtocol, "it has {} bytes, and needs {}", payload.size(), sizeof(T));
}

inline Result<> expect_fds(const Message& message, std::size_t count) {
  if (message.fds.size() == count) return {};
  return fail(Errc::kProtocol, "it carries {} descriptors, and needs {}", message.fds.size(),
              count);
}

}  // namespace farblock::virtio::vhost
