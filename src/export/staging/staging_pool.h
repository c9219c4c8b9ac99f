// Staging memory, and its registration with the transports.
#pragma once

#include <memory>

#include "export/exported_volume.h"
#include "export/staging/buddy_allocator.h"
#include "os/error.h"

namespace farblock::exports {

struct StagingPool {
  static Result<StagingPool> create(Result<BuddyAllocator> allocator,
                                    const RegisterMemory& register_memory) {
    auto registration =
        allocator ? register_memory(allocator->memory(), nullptr) : fail(allocator.error());
    if (!registration) return fail(registration.error(), "cannot set up staging memory");
    return StagingPool{std::move(*allocator), std::move(*registration)};
  }

  [[nodiscard]] bool can_trim() const { return allocator.can_trim() && !registration->pins_pages; }

  BuddyAllocator allocator;
  std::unique_ptr<MemoryRegistration> registration;
};

}  // namespace farblock::exports
