// A volume's settings file in a folder's pool, and what ties it to one file of bytes.
//
// Its key `file` holds the ids of the hidden folder and of the volume's file. A new file of the
// same name has another id, and so does not get the settings. A copy of the whole pool has another
// hidden folder too, and there the settings are tied to the copied files. A file that
// is renamed keeps its id, by which its settings are found.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "volume/identity/storage_id.h"
#include "volume/pool/folder/open_folder.h"
#include "volume/pool/pool.h"

namespace farblock::volume {

/// Every call blocks.
class SettingsFile {
 public:
  /// Durably writes the settings of the open file `data`, in place of any others of the name.
  static Result<> create(const OpenFolder& folder, const std::string& name,
                         const PoolSettings& settings, int data);
  /// Returns nothing if there is none. Errors: start with its path.
  static Result<std::optional<SettingsFile>> read(const OpenFolder& folder,
                                                  const std::string& name);

  /// Whether the open file has the attribute that the pool gives its volumes' files.
  static bool is_marked(int data);

  /// Its id is 0 if an operator has written the file.
  [[nodiscard]] const PoolSettings& settings() const { return settings_; }
  /// `id` is that of the open file `data`.
  [[nodiscard]] bool belongs_to(int data, const StorageId& id) const;

  /// The id of the file that it is tied to in this folder, or 0.
  [[nodiscard]] std::uint64_t file_id() const {
    return tie_ && (is_retired() || is_tied_here()) ? tie_->file : 0;
  }
  /// Gives the settings of the name `from` to `to`, if `data` is their file and has been renamed.
  /// A copy with no id stays, tied to no file, so that the next file named `from` is not taken for
  /// a new volume. Returns whether they have moved.
  static Result<bool> follow_rename(const OpenFolder& folder, const std::string& from,
                                    const std::string& to, int data);
  /// Whether it is such a copy.
  [[nodiscard]] bool is_left_behind() const { return tie_ && is_retired() && tie_->file == 0; }

  // These two change nothing in a folder that cannot be written.

  /// Ties it to a file that it belongs to, and stores `volume_id` if it has none.
  void tie_to(int data, const StorageId& id, std::uint64_t volume_id) const;
  /// For settings whose file is gone or replaced: keeps a copy of the pool from giving them to
  /// another file. They still belong to their own file, if that comes back.
  void retire() const;
  [[nodiscard]] bool is_retired() const { return tie_ && tie_->folder == 0; }
  [[nodiscard]] bool is_tied_here() const { return tie_ && tie_->folder == folder_id_; }

 private:
  struct Tie {
    std::uint64_t folder = 0;
    std::uint64_t file = 0;

    bool operator==(const Tie&) const = default;
    [[nodiscard]] std::string text() const;
  };

  void overwrite_tie(Tie tie) const;
  [[nodiscard]] os::Fd open_if_unchanged() const;

  std::string path_;
  std::string text_;
  PoolSettings settings_;
  std::optional<Tie> tie_;
  std::uint64_t folder_id_ = 0;
};

}  // namespace farblock::volume
