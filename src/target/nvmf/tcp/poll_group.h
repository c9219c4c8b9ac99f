// What the NVMe/TCP connections of one worker share, and the poller that serves them.
#pragma once

#include "net/busy_sockets.h"
#include "net/scratch_pool.h"
#include "net/splice_pipe_pool.h"
#include "os/memory/mapping.h"
#include "target/nvmf/tcp/outbox.h"
#include "target/nvmf/transport.h"

namespace farblock::target::nvmf::tcp {

class TcpConnection;

/// Thread: its server's.
class TcpPollGroup final : public PollGroup, private os::Poller {
 public:
  static Result<std::unique_ptr<PollGroup>> create(Server& server, const KeyRing& keys);
  ~TcpPollGroup() override;

  void wake() { loop_.wake(*this); }
  /// Has the queues advanced once more before the worker sleeps.
  void advance_again() {
    advances_again_ = true;
    wake();
  }
  /// Has the next poll call the connection's visit().
  void visit_later(os::IntrusiveList<TcpConnection>::Entry& entry) {
    to_visit_.add(entry);
    wake();
  }

  const KeyRing keys;
  const os::Mapping receive_buffer;
  net::SocketSet sockets;
  net::BusySockets<TcpConnection> busy;
  net::ScratchPool scratch_pool;
  net::SplicePipePool pipes;
  Outboxes outboxes{sockets};

 private:
  TcpPollGroup(Server& server, const KeyRing& target_keys, os::Mapping buffer, os::Epoll epoll);
  bool poll() override;
  bool arm() override;

  Server& server_;
  os::Loop& loop_;
  os::IntrusiveList<TcpConnection> to_visit_;
  bool advances_again_ = false;
};

}  // namespace farblock::target::nvmf::tcp
