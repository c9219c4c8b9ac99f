#include "export/state_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdio>

#include "os/bytes.h"
#include "os/error.h"
#include "os/fd.h"
#include "os/file.h"
#include "os/host.h"
#include "os/random.h"

namespace farblock::exports {
namespace {

constexpr std::uint64_t kMagic = 0x45544154534b4246;  // "FBKSTATE"
constexpr std::uint32_t kVersion = 1;

// The holder's name follows it, then the note's length (2 bytes) and the note, then zeros. Release
// 0.1.0 writes and reads only up to the name. More may be appended without raising the version.
struct Record {
  Le64 magic;
  Le32 version;
  Le16 claimed;
  Le16 holder_bytes;
  Le64 generation;
  Le64 failed_syncs;
};
static_assert(sizeof(Record) == 32);

bool write_at(const os::Fd& file, Bytes content, std::size_t offset_bytes) {
  errno = ENOSPC;  // What a short write means.
  return std::cmp_equal(
      pwrite(file.get(), content.data(), content.size(), static_cast<off_t>(offset_bytes)),
      content.size());
}

bool write_count(const os::Fd& file, Le64 failed_syncs) {
  return write_at(file, bytes_of(failed_syncs), offsetof(Record, failed_syncs));
}

// Unless the names are very long or many stateless clients are remembered, all changes lie in one
// sector, which a power cut cannot tear.
std::string content_of(const VolumeState& state) {
  const Record record{kMagic,
                      kVersion,
                      static_cast<std::uint16_t>(state.claimed),
                      static_cast<std::uint16_t>(state.holder.size()),
                      state.generation,
                      state.failed_syncs};
  const Le16 note_bytes = static_cast<std::uint16_t>(state.note.size());
  std::string content = raw_text_of(record) + state.holder + raw_text_of(note_bytes) + state.note;
  return os::padded_to_a_block(std::move(content));
}

bool is_out_of_space() { return errno == ENOSPC || errno == EDQUOT; }

// On failure it is not open, and errno says why.
os::Fd write_temporary(const std::string& path, const VolumeState& state) {
  const std::string content = content_of(state);
  os::Fd file = os::open_for_overwriting(path, O_TRUNC);
  if (!file || !write_at(file, bytes_of_text(content), 0) || fdatasync(file.get()) != 0) return {};
  return file;
}

Failure cannot_write(const std::string& path) {
  return fail_errno("cannot write the state file {}", path);
}

}  // namespace

Result<VolumeState> StateFile::load() const {
  const os::Fd file(open(path_.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file && errno == ENOENT) return VolumeState{};
  std::array<std::byte, 4096> content{};
  const ssize_t got = file ? read(file.get(), content.data(), content.size()) : -1;
  if (got < 0) return fail_errno("cannot read the state file {}", path_);
  Bytes rest(content.data(), static_cast<std::size_t>(got));
  const auto record = take<Record>(rest);
  if (record && record->magic == kMagic && record->version != kVersion) {
    return fail(Errc::kUnsupported, "the state file {} has version {}; upgrade farblock", path_,
                record->version.get());
  }
  if (!record || record->magic != kMagic || record->holder_bytes > rest.size()) {
    return fail(Errc::kIo, "the state file {} is damaged; stop the volume's writers and remove it",
                path_);
  }
  VolumeState state{record->generation, record->failed_syncs, record->claimed != 0,
                    std::string(text_of(rest.first(record->holder_bytes)))};
  rest = rest.subspan(record->holder_bytes);
  const std::uint16_t note_bytes = take<Le16>(rest).value_or(0);
  state.note = text_of(rest).substr(0, note_bytes);
  return state;
}

void StateFile::reserve() {
  if (access(path_.c_str(), F_OK) != 0 && errno == ENOENT) static_cast<void>(save({}));
}

Result<> StateFile::save(const VolumeState& state) {
  const std::string temporary = path_ + ".new";
  const os::Fd file = write_temporary(temporary, state);
  const auto replace = [&] {
    const std::lock_guard lock(mutex_);
    return (noted_ <= state.failed_syncs || write_count(file, noted_)) &&
           std::rename(temporary.c_str(), path_.c_str()) == 0;
  };
  if (!file || !replace()) return is_out_of_space() ? save_in_place(state) : cannot_write(path_);
  const os::Fd folder = os::open_folder_of(path_);
  if (!folder || fsync(folder.get()) != 0) return cannot_write(path_);
  return {};
}

Result<> StateFile::save_in_place(VolumeState state) {
  const Failure no_space = cannot_write(path_);
  const os::Fd file(open(path_.c_str(), O_WRONLY | O_CLOEXEC));
  if (!file) return no_space;
  {
    const std::lock_guard lock(mutex_);
    state.failed_syncs = std::max(state.failed_syncs, noted_);
    if (!write_at(file, bytes_of_text(content_of(state)), 0)) return cannot_write(path_);
  }
  if (fdatasync(file.get()) != 0) return cannot_write(path_);
  return {};
}

Result<> StateFile::note_failed_syncs(std::uint64_t count) {
  const std::lock_guard lock(mutex_);
  noted_ = std::max(noted_, count);
  const os::Fd file(open(path_.c_str(), O_WRONLY | O_CLOEXEC));
  if (file && write_count(file, noted_)) return {};
  if (errno != ENOENT) return cannot_write(path_);
  // No writer has claimed the volume.
  const std::string temporary = path_ + ".first";
  if (!write_temporary(temporary, {.failed_syncs = noted_}) ||
      std::rename(temporary.c_str(), path_.c_str()) != 0) {
    return cannot_write(path_);
  }
  return {};
}

std::uint64_t boot_id() {
  const std::string id = os::boot_id();
  // Without it, every restart of the process has to count as one of the host.
  return id.empty() ? os::random_id() : stable_hash(id);
}

}  // namespace farblock::exports
