// `farblock create`, `farblock snapshot` and `farblock delete`.
#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "block/limit_text.h"
#include "cli/commands.h"
#include "cli/disk/listed_volume.h"
#include "cli/tool_flags.h"
#include "os/clock.h"
#include "os/text/units.h"
#include "protocol/nvme/names.h"
#include "service/log/log_text.h"

namespace farblock::cli {
namespace {

using initiator::PoolCommandResult;
using protocol::PoolRequest;

constexpr const char* kPoolAddressForms =
    "An address is tcp://HOST[:PORT]/VOLUME, rdma://..., ucx://... or shm:SOCKET/VOLUME.\n"
    "The target needs a pool. Repeating the command is safe.";

// Says so, and then lets the signal end the process, so that a shell's loop ends too.
void on_interrupted_wait(int number) {
  constexpr std::string_view kNote =
      "\nfarblock: interrupted, but the target goes on; run the same command to wait for it\n";
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kNote.data(), kNote.size());
  raise(number);
}

/// Shows a command's progress on a terminal once it has taken a while, and explains an interrupt.
class PoolWait {
 public:
  PoolWait() = default;
  PoolWait(const PoolWait&) = delete;
  ~PoolWait() {
    if (drawn_) std::fputs("\r\x1b[K", stderr);
    if (started_) replace_handlers(on_interrupted_wait, SIG_DFL);
  }

  void update(const Progress& progress) {
    if (!started_) {
      started_ = os::now();
      replace_handlers(SIG_DFL, on_interrupted_wait);
    }
    if (!on_terminal_ || os::now() - *started_ < kQuietFor) return;
    drawn_ = true;
    std::fprintf(stderr, "\r%s\x1b[K", text_of(progress).c_str());
  }

 private:
  static constexpr Duration kQuietFor = std::chrono::milliseconds(300);

  static std::string text_of(const Progress& progress) {
    if (progress.total_bytes == 0) return "waiting for the target";
    const double part =
        static_cast<double>(progress.done_bytes) / static_cast<double>(progress.total_bytes);
    return fmt::format("{} of {} ({}%)", format_size(progress.done_bytes),
                       format_size(progress.total_bytes), static_cast<int>(part * 100));
  }

  // A signal that is ignored, as under `nohup` or in a script's background, stays so.
  static void replace_handlers(sighandler_t present, sighandler_t next) {
    for (const int number : {SIGINT, SIGTERM}) {
      struct sigaction action {};
      if (sigaction(number, nullptr, &action) != 0 || action.sa_handler != present) continue;
      action.sa_handler = next;
      action.sa_flags = SA_RESETHAND;
      sigaction(number, &action, nullptr);
    }
  }

