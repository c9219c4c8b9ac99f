// The flags, the signals and the log that the disk and fabric tools share.
#pragma once

#include <atomic>

#include "cli/parser.h"
#include "farblock/disk.h"

namespace farblock::cli {

struct QueryFlags {
  std::string address;
  DiskOptions disk;
  bool json = false;
};

/// Declares the address, --json and the flags of add_connection_flags().
QueryFlags& add_query_flags(Command& command, const char* address_help);
void add_key_flag(Command& command, std::optional<Key>& into);

/// Declares --key-file, --control-timeout and the RDMA flags, and sends the log to standard error.
void add_connection_flags(Command& command, DiskOptions& into);

/// Declares --force and --io-timeout.
void add_io_flags(Command& command, DiskOptions& into);

/// Makes SIGINT and SIGTERM set the flag that it returns. `how` adds to SA_RESTART.
const std::atomic<bool>* catch_stop_signals(int how = 0);

/// Prints warnings and errors on standard error, and with `verbose` all other lines too.
LogCallback log_to_standard_error(bool verbose = false);

inline constexpr const char* kAddressForms =
    "An address is tcp://HOST[:PORT]/VOLUME, rdma://..., ucx://..., shm:SOCKET/VOLUME or\n"
    "vhost:SOCKET. /VOLUME may be left out when the target has one volume.\n"
    "ADDRESS,ADDRESS gives several paths to one volume, for failover.";

}  // namespace farblock::cli
