// The nbdkit plugin: its parameters, and nbdkit's calls on the disk that all connections share.
#define NBDKIT_API_VERSION 2
#define THREAD_MODEL NBDKIT_THREAD_MODEL_PARALLEL

#include <nbdkit-plugin.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <filesystem>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "byte_disk.h"
#include "client_check.h"
#include "consistent_reader.h"
#include "extent_cache.h"
#include "os/error.h"
#include "os/process/core_dumps.h"
#include "os/text/lists.h"
#include "os/text/spelling.h"
#include "os/text/units.h"

namespace farblock::nbd {
namespace {

constexpr const char* kHelp =
    "address=ADDRESS     (required) The volume, such as tcp://HOST/VOLUME or shm:SOCKET/VOLUME.\n"
    "                    Repeat it for other paths to the same volume.\n"
    "key-file=PATH       The key that the target asks for.\n"
    "io-timeout=SECONDS  How long requests wait for a lost target (30). 0 is without limit.\n"
    "snapshot=true       Export one moment of the volume, read-only, while its writer goes on.\n"
    "allow-inconsistent=true\n"
    "                    Let a read-only export go on while another client writes the volume.\n"
    "insecure=true       Serve everyone who can reach nbdkit, also on the network.";

// Smaller requests cost a whole page on most storage.
constexpr std::uint32_t kMinPreferredBytes = 4096;
// What NBD clients assume of any server.
constexpr std::uint32_t kMaxRequestBytes = 32 * 1024 * 1024;

// The disk is open only while it has connections, so that an idle nbdkit holds no claim.
struct SharedDisk {
  std::unique_ptr<ByteDisk> disk;
  std::unique_ptr<ConsistentReader> reader;  // Null if reads are not checked.
  std::unique_ptr<ExtentCache> extents;
  std::size_t connections = 0;
};

struct State {
  std::vector<std::string> addresses;
  DiskOptions options;
  bool allow_inconsistent = false;
  bool insecure = false;
  ClientCheck clients;
  std::atomic<bool> closing_flush_failed = false;  // Until a client's flush has reported it.
  std::mutex mutex;
  SharedDisk for_reading;  // Under `nbdkit -r`, or a filter that never writes.
  SharedDisk for_writing;
};

State& state() {
  static State instance;
  return instance;
}

int errno_of(Errc code) {
  switch (code) {
    case Errc::kNoSpace: return ENOSPC;
    case Errc::kReadOnly: return EROFS;
    case Errc::kAccessDenied:
    case Errc::kFenced: return EPERM;
    case Errc::kInvalidArgument:
    case Errc::kOutOfRange: return EINVAL;
    case Errc::kNoResources: return ENOMEM;
    case Errc::kUnsupported: return EOPNOTSUPP;
    default: return EIO;
  }
}

int report(const Error& error) {
  nbdkit_error("%s", error.message.c_str());
  nbdkit_set_error(errno_of(error.code));
  return -1;
}

int answer(const Result<>& result) { return result ? 0 : report(result.error()); }

void log_line(LogLevel level, std::string_view line) {
  const auto log = level >= LogLevel::kWarning ? nbdkit_error : nbdkit_debug;
  log("%.*s", static_cast<int>(line.size()), line.data());
}

// ---- Parameters ----

// nbdkit leaves its working folder when it goes to the background.
std::string with_absolute_socket(std::string_view address) {
  const std::size_t colon = address.find(':');
  if (colon == std::string_view::npos) return std::string(address);
  const std::string scheme(address.substr(0, colon + 1));
  std::string_view path = address.substr(colon + 1);
  if (path.starts_with("//")) path.remove_prefix(2);
  const bool local = lower_case(scheme) == "shm:" || lower_case(scheme) == "vhost:";
  if (!local || path.empty()) return std::string(address);
  std::error_code failed;
  const std::filesystem::path absolute = std::filesystem::absolute(path, failed);
  return failed ? std::string(address) : scheme + absolute.string();
}

Error unknown_parameter(std::string_view name) {
  const std::vector<std::string> names{"address",  "key-file",           "io-timeout",
                                       "snapshot", "allow-inconsistent", "insecure"};
  const auto nearest = nearest_word(name, names);
  return make_error(
      Errc::kInvalidArgument, "unknown parameter '{}'; {}", printable(name),
      nearest ? "the nearest valid one is '" + *nearest + "'" : "there are " + join(names, ", "));
}

int configure(const char* parameter, const char* value) {
  const std::string_view name = parameter;
  if (name == "address") {
    state().addresses.push_back(with_absolute_socket(value));
  } else if (name == "key-file") {
    if (answer(assign(state().options.key, Key::load(value))) == -1) return -1;
  } else if (name == "io-timeout") {
    const auto timeout = parse_duration(value, true);
    if (!timeout) return report(fail(timeout.error(), "io-timeout").value());
    state().options.io_timeout = *timeout;
  } else if (name == "allow-inconsistent" || name == "insecure" || name == "snapshot") {
    const int chosen = nbdkit_parse_bool(value);
    if (chosen == -1) return -1;
    (name == "insecure"   ? state().insecure
     : name == "snapshot" ? state().options.snapshot
                          : state().allow_inconsistent) = chosen != 0;
  } else {
    return report(unknown_parameter(name));
  }
  return 0;
}

int complete_configuration() {
  state().options.log = log_line;
  if (state().addresses.empty()) {
    nbdkit_error("no volume is given; add address=tcp://HOST/VOLUME or address=shm:SOCKET/VOLUME");
    return -1;
  }
  // nbdkit has set 0022, which the command of --run would inherit for its copy of the volume.
  umask(0077);
  os::keep_memory_out_of_core_dumps();
  if (state().insecure) return 0;
  return answer(assign(state().clients, ClientCheck::for_this_server()));
}

// ---- Opening ----

Result<Disk> open_disk(bool writable) {
  DiskOptions options = state().options;
  options.writable = writable;
  return Disk::open(state().addresses, options);
}

// Tries the volume while the user still sees errors. It is done in a child, because nbdkit is about
// to fork, and what the RDMA libraries keep from their first use does not work after that.
int try_volume() {
  // An inherited SIG_IGN would take the child's status away.
  const auto inherited = std::signal(SIGCHLD, SIG_DFL);
  const pid_t child = fork();
  if (child == 0) {
    const bool opened = open_disk(false).map_error(report).has_value();  // And closed again.
    _exit(opened ? 0 : 1);
  }
  int status = 0;
  const bool ended = child > 0 && TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) == child;
  if (!ended) nbdkit_error("cannot run a process to try the volume: %m");
  if (WIFSIGNALED(status)) nbdkit_error("signal %d ended the try of the volume", WTERMSIG(status));
  static_cast<void>(std::signal(SIGCHLD, inherited));
  return ended && status == 0 ? 0 : -1;
}

// A volume that is read-only, or is so for our key, is exported read-only.
Result<std::unique_ptr<ByteDisk>> open_export(bool writable) {
  auto disk = open_disk(writable);
  if (disk) return ByteDisk::open(std::move(*disk), writable);
  const Errc code = disk.error().code;
  if (!writable || (code != Errc::kReadOnly && code != Errc::kAccessDenied)) {
    return fail(disk.error());
  }
  log_line(LogLevel::kInfo, disk.error().message);
  return open_export(false);
}

void* open_connection(int read_only) {
  const std::lock_guard lock(state().mutex);
  const bool writes = read_only == 0 && !state().options.snapshot;
  SharedDisk& shared = writes ? state().for_writing : state().for_reading;
  if (shared.connections == 0) {
    if (answer(assign(shared.disk, open_export(writes))) == -1) return nullptr;
    if (!shared.disk->writable() && !state().allow_inconsistent) {
      shared.reader = std::make_unique<ConsistentReader>(*shared.disk);
    }
    shared.extents = std::make_unique<ExtentCache>(*shared.disk, shared.reader.get());
  }
  ++shared.connections;
  return &shared;
}

void close_disk(SharedDisk& shared) {
  // The next Disk could not tell whether this one's unflushed writes were lost.
  if (shared.disk != nullptr && shared.disk->writable() && answer(shared.disk->flush()) == -1) {
    state().closing_flush_failed = true;
  }
  shared.extents.reset();
  shared.reader.reset();
  shared.disk.reset();
}

void close_connection(void* handle) {
  const std::lock_guard lock(state().mutex);
  SharedDisk& shared = *static_cast<SharedDisk*>(handle);
  if (--shared.connections == 0) close_disk(shared);
}

// Once nbdkit has been told to stop, it ends connections without closing them.
void close_disks() {
  close_disk(state().for_writing);
  close_disk(state().for_reading);
}

// ---- A connection ----

ByteDisk& disk_of(void* handle) { return *static_cast<SharedDisk*>(handle)->disk; }

IoOptions options_of(std::uint32_t flags) {
  return {.force_unit_access = (flags & NBDKIT_FLAG_FUA) != 0,
          .unmap = (flags & NBDKIT_FLAG_MAY_TRIM) != 0};
}

int block_sizes(void* handle, std::uint32_t* minimum, std::uint32_t* preferred,
                std::uint32_t* maximum) {
  *minimum = disk_of(handle).alignment_bytes();
  *preferred = std::max(disk_of(handle).block_size_bytes(), kMinPreferredBytes);
  *maximum = kMaxRequestBytes;
  return 0;
}

int read_bytes(void* handle, void* data, std::uint32_t size_bytes, std::uint64_t offset_bytes,
               std::uint32_t /*flags*/) {
  const SharedDisk& shared = *static_cast<SharedDisk*>(handle);
  const std::span bytes(static_cast<std::byte*>(data), size_bytes);
  return answer(shared.reader != nullptr ? shared.reader->read(offset_bytes, bytes)
                                         : shared.disk->read(offset_bytes, bytes));
}

int write_bytes(void* handle, const void* data, std::uint32_t size_bytes,
                std::uint64_t offset_bytes, std::uint32_t flags) {
  return answer(disk_of(handle).write(
      offset_bytes, {static_cast<const std::byte*>(data), size_bytes}, options_of(flags)));
}

int zero_bytes(void* handle, std::uint32_t size_bytes, std::uint64_t offset_bytes,
               std::uint32_t flags) {
  return answer(disk_of(handle).write_zeroes(offset_bytes, size_bytes, options_of(flags)));
}

int flush_disk(void* handle, std::uint32_t /*flags*/) {
  if (answer(disk_of(handle).flush()) == -1) return -1;
  if (!disk_of(handle).writable() || !state().closing_flush_failed.exchange(false)) return 0;
  return report({Errc::kDataLost, "cannot flush: writes of earlier connections may be lost"});
}

int trim_bytes(void* handle, std::uint32_t size_bytes, std::uint64_t offset_bytes,
               std::uint32_t flags) {
  if (answer(disk_of(handle).discard(offset_bytes, size_bytes)) == -1) return -1;
  return options_of(flags).force_unit_access ? flush_disk(handle, 0) : 0;
}

int list_extents(void* handle, std::uint32_t size_bytes, std::uint64_t offset_bytes,
                 std::uint32_t flags, nbdkit_extents* list) {
  const auto found = static_cast<SharedDisk*>(handle)->extents->find(offset_bytes, size_bytes);
  if (!found) return report(found.error());
  const ExtentMap& map = **found;
  const auto end_of = [](const Extent& extent) { return extent.offset_bytes + extent.size_bytes; };
  auto data = std::ranges::upper_bound(map.data, offset_bytes, {}, end_of);
  const std::uint64_t end = std::min(offset_bytes + size_bytes, map.end_bytes);
  for (std::uint64_t at = offset_bytes; at < end;) {
    const std::uint64_t next_data = data == map.data.end() ? map.end_bytes : data->offset_bytes;
    const bool is_hole = at < next_data;
    const std::uint64_t stop = std::min(is_hole ? next_data : end_of(*data++), end);
    const std::uint32_t type = is_hole ? NBDKIT_EXTENT_HOLE | NBDKIT_EXTENT_ZERO : 0;
    if (nbdkit_add_extent(list, at, stop - at, type) == -1) return -1;
    if ((flags & NBDKIT_FLAG_REQ_ONE) != 0) break;
    at = stop;
  }
  return 0;
}

nbdkit_plugin& definition() {
  static const std::string version_text(version());
  static nbdkit_plugin plugin = {
      .name = "farblock",
      .version = version_text.c_str(),
      .description = "Exports a farblock volume.",
      .config = configure,
      .config_complete = complete_configuration,
      .config_help = kHelp,
      .open = open_connection,
      .close = close_connection,
      .get_size = [](void* handle) -> std::int64_t { return disk_of(handle).size_bytes(); },
      .can_write = [](void* handle) { return disk_of(handle).writable() ? 1 : 0; },
      .can_fua = [](void*) { return NBDKIT_FUA_NATIVE; },
      .pread = read_bytes,
      .pwrite = write_bytes,
      .flush = flush_disk,
      .trim = trim_bytes,
      .zero = zero_bytes,
      .magic_config_key = "address",
      .can_multi_conn = [](void*) { return 1; },
      .extents = list_extents,
      .preconnect = [](int) { return answer(state().clients.admit()); },
      .get_ready = try_volume,
      .cleanup = close_disks,
      .block_size = block_sizes,
  };
  return plugin;
}

}  // namespace
}  // namespace farblock::nbd

NBDKIT_REGISTER_PLUGIN(farblock::nbd::definition())
