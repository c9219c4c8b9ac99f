// `farblock info`.
#include "cli/commands.h"
#include "cli/output.h"
#include "cli/tool_flags.h"
#include "os/text/units.h"
#include "tools/open_disk.h"

namespace farblock::cli {
namespace {

void print_info_json(const DiskInfo& info) {
  Json::object({{"size_bytes", info.size_bytes},
                {"block_size_bytes", info.block_size_bytes},
                {"read_only", info.read_only},
                {"in_ram", info.in_ram},
                {"transport", info.transport},
                {"max_request_bytes", info.max_request_bytes},
                {"max_segments", info.max_segments},
                {"max_queues", info.max_queues},
                {"max_depth", info.max_depth}})
      .print();
}

void print_info_text(const DiskInfo& info) {
  print_out("size        {} ({} bytes){}\n", format_size(info.size_bytes), info.size_bytes,
            info.in_ram ? ", in RAM" : "");
  print_out("block size  {} bytes\n", info.block_size_bytes);
  print_out("access      {}\n", info.read_only ? "read-only" : "read and write");
  print_out("transport   {}\n", info.transport);
  print_out("requests    up to {} in {} segments\n", format_size(info.max_request_bytes),
            info.max_segments);
  print_out("queues      up to {}, of depth {}\n", info.max_queues, info.max_depth);
}

}  // namespace

void add_info(Command& program) {
  Command& command = program.subcommand("info", "Show a disk's size and limits");
  const QueryFlags& flags = add_query_flags(command, "The disk");
  command.footer = kAddressForms;
  command.action = [&flags]() -> Result<> {
    const auto disk = tools::open_disk(flags.address, flags.disk);
    FARBLOCK_TRY(disk);
    (flags.json ? print_info_json : print_info_text)(disk->info());
    return {};
  };
}

}  // namespace farblock::cli
