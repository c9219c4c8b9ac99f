#include "volume/identity/storage_record.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <condition_variable>
#include <filesystem>
#include <mutex>

#include "os/bytes.h"
#include "os/error.h"
#include "os/file.h"
#include "os/process/folders.h"
#include "os/thread/thread.h"
#include "volume/identity/storage_id.h"

namespace farblock::volume {
namespace {

constexpr std::uint64_t kStorageMagic = 0x45524f54534b4246;  // "FBKSTORE"
constexpr std::uint32_t kStorageVersion = 1;
constexpr std::string_view kStoragePrefix = "storage-";
constexpr Duration kWaitForStateFolder = std::chrono::seconds(1);

// The path follows it. Both fit one sector, which a power cut does not tear, unless the path is
// very long; and that changes only when the volume is opened.
struct StoredRecord {
  Le64 magic;
  Le32 version;
  Le32 phase;
  Le64 checksum;  // Of all that is stored, with this field zero.
  Le64 identity;
  Le64 first_identity;
  Le64 name_hash;
  Le64 earlier_name_hash;
  Le64 mount;
  Le64 boot;
  Le64 saved_at_ns;
  Le64 size_bytes;
  Le64 modified_ns;
  Le64 device_instance;
  Le64 sectors;
  Le64 start_hash;
  std::array<Le64, LastWrites::kCount> last_write_offsets;
  Le64 last_writes_hash;
  Le16 was_writable;
  Le16 had_id;
  Le32 path_bytes;
};
static_assert(sizeof(StoredRecord) == 152);

std::string joined(const StoredRecord& stored, std::string_view path) {
  return raw_text_of(stored).append(path);
}

std::string encode(const StorageRecord& record) {
  const ChangeStamp& stamp = record.stamp;
  StoredRecord stored{kStorageMagic,
                      kStorageVersion,
                      static_cast<std::uint32_t>(record.phase),
                      0,
                      record.identity,
                      record.first_identity,
                      record.name_hash,
                      record.earlier_name_hash,
                      record.mount,
                      record.boot,
                      static_cast<std::uint64_t>(record.saved_at.count()),
                      stamp.size_bytes,
                      static_cast<std::uint64_t>(stamp.modified.count()),
                      stamp.device_instance,
                      stamp.sectors,
                      stamp.start_hash,
                      {record.last_writes.offsets[0], record.last_writes.offsets[1]},
                      record.last_writes.hash,
                      static_cast<std::uint16_t>(record.was_writable),
                      static_cast<std::uint16_t>(record.had_id),
                      static_cast<std::uint32_t>(record.path.size())};
  stored.checksum = hash_of(joined(stored, record.path));
  return os::padded_to_a_block(joined(stored, record.path));
}

StorageRecord decode(StoredRecord stored, Bytes rest) {
  if (stored.magic != kStorageMagic || stored.path_bytes > rest.size()) return {};
  const std::string path(text_of(rest.first(stored.path_bytes)));
  const std::uint64_t checksum = std::exchange(stored.checksum, Le64(0));
  if (checksum != hash_of(joined(stored, path))) return {};
  return {stored.identity,
          stored.first_identity,
          stored.name_hash,
          stored.earlier_name_hash,
          stored.mount,
          stored.was_writable != 0,
          static_cast<StorageRecord::Phase>(stored.phase.get()),
          stored.boot,
          Duration(stored.saved_at_ns.get()),
          {stored.size_bytes, Duration(stored.modified_ns.get()), stored.device_instance,
           stored.sectors, stored.start_hash},
          {{stored.last_write_offsets[0], stored.last_write_offsets[1]}, stored.last_writes_hash},
          path,
          stored.had_id != 0};
}

}  // namespace

std::string record_path(const std::string& folder, std::uint64_t record_id) {
  return fmt::format("{}/{}{:016x}", folder, kStoragePrefix, record_id);
}

Result<std::optional<StorageRecord>> load_record(const std::string& path) {
  const os::Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file && errno == ENOENT) return std::nullopt;
  std::array<std::byte, sizeof(StoredRecord) + PATH_MAX> content;
  const ssize_t got = file ? read(file.get(), content.data(), content.size()) : -1;
  if (got < 0) return fail_errno("cannot read its record {}", path);
  // A full filesystem or a power cut came before its first content.
  if (got == 0) return std::nullopt;
  Bytes rest(content.data(), static_cast<std::size_t>(got));
  const auto stored = take<StoredRecord>(rest);
  if (!stored) return StorageRecord{};
  if (stored->magic == kStorageMagic && stored->version != kStorageVersion) {
    return fail(Errc::kUnsupported, "its record {} has version {}; upgrade farblock", path,
                stored->version.get());
  }
  return decode(*stored, rest);
}

std::vector<StorageRecord> load_records(const std::string& folder, const std::string& except_path) {
  const std::filesystem::path except = std::filesystem::path(except_path).filename();
  std::vector<StorageRecord> records;
  for (const std::filesystem::path& entry : os::paths_in(folder)) {
    const std::filesystem::path name = entry.filename();
    if (!name.native().starts_with(kStoragePrefix) || name == except) continue;
    auto record = load_record(entry).value_or(std::nullopt);
    if (record) records.push_back(std::move(*record));
  }
  return records;
}

struct RecordWriter::State {
  std::string path;
  LogCallback sink;
  os::Fd file;
  bool failing = false;

  std::mutex mutex;
  std::condition_variable done;
  std::optional<std::string> waiting;  // The newest content, if it is not yet being written.
  bool writing = false;                // That thread alone uses `file` and `failing`.

  void report(bool succeeded) {
    if (std::exchange(failing, !succeeded) || succeeded) return;
    log(sink, LogLevel::kWarning,
        "cannot write {}: {}; until that works, a restart may give its volume's clients errors",
        path, errno_error(errno).message);
  }

  void write(const std::string& content) {
    if (!file) file = os::open_for_overwriting(path);
    if (!file) return report(false);
    errno = ENOSPC;  // What a short write means.
    report(std::cmp_equal(pwrite(file.get(), content.data(), content.size(), 0), content.size()));
  }

  // False if another thread is writing, and will write this too.
  bool enqueue(const StorageRecord& record) {
    const std::lock_guard lock(mutex);
    waiting = encode(record);
    return !std::exchange(writing, true);
  }

  void write_all() {
    std::unique_lock lock(mutex);
    while (const auto content = std::exchange(waiting, std::nullopt)) {
      lock.unlock();
      write(*content);
      lock.lock();
    }
    writing = false;
    done.notify_all();
  }
};

RecordWriter::RecordWriter(std::string path, LogCallback sink)
    : state_(new State{std::move(path), std::move(sink)}) {}

void RecordWriter::save(const StorageRecord& record) {
  if (state_->enqueue(record)) state_->write_all();
}

void RecordWriter::save_without_hanging(const StorageRecord& record) {
  if (!state_->enqueue(record)) return;
  if (!os::run_in_background([state = state_] { state->write_all(); })) state_->write_all();
  std::unique_lock lock(state_->mutex);
  state_->done.wait_for(lock, kWaitForStateFolder, [this] { return !state_->writing; });
}

void RecordWriter::sync() {
  std::unique_lock lock(state_->mutex);
  state_->done.wait(lock, [this] { return !state_->writing; });
  if (state_->failing) return;
  const os::Fd folder = os::open_folder_of(state_->path);
  state_->report(fsync(state_->file.get()) == 0 && fsync(folder.get()) == 0);
}

}  // namespace farblock::volume
