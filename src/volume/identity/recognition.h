// Deciding which volume a file or a block device is, from what the state folder remembers of it.
#pragma once

#include <filesystem>
#include <optional>

#include "volume/file/file.h"
#include "volume/identity/storage_record.h"
#include "volume/spec.h"

namespace farblock::volume {

struct Recognition {
  StorageRecord record;                ///< With the volume's identity, and the present stamp.
  std::optional<RecordWriter> writer;  ///< Has saved `record`. None without a state folder.
};

/// Gives it the identity that it had if it is the same storage and nobody else has written it, and
/// otherwise one that no client knows. Blocks.
/// Errors: kUnsupported for an image that is not raw and was never served; kDataLost for an id=
/// under which it was damaged; those of load_record().
Result<Recognition> recognise(const File& file, const Spec& spec, const Home& home,
                              const LogCallback& sink);

/// For a file that is missing. Errors: kNotFound if a new one would take the place of a device, or
/// of a file whose filesystem is not mounted.
Result<> check_creation(const Spec& spec, const Home& home);

/// Before size= is applied. Errors: kNotFound if a blank disk would get a known volume's id=.
Result<> check_blank_id(const Spec& spec, const Home& home);

}  // namespace farblock::volume
