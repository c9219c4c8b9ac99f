// Memory for PDUs that are spliced to a host on this machine, and must not change on their way.
#pragma once

#include <array>
#include <optional>

#include "net/socket_set.h"
#include "os/intrusive_list.h"
#include "os/memory/mapping.h"
#include "protocol/nvme/tcp_pdu.h"
#include "target/nvmf/tcp/send_buffer.h"

namespace farblock::target::nvmf::tcp {

class Outbox;

/// Limits how many of a worker's outboxes have memory, and takes it back from the idle ones.
/// Thread: its worker's.
class Outboxes final : private net::SocketSet::Member {
 public:
  static constexpr std::size_t kMaxOpen = 4;

  /// Borrows the set, which watches its timer.
  explicit Outboxes(net::SocketSet& sockets) : sockets_(sockets) {}
  ~Outboxes() override { stop_timer(); }

  /// Closes those that were not used since the last call. The timer calls it every second.
  void close_idle();

 private:
  friend Outbox;

  bool start_timer();
  void stop_timer();
  void on_ready(std::uint32_t events) override;

  net::SocketSet& sockets_;
  std::optional<os::TimerFd> timer_;
  os::IntrusiveList<Outbox> open_;
  std::size_t open_count_ = 0;
};

/// The kernel reads spliced bytes only when the host receives them, and does not tell when that is.
/// But a host uses a command's id again only after that command's completion, and so after all
/// bytes before it. Until then, those bytes' room in this ring is not used again.
///
/// The ring can be unmapped sooner, because the kernel keeps the pages that it has been given.
/// Thread: its connection's.
class Outbox {
 public:
  static constexpr std::size_t kBytes = 6 * kMiB;

  /// Borrows both. `sends` is where its PDUs wait for the socket.
  Outbox(Outboxes& all, const SendBuffer& sends) : all_(all), sends_(sends) {}
  ~Outbox() { close(); }

  /// Whether about this much can be taken. Like take(), it maps the ring if it has to and may.
  bool has_room(std::size_t size_bytes);
  /// Returns room for a PDU that answers this command, or null. PDUs must be sent in this order.
  std::byte* take(Le16 command_id, std::size_t size_bytes);
  /// Call it for each command that arrives.
  void on_command(Le16 command_id) {
    if (first_ != end_) free_through(command_id);
  }

 private:
  friend Outboxes;

  static constexpr std::size_t kMaxPdus = 128;

  struct Pdu {
    std::uint64_t end_bytes;
    Le16 command_id;
  };

  bool open();
  void close();
  void free_through(Le16 command_id);

  Outboxes& all_;
  const SendBuffer& sends_;
  os::IntrusiveList<Outbox>::Entry entry_{this};
  os::Mapping ring_;
  bool used_ = false;
  // These four count on past the end of their ring.
  std::uint64_t freed_bytes_ = 0;
  std::uint64_t taken_bytes_ = 0;
  std::uint64_t first_ = 0;
  std::uint64_t end_ = 0;
  std::array<Pdu, kMaxPdus> pdus_{};
};

}  // namespace farblock::target::nvmf::tcp
