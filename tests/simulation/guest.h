// A guest on one host, with what its front end keeps there for a bridge and its successors.
#pragma once

#include <array>

#include "bridge/vhost/guest_history.h"
#include "initiator/session.h"
#include "simulation/model.h"

namespace farblock::simulation {

/// It has one ring, of which only the address and the used index exist.
class Guest {
 public:
  /// One that boots. All hosts are clones: they have one machine id and one socket path, and `host`
  /// tells their boots or their containers apart.
  Guest(Application& running, std::uint64_t host, std::uint64_t ring_address);
  /// The memory of `source`, on another host.
  Guest(Application& running, std::uint64_t host, const Guest& source);
  Guest(const Guest&) = delete;

  /// As BlkDevice does when the ring starts and stops.
  void start_ring();
  void stop_ring() { history.note_stop(0, position_); }
  [[nodiscard]] initiator::AttachOptions attach_options(
      initiator::AttachOptions::Access access) const;
  void note_request_ended();
  [[nodiscard]] bool has_used_ring() const { return position_ != 0; }
  [[nodiscard]] bool is_idle_since_start() const { return position_ == started_at_; }
  /// It has run on another host, and has not had the claim on this one.
  [[nodiscard]] bool is_arriving() const { return is_foreign_ || history.has_migrated(); }

  Application& application;
  const std::string name;  ///< Its bridge's.
  initiator::ResumeState resume{};
  bridge::vhost::GuestHistory history;
  bool paused = false;
  bool has_read = false;  ///< On this host.
  bool is_dead = false;
  bool has_left = false;  ///< For another host.

 private:
  const std::uint64_t ring_address_;
  bridge::vhost::GuestHistory::PersistentState kept_{};
  std::uint16_t position_ = 0;
  std::optional<std::uint16_t> started_at_;
  bool is_foreign_ = false;
};

}  // namespace farblock::simulation
