#include "target/nvmf/connection.h"

#include "os/error.h"
#include "protocol/nvme/limits.h"
#include "target/nvmf/server.h"

namespace farblock::target::nvmf {

Connection::Connection(Server& server, ConnectionInfo info)
    : server_(server), id_(server.next_id()), info_(std::move(info)) {}

void Connection::close(std::string_view cause) {
  if (std::exchange(closing_, true)) return;
  cause_ = cause;
  if (io_) return io_->close();
  abort();
}

void Connection::close_for_violation(std::string_view why) {
  if (closing_) return;
  log(server_.context.log, LogLevel::kWarning, "closed an NVMe connection of {}: {}",
      info_.peer.to_string(), why);
  close(why);
}

void Connection::on_secured(TlsPeer peer) {
  server_.tell_control(
      [id = id_, proved = std::move(peer)](Control& control) { control.on_secured(id, proved); });
}

void Connection::on_command(const nvme::Command& command, Bytes data) {
  if (closing_) return;
  if (io_ && !command.is_fabrics()) return io_->on_command(command, data);
  if (++unanswered_ > nvme::kMaxQueueEntries) {
    return close_for_violation("it has more commands in flight than a queue holds");
  }
  server_.pass_on(id_, command, {data.begin(), data.end()});
}

void Connection::complete(const nvme::Command& command, nvme::Reply reply) {
  --unanswered_;
  if (nvme::Connect::is(command) && reply.status == nvme::Status::kSuccess) {
    const nvme::Connect connect(command);
    queue_id_ = connect.queue_id;
    entries_ = connect.entries;
    tells_head_ = !connect.without_flow_control;
    head_ = tells_head_ ? 0 : kNoHead;
  }
  send_reply(command, completion_for(command.id, reply.status, reply.result),
             std::move(reply.data));
}

void Connection::on_transport_closed() {
  closing_ = true;
  if (io_) return io_->on_transport_closed();
  server_.retire(id_);
}

}  // namespace farblock::target::nvmf
