// The daemons' flags, and the settings that their shorthands and defaults stand for.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "service/daemons.h"

namespace farblock::service {

// Errors, of all below: kInvalidArgument, in one line that shows the right form.

/// NAME=SPEC
Result<VolumeSettings> parse_volume(std::string_view text);
/// SOCKET=ADDRESS[,ADDRESS...]. Two commas in a row are one comma of an address.
Result<bridge::DiskSettings> parse_disk(std::string_view text);

struct TargetFlags {
  TargetSettings settings;  ///< What flags give as it is.
  std::optional<std::uint16_t> listen_port;
  std::optional<std::uint32_t> block_count;
  std::optional<std::uint32_t> block_size_bytes;
  std::string binary_content;
};

struct BridgeFlags {
  BridgeSettings settings;  ///< What flags give as it is.
  std::vector<std::string> storage_servers;
  std::string vhost_socket;
  std::string command_channel_name;
  std::string representor;
};

Result<TargetSettings> settings_from(const TargetFlags& flags);
/// May create the runtime folder.
Result<BridgeSettings> settings_from(const BridgeFlags& flags);

}  // namespace farblock::service
