#include "volume/identity/resolver.h"

#include <fcntl.h>
#include <mntent.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <charconv>

#include "os/error.h"
#include "os/random.h"
#include "os/text/shell.h"
#include "volume/identity/storage_id.h"
#include "volume/kinds.h"

namespace farblock::volume {
namespace {

namespace fs = std::filesystem;
using Phase = StorageRecord::Phase;

// A target that writes saves its record every second. This allows for a loaded machine.
constexpr Duration kLastWriteWithin = std::chrono::seconds(10);
// A power cut can set a file's mtime back, since fdatasync does not store it.
constexpr Duration kMtimeLostToPowerCut = std::chrono::minutes(1);

// Touches no filesystem, so that it works for a path that is missing or hangs.
std::string absolute_path(const std::string& path) {
  std::error_code ignored;
  return fs::absolute(path, ignored).lexically_normal();
}

// Where opening `path` leads, even if a symbolic link's destination is missing.
fs::path resolved_path(fs::path path) {
  constexpr int kMaxLinks = 40;
  std::error_code ignored;
  for (int i = 0; i < kMaxLinks && fs::is_symlink(path, ignored); ++i) {
    path = path.parent_path() / fs::read_symlink(path, ignored);
  }
  return fs::weakly_canonical(fs::absolute(path, ignored), ignored);
}

bool lies_in(const fs::path& path, const fs::path& folder) {
  return path.native().starts_with((folder / "").native());
}

std::optional<StorageRecord> last_record_at(const std::string& path,
                                            const StateLocation& location) {
  std::optional<StorageRecord> last;
  if (location.state_folder.empty()) return last;
  const std::string absolute = absolute_path(path);
  for (StorageRecord& record : load_records(location.state_folder)) {
    if (record.path != absolute || (last && last->saved_at > record.saved_at)) continue;
    last = std::move(record);
  }
  return last;
}

bool is_same_boot(const StorageRecord& last, const StorageRecord& now) {
  return last.boot != 0 && last.boot == now.boot;
}

bool has_exact_stamp(const StorageRecord& last, const StorageRecord& now) {
  return last.phase == Phase::kClosed || (last.phase == Phase::kIdle && is_same_boot(last, now));
}

// Also false if another process's writes cannot be told from the last target's own writes.
bool was_written_since(const StorageRecord& last, const StorageRecord& now, const File& file) {
  if (last.phase == Phase::kChanged || file.is_new()) return true;
  if (last.phase == Phase::kClosed && ChangeDetector(file).content_differs(last.last_writes))
    return true;
  if (has_exact_stamp(last, now)) {
    return now.stamp.differs_from(last.stamp) &&
           !ChangeDetector(file).was_only_enlarged(last.stamp, now.stamp);
  }
  if (!file.is_local()) return false;
  const Duration modified = now.stamp.modified;
  if (is_same_boot(last, now)) {
    return modified != last.stamp.modified &&
           (modified < last.stamp.modified || modified > last.saved_at + kLastWriteWithin);
  }
  // The last target ended before this boot, unless the clock has been set back.
  timespec uptime{};
  clock_gettime(CLOCK_BOOTTIME, &uptime);
  const Duration booted = wall_time() - to_duration(uptime);
  struct stat status {};
  if (last.saved_at >= booted || fstat(file.fd(), &status) != 0) return false;
  return to_duration(status.st_ctim) > booted && modified != last.stamp.modified &&
         (modified > booted || modified < last.stamp.modified - kMtimeLostToPowerCut);
}

// The files in a block-level copy of a filesystem, such as an LVM snapshot, have the same ids as
// the originals. A copy is detected only by finding the original on another device.
bool is_copy_of(const std::string& other_path, const File& file, std::uint64_t record_id) {
  struct stat own {};
  struct stat other {};
  if (file.is_device() || fstat(file.fd(), &own) != 0 || stat(other_path.c_str(), &other) != 0 ||
      !S_ISREG(other.st_mode) || other.st_dev == own.st_dev) {
    return false;
  }
  const os::Fd opened(::open(other_path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  return opened && identify(opened.get()).record_id == record_id;
}

// Whether a client of `other`, which is different storage, could take `own` for its volume, or
// their claims would share a state file. A read-only snapshot under a name and path of its own
// keeps its default identity, so that an upgrade from 0.1.0 disturbs the clients of neither.
bool could_be_confused(const StorageRecord& own, const StorageRecord& other) {
  if (own.identity != other.identity && own.identity != other.first_identity) return false;
  return (own.was_writable && other.was_writable) || own.path == other.path ||
         own.name_hash == other.name_hash || own.name_hash == other.earlier_name_hash;
}

// The log gives identities as 16 hexadecimal digits, so those stand for themselves.
std::uint64_t identity_from_id(const std::string& id) {
  std::uint64_t identity = 0;
  const char* const end = id.data() + id.size();
  const bool is_number =
      id.size() == 16 && std::from_chars(id.data(), end, identity, 16).ptr == end;
  return is_number && identity != 0 ? identity : hash_of("id " + id);
}

// A file has a record here, and not under its own id, if that is also the id of its original.
std::string record_path_of_copy(const std::string& folder, std::uint64_t record_id,
                                const std::string& absolute) {
  return record_path(folder, hash_of(fmt::format("{} at {}", record_id, absolute)));
}

class IdentityResolver {
 public:
  IdentityResolver(const File& file, const Spec& spec, const StateLocation& location,
                   const LogCallback& sink)
      : file_(file), spec_(spec), location_(location), sink_(sink), id_(identify(file.fd())) {
    current_ = {.name_hash = hash_of(location.name),
                .mount = file.is_device() ? 0 : mount_id_of(resolved_path(spec.path)),
                .was_writable = !spec.read_only,
                .boot = boot_id_hash(),
                .saved_at = wall_time(),
                .stamp = ChangeDetector(file).take_with_content(),
                .path = absolute_path(spec.path),
                .had_id = !spec.id.empty()};
  }

  Result<ResolvedIdentity> run() {
    if (location_.state_folder.empty()) return run_without_state();
    FARBLOCK_TRY(find_record());
    changed_ = previous_ && was_written_since(*previous_, current_, file_);
    FARBLOCK_TRY(refuse_outdated_id());
    FARBLOCK_TRY(refuse_image());
    current_.phase = first_phase();
    current_.last_writes = ChangeDetector(file_).sample(
        previous_ && !changed_ ? previous_->last_writes.offsets : LastWrites::Offsets{});
    if (previous_) {
      current_.was_writable |= previous_->was_writable;
      const bool renamed = previous_->name_hash != current_.name_hash;
      current_.earlier_name_hash = renamed ? previous_->name_hash : previous_->earlier_name_hash;
    }
    std::optional<RecordWriter> writer;
    {
      // Two copies that are opened at once must each see the other's record.
      const os::Fd folder(
          ::open(location_.state_folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
      flock(folder.get(), LOCK_EX);
      if (!previous_) FARBLOCK_TRY(find_record());
      choose_identity();
      current_.first_identity = previous_ ? previous_->first_identity : current_.identity;
      writer.emplace(record_path_, sink_).save(current_);
    }
    // After a power cut, a record that still said "closed" would blame our writes on another.
    writer->sync();
    warn_of_weak_id();
    return ResolvedIdentity{current_, std::move(writer), location_.pool_id != 0};
  }

 private:
  Result<ResolvedIdentity> run_without_state() {
    FARBLOCK_TRY(refuse_image());
    // A device's bare number is the default identity of every disk that may get that number.
    const bool by_number = file_.is_device() && !id_.lost_at.empty();
    current_.identity = !spec_.id.empty() ? identity_from_id(spec_.id)
                        : by_number       ? id_.record_id
                                          : first_identity();
    current_.phase = first_phase();
    warn_of_weak_id();
    return ResolvedIdentity{current_, std::nullopt, location_.pool_id != 0};
  }

  [[nodiscard]] std::string path_of_copy() const {
    return record_path_of_copy(location_.state_folder, id_.record_id, current_.path);
  }

  Result<> find_record() {
    const std::string of_copy = path_of_copy();
    for (const std::string& path : {of_copy, record_path(location_.state_folder, id_.record_id)}) {
      FARBLOCK_TRY(assign(previous_, load_record(record_path_ = path)));
      if (previous_) break;
    }
    if (previous_ && previous_->path != current_.path &&
        is_copy_of(previous_->path, file_, id_.record_id)) {
      record_path_ = of_copy;
      previous_.reset();
    }
    return {};
  }

  // id= overrides what a target cannot detect, but not damage that a target saw under that id. By
  // adding an id= afterwards, the user declares that the change was harmless.
  [[nodiscard]] Result<> refuse_outdated_id() const {
    if (spec_.id.empty() || !previous_ || !previous_->had_id ||
        previous_->phase != Phase::kChanged || previous_->identity != identity_from_id(spec_.id)) {
      return {};
    }
    return fail(Errc::kDataLost,
                "another process changed it while it was served, so its clients must not go on; "
                "give it another id=, or if its content is as they left it, run: rm {}",
                os::shell_word(record_path_));
  }

  // A guest may write an image's signature to a disk that was served as raw. Without a record, a
  // writer's state file or a length equal to size= shows that it was served.
  [[nodiscard]] bool was_served_as_raw() const {
    if (spec_.size_bytes == file_.length_bytes()) return true;
    if (previous_) return !changed_;
    return had_writer_under_default_identity();
  }

  [[nodiscard]] bool had_writer_under_default_identity() const {
    return !location_.state_folder.empty() &&
           access(state_path(location_.state_folder, id_.default_identity).c_str(), F_OK) == 0;
  }

  // An NVMe host takes two volumes with one identity for two paths to one disk, also if they are on
  // different machines. Only a writer from release 0.1.0 is a reason to risk that.
  [[nodiscard]] std::uint64_t first_identity() const {
    // A filesystem may give a new file all the ids of a deleted one, whose record is gone.
    if (location_.pool_id != 0 && !had_writer_under_default_identity()) {
      return hash_of(fmt::format("{} as {}", id_.record_id, location_.pool_id));
    }
    if (!id_.default_is_common || had_writer_under_default_identity()) return id_.default_identity;
    return hash_of(fmt::format("{} in boot {}", id_.record_id, current_.boot));
  }

  [[nodiscard]] Result<> refuse_image() const {
    if (spec_.raw || was_served_as_raw()) return {};
    const auto format = file_.read_format();
    FARBLOCK_TRY(format);
    return check_raw(*format, spec_.path);
  }

  [[nodiscard]] Phase first_phase() const {
    if (spec_.read_only) return Phase::kClosed;
    // A device counts a write only when it leaves the page cache, where another's may still be.
    const bool is_settled =
        file_.is_device() && previous_ && !changed_ && has_exact_stamp(*previous_, current_);
    return file_.is_local() || is_settled ? Phase::kIdle : Phase::kWriting;
  }

  void choose_identity() {
    if (!spec_.id.empty()) {
      current_.identity = identity_from_id(spec_.id);
      return;
    }
    current_.identity = previous_ ? previous_->identity : first_identity();
    if (changed_ || current_.identity == 0) {
      return renew_identity(current_.identity == 0 ? "has a damaged record"
                                                   : "was written since it was last served");
    }
    if (previous_ && previous_->path == current_.path &&
        previous_->name_hash == current_.name_hash &&
        previous_->was_writable == current_.was_writable) {
      return;
    }
    if (file_.is_new() && id_.lost_at.empty()) return;
    // Only a copy with the same ids can have this identity, and a pool has too many records to
    // read.
    const bool is_unique = location_.pool_id != 0 && current_.identity != id_.default_identity;
    if (is_unique && !previous_ && record_path_ != path_of_copy()) return;
    for (const StorageRecord& other : load_records(location_.state_folder, record_path_)) {
      if (!could_be_confused(current_, other)) continue;
      current_.identity = other.identity;
      return renew_identity("cannot be shown to be what was served from " + other.path);
    }
  }

  void renew_identity(const std::string& why) {
    const std::uint64_t earlier = std::exchange(current_.identity, os::random_id());
    if (file_.is_new()) return;
    // A pool's volume takes no id=, so nothing can bring its earlier identity back.
    const bool may_return = earlier != 0 && location_.pool_id == 0;
    if (location_.pool_id != 0 && changed_)
      unlink(state_path(location_.state_folder, earlier).c_str());
    log(sink_, LogLevel::kWarning,
        "volume {}: {} {}, so it counts as a new volume, and clients of the earlier one get "
        "errors{}",
        location_.name, spec_.path, why,
        !may_return ? ""
                    : fmt::format("; if it is the same, add ,id={:016x} and then restart those "
                                  "clients or their bridges",
                                  earlier));
  }

  void warn_of_weak_id() const {
    if (id_.lost_at.empty() || !spec_.id.empty() || file_.in_memory()) return;
    log(sink_, LogLevel::kWarning,
        "volume {}: {} has no id of its own, so it counts as a new volume after {}; {}",
        location_.name, spec_.path, id_.lost_at,
        location_.pool_id != 0
            ? "to avoid that, keep the pool on a filesystem that records birth times"
            : fmt::format("if this name always leads to the same disk, add ,id={:016x}",
                          current_.identity));
  }

  const File& file_;
  const Spec& spec_;
  const StateLocation& location_;
  const LogCallback& sink_;
  const StorageId id_;
  std::string record_path_;
  std::optional<StorageRecord> previous_;
  StorageRecord current_;
  bool changed_ = false;
};

}  // namespace

Result<ResolvedIdentity> resolve_identity(const File& file, const Spec& spec,
                                          const StateLocation& location, const LogCallback& sink) {
  return IdentityResolver(file, spec, location, sink).run();
}

fs::path unmounted_folder_above(const fs::path& file) {
  const std::unique_ptr<FILE, int (*)(FILE*)> table(setmntent("/etc/fstab", "re"), endmntent);
  const fs::path mounted = mount_point_of(file.parent_path());
  mntent entry{};
  std::array<char, 4096> text;
  while (table && getmntent_r(table.get(), &entry, text.data(), text.size()) != nullptr) {
    // Without a slash at its end.
    fs::path folder = (fs::path(entry.mnt_dir) / "").parent_path();
    if (folder != mounted && lies_in(folder, mounted) && lies_in(file, folder)) return folder;
  }
  return {};
}

bool was_served(const Spec& spec, const StateLocation& location) {
  return spec.kind == Kind::kFile && last_record_at(spec.path, location).has_value();
}

Traces find_traces(const Spec& spec, const std::string& state_folder) {
  if (spec.kind != Kind::kFile || state_folder.empty()) return {};
  const os::Fd file(::open(spec.path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOFOLLOW));
  if (!file) return {};
  const std::uint64_t record_id = identify(file.get()).record_id;
  const std::string absolute = absolute_path(spec.path);
  for (const std::string& path : {record_path_of_copy(state_folder, record_id, absolute),
                                  record_path(state_folder, record_id)}) {
    const auto record = load_record(path).value_or(std::nullopt);
    if (!record) continue;
    // It may be the record of a hard link, or of the original of a copied filesystem.
    const os::Fd other(record->path == absolute
                           ? -1
                           : ::open(record->path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (other && identify(other.get()).record_id == record_id) return {};
    return {path, state_path(state_folder, record->identity)};
  }
  return {};
}

void Traces::remove() const {
  if (record.empty()) return;
  unlink(state_file.c_str());
  unlink(record.c_str());
}

bool remove_blank_file(const Spec& spec, const StateLocation& location, std::uint64_t identity) {
  // Its locks keep other processes out until it is gone.
  const auto file =
      File::open({.kind = Kind::kFile, .path = spec.path, .lock_timeout = spec.lock_timeout});
  const bool is_blank = file && lseek(file->fd(), 0, SEEK_DATA) < 0 && errno == ENXIO;
  if (!is_blank) return false;
  const std::uint64_t record_id = identify(file->fd()).record_id;
  if (unlink(spec.path.c_str()) != 0) return false;
  if (location.state_folder.empty()) return true;
  // Otherwise check_blank_id() would refuse to create it again.
  unlink(state_path(location.state_folder, identity).c_str());
  // A record with another first identity is also that of an earlier file with the same inode.
  const std::string path = record_path(location.state_folder, record_id);
  const auto record = load_record(path).value_or(std::nullopt);
  if (record && record->first_identity == identity) unlink(path.c_str());
  return true;
}

Result<> check_creation(const Spec& spec, const StateLocation& location) {
  const fs::path file = resolved_path(spec.path);
  std::error_code ignored;
  // Opening it fails by itself.
  if (!fs::is_directory(file.parent_path(), ignored)) return {};
  if (mount_point_of(file.parent_path()) == "/dev" && !lies_in(file, "/dev/shm")) {
    return fail(Errc::kNotFound, "there is no such device, and size= makes no file in /dev");
  }
  const std::string remedy =
      "mount it, or for a blank disk here, run: touch " + os::shell_word(spec.path);
  const auto last = last_record_at(spec.path, location);
  if (last && last->mount != mount_id_of(file.parent_path())) {
    return fail(Errc::kNotFound, "it is missing, and so is the filesystem that held it; {}",
                remedy);
  }
  if (const fs::path folder = unmounted_folder_above(file); !last && !folder.empty()) {
    return fail(Errc::kNotFound,
                "it is missing, and so is the filesystem that /etc/fstab has at {}; {}",
                folder.string(), remedy);
  }
  return {};
}

Result<> check_blank_id(const Spec& spec, const StateLocation& location) {
  if (spec.id.empty() || location.state_folder.empty()) return {};
  struct stat status {};
  const bool is_blank = stat(spec.path.c_str(), &status) == 0
                            ? S_ISREG(status.st_mode) && status.st_size == 0
                            : errno == ENOENT;
  if (!is_blank ||
      access(state_path(location.state_folder, identity_from_id(spec.id)).c_str(), F_OK) != 0) {
    return {};
  }
  return fail(Errc::kNotFound,
              "it is missing or empty, and a blank disk would pass for the volume that had this "
              "id=; put the file back, or for a blank disk give it another id=");
}

}  // namespace farblock::volume
