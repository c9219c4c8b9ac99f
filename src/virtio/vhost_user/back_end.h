// The back end of vhost-user: one front end's messages, checked and turned into calls on a device.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "os/clock.h"
#include "virtio/ring/device_ring.h"
#include "virtio/vhost_user/messages.h"

namespace farblock::virtio {

/// Thread: the back end's. Every call may block.
class Device {
 public:
  virtual ~Device() = default;

  /// The device's own; those of the rings are added to them.
  [[nodiscard]] virtual std::uint64_t offered_features() const = 0;
  virtual void set_features(std::uint64_t features) = 0;
  /// The vhost-user protocol's own features, as the front end has chosen them.
  virtual void set_protocol_features(std::uint64_t /*features*/) {}
  virtual std::vector<std::byte> config() = 0;
  /// The range lies within config(). On a migration, read-only fields may be among the bytes.
  virtual Result<> write_config(std::uint32_t offset_bytes, Bytes bytes, bool migration) = 0;
  /// Before the first ring starts, or after suspend(). Null when the front end has none any more.
  virtual void set_in_flight(std::shared_ptr<InFlightRegion> region) = 0;

  virtual Result<> add_memory(const GuestRegion& region, int fd, std::uint64_t fd_offset_bytes) = 0;
  /// While no ring runs.
  virtual Result<> remove_memory(std::uint32_t slot) = 0;

  /// Before each start_ring(), for that ring and every other that is set up and not yet running.
  /// `guest_address` is its descriptor table's. `ring` is valid only during the call.
  virtual void expect_ring(std::uint32_t /*index*/, const Ring& /*ring*/,
                           std::uint64_t /*guest_address*/) {}
  virtual Result<> start_ring(RingSetup setup) = 0;
  virtual Result<> relink_ring(std::uint32_t index, RingLinks links) = 0;
  /// Returns when the ring's requests have ended, with the position to go on from; at once if the
  /// guest's memory is damaged.
  virtual std::uint16_t halt_ring(std::uint32_t index) = 0;
  /// The front end has stopped or disabled the last of its rings.
  virtual void suspend() = 0;
};

/// A feature without which a guest cannot use the device. A front end that leaves it out is refused
/// when it starts a ring, unless it can track requests in flight: QEMU and cloud-hypervisor pass
/// every feature on, so there it is only one driver, such as the firmware's, that does without.
struct RequiredFeature {
  std::uint64_t feature = 0;
  std::string why;  ///< With the remedy.
};

/// Thread: one. Its owner ends the device's rings before it destroys the back end.
class BackEnd {
 public:
  /// `socket` stays the caller's.
  BackEnd(int socket, Device& device, LogCallback log, RequiredFeature required = {})
      : socket_(socket), device_(device), log_(std::move(log)), required_(std::move(required)) {}

  /// Handles the next message, if all of it has come. One that fails is refused and logged if the
  /// front end asked for an answer. Any error returned ends the connection. Call it at least once a
  /// second.
  Result<> serve();

  /// Errors: kProtocol if memory that the front end has shared is damaged.
  [[nodiscard]] Result<> check_memory() const;
  /// False if the front end cannot be told yet, because the device is suspended.
  bool announce_config_change();

 private:
  struct RingState {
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
    std::optional<Ring> running;  // Where the device is serving it.
  };
  struct SharedFile {
    vhost::Region region;
    dev_t device;
    ino_t inode;
    std::uint32_t slot;
  };

  // back_end.cpp
  Result<> handle(vhost::Message& message);
  Result<> reply(const vhost::Message& to, Bytes payload, std::span<const int> fds = {});
  Result<> reply_number(const vhost::Message& to, std::uint64_t number);
  [[nodiscard]] std::uint64_t offered_features() const;
  Result<> set_features(const vhost::Message& message);
  Result<> set_protocol_features(const vhost::Message& message);
  Result<> get_config(const vhost::Message& message);
  Result<> set_config(const vhost::Message& message);
  void reset();
  [[nodiscard]] bool missed_reconnect() const;

  // back_end_memory.cpp
  Result<> set_memory_table(const vhost::Message& message);
  Result<> add_region(const vhost::Message& message);
  Result<> remove_region(const vhost::Message& message);
  Result<> map(const vhost::Region& region, int fd);
  Result<> unmap(std::uint32_t slot);
  Result<> set_log(const vhost::Message& message);
  Result<> get_in_flight(vhost::Message& message);
  Result<> set_in_flight(vhost::Message& message);

  // back_end_rings.cpp
  Result<RingState*> ring_at(std::uint64_t index);
  Result<> set_ring_state(const vhost::Message& message);
  Result<> set_ring_addresses(const vhost::Message& message);
  Result<> set_ring_fd(vhost::Message& message);
  Result<> stop_ring(const vhost::Message& message);
  [[nodiscard]] std::optional<Ring> locate(const RingState& state) const;
  [[nodiscard]] bool is_unshared(const RingState& state) const;
  [[nodiscard]] RingLinks links_of(const RingState& state) const;
  void announce_rings();
  Result<> apply(std::uint32_t index);
  Result<> apply_all();
  Result<> start_kicked_rings();
  void halt(std::uint32_t index);
  void halt_all();
  [[nodiscard]] bool suspended() const;
  void suspend_if_stopped();

  int socket_;
  Device& device_;
  LogCallback log_;
  RequiredFeature required_;
  vhost::MessageReader reader_;
  bool replied_ = false;  // To the message in hand.
  TimePoint last_message_;
  std::uint64_t features_ = 0;
  std::uint64_t protocol_features_ = 0;
  os::Fd back_channel_;
  GuestMemory memory_;
  std::vector<SharedFile> files_;
  std::optional<TimePoint> memory_in_flux_until_;
  bool device_started_ = false;
  bool started_since_log_ = false;  // The device has run without the present dirty log.
  std::shared_ptr<const DirtyLog> dirty_log_;
  std::shared_ptr<InFlightRegion> in_flight_;
  std::vector<RingState> rings_{vhost::kMaxRings};
};

}  // namespace farblock::virtio
