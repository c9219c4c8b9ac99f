// Decides which files of a pool's folder are volumes, and with which settings.
#pragma once

#include <sys/stat.h>

#include <array>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "volume/pool/folder/excluded_files.h"
#include "volume/pool/folder/open_folder.h"
#include "volume/pool/folder/settings_file.h"
#include "volume/pool/pool.h"

namespace farblock::volume {

/// Opens a file only if it or its settings have changed since the last look.
/// Thread: any. Every call blocks.
class FolderReader {
 public:
  /// `excluded` must outlive it.
  FolderReader(const ExcludedFiles& excluded, std::string state_folder, LogCallback log)
      : excluded_(excluded), state_folder_(std::move(state_folder)), log_(std::move(log)) {}

  /// Sorted by name.
  Result<std::vector<PoolEntry>> scan(const OpenFolder& folder);
  Result<std::optional<PoolEntry>> find(const OpenFolder& folder, const std::string& name);

 private:
  /// Changes whenever a file or its attributes do. All zeros for a missing file.
  using Stamp = std::array<std::int64_t, 3>;

  struct Known {
    PoolEntry entry;
    Stamp data{};
    Stamp settings{};
    bool is_settled = false;         // `entry` holds while the stamps stay.
    std::uint64_t was_complete = 0;  // The id of the file that this was last true of.
  };
  struct Found {
    PoolEntry entry;
    struct stat status {};
  };

  Result<std::optional<Found>> look_at(const OpenFolder& folder, const std::string& name);
  Result<> examine(const OpenFolder& folder, const struct stat& status, Known& known);
  /// For a file with no settings of its own under its name. `other` are those that are there.
  /// Returns nothing for a new volume. Errors: kAccessDenied if it may hold another's data.
  Result<std::optional<SettingsFile>> find_settings(const OpenFolder& folder,
                                                    const std::string& name, int data,
                                                    const std::optional<SettingsFile>& other);
  /// The name whose settings are tied to the file, or empty.
  std::string name_tied_to(const OpenFolder& folder, std::uint64_t file_id);
  void forget_ties();
  Result<> check_foreign(const OpenFolder& folder, int data, std::uint64_t file_id, Known& known);

  const ExcludedFiles& excluded_;
  const std::string state_folder_;
  const LogCallback log_;
  std::mutex mutex_;
  std::unordered_map<std::string, Known> known_;
  // By the file's id. Read at most once for each scan() or find().
  std::optional<std::unordered_map<std::uint64_t, std::string>> ties_;
};

}  // namespace farblock::volume
