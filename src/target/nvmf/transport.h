// What a target needs of an NVMe transport: listeners, a poll group on each worker, and memory.
#pragma once

#include <functional>
#include <memory>

#include "export/exported_volume.h"
#include "farblock/fabric_memory.h"
#include "os/thread/loop.h"
#include "target/nvmf/control.h"

namespace farblock::target::nvmf {

class Server;

/// One transport's state on one worker. It polls its connections and then calls Server::advance().
/// It is created and destroyed on the worker's thread, and outlives its connections.
class PollGroup {
 public:
  virtual ~PollGroup() = default;
};

/// It is created and destroyed on its loop's thread.
class Listener {
 public:
  virtual ~Listener() = default;
  /// With the port that was chosen, if 0 was asked for.
  [[nodiscard]] virtual os::IpAddress address() const = 0;
};

/// Chooses the worker for a new connection. The listener posts a task to that server's loop, which
/// builds a Connection and passes it to Server::add().
using ChooseServer = std::function<Server&()>;

/// Thread: any. It outlives all that it creates.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual Result<std::unique_ptr<PollGroup>> create_poll_group(Server& server) = 0;
  virtual Result<std::unique_ptr<Listener>> listen(const Port& port, os::Loop& loop,
                                                   ChooseServer choose) = 0;
  /// As exports::RegisterMemory. Returns null if the transport needs no registration. The result
  /// is kept in DomainRegions::nvme.
  virtual Result<std::unique_ptr<exports::MemoryRegistration>> register_memory(
      std::span<std::byte> /*memory*/, volume::Volume* /*volume*/) {
    return nullptr;
  }
};

struct TransportSetup {
  std::vector<os::IpAddress> addresses;  ///< That it will listen on.
  KeyRing keys;                          ///< The target's, kept up to date.
  fabric::DomainOptions options;         ///< The operator's choices for RDMA devices, and the log.
};

/// May block.
Result<std::unique_ptr<Transport>> open_transport(TransportType type, const TransportSetup& setup);

}  // namespace farblock::target::nvmf
