// Memory that the device pages in on demand. Such a device follows the process's page tables, but
// each of its page faults stalls a connection, so we avoid those that we can.
#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <span>

namespace farblock::fabric::verbs {

/// Whether every page of the file is as large as IBV_ACCESS_HUGETLB requires. Transparent huge
/// pages are not enough, since the kernel may split them.
bool has_huge_pages(int fd);

/// For other memory, mapped from `fd` or from nothing: whether prefetch() can find the pages that
/// are in RAM, and do no harm by asking for them as writable.
bool may_prefetch(int fd);

/// Makes the device map `part` of `region`, and waits for that. Without `all` it maps only the
/// pages that are in RAM, so that a guest which has given memory back, or never used it, does not
/// grow. Returns false if the device or the kernel refuses.
bool prefetch(const ibv_mr& region, std::span<std::byte> part, bool all);

}  // namespace farblock::fabric::verbs
