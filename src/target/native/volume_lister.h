// Describes the served volumes in the native protocol's terms.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "export/session_table.h"
#include "protocol/native/listing.h"

namespace farblock::target {

class PoolCommands;

namespace native {

/// `info` has the present size, and is read-only if the client may not write.
protocol::VolumeDescriptor descriptor_of(const volume::Info& info);

/// Thread: its tables'.
class VolumeLister {
 public:
  /// Returns the NQN under which NVMe hosts find a volume, or "".
  using NqnSource = std::function<std::string(const std::string& volume)>;

  VolumeLister(const exports::ExportTable& volumes, exports::SessionTable& sessions)
      : volumes_(volumes), sessions_(sessions) {}

  void add_nvme_listener(protocol::NvmeListener listener, NqnSource nqn_of);
  void set_pool(const PoolCommands& pool) { pool_ = &pool; }

  /// `flags` are those of protocol::ListRequest, and `text` is the request's.
  protocol::Listing page(exports::ConnectionId id, const exports::Peer& peer, std::uint32_t flags,
                         const std::string& text);

 private:
  [[nodiscard]] protocol::ListedPool describe_pool(const exports::Peer& peer) const;

  const exports::ExportTable& volumes_;
  exports::SessionTable& sessions_;
  const PoolCommands* pool_ = nullptr;
  std::vector<protocol::NvmeListener> nvme_listeners_;
  NqnSource nqn_of_;
};

}  // namespace native
}  // namespace farblock::target
