// A client's process: the real control client, flush tracker and queues, under an application's
// requests.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "simulation/claim_driver.h"

namespace farblock::simulation {

/// It must outlive the world's last run(), as must its guest.
class Client {
 public:
  Client(Network& network, Model& model, Guest& guest, Role role, bool force);
  ~Client() { kill(); }

  /// Has it make `count` more requests, as soon as it can.
  void request(std::size_t count);
  // See ClaimDriver for these three.
  void pause() {
    if (!ended_) claim_.pause();
  }
  void resume() { claim_.resume(); }
  void stop() { claim_.stop(); }
  void kill();
  /// Fails the run if a buffer that no request is using has changed.
  void check_idle_buffers();

  [[nodiscard]] Process& process() { return process_; }
  [[nodiscard]] Guest& guest() const { return guest_; }
  [[nodiscard]] Role role() const { return role_; }
  /// Its session is over for good, and all its requests have ended.
  [[nodiscard]] bool ended() const { return ended_ && in_flight_ == 0; }
  /// Its guest's ring has stopped, and its front end has been told so.
  [[nodiscard]] bool is_paused() const {
    return claim_.phase() == Phase::kPaused && guest_.paused && !ended_;
  }
  /// The same, and the target has answered that it keeps the claim.
  [[nodiscard]] bool pause_was_heard() const { return is_paused() && claim_.pause_was_heard(); }
  [[nodiscard]] bool has_stopped() const { return ended_ && claim_.phase() == Phase::kClosing; }
  /// It has done all that it was asked to, or has yet to get the volume.
  [[nodiscard]] bool done() const;
  /// True also if it is not attached.
  [[nodiscard]] bool knows_size(std::uint64_t size_bytes) const;

 private:
  using Phase = ClaimDriver::Phase;
  struct WantedMark {
    std::uint64_t id;
    std::size_t landed;
  };
  struct Buffer {
    Io* io = nullptr;
    TimePoint since;
  };

  bool run_session();
  void check_log(std::string_view line);
  bool run_queue(initiator::native::IoQueue& queue);
  bool start_request(initiator::native::IoQueue& queue);
  std::vector<Segment> cut(std::size_t buffer, std::size_t size_bytes);
  void finish(const IoCompletion& completion);
  void check_idle(std::size_t buffer);
  void check_deadlines();
  std::span<std::byte> bytes_of(std::size_t buffer);
  void take_marks();

  World& world_;
  Network& network_;
  Model& model_;
  Guest& guest_;
  Application& application_;
  const Role role_;
  Process process_;
  std::vector<std::byte> memory_;  // Outlasts the process: the target may hold on to it.
  std::vector<Buffer> buffers_;
  std::size_t next_buffer_ = 0;
  std::unique_ptr<ClientStack> stack_;  // Null once the process is dead.

  ClaimDriver claim_{world_, model_, process_, guest_, role_};
  std::size_t wanted_ = 0;
  std::size_t in_flight_ = 0;
  std::uint64_t session_ = 0;
  TimePoint attached_at_;
  bool ended_ = false;

  std::optional<WantedMark> mark_wanted_;
  std::optional<block::WriteMark> last_mark_;
  std::size_t landed_by_last_mark_ = 0;
};

}  // namespace farblock::simulation
