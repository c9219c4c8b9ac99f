// One I/O controller as a client of the session table.
#pragma once

#include <optional>
#include <string>

#include "target/nvmf/control/context.h"
#include "target/nvmf/control/swap_guard.h"

namespace farblock::target::nvmf {

/// The table's answers only change this object's state and make its association due, because
/// nothing may call the table from within them.
class VolumeSession final : private exports::FrontEnd {
 public:
  enum class State : std::uint8_t {
    kNone,
    kAttaching,
    kAttached,
    kTakingOver,
    kLeaving,
    kLeft,     ///< Call end().
    kFailed,   ///< An attach or a takeover was refused. Call end().
    kEvicted,  ///< The table has ended it, and has logged why.
  };

  VolumeSession(ControlContext& context, ConnectionId admin_queue)
      : context_(context), id_(admin_queue) {}

  /// Only in kNone.
  void attach(const Host& host, const std::string& volume);
  // These two only in kAttached.
  void take_over();
  void leave();
  /// Goes to kNone from any state. Unless it has left, its claim counts as lost.
  void end(const std::string& why);

  [[nodiscard]] State state() const { return state_; }
  /// Whether queues can be opened.
  [[nodiscard]] bool is_open() const {
    return state_ == State::kAttached || state_ == State::kTakingOver;
  }
  /// In kFailed.
  [[nodiscard]] const Error& failure() const { return failure_; }

  // These keep their last values after the session has ended.
  [[nodiscard]] WriteAccess access() const { return access_; }
  [[nodiscard]] std::uint64_t size_bytes() const { return size_bytes_; }
  /// Whether the volume listed its host then, so that the table checks no right of its key.
  [[nodiscard]] bool was_listed() const { return was_listed_; }

  /// Errors: kDisconnected if the session has ended or the target is stopping.
  Result<IoGrant> open_queue(std::uint32_t entries);

  // SwapGuard describes these three.
  [[nodiscard]] bool hides_namespace() const { return guard_ && guard_->hides_namespace(); }
  void on_namespace_identified();
  void on_answered(const nvme::Command& command);

 private:
  void on_reply(ConnectionId id, const Result<exports::ControlReply>& reply) override;
  void on_mark(ConnectionId /*id*/, const Result<block::WriteMark>& /*mark*/) override {}
  void on_grown(ConnectionId id, const exports::VolumeView& volume) override;
  void on_evicted(ConnectionId id) override;

  void drop_guard();
  void fail_with(const Error& error);

  ControlContext& context_;
  const ConnectionId id_;
  State state_ = State::kNone;
  Error failure_;
  std::uint64_t session_ = 0;
  WriteAccess access_ = WriteAccess::kProtected;
  std::uint64_t size_bytes_ = 0;
  bool was_listed_ = false;
  std::shared_ptr<SwapGuard> guard_;  // While the host may take the volume for another.
  std::string swap_warning_;          // For when the guard hides the namespace.
};

}  // namespace farblock::target::nvmf
