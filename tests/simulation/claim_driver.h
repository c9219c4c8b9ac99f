// Takes and releases a simulated client's claim, as the bridge and the session do.
#pragma once

#include "simulation/client_stack.h"
#include "simulation/guest.h"
#include "simulation/network.h"

namespace farblock::simulation {

enum class Role : std::uint8_t {
  kReader,
  kWriter,  ///< Claims when it attaches, as the library does.
  kBridge,  ///< Serves a guest that may pause and migrate, and has a successor if it ends.
};

/// The const functions may also be called after the client's stack has been destroyed.
class ClaimDriver {
 public:
  enum class Phase : std::uint8_t {
    kOpening,
    kClaiming,
    kWorking,
    kFlushing,
    kPausing,
    kPaused,
    kClosing
  };
  /// The tag of a bridge's own flush. No request of the model has it.
  static constexpr std::uint64_t kLastFlush = 0;

  ClaimDriver(World& world, Model& model, Process& process, Guest& guest, Role role)
      : world_(world), model_(model), process_(process), guest_(guest), role_(role) {}

  // These three are for a bridge, and take effect once its requests have ended.
  void pause();
  /// A bridge that was refused the claim asks again.
  void resume();
  /// As by SIGTERM, or when the front end exits.
  void stop();

  /// `idle`: the client has no request in flight.
  void advance(ClientStack& stack, bool idle);
  /// Call it when kLastFlush completes.
  void finish_pause(ClientStack& stack, Errc flushed);

  [[nodiscard]] Phase phase() const { return phase_; }
  [[nodiscard]] bool may_write() const { return writes_; }
  [[nodiscard]] bool stopping() const { return stopping_; }
  /// The target has confirmed that it keeps the claim during the pause.
  [[nodiscard]] bool pause_was_heard() const { return pause_was_heard_; }
  [[nodiscard]] bool admits_requests() const {
    return phase_ == Phase::kWorking && !guest_.paused && !stopping_ &&
           (writes_ || !asks_again_ || role_ != Role::kBridge);
  }

 private:
  void reattach(ClientStack& stack, initiator::AttachOptions::Access access);
  void begin_claim(ClientStack& stack);
  void follow_claim(ClientStack& stack);
  void begin_work(ClientStack& stack, bool writes);
  void begin_pause(ClientStack& stack);

  World& world_;
  Model& model_;
  Process& process_;
  Guest& guest_;
  const Role role_;
  Phase phase_ = Phase::kOpening;
  initiator::ClaimRequestId request_{};
  TimePoint asked_at_;
  bool writes_ = false;
  bool asks_again_ = false;
  bool stopping_ = false;
  bool awaits_target_ = false;  // For its answer to a pause.
  bool pause_was_heard_ = false;
};

}  // namespace farblock::simulation
