// `farblock resize`.
#include "cli/commands.h"
#include "cli/disk_flags.h"
#include "cli/print.h"
#include "initiator/address.h"
#include "os/units.h"
#include "service/log_text.h"

namespace farblock::cli {
namespace {

struct ResizeFlags {
  std::string address;
  std::uint64_t size_bytes = 0;
  DiskOptions disk;
};

Result<> grow_volume(const ResizeFlags& flags) {
  const std::vector<std::string> addresses = split_at_commas(flags.address);
  FARBLOCK_TRY(initiator::parse_paths(addresses));
  const auto volume = resize_volume(addresses, flags.size_bytes, flags.disk);
  // A size that does not suit the volume is no mistake in the command's form.
  if (!volume) return fail(Errc::kIo, "{}", volume.error().message);
  print_out("volume {} has {} ({} bytes)\n", service::one_line(volume->name),
            format_size(volume->size_bytes), volume->size_bytes);
  return {};
}

}  // namespace

void add_resize(Command program) {
  Command command = program.subcommand("resize", "Grow a volume, even one in use");
  auto& flags = command.keep<ResizeFlags>();
  command.text("ADDRESS", flags.address, "ADDRESS", "The volume").required();
  command.size("SIZE", flags.size_bytes, "Its new size, in whole blocks; never smaller", 1)
      .required();
  add_connection_flags(command, flags.disk);
  command.footer(
      "An address is tcp://HOST[:PORT]/VOLUME, rdma://..., ucx://... or shm:SOCKET/VOLUME.");
  command.run([&flags] { return grow_volume(flags); });
}

}  // namespace farblock::cli
