// `farblock resize`.
#include "cli/commands.h"
#include "cli/output.h"
#include "cli/tool_flags.h"
#include "initiator/address.h"
#include "os/text/units.h"
#include "service/admin/disk_requests.h"
#include "service/log/log_text.h"

namespace farblock::cli {
namespace {

struct ResizeFlags {
  std::string address;
  std::uint64_t size_bytes = 0;
  bool relative = false;  // `size_bytes` is added to the present size.
  DiskOptions disk;
};

Result<std::uint64_t> wanted_size(const std::vector<std::string>& addresses,
                                  const ResizeFlags& flags) {
  if (!flags.relative) return flags.size_bytes;
  const auto volumes = list_volumes(addresses, flags.disk);
  FARBLOCK_TRY(volumes);
  if (volumes->size() == 1) return volumes->front().size_bytes + flags.size_bytes;
  return fail(Errc::kNotFound, "{} has {} volumes; add /VOLUME, as `farblock list` shows it",
              flags.address, volumes->size());
}

void print_new_size(const char* kind, const std::string& name, std::uint64_t size_bytes) {
  print_out("{} {} has {} ({} bytes)\n", kind, service::one_line(name), format_size(size_bytes),
            size_bytes);
}

// It asks the bridge's admin socket, because the disk's own socket may have a guest.
Result<std::uint64_t> ask_bridge_to_grow(const std::string& socket, const ResizeFlags& flags) {
  const auto disk = service::find_local_disk(socket, flags.disk.control_timeout);
  FARBLOCK_TRY(disk);
  const std::uint64_t base = flags.relative ? disk->size_bytes : 0;
  return service::resize_local_disk(*disk, base + flags.size_bytes);
}

Result<> grow_local_disk(const std::string& socket, const ResizeFlags& flags) {
  const auto size = ask_bridge_to_grow(socket, flags);
  if (!size) {
    return fail(Errc::kIo, "cannot resize vhost:{}: {}", printable(socket), size.error().message);
  }
  print_new_size("disk", socket, *size);
  return {};
}

Result<> grow_volume(const ResizeFlags& flags) {
  const std::vector<std::string> addresses = split_at_commas(flags.address);
  if (const auto only = initiator::DiskAddress::parse(addresses.front());
      addresses.size() == 1 && only && only->scheme == "vhost") {
    return grow_local_disk(only->target, flags);
  }
  FARBLOCK_TRY(initiator::parse_paths(addresses));
  const auto size = wanted_size(addresses, flags);
  FARBLOCK_TRY(size);
  const auto volume = resize_volume(addresses, *size, flags.disk);
  // A size that does not suit the volume is no mistake in the command's form.
  if (!volume) return fail(Errc::kIo, "{}", volume.error().message);
  print_new_size("volume", volume->name, volume->size_bytes);
  return {};
}

}  // namespace

void add_resize(Command& program) {
  Command& command = program.subcommand("resize", "Grow a volume, even one in use");
  auto& flags = command.keep<ResizeFlags>();
  command.argument("ADDRESS", flags.address, "The volume").required();
  const auto read_size = [&flags](const Value& value) {
    flags.relative = value.text().starts_with('+');
    return service::read_size(value.text().substr(flags.relative ? 1 : 0), 1, INT64_MAX);
  };
  command
      .typed("SIZE", flags.size_bytes, "SIZE",
             "Its new size, or +SIZE to add; whole blocks, never smaller", read_size)
      .required();
  add_connection_flags(command, flags.disk);
  command.footer =
      "An address is tcp://HOST[:PORT]/VOLUME, rdma://..., ucx://... or shm:SOCKET/VOLUME,\n"
      "or vhost:SOCKET for a local disk of one of your bridges.";
  command.action = [&flags] { return grow_volume(flags); };
}

}  // namespace farblock::cli
