// A worker's io_uring, shared fairly by the volumes that read and write through it.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "farblock/result.h"
#include "volume/io_channel.h"
#include "volume/volume.h"

struct io_uring;

namespace farblock::volume {

/// One volume's requests on one io_uring.
struct VolumeBacklog {
  std::size_t in_kernel = 0;
  RequestList waiting;
  RequestList buffered_reads;     ///< Not in `waiting` yet.
  VolumeBacklog* next = nullptr;  ///< Of those that have `buffered_reads`.
};

class UringVolume : public Volume {
 public:
  [[nodiscard]] virtual int fd() const = 0;
  /// Called on the channel's thread once the kernel no longer uses `request`. `whole` is false if
  /// the transfer was short, failed or could not start.
  virtual void on_transferred(Request& request, bool whole) = 0;

  PerChannel<VolumeBacklog> backlogs;
};

/// Thread: its channel's.
class Uring {
 public:
  /// Errors: the kernel's reason, where io_uring is forbidden or too old.
  static Result<std::unique_ptr<Uring>> create();
  ~Uring();

  /// Reads or writes, with at most IOV_MAX segments. The request's volume is a UringVolume.
  void transfer(Request& request);
  /// The same for a read through the page cache, which waits for release_buffered_reads().
  void read_buffered(Request& request);
  /// Lets the next few such reads of each volume go. The kernel copies cached pages inside
  /// submit(), so a client that got all its answers at once would leave the worker idle until it
  /// sent more.
  void release_buffered_reads();
  void submit();
  /// Calls on_transferred() for every completed transfer.
  void reap();

  /// As IoChannel::keep_open() and let_close().
  std::optional<unsigned> keep_open(int fd);
  void let_close(unsigned index);

  /// Whether release_buffered_reads(), submit() or reap() has something to do.
  [[nodiscard]] bool has_work() const;
  /// Readable while there is a completion to reap.
  [[nodiscard]] int fd() const;

 private:
  explicit Uring(std::unique_ptr<io_uring> ring);
  void advance(VolumeBacklog& backlog);
  bool prepare(Request& request);

  os::IntrusiveFifo<VolumeBacklog> with_buffered_reads_;
  std::unique_ptr<io_uring> ring_;
  std::vector<unsigned> free_indexes_;  // Of the ring's table of registered files.
};

}  // namespace farblock::volume
