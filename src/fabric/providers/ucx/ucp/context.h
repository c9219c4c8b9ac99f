// A UCP context, with our defaults under the user's settings.
#pragma once

#include <ucp/api/ucp.h>

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "farblock/result.h"
#include "os/socket/socket.h"
#include "os/text/lists.h"

namespace farblock::fabric::ucx {

/// It must outlive its UCP workers, which may be on different threads.
class Context {
 public:
  /// Uses only RDMA if an RDMA device reaches `near`, and otherwise TCP on the interfaces that do.
  /// An empty `near` stands for every address.
  static Result<Context> open(std::span<const os::IpAddress> near);

  [[nodiscard]] ucp_context_h get() const { return handle_.get(); }

  /// A context has one IP family. UCX's TCP takes one address of each interface, and overruns a
  /// buffer when a connection is made in the other family.
  [[nodiscard]] int family() const { return family_; }
  /// Such as "rc_verbs/mlx5_0:1, tcp/eth0".
  [[nodiscard]] std::string transports() const { return join(resources_, ", "); }
  [[nodiscard]] std::size_t count_rdma_ports() const;
  /// Whether a transport may pin the memory that is registered.
  [[nodiscard]] bool pins_memory() const;

  /// Whether it has UCX's TCP connection manager, which listens on the port that the user names.
  [[nodiscard]] bool connects_over_tcp() const { return connects_over_tcp_; }
  /// Also true with the TCP transport, for which each UCP worker listens on a random port.
  [[nodiscard]] bool opens_tcp_ports() const { return connects_over_tcp_ || has_transport("tcp/"); }
  /// Returns how to use TCP if that is off, for the end of an error message about an address.
  [[nodiscard]] std::string_view hint() const;

 private:
  /// `transports` and `managers` are our defaults for UCX_TLS and UCX_SOCKADDR_TLS_PRIORITY.
  static Result<Context> open_with(std::span<const os::IpAddress> near, std::string_view transports,
                                   std::string_view managers);
  [[nodiscard]] bool has_transport(std::string_view prefix) const;

  std::unique_ptr<ucp_context, decltype(&ucp_cleanup)> handle_{nullptr, ucp_cleanup};
  std::vector<std::string> resources_;  // Each as TRANSPORT/DEVICE.
  int family_ = AF_INET;
  bool connects_over_tcp_ = false;
};

}  // namespace farblock::fabric::ucx
