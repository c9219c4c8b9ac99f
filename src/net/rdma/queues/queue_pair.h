// A reliable queue pair, sized to its device. The connection manager supplies the path, but we make
// the state transitions, because it has no way to choose a GID's type, a service level, or the
// smaller of two ports' MTUs.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "net/rdma/cm/cm_id.h"
#include "net/rdma/device/memory.h"
#include "net/rdma/options.h"
#include "net/rdma/queues/path.h"
#include "os/clock.h"

namespace farblock::net::rdma {

/// A closed pair has this long to report that it takes no more shared receives. Soft-RoCE before
/// Linux 6.12 may never report it.
inline constexpr Duration kLastWqeWait = std::chrono::milliseconds(100);

/// What one work request may hold, and how many there may be.
struct SendLimits {
  std::uint32_t depth = 0;  ///< A power of two.
  std::uint32_t inline_bytes = 0;
  std::uint32_t write_slices = 1;
  std::uint32_t read_slices = 1;
  std::uint32_t transfer_bytes = 0;
};

/// The largest that a queue pair gets. A power of two.
std::uint32_t send_depth_for(const Device& device);

/// A queue pair's queues.
struct PairQueues {
  ibv_cq* completions = nullptr;
  ibv_srq* shared = nullptr;
  std::uint32_t sends = 0;     ///< A power of two, and at most send_depth_for().
  std::uint32_t receives = 0;  ///< Without a `shared` queue.
  bool gathers = true;         ///< Whether work requests may have several ranges, or much inline.
};

/// When the peer may read and write our memory.
enum class RemoteAccess : std::uint8_t {
  kAllowed,
  kLater,  ///< A device that obeys_access_flags() refuses it until allow_access().
  kNever,  ///< Such a device always refuses it. On another, the regions' own rights must do that.
};

/// What the two ends have agreed on.
struct PathChoices {
  ibv_mtu mtu = IBV_MTU_4096;  ///< At most.
  ReadDepths reads;
  bool roce_v2 = false;  ///< Otherwise the connection manager's GID is used.
  bool atomics = false;  ///< The peer's remote access includes them.
};

/// For a post that has failed with errno `number`. Some devices refuse posts once the peer has
/// gone.
Error refused_post(const Device& device, int number);
/// For an asynchronous event that reports a queue pair's failure.
Error explain_pair_event(const Device& device, ibv_event_type type);

class QueuePair {
 public:
  /// Creates it on the device and port that `id` is bound to. Receives may be posted from now on.
  static Result<QueuePair> create(const ProtectionDomain& pd, const CmId& id,
                                  const PairQueues& queues);

  [[nodiscard]] ibv_qp* get() const { return pair_.get(); }
  [[nodiscard]] const SendLimits& limits() const { return limits_; }
  [[nodiscard]] ibv_mtu port_mtu() const { return std::max(port_.active_mtu, IBV_MTU_256); }
  /// After connect(), and not on iWARP.
  [[nodiscard]] ibv_mtu path_mtu() const { return path_mtu_; }
  [[nodiscard]] bool has_roce_v2() const { return roce_v2_gid_.has_value(); }
  /// How many reads we let be in flight, in each direction.
  [[nodiscard]] std::uint8_t max_read_depth() const;

  /// Makes it ready to receive and to send.
  Result<> connect(const CmId& id, const PathChoices& choices, const Options& options,
                   RemoteAccess access);
  Result<> allow_access();
  /// Lists the device, port, GID, MTU, class of service and ACK timeout that are in effect.
  [[nodiscard]] std::string describe() const;

  /// Moves it to the error state, in which it starts nothing more.
  void stop();

 private:
  QueuePair(const Device& device, std::uint8_t port_number, const ibv_port_attr& port)
      : device_(&device), port_number_(port_number), port_(port) {}

  [[nodiscard]] bool is_roce() const { return port_.link_layer == IBV_LINK_LAYER_ETHERNET; }
  Result<> allocate(const ProtectionDomain& pd, const ibv_qp_init_attr& wanted, bool gathers);
  Result<> enter(ibv_qp_state state, const CmId& id, const auto& amend);
  void amend_path(ibv_ah_attr& path, const PathChoices& choices, const Options& options) const;

  const Device* device_;
  std::uint8_t port_number_;
  ibv_port_attr port_;
  std::optional<ibv_gid_entry> roce_v2_gid_;
  SendLimits limits_;
  ibv_mtu path_mtu_ = IBV_MTU_256;
  unsigned withheld_access_ = 0;
  Owned<ibv_qp> pair_;
};

}  // namespace farblock::net::rdma
