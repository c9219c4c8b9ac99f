// The host's side of an NVMe/TCP admin queue: one command at a time, with no digests and no TLS.
#pragma once

#include <span>
#include <vector>

#include "os/clock.h"
#include "os/socket/socket.h"
#include "protocol/nvme/command.h"

namespace farblock::tools {

/// Thread: one. Every call blocks, for at most the timeout.
class NvmeAdminQueue {
 public:
  /// Connects, and exchanges ICReq and ICResp. Errors: kProtocol if the peer is something else.
  static Result<NvmeAdminQueue> open(const os::IpAddress& target, Duration timeout);

  /// Sends `data` in the capsule, or fills `room` with the controller's data. A command that the
  /// controller has failed is no error here: its completion has the status.
  Result<nvme::Completion> execute(nvme::Command command, Bytes data = {},
                                   std::span<std::byte> room = {});

 private:
  NvmeAdminQueue(os::Fd socket, Duration timeout) : socket_(std::move(socket)), timeout_(timeout) {}

  Result<> connect(const os::IpAddress& target);
  Result<> initialize();
  Result<> send_capsule(const nvme::Command& command, Bytes data);
  Result<std::vector<std::byte>> receive_pdu(std::size_t max_bytes);
  Result<> wait_for(short events);
  Result<> send_all(Bytes bytes);
  Result<> receive_all(std::span<std::byte> room);

  os::Fd socket_;
  Duration timeout_;
  TimePoint deadline_;               // Of the present call.
  std::size_t alignment_bytes_ = 4;  // Of the data that the controller receives.
  std::uint16_t last_id_ = 0;
};

}  // namespace farblock::tools
