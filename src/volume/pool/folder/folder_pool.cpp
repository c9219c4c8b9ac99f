#include "volume/pool/folder/folder_pool.h"

#include <sys/statvfs.h>

#include <atomic>
#include <filesystem>

#include "os/error.h"
#include "os/file.h"
#include "os/text/shell.h"
#include "volume/identity/resolver.h"
#include "volume/identity/storage_id.h"
#include "volume/pool/folder/folder_draft.h"
#include "volume/pool/folder/folder_reader.h"
#include "volume/pool/folder/settings_file.h"
#include "volume/pool/pool_spec.h"

namespace farblock::volume {
namespace {

// Touches no filesystem. ".." stays, because after a symbolic link it leads elsewhere.
std::string absolute_folder(const std::string& path) {
  std::error_code ignored;
  std::filesystem::path whole = std::filesystem::absolute(path, ignored);
  if (path.find("..") == std::string::npos) whole = whole.lexically_normal();
  return whole.has_filename() ? whole : whole.parent_path();
}

class FolderPool final : public Pool {
 public:
  FolderPool(const std::string& path, const std::string& state_folder, const LogCallback& log)
      : path_(absolute_folder(path)),
        state_folder_(state_folder),
        record_path_(state_folder.empty()
                         ? ""
                         : fmt::format("{}/pool-{:016x}", state_folder, hash_of(path_))),
        reader_(excluded_, state_folder, log) {
    const os::Fd record(::open(record_path_.c_str(), O_RDONLY | O_CLOEXEC));
    Le64 mount = 0;
    if (record && os::read_up_to(record.get(), &mount, sizeof(mount)) == sizeof(mount)) {
      mount_ = mount;
    }
  }

  [[nodiscard]] std::string name() const override { return "dir:" + path_; }
  [[nodiscard]] Result<> check_name(const std::string& name) const override {
    return check_pool_name(name);
  }
  [[nodiscard]] bool was_served() const override { return mount_ != 0; }
  void exclude_files(const std::vector<std::string>& paths) override {
    excluded_.replace(path_, paths);
  }

  Result<std::vector<PoolEntry>> scan() override {
    auto folder = open();
    FARBLOCK_TRY(folder);
    // Now, while there may be space. A folder that cannot be written is served all the same.
    static_cast<void>(folder->make_hidden());
    record_mount();
    // A killed command may have left a name that is not durable yet, and its repeat finds that.
    if (!is_synced_.exchange(true)) static_cast<void>(sync_folder(folder->root()));
    folder->discard_abandoned_work();
    return reader_.scan(*folder);
  }

  Result<std::optional<PoolEntry>> find(const std::string& name) override {
    FARBLOCK_TRY(check_name(name));
    const auto folder = open();
    FARBLOCK_TRY(folder);
    return reader_.find(*folder, name);
  }

  Result<PoolSpace> space() override {
    const auto folder = open();
    FARBLOCK_TRY(folder);
    struct statvfs status {};
    if (fstatvfs(folder->root(), &status) != 0) return fail_errno("cannot measure {}", path_);
    return PoolSpace{(status.f_blocks - status.f_bfree) * status.f_frsize,
                     status.f_bavail * status.f_frsize};
  }

  [[nodiscard]] Spec spec_of(const PoolEntry& entry) const override {
    return {.kind = Kind::kFile,
            .path = path_ + "/" + entry.name,
            .block_size_bytes = entry.settings.block_size_bytes,
            .direct = entry.settings.direct,
            .read_only = entry.settings.read_only,
            .shared = entry.settings.shared,
            .raw = entry.has_settings};
  }

  Result<std::unique_ptr<Draft>> begin(const PoolEntry& entry) override {
    FARBLOCK_TRY(check_name(entry.name));
    if (excluded_.contains(entry.name, {})) {
      return fail(Errc::kBusy, "the target's configuration uses {}/{}; choose another name", path_,
                  entry.name);
    }
    auto folder = open();
    FARBLOCK_TRY(folder);
    return begin_in_folder(std::move(*folder), entry);
  }

  Result<> remove(const std::string& name) override {
    FARBLOCK_TRY(check_name(name));
    auto folder = open();
    FARBLOCK_TRY(folder);
    const auto entry = reader_.find(*folder, name);
    FARBLOCK_TRY(entry);
    if (*entry) return remove_from_folder(std::move(*folder), name);
    // An operator may have removed the file and left its settings.
    if (folder->hidden() >= 0 && may_have_entry(folder->hidden(), name)) {
      const auto held = folder->lock(name, Duration::zero());
      if (held && !may_have_entry(folder->root(), name))
        unlinkat(folder->hidden(), name.c_str(), 0);
    }
    return fail(Errc::kNotFound, "{} has no volume {}", path_, name);
  }

 private:
  [[nodiscard]] Result<OpenFolder> open() const {
    auto folder = OpenFolder::open(path_);
    FARBLOCK_TRY(folder);
    std::error_code ignored;
    if (std::filesystem::equivalent(path_, state_folder_, ignored)) {
      return fail(Errc::kInvalidArgument,
                  "{} is the target's state folder; give the pool a folder of its own, such as one "
                  "inside it",
                  path_);
    }
    if (folder->hidden() < 0) FARBLOCK_TRY(check_mounted());
    return folder;
  }

  // New volumes under a bare mount point would fill another filesystem, and vanish at the mount.
  [[nodiscard]] Result<> check_mounted() const {
    std::error_code ignored;
    const auto real = std::filesystem::canonical(path_, ignored);
    const bool is_missing = was_served() ? mount_ != mount_id_of(real)
                                         : !unmounted_folder_above(real / kHiddenFolder).empty();
    if (!is_missing) return {};
    return fail(Errc::kNotFound,
                "the filesystem of {} is not mounted; mount it, or for a new pool here, make the "
                "folder {}",
                path_, os::shell_word(path_ + "/" + kHiddenFolder));
  }

  void record_mount() {
    std::error_code ignored;
    const Le64 mount = mount_id_of(std::filesystem::canonical(path_, ignored));
    if (ignored || mount_.exchange(mount) == mount || record_path_.empty()) return;
    const os::Fd record = os::open_for_overwriting(record_path_);
    if (record && os::write_all(record.get(), bytes_of(mount))) fsync(record.get());
  }

  const std::string path_;
  const std::string state_folder_;
  const std::string record_path_;
  std::atomic<std::uint64_t> mount_{0};  // See mount_id_of(). 0 until it has been served.
  std::atomic<bool> is_synced_{false};
  ExcludedFiles excluded_;
  FolderReader reader_;
};

}  // namespace

std::unique_ptr<Pool> open_folder_pool(const std::string& path, const std::string& state_folder,
                                       const LogCallback& log) {
  return std::make_unique<FolderPool>(path, state_folder, log);
}

Result<> check_pool_folder(const std::string& path) {
  const auto folder = OpenFolder::open(path);
  FARBLOCK_TRY(folder);
  const auto names = pool_names_in(folder->root());
  if (!names) return fail(names.error(), "cannot read the folder {}", path);
  for (const std::string& name : *names) FARBLOCK_TRY(SettingsFile::read(*folder, name));
  return {};
}

}  // namespace farblock::volume
