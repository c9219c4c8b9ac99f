// Reading and replacing a volume's state file.
#include "target/state_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cstdio>

#include "os/bytes.h"
#include "os/error.h"
#include "os/fd.h"
#include "os/random.h"

namespace farblock::target {
namespace {

constexpr std::uint64_t kMagic = 0x45544154534b4246;  // "FBKSTATE"
constexpr std::uint32_t kVersion = 1;

// A later release may append to it without raising the version.
struct Record {
  Le64 magic;
  Le32 version;
  Le32 claimed;
  Le64 generation;
  Le64 failed_syncs;
};
static_assert(sizeof(Record) == 32);

Result<> replace_file(const std::string& path, Bytes content) {
  const std::string draft = path + ".new";
  const os::Fd file(open(draft.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
  if (!file) return fail(errno_error(errno));
  errno = ENOSPC;  // What a short write means.
  if (write(file.get(), content.data(), content.size()) != static_cast<ssize_t>(content.size()) ||
      fdatasync(file.get()) != 0 || std::rename(draft.c_str(), path.c_str()) != 0) {
    return fail(errno_error(errno));
  }
  const std::string parent = path.substr(0, path.rfind('/') + 1);
  const os::Fd folder(open(parent.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!folder || fsync(folder.get()) != 0) return fail(errno_error(errno));
  return {};
}

}  // namespace

std::string state_path(const std::string& folder, std::uint64_t identity) {
  return fmt::format("{}/volume-{:016x}", folder, identity);
}

Result<VolumeState> load_state(const std::string& path) {
  const os::Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file && errno == ENOENT) return VolumeState{};
  Record record{};
  const ssize_t got = file ? read(file.get(), &record, sizeof(record)) : -1;
  if (got < 0) return fail_errno("cannot read the state file {}", path);
  if (got != sizeof(record) || record.magic != kMagic) {
    return fail(Errc::kIo, "the state file {} is damaged; stop the volume's writers and remove it",
                path);
  }
  if (record.version != kVersion) {
    return fail(Errc::kUnsupported, "the state file {} has version {}; upgrade farblock", path,
                record.version.get());
  }
  return VolumeState{record.generation, record.failed_syncs, record.claimed != 0};
}

Result<> save_state(const std::string& path, const VolumeState& state) {
  const Record record{kMagic, kVersion, state.claimed ? 1U : 0U, state.generation,
                      state.failed_syncs};
  if (auto saved = replace_file(path, bytes_of(record)); !saved) {
    return fail(saved.error(), "cannot write the state file {}", path);
  }
  return {};
}

std::uint64_t boot_id() {
  const os::Fd file(open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC));
  std::array<unsigned char, 36> text{};
  // Without it, every restart of the process has to count as one of the host.
  if (!file || read(file.get(), text.data(), text.size()) <= 0) return os::random_id();
  std::uint64_t hash = 0xcbf29ce484222325;  // FNV-1a
  for (const unsigned char letter : text) hash = (hash ^ letter) * 0x100000001b3;
  return hash;
}

}  // namespace farblock::target
