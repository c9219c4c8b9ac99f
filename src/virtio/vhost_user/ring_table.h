// The state of a front end's rings, and the rules for when the device serves each of them.
#pragma once

#include <optional>
#include <string>

#include "os/clock.h"
#include "virtio/vhost_user/memory_table.h"

namespace farblock::virtio {

/// A feature without which a guest cannot use the device. A front end that leaves it out is refused
/// when it starts a ring, unless it can track requests in flight: QEMU and cloud-hypervisor pass
/// every feature on, so there it is only one driver, such as the firmware's, that does without.
struct RequiredFeature {
  std::uint64_t feature = 0;
  std::string why;  ///< The error message, including the remedy.
};

struct NegotiatedFeatures {
  std::uint64_t device = 0;
  std::uint64_t protocol = 0;
};

/// Setters record a change; apply() then starts, updates or halts the ring on the device to match.
/// The caller checks each `index`. Thread: the back end's.
class RingTable {
 public:
  RingTable(int socket, Device& device, const MemoryTable& memory,
            const NegotiatedFeatures& features, RequiredFeature required)
      : socket_(socket),
        device_(device),
        memory_(memory),
        features_(features),
        required_(std::move(required)) {}

  /// `request` is SET_VRING_NUM, SET_VRING_BASE or SET_VRING_ENABLE.
  Result<> set_state(vhost::Request request, const vhost::RingState& given);
  void set_addresses(const vhost::RingAddresses& addresses);
  /// `request` is SET_VRING_KICK, SET_VRING_CALL or SET_VRING_ERR.
  Result<> set_fd(vhost::Request request, std::uint32_t index, std::shared_ptr<const os::Fd> fd);
  void enable_all();
  /// For a short time from now on, chains outside guest memory wait instead of failing.
  void await_memory();

  Result<> apply(std::uint32_t index);
  Result<> apply_all();
  /// Like apply_all(), after the dirty log has changed.
  Result<> apply_dirty_log();
  /// Applies what no message announces: a ring's first kick, and the end of await_memory().
  Result<> advance();

  /// Returns the position from which to resume the ring.
  std::uint16_t stop(std::uint32_t index);
  void halt_all();
  void reset();
  /// Whether every ring is stopped or disabled.
  [[nodiscard]] bool suspended() const;
  void suspend_if_stopped();
  /// Whether the ring is set up, but in memory that the front end does not really share.
  [[nodiscard]] bool is_unshared(std::uint32_t index) const;

 private:
  struct Entry {
    [[nodiscard]] bool ready() const { return given.size && given.base && given.addresses; }

    std::uint32_t size = 0;
    std::uint16_t next_available = 0;
    std::optional<vhost::RingAddresses> addresses;
    std::shared_ptr<const os::Fd> kick;  // A ring is started while it has one.
    std::shared_ptr<const os::Fd> call;
    std::shared_ptr<const os::Fd> error;
    bool enabled = false;
    // A ring must not be touched before its first kick, which a front end that resumes it may never
    // send. So it is also taken to be ready once all three have been given since it last stopped.
    struct {
      bool size = false;
      bool base = false;
      bool addresses = false;
    } given;
    std::optional<Ring> running;  // Set while the device serves the ring.
  };

  [[nodiscard]] std::optional<Ring> locate(const Entry& entry) const;
  [[nodiscard]] RingResources resources_of(const Entry& entry) const;
  void announce_rings();
  void halt(std::uint32_t index);

  int socket_;
  Device& device_;
  const MemoryTable& memory_;
  const NegotiatedFeatures& features_;
  RequiredFeature required_;
  std::optional<TimePoint> await_memory_until_;
  bool device_started_ = false;
  bool started_since_log_ = false;  // The device has run without the present dirty log.
  std::vector<Entry> entries_{vhost::kMaxRings};
};

}  // namespace farblock::virtio
