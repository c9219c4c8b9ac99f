// The content of the log pages.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "block/io_stats.h"
#include "target/nvmf/admin/description.h"

namespace farblock::target::nvmf {

bool has_log_page(const ControllerInfo& info, std::uint8_t log_id);

std::vector<std::byte> supported_pages_log(const ControllerInfo& info);
std::vector<std::byte> command_effects_log();
std::vector<std::byte> feature_effects_log(const ControllerInfo& info);
std::vector<std::byte> health_log(const block::IoCounts& counts);
std::vector<std::byte> firmware_log();
std::vector<std::byte> changed_namespaces_log(bool changed);
std::vector<std::byte> ana_log(bool optimized, std::uint64_t change_count, bool groups_only);

/// The discovery log page can be long, so it is built in parts: a header, and a record for each
/// entry. All have this size.
inline constexpr std::size_t kDiscoveryRecordBytes = 1024;

/// The `size_bytes` bytes at that offset, with zeros after the page's end.
std::vector<std::byte> discovery_log(std::span<const DiscoveryEntry> entries,
                                     std::uint64_t generation, std::size_t offset_bytes,
                                     std::size_t size_bytes, const PoolDiscovery& pool = {});

}  // namespace farblock::target::nvmf
