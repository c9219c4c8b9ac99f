// What the plug-in libfarblock-verbs.so offers to a server whose protocol is not the fabric's. This
// header needs nothing of rdma-core, so a program that includes it starts without that.
//
// The plug-in accepts connections, posts work requests and reports completions, a batch for each
// call. The caller decides what is sent, and counts the send queue's slots.
//
// Give kApiSymbol a new version when anything here changes.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "net/rdma/options.h"
#include "os/bytes.h"
#include "os/process/plugin.h"
#include "os/socket/socket.h"

namespace farblock::net::rdma::api {

/// One work request.
struct Work {
  enum class Kind : std::uint8_t {
    kSend,
    kSendAndInvalidate,  ///< A device that cannot invalidate `remote_key` only sends.
    kWrite,
    kRead,  ///< The device holds back those that exceed the connection's read depth.
  };

  const std::byte* local = nullptr;
  std::uint32_t size_bytes = 0;
  std::uint32_t local_key = 0;
  std::uint64_t remote_address = 0;
  std::uint32_t remote_key = 0;
  Kind kind = Kind::kSend;
  bool signalled = false;
};

/// The caller's object for a channel derives from this.
struct Owner {};

struct Event {
  enum class Kind : std::uint8_t {
    kReceived,  ///< A message of `value` bytes is at `data`, until Worker::recycle().
    kDone,      ///< The signalled work request with the number `value` has succeeded.
    kFailed,    ///< Channel::failure() says why. The owner must close the channel.
    kClosed,    ///< The last event. The device can touch no memory for this channel any more.
  };

  Owner* owner = nullptr;
  const std::byte* data = nullptr;
  std::uint32_t value = 0;
  Kind kind = Kind::kReceived;
};

/// A peer's wish to connect. Destroying it rejects it. Thread: one at a time.
class Request {
 public:
  virtual ~Request() = default;
  virtual void reject(Bytes private_data) = 0;

  os::IpAddress local;
  os::IpAddress peer;
  std::vector<std::byte> private_data;  ///< The transport may have padded it.
  unsigned read_depth = 0;              ///< How many of our reads the peer takes at once.
  /// The channel will reach no registered memory, but only its own buffer. That is so on iWARP,
  /// where a read's destination must be open to the peer.
  bool isolated = false;
};

struct AcceptOptions {
  std::uint32_t sends = 0;     ///< The wanted depth of the send queue. A power of two.
  std::uint32_t receives = 0;  ///< How many messages the peer may send ahead.
  std::uint32_t buffer_bytes = 0;
  Bytes private_data;
};

struct Accepted {
  std::uint32_t sends = 0;         ///< A power of two. It may be fewer than were wanted.
  std::size_t device = 0;          ///< An index into Registration::local_keys.
  std::uint32_t packet_bytes = 0;  ///< A read that breaks off has filled a multiple of this.
  bool reads_end_in_order = true;  ///< Whether a later completion shows that a read has ended.
  std::span<std::byte> buffer;     ///< Registered memory, for as long as the channel lives.
  std::uint32_t buffer_key = 0;
};

/// One reliable connection. The peer can read and write none of our memory through it, except an
/// isolated channel's buffer. Thread: its worker's. Destroy it only after Event::Kind::kClosed.
class Channel {
 public:
  virtual ~Channel() = default;

  /// Call one of these two first. If accept() fails, call reject().
  virtual Result<Accepted> accept(const AcceptOptions& options) = 0;
  virtual void reject(Bytes private_data) = 0;

  /// Posts one chain, whose requests are numbered from `first_number`. They must fit the send
  /// queue.
  virtual void post(std::span<const Work> chain, std::uint32_t first_number) = 0;
  /// Only kClosed follows the events that were returned already, within a second whatever the peer
  /// does. With `let_finish`, signalled work gets a moment to reach the peer first.
  virtual void close(bool let_finish) = 0;

  [[nodiscard]] virtual Error failure() const = 0;
  /// The device and the path, for the log. Only after accept().
  [[nodiscard]] virtual std::string describe() const = 0;
};

class Listener {
 public:
  virtual ~Listener() = default;
  [[nodiscard]] virtual os::IpAddress address() const = 0;
};

struct ListenOptions {
  std::string scheme;  ///< For messages.
  os::IpAddress address;
  /// The private data that rejects a request which the plug-in cannot pass on.
  std::vector<std::byte> if_unusable;
  /// If it rejects the request, it returns the reason, for the log.
  std::function<Result<>(std::unique_ptr<Request>)> on_request;
};

/// Thread: one. It must outlive its listeners and channels. After a call to a channel, poll it.
class Worker {
 public:
  struct Polled {
    std::span<const Event> events;  ///< Valid until the next poll().
    bool worked = false;
  };

  virtual ~Worker() = default;

  virtual Result<std::unique_ptr<Listener>> listen(ListenOptions options) = 0;
  /// The request may come from any worker of the same Devices.
  virtual std::unique_ptr<Channel> adopt(std::unique_ptr<Request> request, Owner& owner) = 0;

  /// If it has worked, handle the events and call recycle(), before any message is answered.
  virtual Polled poll() = 0;
  /// Gives the buffers of the received messages back to the devices.
  virtual void recycle() = 0;
  /// Returns true if new work will make fd() readable, false if there is work already.
  virtual bool arm() = 0;
  [[nodiscard]] virtual int fd() const = 0;
};

/// Pinned memory that only our own work requests can use.
class Registration {
 public:
  virtual ~Registration() = default;
  std::vector<std::uint32_t> local_keys;  ///< For each device.
};

/// Thread: any. It must outlive its workers.
class Devices {
 public:
  virtual ~Devices() = default;

  /// Its channels receive messages of up to `message_bytes`.
  virtual Result<std::unique_ptr<Worker>> create_worker(std::uint32_t message_bytes) = 0;
  /// False if every channel will be isolated, so that nothing need be registered.
  [[nodiscard]] virtual bool uses_registrations() const = 0;
  /// Blocks. Errors: kNoResources, naming the locked-memory limit if that is the cause.
  virtual Result<std::unique_ptr<Registration>> register_memory(std::span<std::byte> memory) = 0;
};

struct Entry {
  /// Opens the device that `options` names, or else those that have the addresses.
  Result<std::shared_ptr<Devices>> (*open)(std::span<const os::IpAddress> addresses,
                                           const Options& options);
};

/// The plug-in exports an `extern "C" const Entry` of this name.
inline constexpr const char* kApiSymbol = "farblock_rdma_v1";
inline constexpr os::PluginPackages kPackages{.to_build = "libibverbs-dev and librdmacm-dev",
                                              .to_run = "librdmacm1 and ibverbs-providers"};

}  // namespace farblock::net::rdma::api
