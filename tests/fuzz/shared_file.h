// Memory that a hostile peer shares, and may shrink.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include "fuzz/targets.h"
#include "os/memory/mapping.h"

namespace farblock::fuzz {

struct SharedFile {
  explicit SharedFile(std::size_t size_bytes) : fd(memfd_create("fuzz", MFD_CLOEXEC)) {
    must(os::install_bus_guard());
    resize(size_bytes);
    mapping = must(os::Mapping::of_peer(fd.get(), 0, size_bytes, os::Protection::kReadWrite));
  }

  void resize(std::size_t size_bytes) const {
    require(ftruncate(fd.get(), static_cast<off_t>(size_bytes)) == 0, "a memfd can be resized");
  }

  os::Fd fd;
  os::Mapping mapping;
};

}  // namespace farblock::fuzz
