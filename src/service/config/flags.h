// The daemons' settings as users give them, by flags or in a file.
#pragma once

#include <string>
#include <vector>

#include "service/config/setting.h"
#include "service/daemon/daemons.h"

namespace farblock::service {

// For declaring flags. They store nothing: the daemons take their flags from an Invocation.
Table target_flags();
Table bridge_flags();

/// --device and the other RDMA flags.
Table rdma_settings(fabric::DomainOptions& into);

/// A daemon's `own` settings, with those that both have.
Table with_process_settings(Table own, ProcessSettings& into);

/// Hands the file's keys and the flags to `table`, and fills in `process.fixed`.
Result<> take_invocation(const Table& table, const Invocation& invocation,
                         ProcessSettings& process);

/// The keys that differ between the two and that only a restart can change.
std::vector<std::string> needing_restart(const ProcessSettings& running,
                                         const ProcessSettings& wanted);

/// What a bare port or HOST:PORT means: "tcp", or with a device "rdma".
const char* implied_scheme(const fabric::DomainOptions& fabric);

/// `table` without the means to store anything.
Table declarations_of(Table table);

}  // namespace farblock::service
