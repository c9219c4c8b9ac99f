// The back end of vhost-user: checks one front end's messages, and turns them into device calls.
#pragma once

#include "virtio/vhost_user/ring_table.h"

namespace farblock::virtio {

/// Thread: one. The owner halts the device's rings before it destroys the back end.
class BackEnd {
 public:
  /// The caller keeps ownership of `socket`.
  BackEnd(int socket, Device& device, LogCallback log, RequiredFeature required = {})
      : socket_(socket),
        device_(device),
        log_(std::move(log)),
        memory_(device, [this] { rings_.halt_all(); }),
        rings_(socket, device, memory_, features_, std::move(required)) {}
  BackEnd(BackEnd&&) = delete;

  /// Handles the next message, if all of it has arrived. Call it at least once a second. A message
  /// that fails is refused and logged if the front end asked for a reply. Any error that is
  /// returned ends the connection.
  Result<> serve();

  /// Errors: kProtocol if memory that the front end has shared is damaged.
  [[nodiscard]] Result<> check_memory() const { return memory_.check(); }
  /// Returns false if the front end cannot be told yet, because the device is suspended.
  bool announce_config_change();

 private:
  Result<> handle(vhost::Message& message);
  Result<> reply(const vhost::Message& to, Bytes payload, std::span<const int> fds = {});
  Result<> reply_number(const vhost::Message& to, std::uint64_t n) {
    return reply(to, bytes_of(n));
  }
  [[nodiscard]] std::uint64_t offered_features() const;
  [[nodiscard]] bool missed_reconnect() const;
  Result<> set_features(const vhost::Message& message);
  Result<> access_config(const vhost::Message& message);
  Result<> set_memory_table(const vhost::Message& message);
  Result<> change_region(const vhost::Message& message);
  Result<> set_dirty_log(const vhost::Message& message);
  Result<> share_in_flight(vhost::Message& message);
  Result<> set_ring_state(const vhost::Message& message);
  Result<> set_ring_addresses(const vhost::Message& message);
  Result<> set_ring_fd(vhost::Message& message);
  Result<> stop_ring(const vhost::Message& message);

  int socket_;
  Device& device_;
  LogCallback log_;
  vhost::MessageReader reader_;
  bool replied_ = false;  // The present message has had its reply.
  TimePoint last_message_;
  os::Fd back_channel_;
  NegotiatedFeatures features_;
  MemoryTable memory_;
  RingTable rings_;
};

}  // namespace farblock::virtio
