// Finds volumes that are each valid, but cannot be served together.
#pragma once

#include <cstdint>
#include <vector>

#include "service/config/volume_settings.h"

namespace farblock::service {

enum class FileMatch : std::uint8_t {
  kByPath,   ///< Compares the paths only, so a filesystem that hangs cannot block it.
  kByInode,  ///< Calls stat(), so it also recognises links to the same file.
};

/// Returns a text that is equal for two paths to the same file or device.
std::string file_identity(const std::string& path, FileMatch match);

/// Whether two specs name one file or image in the same words, or are both in RAM.
bool is_same_storage(const volume::Spec& one, const volume::Spec& other);

/// Fails if two volumes have the same path or id, or if the RAM volumes do not fit in memory.
Result<> check_conflicts(const std::vector<VolumeSettings>& volumes);

/// Fails if two volumes conflict over one file, even by different paths.
Result<> check_files_differ(const std::vector<VolumeSettings>& volumes);

/// The part of --check that looks at the volumes' files: check_files() and check_files_differ().
Result<> check_all_files(const std::vector<VolumeSettings>& volumes);

}  // namespace farblock::service
