// A session's control connection: attaches, notices a loss, backs off and attaches again.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "farblock/fabric.h"
#include "initiator/address.h"
#include "initiator/board.h"
#include "initiator/ledger.h"
#include "initiator/session.h"

namespace farblock::initiator {

/// What does not change in a session's life.
struct Plan {
  std::vector<DiskAddress> addresses;
  DiskOptions disk;  ///< With a name.
  SessionOptions session;
  std::uint64_t instance = 0;
};

/// It reads no clock and makes no system call: time comes in through advance(), and all I/O is the
/// fabric worker's. Thread: that worker's. The worker must be destroyed first.
class Attachment final : private fabric::Handler {
 public:
  Attachment(const Plan& plan, fabric::Worker& worker, Board& board, Ledger& ledger);

  /// Call it after each poll of the worker, and no later than the time that it returns.
  TimePoint advance(TimePoint now);

  /// Leaves the present session and attaches anew. The board settles `intent` when that is done.
  void reattach(Intent intent, bool write);
  /// Leaves the present session for good.
  void close();
  [[nodiscard]] bool closed() const { return phase_ == Phase::kClosed; }

 private:
  enum class Phase : std::uint8_t { kPausing, kConnecting, kAsking, kAttached, kClosed };

  void on_connected(fabric::Endpoint& endpoint) override;
  void on_completion(fabric::Endpoint& endpoint, const fabric::Completion& completion) override;
  void on_message(fabric::Endpoint& endpoint, fabric::Message& message) override;
  void on_error(fabric::Endpoint& endpoint, const Error& error) override;
  void on_closed(fabric::Endpoint& endpoint) override;

  void enter(Phase phase, Duration limit);
  void connect();
  void ask(protocol::Control request);
  void query();
  void attach();
  void leave();
  void on_reply(const protocol::Control& reply);
  void on_facts(const protocol::Control& reply);
  void on_attached(const protocol::Control& reply);
  void on_refused(const Error& error);
  void on_deadline();
  void give_up_attempt(const Error& error);
  void end(Error error);
  void disconnect();
  void report_presence(const Error* cause);
  [[nodiscard]] const DiskAddress& address() const { return plan_.addresses[path_]; }

  const Plan& plan_;
  fabric::Worker& worker_;
  Board& board_;
  Ledger& ledger_;

  Phase phase_ = Phase::kPausing;
  std::optional<Duration> limit_ = Duration::zero();  // Of this phase, until advance() dates it.
  TimePoint deadline_;
  TimePoint next_tick_;
  fabric::Endpoint* endpoint_ = nullptr;
  protocol::Step asked_{};
  std::uint32_t sequence_ = 0;
  std::map<std::uint64_t, std::vector<std::byte>> sending_;  // Payloads, by sequence.
  protocol::VolumeFacts facts_{};

  std::size_t path_ = 0;
  std::size_t failures_ = 0;       // Attempts in a row.
  std::size_t wrong_volumes_ = 0;  // Attempts in a row that found another volume.
  Duration pause_{};
  std::optional<bool> present_;
  std::optional<Intent> intent_;
  bool write_;
  bool force_;
  bool has_attached_ = false;
  bool closing_ = false;
};

}  // namespace farblock::initiator
