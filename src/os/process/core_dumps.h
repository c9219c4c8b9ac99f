// What a crash leaves on the disk. See core(5).
#pragma once

namespace farblock::os {

/// From now on a core file of this process has its threads' registers and its list of mappings, and
/// none of its memory: data and keys also pass through the stacks, and through the heaps of
/// OpenSSL, UCX and librbd. Without /proc the process leaves no core file at all. The library never
/// calls this.
void keep_memory_out_of_core_dumps();

}  // namespace farblock::os
