// The flags of the commands that open a disk.
#pragma once

#include "cli/parser.h"
#include "farblock/disk.h"

namespace farblock::cli {

/// --key-file, --control-timeout and the RDMA flags; and sends warnings to standard error.
void add_connection_flags(Command command, DiskOptions& into);

/// --io-timeout and --force.
void add_io_flags(Command command, DiskOptions& into);

inline constexpr const char* kAddressForms =
    "An address is tcp://HOST[:PORT]/VOLUME, rdma://..., ucx://..., shm:SOCKET/VOLUME or\n"
    "vhost:SOCKET. /VOLUME may be left out when the target has one volume.\n"
    "ADDRESS,ADDRESS gives several paths to one volume, for failover.";

}  // namespace farblock::cli
