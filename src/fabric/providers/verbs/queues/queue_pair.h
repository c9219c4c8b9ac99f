// A reliable queue pair, sized to its device. The connection manager supplies the path, but we make
// the state transitions, because it has no way to choose a GID's type, a service level, or the
// smaller of two ports' MTUs.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "fabric/providers/verbs/device/memory.h"
#include "fabric/providers/verbs/setup/cm_id.h"
#include "fabric/providers/verbs/setup/negotiated_params.h"

namespace farblock::fabric::verbs {

/// What one work request may hold, and how many there may be.
struct SendLimits {
  std::uint32_t depth = 0;  ///< A power of two.
  std::uint32_t inline_bytes = 0;
  std::uint32_t write_slices = 1;
  std::uint32_t read_slices = 1;
  std::uint32_t transfer_bytes = 0;
};

std::uint32_t send_depth_for(const Device& device);

class QueuePair {
 public:
  /// Creates it on the device and port that `id` is bound to. It holds `receives` receives, unless
  /// it has a `shared` queue. They may be posted from now on.
  static Result<QueuePair> create(const ProtectionDomain& pd, const CmId& id, ibv_cq* completions,
                                  ibv_srq* shared, std::uint32_t receives);

  [[nodiscard]] ibv_qp* get() const { return pair_.get(); }
  [[nodiscard]] const SendLimits& limits() const { return limits_; }
  /// Fills in everything but the credits.
  [[nodiscard]] Hello offer() const;

  /// Makes it ready to receive and to send. If `needs_authentication`, a device that
  /// obeys_access_flags() refuses all the peer's reads and writes until allow_access().
  Result<> connect(const CmId& id, const NegotiatedParams& params, const DomainOptions& options,
                   bool needs_authentication);
  Result<> allow_access();
  /// Lists the device, port, GID, MTU, class of service and ACK timeout that are in effect.
  [[nodiscard]] std::string describe() const;

  /// Moves it to the error state, in which it starts nothing more.
  void stop();

 private:
  QueuePair(const Device& device, std::uint8_t port_number, const ibv_port_attr& port)
      : device_(&device), port_number_(port_number), port_(port) {}

  [[nodiscard]] bool is_roce() const { return port_.link_layer == IBV_LINK_LAYER_ETHERNET; }
  Result<> allocate(const ProtectionDomain& pd, const ibv_qp_init_attr& wanted);
  Result<> enter(ibv_qp_state state, const CmId& id, const auto& amend);
  void amend_path(ibv_ah_attr& path, const NegotiatedParams& params,
                  const DomainOptions& options) const;

  const Device* device_;
  std::uint8_t port_number_;
  ibv_port_attr port_;
  std::optional<ibv_gid_entry> roce_v2_gid_;
  SendLimits limits_;
  unsigned withheld_access_ = 0;
  Owned<ibv_qp> pair_;
};

}  // namespace farblock::fabric::verbs
