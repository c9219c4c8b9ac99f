// An open and locked file or block device, with a blocking call for each operation.
#pragma once

#include <cstdint>

#include "farblock/result.h"
#include "os/fd.h"
#include "volume/spec.h"
#include "volume/volume.h"

namespace farblock::volume {

/// Whether the filesystem's file times are known to come from this host's clock at each write.
bool is_on_local_filesystem(int fd);

/// Thread: any. The operations return 0 or an errno value.
class File {
 public:
  /// The info() of the result has no identity yet.
  static Result<File> open(const Spec& spec);
  void set_identity(std::uint64_t identity) { info_.identity = identity; }

  [[nodiscard]] int fd() const { return fd_.get(); }
  [[nodiscard]] const Info& info() const { return info_; }
  /// The length when it was opened. A file that is not whole blocks is shorter than its volume.
  [[nodiscard]] std::uint64_t length_bytes() const { return length_bytes_; }
  /// Whether it was missing or empty, and open() gave it its size.
  [[nodiscard]] bool is_new() const { return is_new_; }
  [[nodiscard]] bool is_device() const { return is_device_; }
  /// Whether it is a regular file and is_on_local_filesystem().
  [[nodiscard]] bool is_local() const { return is_local_; }
  /// Whether it is on tmpfs or ramfs, so that no read, write or sync waits for a device.
  [[nodiscard]] bool in_memory() const { return in_memory_; }
  /// On FUSE, even a call that is told not to block may wait for the filesystem's process.
  [[nodiscard]] bool always_blocks() const { return on_fuse_; }

  /// Whether its filesystem takes one write at a time, as it does for a file's page cache.
  [[nodiscard]] bool serialises_writes() const { return !is_device_ && !info_.io_outlives_process; }

  /// Whether the kernel accepts these segments without a bounce buffer.
  [[nodiscard]] bool is_aligned(const Request& request) const;

  /// Reads or writes the whole range. ENODATA means that another process has shortened the file.
  [[nodiscard]] int transfer(const Request& request) const;
  /// Never blocks. Returns true if it could read the whole range from the page cache.
  [[nodiscard]] bool read_if_cached(const Request& request) const;
  [[nodiscard]] int discard(const Request& request) const;
  [[nodiscard]] int write_zeroes(const Request& request) const;
  /// Reports each failed write-back once, even one that a write has reported already.
  [[nodiscard]] int sync() const;
  /// As block::image_format(): null for a raw disk.
  [[nodiscard]] Result<const char*> read_format() const;

  /// Makes it at least `wanted_bytes` long. Fails if it has lost any of `present_bytes`. No sync.
  Result<> lengthen(std::uint64_t present_bytes, std::uint64_t wanted_bytes) const;

 private:
  File() = default;
  Result<> examine(const Spec& spec);
  Result<> make_direct(const Spec& spec);
  Result<> open_for_syncs(const Spec& spec);

  os::Fd fd_;
  os::Fd sync_fd_;  // Not open if syncs can use `fd_`.
  Info info_;
  std::uint64_t length_bytes_ = 0;
  bool is_new_ = false;
  bool is_local_ = false;
  bool is_device_ = false;
  bool in_memory_ = false;
  bool on_fuse_ = false;
};

}  // namespace farblock::volume
