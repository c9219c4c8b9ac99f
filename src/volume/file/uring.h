// A worker's io_uring, shared fairly by the volumes that read and write through it.
#pragma once

#include <cstddef>
#include <memory>

#include "farblock/result.h"
#include "volume/io_channel.h"
#include "volume/volume.h"

struct io_uring;

namespace farblock::volume {

/// One volume's requests on one io_uring.
struct VolumeBacklog {
  std::size_t in_kernel = 0;
  RequestList waiting;
};

/// A volume whose bytes are those of a descriptor.
class RingVolume : public Volume {
 public:
  [[nodiscard]] virtual int fd() const = 0;
  /// On the queue's thread, once the kernel has let go of `request`. `whole` is false if it was
  /// cut short, failed or could not start.
  virtual void on_transferred(Request& request, bool whole) = 0;

  PerChannel<VolumeBacklog> backlogs;
};

/// Thread: its queue's.
class Ring {
 public:
  /// Errors: the kernel's reason, where io_uring is forbidden or too old.
  static Result<std::unique_ptr<Ring>> create();
  ~Ring();

  /// Reads or writes, with at most IOV_MAX segments. The request's volume is a RingVolume.
  void transfer(Request& request);
  void submit();
  /// Calls on_transferred() for all that has ended.
  void reap();

  /// Whether submit() or reap() has something to do.
  [[nodiscard]] bool has_work() const;
  /// Readable while reap() has.
  [[nodiscard]] int fd() const;

 private:
  explicit Ring(std::unique_ptr<io_uring> ring);
  void advance(VolumeBacklog& backlog);
  bool prepare(Request& request);

  std::unique_ptr<io_uring> ring_;
};

}  // namespace farblock::volume
