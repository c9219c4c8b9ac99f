// A local channel: the way by which a client on this machine reaches a disk.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "bridge/disk_attachment.h"
#include "bridge/worker.h"

namespace farblock::bridge {

/// Thread: the disk's. Its I/O runs on the workers.
class Client {
 public:
  virtual ~Client() = default;

  /// For the log, such as "process 4711".
  [[nodiscard]] virtual std::string name() const = 0;
  /// It has hung up, though advance() may not have come to that yet.
  [[nodiscard]] virtual bool gone() const = 0;
  /// How many regions of memory it may share at once.
  [[nodiscard]] virtual std::size_t memory_slots() const = 0;

  /// Its queues go to `workers` in turn. All below need this to have succeeded.
  virtual Result<> attach(std::unique_ptr<Backing> backing, std::vector<Worker*> workers) = 0;
  /// Readable when advance() has something to do.
  [[nodiscard]] virtual int fd() const = 0;
  /// The longest wait before the next advance().
  [[nodiscard]] virtual Duration look_again_after() const = 0;
  /// Takes a control step. Any error ends the client.
  virtual Result<> advance() = 0;
  /// Lets its requests end, flushes, and logs what each worker did. Errors: the flush's.
  virtual Result<> detach() = 0;
};

/// Thread: the disk's.
class Channel {
 public:
  virtual ~Channel() = default;
  /// Readable while a client waits.
  [[nodiscard]] virtual int fd() const = 0;
  /// Null if none does. Destroying the client turns it away.
  virtual Result<std::unique_ptr<Client>> accept() = 0;
};

/// A vhost-user-blk server.
Result<std::unique_ptr<Channel>> open_vhost_channel(const std::string& socket,
                                                    const os::SocketAccess& access);

}  // namespace farblock::bridge
