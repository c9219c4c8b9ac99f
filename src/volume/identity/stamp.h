// Telling whether a file or a block device was written, without reading all of it.
#pragma once

#include <sys/stat.h>

#include <array>
#include <cstdint>
#include <span>

#include "os/clock.h"
#include "os/fd.h"
#include "volume/file/file.h"

namespace farblock::volume {

/// The places that clients wrote last. Any older state of the volume differs there, however much
/// it is like the present one elsewhere.
struct LastWrites {
  static constexpr std::size_t kCount = 2;
  using Offsets = std::array<std::uint64_t, kCount>;

  Offsets offsets{};
  std::uint64_t hash = 0;  ///< Of the content there; 0 if it is not known.
};

/// What a write changes. A field that the storage does not have is zero.
struct Stamp {
  std::uint64_t size_bytes = 0;  ///< Of a file. A device may be enlarged and stay the same.
  Duration modified{};           ///< The mtime of a file, or of a loop device's backing file.
  std::uint64_t attachment = 0;  ///< Of a device; see attachment_key_of().
  std::uint64_t sectors = 0;     ///< Of a device; see sectors_changed_on().
  std::uint64_t start_hash = 0;  ///< Of some bytes near the start, if asked for.

  /// Whether something was written between `earlier` and this, by the fields that both have.
  [[nodiscard]] bool differs_from(const Stamp& earlier) const;
};

/// Takes the stamps of one file, which must outlive it. Thread: any.
class Stamper {
 public:
  explicit Stamper(const File& file);

  /// Reads none of the content.
  [[nodiscard]] Stamp take() const;
  /// Also hashes the places where partition tables and superblocks lie.
  [[nodiscard]] Stamp take_with_content() const;
  /// Reads the content at those places.
  [[nodiscard]] LastWrites sample(const LastWrites::Offsets& offsets) const;
  /// Whether the content is known to be no longer that of `earlier`.
  [[nodiscard]] bool has_lost(const LastWrites& earlier) const;
  /// Whether `now` is what `truncate` makes of `earlier`: the same start, and a hole added.
  [[nodiscard]] bool was_only_enlarged(const Stamp& earlier, const Stamp& now) const;

 private:
  /// Of `each_bytes` at each of `offsets`; 0 if they cannot be read.
  [[nodiscard]] std::uint64_t hash_at(std::span<const std::uint64_t> offsets,
                                      std::uint64_t each_bytes) const;

  const File& file_;
  const os::Fd backing_;
  const std::uint64_t attachment_;
};

/// Since 1970, as a file's times are.
Duration wall_time();
Duration to_duration(const timespec& time);

}  // namespace farblock::volume
