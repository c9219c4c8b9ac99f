// `farblock list`.
#include <algorithm>

#include "cli/commands.h"
#include "cli/output.h"
#include "cli/tool_flags.h"
#include "os/text/units.h"
#include "service/log/log_text.h"

namespace farblock::cli {
namespace {

void print_list_json(const std::vector<VolumeInfo>& volumes) {
  Json all = Json::array();
  for (const VolumeInfo& volume : volumes) {
    all.push(Json::object({{"name", volume.name},
                           {"size_bytes", volume.size_bytes},
                           {"block_size_bytes", volume.block_size_bytes},
                           {"read_only", volume.read_only},
                           {"shared", volume.shared},
                           {"in_ram", volume.in_ram}}));
  }
  Json::object({{"volumes", all}}).print();
}

void print_list_text(const std::vector<VolumeInfo>& volumes) {
  if (volumes.empty()) return print_out("the target has no volume that you may use\n");
  std::size_t width = std::string_view("VOLUME").size();
  for (const VolumeInfo& volume : volumes) width = std::max(width, volume.name.size());
  print_out("{:<{}}  {:>10}  {:>5}  ACCESS\n", "VOLUME", width, "SIZE", "BLOCK");
  for (const VolumeInfo& volume : volumes) {
    print_out("{:<{}}  {:>10}  {:>5}  {}{}{}\n", service::one_line(volume.name), width,
              format_size(volume.size_bytes), volume.block_size_bytes,
              volume.read_only ? "read-only" : "read and write", volume.shared ? ", shared" : "",
              volume.in_ram ? ", in RAM" : "");
  }
}

}  // namespace

void add_list(Command& program) {
  Command& command = program.subcommand("list", "Show a target's volumes");
  const QueryFlags& flags = add_query_flags(command, "The target");
  command.footer = "An address is tcp://HOST[:PORT], rdma://..., ucx://... or shm:SOCKET.";
  command.action = [&flags]() -> Result<> {
    const auto volumes = list_volumes(split_at_commas(flags.address), flags.disk);
    FARBLOCK_TRY(volumes);
    (flags.json ? print_list_json : print_list_text)(*volumes);
    return {};
  };
}

}  // namespace farblock::cli
