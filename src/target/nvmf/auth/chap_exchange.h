// The controller's side of DH-HMAC-CHAP, with which an NVMe host proves a key on one queue.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "farblock/key.h"
#include "protocol/nvme/reply.h"

namespace farblock::target::nvmf {

/// Keep it for as long as the queue lives, because a host may authenticate again at any time.
/// Does no I/O and reads no clock, so the caller must close a queue that never finishes.
class ChapExchange {
 public:
  /// The bit in a Connect's result that tells the host to authenticate.
  static constexpr std::uint64_t kRequired = 1U << 17;

  struct Step {
    nvme::Reply reply;  ///< The answer to the command.
    /// Set by the last command of a transaction that has succeeded. The host goes on as soon as it
    /// has `reply`. A later transaction can prove another key, but only one with the same name.
    std::optional<NamedKey> proved;
    /// The host is refused: log this, send `reply`, and then close the connection. The message
    /// names neither the host nor the subsystem.
    std::optional<Error> failure;
  };

  /// Whether `command` is an Authentication Send or Receive.
  static constexpr bool handles(const nvme::Command& command) {
    return command.is_fabrics() && (command.fabrics_type() == nvme_fabrics_type_auth_send ||
                                    command.fabrics_type() == nvme_fabrics_type_auth_receive);
  }

  /// The names are those of the queue's Connect command. The subsystem need not exist.
  ChapExchange(std::string host_nqn, std::string subsystem_nqn);
  ChapExchange(ChapExchange&&) noexcept;
  ChapExchange& operator=(ChapExchange&&) noexcept;
  ~ChapExchange();

  /// Only if handles(command). `data` is what the host has sent with it. `keys` are those that
  /// would be accepted now, and a key is proved only if it is among them.
  Step on_command(const nvme::Command& command, Bytes data, std::span<const NamedKey> keys);

 private:
  class Transaction;

  std::string host_nqn_;
  std::string subsystem_nqn_;
  std::optional<std::string> proved_name_;
  std::unique_ptr<Transaction> transaction_;  // Null between two transactions.
};

}  // namespace farblock::target::nvmf
