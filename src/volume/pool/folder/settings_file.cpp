#include "volume/pool/folder/settings_file.h"

#include <linux/magic.h>
#include <sys/xattr.h>

#include <charconv>

#include "os/error.h"
#include "os/file.h"
#include "volume/pool/settings_text.h"

namespace farblock::volume {
namespace {

// `cp -a` and `rsync -X` keep it, so it shows that a new file is a copy of the same volume.
constexpr const char* kIdAttribute = "user.farblock.id";
constexpr std::size_t kIdDigits = 16;
constexpr int kSettingsFlags = O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC;

std::string id_digits(std::uint64_t id) { return fmt::format("{:016x}", id); }

void mark_with_id(int data, std::uint64_t id) {
  fsetxattr(data, kIdAttribute, id_digits(id).data(), kIdDigits, 0);
}

bool is_marked_with_id(int data, std::uint64_t id) {
  std::string mark(kIdDigits, '\0');
  return fgetxattr(data, kIdAttribute, mark.data(), mark.size()) > 0 && mark == id_digits(id);
}

std::string tie_line(const std::string& tie) { return fmt::format("file = \"{}\"\n", tie); }

Result<std::string> read_settings_text(int fd) {
  struct stat status {};
  if (fstat(fd, &status) != 0) return fail(errno_error(errno));
  if (!S_ISREG(status.st_mode)) return fail(Errc::kInvalidArgument, "it is not a plain file");
  std::string text(std::min<std::size_t>(status.st_size, kMaxSettingsBytes) + 1, '\0');
  const ssize_t got = os::read_up_to(fd, text.data(), text.size());
  if (got < 0) return fail(errno_error(errno));
  text.resize(got);
  return text;
}

Result<> write_settings_text(const OpenFolder& folder, const std::string& name,
                             const std::string& text) {
  unlinkat(folder.hidden(), name.c_str(), 0);
  const os::Fd file(openat(folder.hidden(), name.c_str(),
                           O_WRONLY | O_CREAT | O_EXCL | kSettingsFlags, S_IRUSR | S_IWUSR));
  if (!file || !os::write_all(file.get(), bytes_of_text(text)) || fsync(file.get()) != 0) {
    return fail_errno("cannot write {}", folder.settings_path(name));
  }
  return sync_folder(folder.hidden());
}

}  // namespace

std::string SettingsFile::Tie::text() const { return id_digits(folder) + "-" + id_digits(file); }

Result<> SettingsFile::create(const OpenFolder& folder, const std::string& name,
                              const PoolSettings& settings, int data) {
  const Tie tie{folder.id(), identify(data).record_id};
  FARBLOCK_TRY(write_settings_text(folder, name, to_text(settings) + tie_line(tie.text())));
  mark_with_id(data, settings.id);
  return {};
}

bool SettingsFile::is_marked(int data) { return fgetxattr(data, kIdAttribute, nullptr, 0) > 0; }

Result<bool> SettingsFile::follow_rename(const OpenFolder& folder, const std::string& from,
                                         const std::string& to, int data) {
  const auto from_lock = folder.lock(from, Duration::zero());
  FARBLOCK_TRY(from_lock);
  const auto to_lock = folder.lock(to, Duration::zero());
  FARBLOCK_TRY(to_lock);
  const auto stored = read(folder, from);
  FARBLOCK_TRY(stored);
  const auto stored_at_new_name = read(folder, to);
  FARBLOCK_TRY(stored_at_new_name);
  const std::optional<SettingsFile>& own = *stored;
  const std::optional<SettingsFile>& other = *stored_at_new_name;
  const StorageId id = identify(data);
  if (!own || own->file_id() != id.record_id || (other && !other->is_left_behind())) return false;
  // An id that does not last may have gone to another file.
  if (!id.lost_at.empty() && !is_marked_with_id(data, own->settings_.id)) return false;
  // The old name may have a hard link to it, or a restored copy.
  const os::Fd old(openat(folder.root(), from.c_str(), O_RDONLY | kSettingsFlags));
  if (old ? own->belongs_to(old.get(), identify(old.get())) : errno != ENOENT) return false;

  if (renameat(folder.hidden(), from.c_str(), folder.hidden(), to.c_str()) != 0) {
    return fail_errno("cannot rename {}", own->path_);
  }
  PoolSettings left = own->settings_;
  left.id = 0;
  FARBLOCK_TRY(write_settings_text(folder, from, tie_line(Tie().text()) + to_text(left)));
  return true;
}

Result<std::optional<SettingsFile>> SettingsFile::read(const OpenFolder& folder,
                                                       const std::string& name) {
  if (folder.hidden() < 0) return std::nullopt;
  SettingsFile read;
  read.path_ = folder.settings_path(name);
  const os::Fd file(openat(folder.hidden(), name.c_str(), O_RDONLY | kSettingsFlags));
  if (!file && errno == ENOENT) return std::nullopt;
  if (!file) return fail_errno("{}", read.path_);
  std::string tie;
  Result<> parsed = assign(read.text_, read_settings_text(file.get()));
  if (parsed) parsed = assign(read.settings_, parse_settings(read.text_, &tie));
  if (!parsed) return fail(parsed.error(), "{}", read.path_);
  read.folder_id_ = folder.id();
  if (tie.empty()) return read;
  Tie ids;
  if (tie.size() == 2 * kIdDigits + 1) {
    std::from_chars(tie.data(), &tie[kIdDigits], ids.folder, 16);
    std::from_chars(&tie[kIdDigits + 1], tie.data() + tie.size(), ids.file, 16);
  }
  read.tie_ = ids;
  if (ids.text() == tie) return read;
  return fail(Errc::kInvalidArgument, "{}: the key file is damaged; remove its line", read.path_);
}

bool SettingsFile::belongs_to(int data, const StorageId& id) const {
  if (!tie_ || id.record_id == tie_->file || is_marked_with_id(data, settings_.id)) return true;
  if (settings_.id != 0 && is_marked(data)) return false;
  if (!is_retired() && !is_tied_here()) return true;
  // Some filesystems number their files anew at each mount. There only the name can count.
  return !id.lost_at.empty() && os::filesystem_type(data) != TMPFS_MAGIC && !is_retired();
}

void SettingsFile::tie_to(int data, const StorageId& id, std::uint64_t volume_id) const {
  const Tie tie{folder_id_, id.record_id};
  if (tie_ != tie) mark_with_id(data, volume_id);
  if (tie_ && tie_ != tie) overwrite_tie(tie);
  std::string more;
  if (settings_.id == 0) more += fmt::format("id = \"{}\"\n", id_digits(volume_id));
  if (!tie_) more += tie_line(tie.text());
  if (more.empty()) return;
  if (!text_.ends_with('\n')) more.insert(0, "\n");
  const os::Fd file = open_if_unchanged();
  // Half a line, as on a full filesystem, would damage the file.
  if (file && (!os::write_all(file.get(), bytes_of_text(more)) || fsync(file.get()) != 0)) {
    std::ignore = ftruncate(file.get(), static_cast<off_t>(text_.size()));
  }
}

void SettingsFile::retire() const {
  if (tie_ && is_tied_here()) overwrite_tie({0, tie_->file});
}

// In place, which keeps an operator's comments and needs no sync: if it is lost, it is done again.
void SettingsFile::overwrite_tie(Tie tie) const {
  const std::size_t at = tie_ ? text_.rfind(tie_->text()) : std::string::npos;
  const os::Fd file = open_if_unchanged();
  if (!file || at == std::string::npos) return;
  const std::string text = tie.text();
  std::ignore = pwrite(file.get(), text.data(), text.size(), static_cast<off_t>(at));
}

// The descriptor's position is at the end.
os::Fd SettingsFile::open_if_unchanged() const {
  os::Fd file(::open(path_.c_str(), O_RDWR | kSettingsFlags));
  return file && read_settings_text(file.get()).value_or("") == text_ ? std::move(file) : os::Fd();
}

}  // namespace farblock::volume
