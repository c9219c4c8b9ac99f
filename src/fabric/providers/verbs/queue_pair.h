// A reliable queue pair, sized to its device and led through its states.
//
// The connection manager supplies the path, but we make the transitions, because it has no way to
// choose a GID's type, a service level, or the smaller of two ports' MTUs.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "fabric/providers/verbs/cm_id.h"
#include "fabric/providers/verbs/memory.h"
#include "fabric/providers/verbs/negotiated_params.h"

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
  /// For the device and port that `id` is bound to. It takes `receives` receives, unless it has
  /// a `shared` queue. They may be posted from now on.
  static Result<QueuePair> create(const Adapter& adapter, const CmId& id, ibv_cq* completions,
                                  ibv_srq* shared, std::uint32_t receives);

  [[nodiscard]] ibv_qp* get() const { return pair_.get(); }
  [[nodiscard]] const SendLimits& limits() const { return limits_; }
  /// All but the credits.
  [[nodiscard]] Hello offer() const;

  /// Makes it ready to receive and to send. If `guarded`, a device that obeys_access_flags()
  /// refuses the peer's reads and writes until allow_access(), whatever key it guesses.
  Result<> connect(const CmId& id, const Terms& terms, const DomainOptions& options, bool guarded);
  Result<> allow_access();
  /// Device, port, GID, MTU, class of service and ACK timeout, as the device has them.
  [[nodiscard]] std::string describe() const;

  /// Moves it to the error state, in which it starts nothing more.
  void stop();

 private:
  QueuePair(const Device& device, std::uint8_t port_number, const ibv_port_attr& port)
      : device_(&device), port_number_(port_number), port_(port) {}

  [[nodiscard]] bool is_roce() const { return port_.link_layer == IBV_LINK_LAYER_ETHERNET; }
  Result<> allocate(const Adapter& adapter, const ibv_qp_init_attr& wanted);
  template <typename Amend>
  Result<> enter(ibv_qp_state state, const CmId& id, Amend amend);
  void amend_path(ibv_ah_attr& path, const Terms& terms, const DomainOptions& options) const;

  const Device* device_;
  std::uint8_t port_number_;
  ibv_port_attr port_;
  std::optional<ibv_gid_entry> roce_v2_gid_;
  SendLimits limits_;
  unsigned withheld_access_ = 0;
  Owned<ibv_qp> pair_;
};

}  // namespace farblock::fabric::verbs
