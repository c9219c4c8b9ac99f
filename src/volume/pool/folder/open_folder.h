// A pool's folder and the hidden folders in it, open for the length of one call.
//
//   NAME                  a volume's bytes
//   .farblock/NAME        its settings
//   .farblock/.work/NAME  its bytes, while it is being made or deleted
//   .farblock/.lock       one locked byte for each name that is being changed
#pragma once

#include <string>
#include <vector>

#include "farblock/result.h"
#include "os/clock.h"
#include "os/fd.h"

namespace farblock::volume {

inline constexpr const char* kHiddenFolder = ".farblock";

/// Thread: one at a time. Every call blocks.
class OpenFolder {
 public:
  /// Makes nothing. Errors: kNotFound, with the remedy; those of a hidden folder that is there.
  static Result<OpenFolder> open(const std::string& path);

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] std::string settings_path(const std::string& name) const;
  [[nodiscard]] std::string work_path(const std::string& name) const;
  [[nodiscard]] int root() const { return root_.get(); }
  // These two are -1 if their folder is missing.
  [[nodiscard]] int hidden() const { return hidden_.get(); }
  [[nodiscard]] int work() const { return work_.get(); }

  /// Identifies the hidden folder, which must be there.
  [[nodiscard]] std::uint64_t id() const;

  /// Makes the hidden folders and the lock's file, if they are missing.
  Result<> make_hidden();

  /// Keeps other threads and targets from changing the volume until the result is closed.
  /// Errors: kBusy if one of them holds the name for all of `wait`.
  [[nodiscard]] Result<os::Fd> lock(const std::string& name, Duration wait) const;

  /// Removes the name's file in work(), and its settings unless a file has the name. The caller
  /// must hold its lock.
  void discard_work(const std::string& name) const;
  /// Does that for each command that was killed.
  void discard_abandoned_work() const;

 private:
  std::string path_;
  os::Fd root_;
  os::Fd hidden_;
  os::Fd work_;
  mutable std::uint64_t id_ = 0;
};

/// The entries of a folder that check_pool_name() accepts.
Result<std::vector<std::string>> pool_names_in(int folder);
/// Whether the folder has an entry of the name, or might have.
bool may_have_entry(int folder, const std::string& name);
/// Makes the folder's entries durable.
Result<> sync_folder(int folder);

}  // namespace farblock::volume
