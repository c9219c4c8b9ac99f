// Detects whether a file or a block device was written, without reading all of it.
#pragma once

#include <sys/stat.h>

#include <array>
#include <cstdint>
#include <span>

#include "os/clock.h"
#include "os/fd.h"
#include "volume/file/file.h"

namespace farblock::volume {

/// The offsets that clients wrote last. An older copy of the volume differs there, even if it is
/// the same elsewhere.
struct LastWrites {
  static constexpr std::size_t kCount = 2;
  using Offsets = std::array<std::uint64_t, kCount>;

  Offsets offsets{};
  std::uint64_t hash = 0;  ///< Of the content there; 0 if it is not known.
};

/// The properties that a write changes. A field that the storage does not have is zero.
struct ChangeStamp {
  std::uint64_t size_bytes = 0;       ///< Of a file. A device may be enlarged and stay the same.
  Duration modified{};                ///< The mtime of a file, or of a loop device's backing file.
  std::uint64_t device_instance = 0;  ///< Of a device; see device_instance_of().
  std::uint64_t sectors = 0;          ///< Of a device; see sectors_changed_on().
  std::uint64_t start_hash = 0;       ///< Of some bytes near the start, if asked for.

  /// Whether something was written between `earlier` and this, by the fields that both have.
  [[nodiscard]] bool differs_from(const ChangeStamp& earlier) const;
};

/// Takes the stamps of one file, which must outlive it. Thread: any.
class ChangeDetector {
 public:
  explicit ChangeDetector(const File& file);

  /// Reads none of the content.
  [[nodiscard]] ChangeStamp take() const;
  /// Also hashes the ranges that hold partition tables and superblocks.
  [[nodiscard]] ChangeStamp take_with_content() const;
  /// Hashes the content at `offsets`. It does not allocate.
  [[nodiscard]] LastWrites sample(const LastWrites::Offsets& offsets) const;
  /// Whether the content is known to differ from the sample `earlier`.
  [[nodiscard]] bool content_differs(const LastWrites& earlier) const;
  /// Whether `now` is what `truncate` makes of `earlier`: the same start, and a hole added.
  [[nodiscard]] bool was_only_enlarged(const ChangeStamp& earlier, const ChangeStamp& now) const;

 private:
  /// Fills the zeroed `content` in equal parts from `offsets`, and hashes it. Returns 0 on failure.
  [[nodiscard]] std::uint64_t hash_at(std::span<const std::uint64_t> offsets,
                                      std::span<char> content) const;

  const File& file_;
  const os::Fd backing_;
  const std::uint64_t device_instance_;
};

/// The time since 1970, comparable with a file's times.
Duration wall_time();
Duration to_duration(const timespec& time);

}  // namespace farblock::volume
