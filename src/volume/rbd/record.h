// The record of an RBD image's claim, which is kept in the image's metadata.
#pragma once

#include <cstdint>
#include <string>

#include "farblock/result.h"
#include "volume/rbd/image.h"

namespace farblock::volume {

/// Kept as "VERSION GENERATION held|free CLIENT INSTANCE HOLDER", which may be followed by
/// "IMAGE NOTE CONTENT SIZE FINGERPRINT". A later release may append more words.
struct RbdRecord {
  /// How to tell whether the image still holds what the holder left in it.
  enum class Content : std::uint8_t {
    kUnknown,
    kLocked,    ///< Yes, while `client` has the lock, which it has not given up.
    kUnlocked,  ///< Yes, if its first `size_bytes` still have `fingerprint`.
    kShrunk,    ///< No.
  };

  std::uint64_t generation = 0;
  bool claimed = false;
  std::string client;  ///< The address of the RADOS client that took the lock for it.
  std::uint64_t instance = 0;
  std::string holder;
  std::string note;
  Content content = Content::kUnknown;
  std::uint64_t size_bytes = 0;
  std::uint64_t fingerprint = 0;

  bool operator==(const RbdRecord&) const = default;
};

/// Returns a blank record if there is none, or if it is another image's: Ceph copies metadata to
/// clones and copies. Errors: kInvalidArgument if it is damaged; kUnsupported if it is newer.
Result<RbdRecord> read_rbd_record(RbdImage& image);
/// Needs the image's lock.
Result<> write_rbd_record(RbdImage& image, const RbdRecord& record);

}  // namespace farblock::volume
