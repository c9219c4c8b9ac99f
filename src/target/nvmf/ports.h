// A target's NVMe listeners and their transports.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "target/nvmf/transport.h"

namespace farblock::target::nvmf {

/// By TransportType. One that no listener uses is null.
using Transports = std::array<std::shared_ptr<Transport>, kTransportTypes>;

/// Thread: one at a time.
class Ports {
 public:
  /// Resolves the addresses and opens their transports. Blocks.
  Result<> open(const std::vector<std::string>& addresses, const KeyRing& keys,
                const fabric::DomainOptions& options);
  [[nodiscard]] bool empty() const { return ports_.empty(); }
  [[nodiscard]] const Transports& transports() const { return transports_; }

  /// Listens on the next of the addresses. Call it, and close(), on the loop's thread.
  Result<Port> listen_on_next(os::Loop& loop, ChooseServer choose);
  void close() { listeners_.clear(); }

 private:
  Transports transports_;
  std::vector<Port> ports_;
  std::vector<std::unique_ptr<Listener>> listeners_;
};

/// Such as "nvme+tcp://192.0.2.1:4420".
std::string to_string(const Port& port);

}  // namespace farblock::target::nvmf
