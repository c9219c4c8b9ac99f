// NVMe commands as a host builds them, with a mistake now and then.
#pragma once

#include <string_view>

#include "fuzz/input.h"
#include "protocol/nvme/command.h"

namespace farblock::fuzz {

inline constexpr std::uint32_t kNvmeEnable = 0x460001;
inline constexpr std::uint32_t kNvmeShutDown = 0x4000;

/// Its SGL is NVMe/TCP's for a separate transfer, and its id is 0.
struct NvmeCommand {
  nvme::Command command;
  Buffer data;  ///< For the controller.
};

/// A correct command. `size_bytes` is what the host receives.
NvmeCommand nvme_command(std::uint8_t opcode, std::uint32_t nsid,
                         std::array<std::uint32_t, 4> dwords, std::uint32_t size_bytes = 0);
NvmeCommand with_data(NvmeCommand made, Buffer data);
NvmeCommand set_configuration(std::uint32_t value);

NvmeCommand connect_command(Input& input, std::string_view subsystem, std::string_view host,
                            std::uint16_t queue_id, std::uint16_t controller_id);
/// Any command of an admin queue but Connect and those of authentication.
NvmeCommand admin_command(Input& input);
/// For a volume of that size.
NvmeCommand io_command(Input& input, std::uint64_t size_bytes, std::uint32_t block_size_bytes);

}  // namespace farblock::fuzz
