// The flags of the commands that open a disk.
#include "cli/disk_flags.h"

#include "cli/shared_flags.h"

namespace farblock::cli {

void add_connection_flags(Command command, DiskOptions& into) {
  into.log = log_to_standard_error();
  add_key_flag(command, into.key);
  command.seconds("--control-timeout", into.control_timeout,
                  "For connecting and for each control step (5)");
  add_rdma_flags(command, into.fabric);
}

void add_io_flags(Command command, DiskOptions& into) {
  command.flag("--force", into.force, "Take the volume from its present writer");
  command.seconds("--io-timeout", into.io_timeout,
                  "How long a request waits, through reconnects; 0 for ever (30)", Zero::kAllowed);
}

}  // namespace farblock::cli
