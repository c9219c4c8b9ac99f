// The flags and the log that the disk and fabric tools share.
#pragma once

#include "cli/parser.h"
#include "farblock/disk.h"

namespace farblock::cli {

/// Declares --key-file.
void add_key_flag(Command& command, std::optional<Key>& into);

/// Declares --key-file, --control-timeout and the RDMA flags, and sends the log to standard error.
void add_connection_flags(Command& command, DiskOptions& into);

/// Declares --force and --io-timeout.
void add_io_flags(Command& command, DiskOptions& into);

/// Prints warnings and errors on standard error, and with `verbose` all other lines too.
LogCallback log_to_standard_error(bool verbose = false);

inline constexpr const char* kAddressForms =
    "An address is tcp://HOST[:PORT]/VOLUME, rdma://..., ucx://..., shm:SOCKET/VOLUME or\n"
    "vhost:SOCKET. /VOLUME may be left out when the target has one volume.\n"
    "ADDRESS,ADDRESS gives several paths to one volume, for failover.";

}  // namespace farblock::cli
