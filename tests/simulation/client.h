// A client's process: the real attachment, ledger and queues, under an application's requests.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "initiator/attachment.h"
#include "initiator/remote_queue.h"
#include "simulation/model.h"
#include "simulation/network.h"

namespace farblock::simulation {

enum class Role : std::uint8_t {
  kReader,
  kWriter,  ///< Claims when it attaches, as the library does.
  kBridge,  ///< Claims and releases while attached, and has a successor if it is killed.
};

/// What a bridge's successor inherits.
struct Guest {
  Application application;
  initiator::ResumeState resume{};
};

/// It must outlive the world's last run(), as must its guest.
class Client {
 public:
  Client(Network& network, Model& model, Guest& guest, Role role, bool force);
  ~Client() { kill(); }

  /// Has it make `count` more requests, as soon as it can.
  void request(std::size_t count);
  /// Has a bridge release the claim, or ask for it, once its requests have ended.
  void switch_claim() { wants_switch_ = role_ == Role::kBridge; }
  void kill();
  /// Fails the run if a buffer that no request is using has changed.
  void check_idle_buffers();

  [[nodiscard]] Process& process() { return process_; }
  [[nodiscard]] Guest& guest() const { return guest_; }
  [[nodiscard]] Role role() const { return role_; }
  /// Its session is over for good, and all its requests have ended.
  [[nodiscard]] bool ended() const { return ended_ && in_flight_ == 0; }
  /// It has done all that it was asked to, or has yet to get the volume.
  [[nodiscard]] bool done() const;
  /// True also if it is not attached.
  [[nodiscard]] bool knows_size(std::uint64_t size_bytes) const;

 private:
  struct Stack;
  enum class Phase : std::uint8_t { kOpening, kClaiming, kWorking };
  struct Buffer {
    Io* io = nullptr;
    TimePoint since;
  };

  bool run_session();
  void steer_claim();
  bool run_queue(initiator::RemoteQueue& queue);
  bool start_request(initiator::RemoteQueue& queue);
  Io choose_request();
  std::vector<Segment> cut(std::size_t buffer, std::size_t size_bytes);
  void finish(const IoCompletion& completion);
  void check_idle(std::size_t buffer);
  void check_deadlines();
  std::span<std::byte> bytes_of(std::size_t buffer);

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
  bool wants_switch_ = false;
  bool ended_ = false;
};

}  // namespace farblock::simulation
