// The RDMA devices of this process: their limits, their addresses and their asynchronous events.
#pragma once

#include <infiniband/verbs.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "farblock/result.h"
#include "os/socket/socket.h"

namespace farblock::net::rdma {

/// A copy of an asynchronous event. It stays valid after its object has been destroyed.
struct DeviceEvent {
  ibv_event_type type;
  std::uint32_t number = 0;     ///< Of the port or the queue pair.
  const void* queue = nullptr;  ///< A completion or shared receive queue, to compare with.
};

/// librdmacm opens each device once for the whole process, so all domains and workers share these,
/// and none is ever destroyed. Thread: any.
class Device {
 public:
  /// Returns at least one device. Errors: kUnsupported, with the remedy.
  static Result<std::vector<Device*>> all();

  Device(ibv_context* context, const ibv_device_attr_ex& attributes);

  [[nodiscard]] ibv_context* context() const { return context_; }
  [[nodiscard]] const ibv_device_attr& limits() const { return attributes_.orig_attr; }
  [[nodiscard]] std::string_view name() const { return ibv_get_device_name(context_->device); }
  /// Empty for a software device.
  [[nodiscard]] std::string pci_address() const;
  /// Matches its name, or its PCI address with or without the PCI domain.
  [[nodiscard]] bool has_name(std::string_view name_or_address) const;
  [[nodiscard]] bool is_iwarp() const {
    return context_->device->transport_type == IBV_TRANSPORT_IWARP;
  }
  [[nodiscard]] bool pages_on_demand() const;
  /// Whether it does compare-and-swap and fetch-and-add on little-endian words.
  [[nodiscard]] bool has_atomics() const;
  /// Whether those work in memory that it pages on demand.
  [[nodiscard]] bool has_atomics_on_demand() const;
  /// Whether they are atomic with those of the CPU and of other devices too.
  [[nodiscard]] bool has_global_atomics() const { return limits().atomic_cap == IBV_ATOMIC_GLOB; }
  /// Whether it is known to refuse remote reads and writes on a queue pair whose flags forbid them.
  [[nodiscard]] bool obeys_access_flags() const;
  [[nodiscard]] unsigned completion_vectors() const {
    return static_cast<unsigned>(std::max(context_->num_comp_vectors, 1));
  }

  [[nodiscard]] Result<ibv_port_attr> port(std::uint8_t number) const;
  [[nodiscard]] std::vector<ibv_gid_entry> gids() const;
  /// IPv4 addresses come first, and link-local ones last.
  [[nodiscard]] std::vector<os::IpAddress> addresses() const;

  /// Returns true to the first caller only.
  bool is_first_use() { return !used_.exchange(true); }

  /// `deliver` runs under a lock, on the thread of whoever calls dispatch_events().
  void subscribe(const void* subscriber, std::function<void(const DeviceEvent&)> deliver);
  void unsubscribe(const void* subscriber);
  [[nodiscard]] int event_fd() const { return context_->async_fd; }
  /// Passes the waiting events to every subscriber. Returns false once the device has gone.
  bool dispatch_events();

 private:
  ibv_context* context_;
  ibv_device_attr_ex attributes_;
  std::atomic<bool> used_{false};
  std::mutex mutex_;
  std::map<const void*, std::function<void(const DeviceEvent&)>> subscribers_;
};

/// Returns the device that has the local `address`, or null.
ibv_context* device_of(const os::IpAddress& address);

}  // namespace farblock::net::rdma
