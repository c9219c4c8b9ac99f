// A UCP context, with our defaults under the user's settings.
#pragma once

#include <ucp/api/ucp.h>

#include <memory>
#include <span>
#include <string>
#include <type_traits>

#include "farblock/result.h"
#include "os/socket.h"

namespace farblock::fabric::ucx {

struct ContextCloser {
  void operator()(ucp_context_h context) const { ucp_cleanup(context); }
};
using Context = std::unique_ptr<std::remove_pointer_t<ucp_context_h>, ContextCloser>;

/// Its workers may be on different threads. Of the IP interfaces it uses those that reach `near`,
/// or all if that is empty.
Result<Context> open_context(std::span<const os::IpAddress> near);

/// The one IP family of a context for `near`. UCX's TCP takes one address of each interface, and
/// overruns a buffer when a connection is made in the other family.
int family_for(std::span<const os::IpAddress> near);

/// Such as "rc_verbs/mlx5_0:1, tcp/eth0".
std::string transports_of(const Context& context);

std::size_t count_rdma_ports(ucp_context_h context);

}  // namespace farblock::fabric::ucx
