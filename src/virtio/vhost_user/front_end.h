// The front end of vhost-user: the control path of a driver whose device is another process.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "os/process/fork.h"
#include "os/working_folder.h"
#include "virtio/ring/ring.h"
#include "virtio/vhost_user/messages.h"

namespace farblock::virtio {

/// Remembers what it has set up, so that it can repeat that for a restarted back end.
/// Thread: one at a time. Every call may block. A call that times out hangs up, so that a late
/// reply is never mistaken for the reply to a later request.
class FrontEnd {
 public:
  struct Options {
    std::string socket;
    std::uint64_t wanted_features = 0;
    Duration timeout{};
    std::uint32_t max_rings = 0;
    std::uint32_t max_ring_size = 0;
  };

  /// All but `memory_fd` must stay valid until stop_ring().
  struct RingConfig {
    Ring ring;
    std::span<std::byte> memory;  ///< Holds the ring, and is a mapping of all of `memory_fd`.
    int memory_fd;
    int kick;
    int call;
  };

  struct StartedRing {
    std::uint32_t index;
    std::uint64_t memory_address;
  };

  static Result<std::unique_ptr<FrontEnd>> connect(Options options);

  /// The features that were both wanted and offered.
  [[nodiscard]] std::uint64_t features() const { return features_; }
  [[nodiscard]] std::uint32_t ring_count() const { return ring_count_; }
  Result<> read_config(std::span<std::byte> out);

  /// Returns the address by which descriptors name the memory. It keeps a duplicate of `fd`.
  Result<std::uint64_t> share(int fd, std::uint64_t fd_offset_bytes, std::uint64_t size_bytes);
  /// Forgets the memory even if it fails.
  Result<> unshare(std::uint64_t address);

  /// Shares the ring's memory too. Errors: kNoResources if the device has no more rings.
  Result<StartedRing> start_ring(const RingConfig& config);
  /// If it fails, the ring stays as it was.
  Result<> stop_ring(std::uint32_t index, Duration timeout);
  /// Replaces stop_ring() for a ring that the present back end does not know.
  void forget_ring(std::uint32_t index) { rings_.erase(index); }

  /// False after hang_up(), until reconnect().
  [[nodiscard]] bool usable() const { return usable_; }
  /// Asks the back end to end the connection.
  void hang_up();
  /// Poll it to see that the back end has closed its end. It is valid until reconnect().
  [[nodiscard]] int socket() const { return socket_.get(); }
  /// Whether a restarted back end can tell which requests were in flight.
  [[nodiscard]] bool tracks_requests() const { return static_cast<bool>(in_flight_fd_); }
  /// Restores features and memory. The caller then resumes each ring.
  Result<> reconnect();
  Result<> resume_ring(std::uint32_t index);

  /// The back channel: readable when the back end has sent a message; -1 if it can send none.
  [[nodiscard]] int notices() const { return back_channel_.get(); }
  /// Reads the back channel. Returns whether the device's configuration has changed.
  bool take_notices();

 private:
  struct SharedRegion {
    vhost::Region region;
    os::Fd fd;
  };

  explicit FrontEnd(Options options) : options_(std::move(options)) {}

  Result<> handshake();
  Result<> negotiate_protocol();
  Result<> open_back_channel();
  Result<> track_in_flight();
  Result<> send_region(const SharedRegion& shared);
  Result<> send_table();
  Result<> send_ring(std::uint32_t index, const RingConfig& config);
  [[nodiscard]] bool has(std::uint64_t protocol_feature) const {
    return (protocol_features_ & protocol_feature) != 0;
  }

  Result<vhost::Message> exchange(vhost::Request request, std::uint32_t flags, Bytes payload,
                                  std::span<const int> fds, Duration timeout);
  Result<vhost::Message> await_reply(vhost::Request request, Duration timeout);
  Result<std::uint64_t> query_number(vhost::Request request);
  Result<> send_request(vhost::Request request, Bytes payload = {}, std::span<const int> fds = {});

  Options options_;
  os::WorkingFolder folder_;
  os::Fd socket_;
  std::optional<os::ForkHook> fork_hook_;  // A server has one client, and must see its end.
  bool usable_ = false;
  vhost::MessageReader reader_;
  os::Fd back_channel_;
  vhost::MessageReader notice_reader_;
  std::uint64_t features_ = 0;
  std::uint64_t protocol_features_ = 0;
  std::uint32_t ring_count_ = 1;
  std::uint64_t memory_slots_ = vhost::kMaxTableRegions;
  vhost::InFlightArea in_flight_{};
  os::Fd in_flight_fd_;
  std::uint64_t next_address_ = 0;
  std::map<std::uint64_t, SharedRegion> memory_;
  std::map<std::uint32_t, RingConfig> rings_;
  // The address of each ring's memory, which stays shared until the index is reused: QEMU's back
  // ends look a stopped ring up again whenever memory is added, and hang up if it is gone.
  std::map<std::uint32_t, std::uint64_t> ring_memory_;
};

}  // namespace farblock::virtio
