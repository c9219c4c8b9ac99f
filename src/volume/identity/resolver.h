// Decides which volume a file or a block device is, from its record in the state folder.
#pragma once

#include <filesystem>
#include <optional>

#include "volume/file/file.h"
#include "volume/identity/storage_record.h"
#include "volume/spec.h"

namespace farblock::volume {

struct ResolvedIdentity {
  StorageRecord record;                ///< With the volume's identity, and the present stamp.
  std::optional<RecordWriter> writer;  ///< Has saved `record`. None without a state folder.
  bool in_pool = false;                ///< It is closed when it is not in use, and takes no id=.
};

/// The file keeps its identity if it is the same storage and no other process has written it.
/// Otherwise it gets a new one. Blocks.
/// Errors: kUnsupported for an image that is not raw and was never served; kDataLost for an id=
/// under which it was damaged; those of load_record().
Result<ResolvedIdentity> resolve_identity(const File& file, const Spec& spec,
                                          const StateLocation& location, const LogCallback& sink);

/// A folder above `file` where /etc/fstab has a filesystem and none is mounted; otherwise empty.
/// The path must have no symbolic link in it.
std::filesystem::path unmounted_folder_above(const std::filesystem::path& file);

/// Call it for a missing file. Errors: kNotFound if a new one would take the place of a device, or
/// of a file whose filesystem is not mounted.
Result<> check_creation(const Spec& spec, const StateLocation& location);

/// Call it before size= is applied. Errors: kNotFound if a blank disk would get a known id=.
Result<> check_blank_id(const Spec& spec, const StateLocation& location);

/// What the state folder has of one file. A path is empty if there is nothing of that kind.
struct Traces {
  std::string record;
  std::string state_file;

  /// Call it once the file is deleted. Blocks.
  void remove() const;
};

/// For a file that is about to be deleted. Blocks.
Traces find_traces(const Spec& spec, const std::string& state_folder);

/// Undoes an open() that created the file of a volume with this identity, which must be closed: it
/// removes the file, and what the state folder has of it. Returns false, and changes nothing, if
/// the file may have been written or is in use. Blocks.
bool remove_blank_file(const Spec& spec, const StateLocation& location, std::uint64_t identity);

}  // namespace farblock::volume
