// Huge pages for shared memory, which Linux by default gives none.
#pragma once

#include <cstddef>
#include <span>

namespace farblock::os {

/// Takes a shared mapping's memory from the system at once, in huge pages as far as there are any.
/// `memory` must start at its file's start. It keeps its content. Before Linux 6.1 it gets no huge
/// pages. May block.
void back_with_huge_pages(std::span<std::byte> memory);

}  // namespace farblock::os
