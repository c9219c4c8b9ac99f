// The volume options for NVMe hosts: nqn= and hosts=.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "service/config/volume_settings.h"

namespace farblock::service {

/// Whether this part of a --volume flag is nqn=... or hosts=...
bool is_nvme_option(std::string_view option);
Result<> read_nvme_option(const std::string& option, target::NvmeAccess& into);

/// Declares the same options as keys of a [[volume]] table.
void declare_nvme_keys(SettingTable& table, target::NvmeAccess& into);

/// Checks the volumes' options against each other, the keys and the listeners, and copies them into
/// `served.access`. An error starts with its location.
Result<> finish_nvme_access(ServedVolumes& served, const std::vector<std::string>& listeners,
                            bool in_file);

}  // namespace farblock::service
