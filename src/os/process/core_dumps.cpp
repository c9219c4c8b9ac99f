#include "os/process/core_dumps.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <string_view>

#include "os/fd.h"

namespace farblock::os {

void keep_memory_out_of_core_dumps() {
  // By these a debugger finds the right builds of the program and its libraries.
  constexpr std::string_view kOnlyElfHeaders = "0x10";
  const Fd filter(open("/proc/self/coredump_filter", O_WRONLY | O_CLOEXEC));
  if (!filter || write(filter.get(), kOnlyElfHeaders.data(), kOnlyElfHeaders.size()) < 0) {
    prctl(PR_SET_DUMPABLE, 0);
  }
}

}  // namespace farblock::os
