// Linux does not say how many descriptors are left, so this tries.
#include "os/process/spare_descriptors.h"

#include <sys/eventfd.h>

#include <vector>

#include "os/error.h"
#include "os/fd.h"

namespace farblock::os {

Result<> check_spare_descriptors(std::size_t count) {
  std::vector<Fd> spares;
  spares.reserve(count);
  while (spares.size() < count) {
    if (!spares.emplace_back(eventfd(0, EFD_CLOEXEC))) return fail(errno_error(errno));
  }
  return {};
}

}  // namespace farblock::os
