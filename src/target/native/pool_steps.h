// The native protocol's steps that wait for a pool or for a volume's storage.
#pragma once

#include <functional>
#include <string>

#include "export/export_table.h"
#include "protocol/native/control.h"
#include "target/native/volume_lister.h"

namespace farblock::target {

struct ControlPlane;

/// Has an event applied later, on the control thread. Events keep their order.
using PostEvent = std::function<void(std::function<void(ControlPlane&)>)>;

namespace native {

/// Runs lists, and translates creates, snapshots and deletes to and from PoolCommands.
/// Thread: its tables'.
class PoolSteps {
 public:
  class Clients {
   public:
    /// Returns null if the client has left.
    [[nodiscard]] virtual const exports::Peer* peer_of(exports::ConnectionId id) const = 0;
    // These two are only for a client that has not left.
    virtual void notify(exports::ConnectionId id, protocol::Control notice) = 0;
    virtual void finish(exports::ConnectionId id, Result<protocol::Control> reply) = 0;

   protected:
    ~Clients() = default;
  };

  PoolSteps(const exports::ExportTable& volumes, VolumeLister& lister, exports::Effects& jobs,
            Clients& clients)
      : volumes_(volumes), lister_(lister), jobs_(jobs), clients_(clients) {}

  void set_pool(PoolCommands& pool, PostEvent post);

  /// `request` is a list or a pool's command. One Clients::finish() follows, now or later, unless
  /// the client leaves first.
  void start(exports::ConnectionId id, const protocol::Control& request);

 private:
  void list(exports::ConnectionId id, const protocol::Control& request);
  void measure_space(std::function<void()> done);
  Result<> submit(exports::ConnectionId id, const protocol::Control& request);
  /// `made` is the name of the new volume, or empty after a delete.
  Result<protocol::Control> reply_to_command(exports::ConnectionId id, const std::string& made,
                                             bool changed);

  const exports::ExportTable& volumes_;
  VolumeLister& lister_;
  exports::Effects& jobs_;
  Clients& clients_;
  PoolCommands* pool_ = nullptr;
  PostEvent post_;
};

}  // namespace native
}  // namespace farblock::target
