// An open and locked file or block device, and the blocking way to do each operation on it.
#pragma once

#include <cstdint>

#include "farblock/result.h"
#include "os/fd.h"
#include "volume/spec.h"
#include "volume/volume.h"

namespace farblock::volume {

/// Whether the filesystem is one whose file times are known to come from this host's clock, at the
/// moment of each write.
bool is_on_local_filesystem(int fd);

/// Thread: any. The operations give 0 or an errno value.
class File {
 public:
  /// The info() that it gives has no identity yet.
  static Result<File> open(const Spec& spec, const LogCallback& log);
  void set_identity(std::uint64_t identity) { info_.identity = identity; }

  [[nodiscard]] int fd() const { return fd_.get(); }
  [[nodiscard]] const Info& info() const { return info_; }
  /// When it was opened. A file that is not whole blocks is shorter than its volume.
  [[nodiscard]] std::uint64_t length_bytes() const { return length_bytes_; }
  /// It was missing or empty, and has just been given its size.
  [[nodiscard]] bool is_new() const { return is_new_; }
  [[nodiscard]] bool is_device() const { return is_device_; }
  /// It is no device, and is_on_local_filesystem().
  [[nodiscard]] bool is_local() const { return is_local_; }
  /// It lives in RAM, so a read, a write or a sync waits for no device.
  [[nodiscard]] bool in_memory() const { return in_memory_; }
  /// On FUSE, even a call that is told not to block may wait for the filesystem's process.
  [[nodiscard]] bool always_blocks() const { return on_fuse_; }

  /// Its filesystem takes one write at a time: it is a file, and written through the page cache.
  [[nodiscard]] bool writes_in_turn() const { return !is_device_ && !info_.io_outlives_process; }

  /// Whether the kernel takes these segments as they are.
  [[nodiscard]] bool is_aligned(const Request& request) const;

  /// Reads or writes all of it. ENODATA: someone has shortened the file.
  [[nodiscard]] int transfer(const Request& request) const;
  /// Never blocks: reads all of it if it is in the page cache.
  [[nodiscard]] bool read_if_cached(const Request& request) const;
  [[nodiscard]] int discard(const Request& request) const;
  [[nodiscard]] int write_zeroes(const Request& request) const;
  /// Reports each failed write-back once, even one that a write has reported already.
  [[nodiscard]] int sync() const;
  /// As block::image_format(): null for a raw disk.
  [[nodiscard]] Result<const char*> read_format() const;

  /// Sees to it that it holds `wanted_bytes`, of which it had `present_bytes`. Does not sync.
  Result<> lengthen(std::uint64_t present_bytes, std::uint64_t wanted_bytes) const;

 private:
  File() = default;
  Result<> examine(const Spec& spec, const LogCallback& log);
  Result<> make_direct(const Spec& spec);

  Result<> open_for_syncs(const Spec& spec);

  os::Fd fd_;
  os::Fd sync_fd_;  // Not open where `fd_` does for syncs.
  Info info_;
  std::uint64_t length_bytes_ = 0;
  bool is_new_ = false;
  bool is_local_ = false;
  bool is_device_ = false;
  bool in_memory_ = false;
  bool on_fuse_ = false;
};

}  // namespace farblock::volume
