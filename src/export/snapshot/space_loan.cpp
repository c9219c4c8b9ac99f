#include "export/snapshot/space_loan.h"

#include <linux/btrfs.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include <cstring>
#include <vector>

#include "os/file.h"

namespace farblock::exports {

FilesystemId filesystem_of(int fd) {
  struct stat status {};
  if (fd < 0 || fstat(fd, &status) != 0) return FilesystemId::kNone;
  std::uint64_t id = status.st_dev;
  // Each subvolume of btrfs has a device number of its own.
  if (os::filesystem_type(fd) == BTRFS_SUPER_MAGIC) {
    btrfs_ioctl_fs_info_args info{};
    if (ioctl(fd, BTRFS_IOC_FS_INFO, &info) == 0) std::memcpy(&id, info.fsid, sizeof(id));
  }
  return FilesystemId{id};
}

struct SpaceLoan::Ledger {
  std::vector<std::shared_ptr<Entry>> holders_on(FilesystemId filesystem) {
    std::vector<std::shared_ptr<Entry>> holders;
    const std::lock_guard lock(mutex);
    for (const auto& entry : entries) {
      if (entry->filesystem == filesystem && entry->holds_space) holders.push_back(entry);
    }
    return holders;
  }

  std::mutex mutex;
  std::vector<std::shared_ptr<Entry>> entries;
  std::atomic<std::uint64_t> returns{0};
};

// It is never destroyed, because a recall may still run when the process exits.
SpaceLoan::Ledger& SpaceLoan::ledger() {
  static auto* const only = new Ledger;
  return *only;
}

SpaceLoan::SpaceLoan(FilesystemId filesystem, std::function<void()> give_back) {
  if (filesystem == FilesystemId::kNone) return;
  entry_->filesystem = filesystem;
  entry_->give_back = std::move(give_back);
  const std::lock_guard lock(ledger().mutex);
  ledger().entries.push_back(entry_);
}

void SpaceLoan::note_returned() {
  if (!entry_->holds_space) return;
  ++ledger().returns;
  entry_->holds_space = false;
}

void SpaceLoan::end() {
  const std::lock_guard recalling(entry_->mutex);
  entry_->give_back = nullptr;
  const std::lock_guard lock(ledger().mutex);
  std::erase(ledger().entries, entry_);
}

bool SpaceLoan::any_on(FilesystemId filesystem) { return !ledger().holders_on(filesystem).empty(); }

void SpaceLoan::recall_all(FilesystemId filesystem) {
  for (const auto& entry : ledger().holders_on(filesystem)) {
    const std::lock_guard lock(entry->mutex);
    if (entry->give_back) entry->give_back();
  }
}

std::uint64_t SpaceLoan::returns() { return ledger().returns; }

}  // namespace farblock::exports
