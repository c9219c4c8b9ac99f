// A client's process: the real attachment, flush_tracker and queues, under an application's
// requests.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "initiator/native/control_client.h"
#include "initiator/native/io_queue.h"
#include "simulation/guest.h"
#include "simulation/network.h"

namespace farblock::simulation {

enum class Role : std::uint8_t {
  kReader,
  kWriter,  ///< Claims when it attaches, as the library does.
  kBridge,  ///< Serves a guest that may pause and migrate, and has a successor if it ends.
};

/// It must outlive the world's last run(), as must its guest.
class Client {
 public:
  Client(Network& network, Model& model, Guest& guest, Role role, bool force);
  ~Client() { kill(); }

  /// Has it make `count` more requests, as soon as it can.
  void request(std::size_t count);
  // These three are for a bridge, and take effect once its requests have ended.
  void pause();
  /// One that was refused the claim asks again.
  void resume();
  /// As by SIGTERM, or when its front end exits.
  void stop();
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
    return phase_ == Phase::kPaused && guest_.paused && !ended_;
  }
  /// The same, and the target has answered that it keeps the claim.
  [[nodiscard]] bool pause_was_heard() const { return is_paused() && pause_was_heard_; }
  [[nodiscard]] bool has_stopped() const { return ended_ && phase_ == Phase::kClosing; }
  /// It has done all that it was asked to, or has yet to get the volume.
  [[nodiscard]] bool done() const;
  /// True also if it is not attached.
  [[nodiscard]] bool knows_size(std::uint64_t size_bytes) const;

 private:
  struct Stack;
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
  struct WantedMark {
    std::uint64_t ticket;
    std::size_t landed;
  };
  struct Buffer {
    Io* io = nullptr;
    TimePoint since;
  };

  bool run_session();
  void check_log(std::string_view line);
  bool run_queue(initiator::RemoteQueue& queue);
  bool start_request(initiator::RemoteQueue& queue);
  Io choose_request();
  std::vector<Segment> cut(std::size_t buffer, std::size_t size_bytes);
  void finish(const IoCompletion& completion);
  void check_idle(std::size_t buffer);
  void check_deadlines();
  std::span<std::byte> bytes_of(std::size_t buffer);

  // In client_claim.cpp.
  void steer_claim();
  void reattach(initiator::AttachOptions::Access access);
  void begin_claim();
  void follow_claim();
  void begin_work(bool writes);
  void begin_pause();
  void finish_pause(Errc flushed);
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
  std::unique_ptr<Stack> stack_;  // Null once the process is dead.

  Phase phase_ = Phase::kOpening;
  std::uint64_t intents_ = 0;
  std::size_t wanted_ = 0;
  std::size_t in_flight_ = 0;
  bool writes_ = false;
  bool asks_again_ = false;
  bool stopping_ = false;
  bool awaits_target_ = false;  // For its word on a pause.
  bool pause_was_heard_ = false;
  TimePoint asked_at_;
  std::uint64_t session_ = 0;
  TimePoint attached_at_;
  bool ended_ = false;

  std::optional<WantedMark> mark_wanted_;
  std::optional<block::WriteMark> last_mark_;
  std::size_t landed_by_last_mark_ = 0;
};

}  // namespace farblock::simulation
