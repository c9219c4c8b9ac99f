#include "fabric/providers/shm/link_socket.h"

#include "fabric/core/connection.h"
#include "fabric/providers/shm/link.h"

namespace farblock::fabric::shm {

int socket_of(const Endpoint& endpoint) {
  const Link& link = static_cast<const detail::Connection&>(endpoint).link();
  const auto* const on_shm = dynamic_cast<const ShmLink*>(&link);
  return on_shm != nullptr ? on_shm->socket() : -1;
}

}  // namespace farblock::fabric::shm
