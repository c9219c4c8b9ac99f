// One connection on the control thread: its Connect command and its authentication.
#pragma once

#include <optional>

#include "target/nvmf/auth/chap_exchange.h"
#include "target/nvmf/control/context.h"

namespace farblock::target::nvmf {

/// Tells the host to try again later. Linux gives a controller up for good if a reconnect gets a
/// status with the bit "do not retry", so that is only for what waiting cannot cure.
inline nvme::Reply busy_reply() {
  return {nvme::transient_error(NVME_SC_CONNECT_CTRL_BUSY, NVME_SCT_CMD_SPECIFIC), 0, {}};
}

/// Finds out who the host is, and holds its last command back until accept() or refuse(). That is
/// the Connect, or the last command of the authentication that the Connect's answer has asked for.
/// So a host that has to prove a key learns nothing of volumes or controllers before it has.
class HostQueue {
 public:
  /// What the caller of on_command() has to do.
  enum class Next : std::uint8_t {
    kNothing,
    kDecide,   ///< The host is known. Call refuse(), or wait() and later refuse() or accept().
    kExecute,  ///< Give the command to the controller.
  };

  HostQueue(ControlContext& context, ConnectionId id, const ConnectionInfo& link)
      : context_(context), id_(id), host_{link} {}

  [[nodiscard]] ConnectionId id() const { return id_; }
  [[nodiscard]] const Host& host() const { return host_; }
  // These three are known after kDecide.
  [[nodiscard]] const nvme::Connect& connect() const { return connect_; }
  [[nodiscard]] bool is_admin() const { return connect_.queue_id == 0; }
  [[nodiscard]] std::uint16_t controller_id() const { return host_.names.controller_id; }

  void on_secured(const TlsPeer& peer) { tls_ = peer; }
  Next on_command(const nvme::Command& command, Bytes data);
  void on_closed();

  /// The connection's time no longer runs.
  void wait() { context_.pending.remove(id_); }
  [[nodiscard]] bool is_waiting() const { return stage_ == Stage::kWaiting; }
  /// Accepts an admin queue.
  void accept();
  /// Accepts an I/O queue, and reports its end to the session table.
  void accept(IoGrant grant);
  /// The connection stays for a while, so that the host gets the status.
  void refuse(const nvme::Reply& reply, const Error& why);
  /// The same as close(), and logs why unless the queue has been refused already.
  void drop(const Error& why);
  void close();

 private:
  enum class Stage : std::uint8_t { kNew, kProving, kWaiting, kOpen, kRefused, kClosed };

  Next on_connect(const nvme::Command& command, Bytes data);
  [[nodiscard]] Result<> take_tls_key();
  Next on_authentication(const nvme::Command& command, Bytes data);
  void answer(const nvme::Command& command, nvme::Status status);
  void report(const Error& why);

  ControlContext& context_;
  const ConnectionId id_;
  Host host_;
  Stage stage_ = Stage::kNew;
  nvme::Connect connect_{nvme::Command{}};
  std::optional<TlsPeer> tls_;
  std::optional<ChapExchange> exchange_;
  bool has_begun_proof_ = false;
  bool owns_controller_id_ = false;
  nvme::Command held_command_;
  nvme::Reply held_reply_;     // After refuse(), the refusal.
  std::uint64_t session_ = 0;  // Of an accepted I/O queue.
};

}  // namespace farblock::target::nvmf
