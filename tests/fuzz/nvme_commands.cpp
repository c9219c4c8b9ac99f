#include "fuzz/nvme_commands.h"

#include <algorithm>

#include "protocol/nvme/limits.h"

namespace farblock::fuzz {
namespace {

nvme::Sgl transport_sgl(std::uint32_t size_bytes) {
  return {0, std::uint64_t{nvme::Sgl::kTransport} << 56 | size_bytes};
}

NvmeCommand usually_intact(Input& input, NvmeCommand made) {
  while (input.rarely()) input.damage(std::as_writable_bytes(std::span(&made.command, 1)));
  if (!made.data.empty()) made.data = input.usually(made.data);
  return made;
}

NvmeCommand log_command(Input& input) {
  const std::uint32_t page = input.one_of({0x70, 0x0c, 0x04, 0x02, 0, 1, 3, 5, 0x12, 0x13, 0x10c});
  const std::uint32_t retain = input.flip() ? 0x8000 : 0;
  const std::uint32_t dwords = input.usually(input.one_of({255, 12, 1023, 0, 16383}));
  const std::uint64_t offset = input.usually(input.one_of({0, 0, 4, 1024, 3000}));
  return nvme_command(
      nvme_admin_get_log_page, NVME_NSID_ALL,
      {page | retain | dwords << 16, dwords >> 16, static_cast<std::uint32_t>(offset),
       static_cast<std::uint32_t>(offset >> 32)},
      4 * (dwords + 1));
}

NvmeCommand feature_command(Input& input) {
  const std::uint32_t feature = input.one_of({0x0b, 0x07, 0x0f, 1, 2, 4, 5, 6, 0x0a, 0x81});
  const std::uint32_t value = input.usually(input.one_of({0x900U, 1U << 31, 0U, 1U, 0x10001U}));
  if (!input.flip()) return nvme_command(nvme_admin_set_features, 0, {feature, value});
  const std::uint32_t select = input.below(5);
  return nvme_command(nvme_admin_get_features, 0, {feature | select << 8, value},
                      feature == 0x81 ? 16 : 0);
}

NvmeCommand intact_admin_command(Input& input) {
  switch (input.below(12)) {
    case 0: return nvme_command(nvme_admin_keep_alive, 0, {});
    case 1:
    case 2: {
      const std::uint32_t structure = input.below(10);
      return nvme_command(nvme_admin_identify, input.usually(1), {structure}, 4096);
    }
    case 3:
    case 4: return log_command(input);
    case 5:
    case 6: return feature_command(input);
    case 7:
    case 8: return nvme_command(nvme_admin_async_event, 0, {});
    case 9: return nvme_command(nvme_admin_abort_cmd, 0, {std::uint32_t{input.byte()} << 16});
    case 10: {
      const auto offset = input.one_of<std::uint32_t>({0x1c, 0, 0x08, 0x14, 0x68});
      return nvme_command(nvme::Command::kFabrics, nvme_fabrics_type_property_get,
                          {offset == 0, offset});
    }
    default:
      return set_configuration(
          input.one_of({kNvmeEnable, 0U, kNvmeEnable | kNvmeShutDown, kNvmeShutDown}));
  }
}

}  // namespace

NvmeCommand nvme_command(std::uint8_t opcode, std::uint32_t nsid,
                         std::array<std::uint32_t, 4> dwords, std::uint32_t size_bytes) {
  return {{.opcode = opcode,
           .flags = 0x40,
           .nsid = nsid,
           .sgl = transport_sgl(size_bytes),
           .cdw10 = dwords[0],
           .cdw11 = dwords[1],
           .cdw12 = dwords[2],
           .cdw13 = dwords[3]},
          {}};
}

NvmeCommand with_data(NvmeCommand made, Buffer data) {
  made.command.sgl = transport_sgl(data.size());
  made.data = std::move(data);
  return made;
}

NvmeCommand set_configuration(std::uint32_t value) {
  return nvme_command(nvme::Command::kFabrics, nvme_fabrics_type_property_set,
                      {0, NVME_REG_CC, value});
}

NvmeCommand connect_command(Input& input, std::string_view subsystem, std::string_view host,
                            std::uint16_t queue_id, std::uint16_t controller_id) {
  Buffer data = joined(Le64(stable_hash(host)), Le64(0), Le16(controller_id));
  data.resize(sizeof(nvmf_connect_data));
  std::ranges::copy(bytes_of_text(subsystem), &data[offsetof(nvmf_connect_data, subsysnqn)]);
  std::ranges::copy(bytes_of_text(host), &data[offsetof(nvmf_connect_data, hostnqn)]);
  if (input.rarely()) {
    std::ranges::copy(input.bytes(input.below(257)), &data[input.flip() ? 256 : 512]);
  }
  const std::uint32_t last_entry = input.one_of({31, 127, 1});
  const std::uint32_t without_flow_control = input.flip() ? 4 << 16 : 0;
  const std::uint32_t keep_alive_ms = input.flip() ? 0 : 600'000;
  const NvmeCommand made = nvme_command(
      nvme::Command::kFabrics, nvme_fabrics_type_connect,
      {std::uint32_t{queue_id} << 16, last_entry | without_flow_control, keep_alive_ms});
  return usually_intact(input, with_data(made, std::move(data)));
}

NvmeCommand admin_command(Input& input) {
  return usually_intact(input, intact_admin_command(input));
}

NvmeCommand io_command(Input& input, std::uint64_t size_bytes, std::uint32_t block_size_bytes) {
  const std::uint8_t opcode = input.one_of({nvme_cmd_read, nvme_cmd_write, nvme_cmd_write,
                                            nvme_cmd_flush, nvme_cmd_write_zeroes, nvme_cmd_dsm});
  const std::uint32_t length_bytes =
      std::max(input.one_of({4096U, 512U, 16384U}), block_size_bytes);
  const std::uint32_t blocks = length_bytes / block_size_bytes;
  const auto first_block = [&] {
    return input.usually(input.flip() ? size_bytes / block_size_bytes - blocks : 0);
  };
  if (opcode == nvme_cmd_dsm) {
    const std::uint32_t count = input.one_of({1, 2, 256});
    Buffer list(16 * count);
    for (std::uint32_t i = 0; i < std::min(count, 3U); ++i) {
      std::ranges::copy(joined(Le32(0), Le32(blocks), Le64(first_block())), &list[16 * i]);
    }
    const NvmeCommand made = nvme_command(opcode, 1, {count - 1, NVME_DSMGMT_AD});
    return usually_intact(input, with_data(made, std::move(list)));
  }
  const std::uint64_t first = first_block();
  const std::uint32_t bits = input.one_of({0, 1 << 30, 1 << 25});
  NvmeCommand made = nvme_command(opcode, 1,
                                  {static_cast<std::uint32_t>(first),
                                   static_cast<std::uint32_t>(first >> 32), (blocks - 1) | bits},
                                  opcode == nvme_cmd_read ? length_bytes : 0);
  if (opcode == nvme_cmd_write) made = with_data(made, Buffer(length_bytes, std::byte{0x77}));
  return usually_intact(input, std::move(made));
}

}  // namespace farblock::fuzz