  const bool on_terminal_ = isatty(STDERR_FILENO) != 0;
  std::optional<TimePoint> started_;
  bool drawn_ = false;
};

Result<PoolCommandResult> ask_pool(const QueryFlags& flags, const PoolRequest& request) {
  PoolWait wait;
  const auto progress = [&wait](const Progress& now) {
    wait.update(now);
    return true;
  };
  return initiator::run_pool_command(split_at_commas(flags.address), request, progress, flags.disk);
}

void print_new_volume(const VolumeInfo& volume, bool changed) {
  const std::string origin = volume.origin.empty() ? "" : " of " + service::one_line(volume.origin);
  const std::string name = service::one_line(volume.name);
  const std::string size = format_size(volume.size_bytes);
  if (volume.is_snapshot && changed) {
    print_out("created snapshot {}{}, {}\n", name, origin, size);
  } else if (volume.is_snapshot) {
    print_out(
        "snapshot {}{} exists already, and still holds its earlier moment; for a new one, delete "
        "{} first or use another name\n",
        name, origin, name);
  } else if (!changed && !origin.empty()) {
    print_out(
        "there is already a volume {}, {}, a clone{}; it keeps its data, so nothing was copied or "
        "restored; to restore it, delete {} and repeat this command\n",
        name, size, origin, name);
  } else {
    print_out("{} {}, {}{}{}\n", changed ? "created volume" : "there is already a volume", name,
              size, origin.empty() ? "" : ", a clone" + origin,
              changed ? "" : "; it keeps its data");
  }
}

Result<> report_new_volume(const QueryFlags& flags, const Result<PoolCommandResult>& result) {
  FARBLOCK_TRY(result);
  const auto volumes = listed_volumes(result->list, flags.disk.key.has_value());
  FARBLOCK_TRY(volumes);
  if (flags.json) {
    volumes->front().json().set("changed", result->changed).print();
    return {};
  }
  print_new_volume(initiator::volume_info(result->list.listing.volumes.front()), result->changed);
  print_nvme_commands(*volumes);
  return {};
}

Result<> run_create(const QueryFlags& flags, const PoolRequest& request) {
  if (request.size_bytes == 0 && request.source.empty()) {
    return fail(
        Errc::kInvalidArgument,
        "give --size for a blank volume, such as --size 20GiB, or --from SOURCE for a clone");
  }
  auto result = ask_pool(flags, request);
  if (!result && result.error().code == Errc::kNotFound &&
      access(request.source.c_str(), F_OK) == 0) {
    result.error().message +=
        "; --from takes a volume of the target, so to use the local file, create a volume with "
        "--size and fill it with `farblock copy`";
  }
  return report_new_volume(flags, result);
}

Result<> run_delete(const QueryFlags& flags, const PoolRequest& request) {
  const auto result = ask_pool(flags, request);
  FARBLOCK_TRY(result);
  if (flags.json) {
    Json::object({{"name", result->name}, {"changed", result->changed}}).print();
  } else if (result->changed) {
    print_out("deleted volume {}\n", service::one_line(result->name));
  } else {
    print_out("there is no volume {}; nothing was deleted\n", service::one_line(result->name));
  }
  return {};
}

// The target's --volume joins a list with plus signs, and most people try commas.
void add_name_list(Command& command, const char* flag, const char* form, const char* help,
                   std::vector<std::string>& into, Result<> (*check)(std::string_view) = nullptr) {
  const auto store = [&into, check](const Value& value) -> Result<> {
    const std::string list = value.text();
    for (std::size_t start = 0; start <= list.size(); start += into.back().size() + 1) {
      into.push_back(list.substr(start, list.find_first_of(",+", start) - start));
      if (into.back().empty()) {
        return fail(Errc::kInvalidArgument, "a name is missing in '{}'", printable(list));
      }
      if (check != nullptr) FARBLOCK_TRY(check(into.back()));
    }
    return {};
  };
  command.custom(flag, form, help, store).repeated();
}

void add_serving_flags(Command& command, PoolRequest& request) {
  add_name_list(command, "hosts", "NQN,...", "NVMe hosts that may use it with no key",
                request.hosts, nvme::check_host_nqn);
  command.toggle("direct", request.direct, "Bypass the target's page cache");
  command.typed("iops", request.limits.iops, "N", "Limit its requests a second",
                [](const Value& value) { return block::parse_iops(value.scalar); });
  command.typed("bandwidth", request.limits.bytes_per_second, "SIZE", "Limit its bytes a second",
                [](const Value& value) { return block::parse_bandwidth(value.scalar); });
  command.footer = kPoolAddressForms;
}

}  // namespace

void add_create(Command& program) {
  Command& command = program.subcommand("create", "Make a blank volume or a clone in a pool");
  const QueryFlags& flags = add_query_flags(command, "The target and the new volume's name");
  auto& request = command.keep<PoolRequest>();
  command.group("The new volume");
  command.size("size", request.size_bytes, "Its size, in whole blocks (a clone's: its source's)",
               512, INT64_MAX);
  command.text("from", request.source, "SOURCE", "Clone this volume or snapshot of the target");
  command.size("block-size", request.block_size_bytes,
               "Its block size (the pool's or the source's)", 512, 64 * kKiB);
  add_name_list(command, "readers", "KEY,...", "The keys that may read it", request.readers);
  add_name_list(command, "writers", "KEY,...", "The keys that may write it (with no list: yours)",
                request.writers);
  command.toggle("shared", request.shared, "Let several clients write at once");
  add_serving_flags(command, request);
  command.action = [&flags, &request] { return run_create(flags, request); };
}

void add_snapshot(Command& program) {
  Command& command = program.subcommand("snapshot", "Save one moment of a volume, even one in use");
  const QueryFlags& flags = add_query_flags(command, "The volume");
  auto& request = command.keep<PoolRequest>();
  request.step = protocol::Step::kSnapshot;
  command.argument("NAME", request.name, "The new read-only volume, in the target's pool")
      .required();
  command.group("The snapshot");
  add_name_list(command, "readers", "KEY,...",
                "The keys that may read it (the source's, and yours)", request.readers);
  add_serving_flags(command, request);
  command.action = [&flags, &request] {
    return report_new_volume(flags, ask_pool(flags, request));
  };
}

void add_delete(Command& program) {
  Command& command = program.subcommand("delete", "Delete a volume or a snapshot of a pool");
  const QueryFlags& flags = add_query_flags(command, "The volume, which nobody may be using");
  auto& request = command.keep<PoolRequest>();
  request.step = protocol::Step::kDelete;
  command.toggle("force", request.force, "Even if a writer that is not connected may come back");
  command.footer = kPoolAddressForms;
  command.action = [&flags, &request] { return run_delete(flags, request); };
}

}  // namespace farblock::cli
