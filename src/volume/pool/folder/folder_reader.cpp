#include "volume/pool/folder/folder_reader.h"

#include <sys/statvfs.h>

#include <algorithm>
#include <csignal>
#include <map>

#include "block/image_format.h"
#include "os/error.h"
#include "os/file.h"
#include "os/text/shell.h"
#include "volume/file/file.h"
#include "volume/identity/change_stamp.h"
#include "volume/identity/storage_id.h"

namespace farblock::volume {
namespace {

// File times are coarse, so a second change this soon may leave the stamp as it is.
constexpr Duration kStampSettlesIn = std::chrono::milliseconds(50);
constexpr std::uint64_t kStatBlockBytes = 512;
constexpr std::uint64_t kKeyDigits = 64;  // In a key's file, before the end of its line.
constexpr int kLooksAtAChangingFile = 3;

std::array<std::int64_t, 3> stamp_of(const struct stat& status) {
  return {static_cast<std::int64_t>(status.st_ino), status.st_size,
          to_duration(status.st_ctim).count()};
}

bool is_recent(const struct stat& status) {
  return std::chrono::abs(wall_time() - to_duration(status.st_ctim)) < kStampSettlesIn;
}

bool still_has_name(const OpenFolder& folder, const std::string& name, int data) {
  struct stat named {};
  struct stat open {};
  return fstatat(folder.root(), name.c_str(), &named, AT_SYMLINK_NOFOLLOW) == 0 &&
         fstat(data, &open) == 0 && named.st_ino == open.st_ino;
}

// The kernel refuses a read lease while a file is open for writing. A target or a virtual machine
// has it open too, but also holds locks. On NFS a refusal means nothing.
bool is_being_copied(int data) {
  if (!is_on_local_filesystem(data)) return false;
  // An open during the lease sends a signal, and SIGIO would end the process.
  if (fcntl(data, F_SETSIG, SIGURG) != 0) return false;
  if (fcntl(data, F_SETLEASE, F_RDLCK) == 0) {
    fcntl(data, F_SETLEASE, F_UNLCK);
    return false;
  }
  struct flock any {
    .l_type = F_WRLCK, .l_whence = SEEK_SET
  };
  return errno == EAGAIN && fcntl(data, F_OFD_GETLK, &any) == 0 && any.l_type == F_UNLCK;
}

// On a filesystem that folds case or accents, other spellings lead to the same file.
Result<bool> is_spelled_so(const OpenFolder& folder, const std::string& name) {
  std::string other = name;
  bool is_ascii = true;
  for (char& letter : other) {
    const auto byte = static_cast<unsigned char>(letter);
    is_ascii &= byte < 0x80;
    if (byte < 0x80 && std::isalpha(byte) != 0) letter = static_cast<char>(byte ^ 0x20U);
  }
  if (is_ascii && (other == name || !may_have_entry(folder.root(), other))) return true;
  const auto names = pool_names_in(folder.root());
  if (!names) return fail(names.error(), "cannot read the folder {}", folder.path());
  return std::ranges::count(*names, name) != 0;
}

void retire_orphaned_settings(const OpenFolder& folder, const std::vector<std::string>& files) {
  if (folder.hidden() < 0) return;
  for (const auto& name : pool_names_in(folder.hidden()).value_or(std::vector<std::string>())) {
    if (std::ranges::binary_search(files, name)) continue;
    const auto settings = SettingsFile::read(folder, name).value_or(std::nullopt);
    if (!settings || !settings->is_tied_here()) continue;
    // A command writes the settings before it gives the file its name.
    const auto held = folder.lock(name, Duration::zero());
    if (held && !may_have_entry(folder.root(), name)) settings->retire();
  }
}

bool is_mounted_read_only(const OpenFolder& folder) {
  struct statvfs filesystem {};
  return fstatvfs(folder.root(), &filesystem) == 0 && (filesystem.f_flag & ST_RDONLY) != 0;
}

}  // namespace

Result<std::vector<PoolEntry>> FolderReader::scan(const OpenFolder& folder) {
  auto names = pool_names_in(folder.root());
  if (!names) return fail(names.error(), "cannot read the folder {}", folder.path());
  std::ranges::sort(*names);
  forget_ties();
  const bool read_only = is_mounted_read_only(folder);
  std::vector<PoolEntry> entries;
  entries.reserve(names->size());
  std::map<ino_t, std::vector<std::size_t>> linked;
  for (const std::string& name : *names) {
    auto found = look_at(folder, name);
    FARBLOCK_TRY(found);
    std::optional<Found>& file = *found;
    if (!file) continue;
    if (file->status.st_nlink > 1) linked[file->status.st_ino].push_back(entries.size());
    entries.push_back(std::move(file->entry));
    entries.back().settings.read_only |= read_only;
  }
  // A second name would give the pool's default rights to another volume's bytes.
  for (const auto& [inode, links] : linked) {
    const std::size_t owner = *std::ranges::min_element(
        links, {}, [&](std::size_t each) { return !entries[each].has_settings; });
    for (const std::size_t each : links) {
      if (each == owner || entries[each].has_settings) continue;
      entries[each].problem = "it is a hard link to another volume of the pool; make it a copy";
    }
  }
  retire_orphaned_settings(folder, *names);
  const std::lock_guard lock(mutex_);
  std::erase_if(known_,
                [&](const auto& each) { return !std::ranges::binary_search(*names, each.first); });
  return entries;
}

Result<std::optional<PoolEntry>> FolderReader::find(const OpenFolder& folder,
                                                    const std::string& name) {
  forget_ties();
  bool is_there = may_have_entry(folder.root(), name);
  if (is_there) FARBLOCK_TRY(assign(is_there, is_spelled_so(folder, name)));
  std::optional<Found> found;
  if (is_there) FARBLOCK_TRY(assign(found, look_at(folder, name)));
  if (!found) {
    const std::lock_guard lock(mutex_);
    known_.erase(name);
    return std::nullopt;
  }
  if (found->status.st_nlink == 1 || found->entry.has_settings) {
    found->entry.settings.read_only |= is_mounted_read_only(folder);
    return std::move(found->entry);
  }
  const auto all = scan(folder);
  FARBLOCK_TRY(all);
  const auto entry = std::ranges::find(*all, name, &PoolEntry::name);
  return entry == all->end() ? std::nullopt : std::optional(*entry);
}

Result<std::optional<FolderReader::Found>> FolderReader::look_at(const OpenFolder& folder,
                                                                 const std::string& name) {
  const std::lock_guard lock(mutex_);
  for (int look = 1;; ++look) {
    struct stat data {};
    if (fstatat(folder.root(), name.c_str(), &data, AT_SYMLINK_NOFOLLOW) != 0) {
      if (errno == ENOENT || errno == ESTALE) return std::nullopt;
      return fail_errno("cannot look at {}/{}", folder.path(), name);
    }
    if (!S_ISREG(data.st_mode) || excluded_.contains(name, data)) return std::nullopt;
    struct stat settings {};
    fstatat(folder.hidden(), name.c_str(), &settings, AT_SYMLINK_NOFOLLOW);
    Known& known = known_[name];
    if (!known.is_settled || known.data != stamp_of(data) || known.settings != stamp_of(settings)) {
      known.entry = {.name = name, .settings = {.id = hash_of(name)}};
      known.data = stamp_of(data);
      known.settings = stamp_of(settings);
      known.is_settled = !is_recent(data) && !is_recent(settings);
      if (const Result<> examined = examine(folder, data, known); !examined) {
        // What is wrong with the content stays so. Other causes may pass with no change to a stamp.
        const Errc code = examined.error().code;
        known.is_settled &= code == Errc::kInvalidArgument || code == Errc::kUnsupported;
        if (code == Errc::kCancelled && look < kLooksAtAChangingFile) continue;
        known.entry.problem = examined.error().message;
      }
    }
    known.entry.used_bytes = data.st_blocks * kStatBlockBytes;
    return Found{known.entry, data};
  }
}

// Errors: the volume's problem; kCancelled if the name has gone to another file meanwhile.
Result<> FolderReader::examine(const OpenFolder& folder, const struct stat& status, Known& known) {
  PoolEntry& entry = known.entry;
  const auto length_bytes = static_cast<std::uint64_t>(status.st_size);
  entry.size_bytes = round_up(length_bytes, entry.settings.block_size_bytes);
  const os::Fd data(openat(folder.root(), entry.name.c_str(),
                           O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC));
  if (!data && errno != ENOENT) return fail_errno("cannot open {}/{}", folder.path(), entry.name);
  auto stored = SettingsFile::read(folder, entry.name);
  if (!data || !still_has_name(folder, entry.name, data.get())) {
    return fail(Errc::kCancelled, "its file keeps being replaced");
  }
  entry.has_settings = !stored;
  if (!stored) return fail(stored.error(), "its settings cannot be used");

  std::optional<SettingsFile>& file = *stored;
  const StorageId storage = identify(data.get());
  const std::uint64_t file_id = storage.record_id;
  const bool was_foreign = known.was_complete == file_id && !SettingsFile::is_marked(data.get());
  if (file ? !file->belongs_to(data.get(), storage) : !was_foreign) {
    if (file) file->retire();
    FARBLOCK_TRY(assign(file, find_settings(folder, entry.name, data.get(), file)));
  }
  entry.has_settings = file.has_value();
  entry.settings = file ? file->settings() : PoolSettings();
  const bool is_foreign = entry.settings.id == 0;
  if (is_foreign) entry.settings.id = hash_of(fmt::format("{} as {}", file_id, entry.name));
  // Root may write to any file, but should heed `chmod a-w` too.
  entry.settings.read_only |=
      (status.st_mode & (S_IWUSR | S_IWGRP | S_IWOTH)) == 0 ||
      (faccessat(folder.root(), entry.name.c_str(), W_OK, AT_EACCESS) != 0 && errno != EROFS);
  entry.size_bytes = round_up(length_bytes, entry.settings.block_size_bytes);
  if (length_bytes < entry.settings.block_size_bytes) {
    const bool may_be_key = length_bytes >= kKeyDigits && length_bytes <= kKeyDigits + 2;
    return fail(Errc::kInvalidArgument, "its file holds {} bytes, less than one block; {}",
                length_bytes,
                may_be_key ? "if it is a key, move it out of the pool's folder"
                           : "lengthen it with `truncate`");
  }
  if (is_foreign) FARBLOCK_TRY(check_foreign(folder, data.get(), file_id, known));
  if (file) file->tie_to(data.get(), storage, entry.settings.id);
  return {};
}

// The pool's defaults may let in more keys or hosts than a volume's own settings did.
Result<std::optional<SettingsFile>> FolderReader::find_settings(
    const OpenFolder& folder, const std::string& name, int data,
    const std::optional<SettingsFile>& other) {
  const std::string earlier = name_tied_to(folder, identify(data).record_id);
  const std::string path = folder.settings_path(name);
  if (!earlier.empty() && earlier != name) {
    if (other && !other->is_left_behind()) {
      return fail(Errc::kAccessDenied,
                  "its file was that of volume {}, and has replaced one with other settings; to "
                  "keep those of {}, move {} to {}",
                  earlier, earlier, folder.settings_path(earlier), path);
    }
    const auto moved = SettingsFile::follow_rename(folder, earlier, name, data);
    if (!moved)
      return fail(moved.error(), "its settings cannot follow it from the name {}", earlier);
    if (*moved) {
      log(log_, LogLevel::kInfo, "volume {} was renamed to {}, and keeps its settings", earlier,
          name);
    }
  }
  // Another target may have moved them too.
  auto stored = SettingsFile::read(folder, name);
  FARBLOCK_TRY(stored);
  const std::optional<SettingsFile>& now = *stored;
  if (now && now->belongs_to(data, identify(data))) return stored;
  if (now) {
    return fail(Errc::kAccessDenied,
                "its file is new, so the settings of the earlier one do not apply; if they should, "
                "remove the line 'file = ...' from {}, and otherwise remove that file",
                path);
  }
  if (!SettingsFile::is_marked(data)) return std::nullopt;
  return fail(Errc::kAccessDenied,
              "its file comes from another volume, whose settings it lacks; write its own into {}, "
              "or for the pool's defaults run: setfattr -x user.farblock.id {}",
              path, os::shell_word(folder.path() + "/" + name));
}

std::string FolderReader::name_tied_to(const OpenFolder& folder, std::uint64_t file_id) {
  if (folder.hidden() < 0) return "";
  if (!ties_) {
    ties_.emplace();
    for (const auto& name : pool_names_in(folder.hidden()).value_or(std::vector<std::string>())) {
      const auto settings = SettingsFile::read(folder, name).value_or(std::nullopt);
      if (settings && settings->file_id() != 0) ties_->emplace(settings->file_id(), name);
    }
  }
  const auto found = ties_->find(file_id);
  return found == ties_->end() ? "" : found->second;
}

void FolderReader::forget_ties() {
  const std::lock_guard lock(mutex_);
  ties_.reset();
}

Result<> FolderReader::check_foreign(const OpenFolder& folder, int data, std::uint64_t file_id,
                                     Known& known) {
  // Only once for each file, because the lease could fail this target's own open.
  if (known.was_complete != file_id && is_being_copied(data)) {
    return fail(Errc::kBusy, "another program is still writing its file");
  }
  known.was_complete = file_id;
  const auto format = block::read_image_format(data, lseek(data, 0, SEEK_END));
  FARBLOCK_TRY(format);
  const Spec spec{.kind = Kind::kFile, .path = folder.path() + "/" + known.entry.name};
  // A guest may have written the signature. Opening the volume finds that out.
  if (*format == nullptr || was_served(spec, {state_folder_, known.entry.name})) return {};
  return fail(Errc::kUnsupported,
              "it looks like {}, but a volume holds a raw disk; convert it with: {}", *format,
              block::convert_command(*format, spec.path));
}

}  // namespace farblock::volume
