// A load that is written twice, in C and in C++, to show what the C API costs.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum load_kind { DISK_READ, FABRIC_WRITE, FABRIC_MESSAGE, FABRIC_FETCH_ADD, FABRIC_BATCH };

enum {
  LOAD_DEPTH = 32,  ///< Operations in flight. A batch is alone.
  LOAD_RANGES = 64,
  LOAD_PAGE_BYTES = 4096,
  LOAD_REMOTE_BYTES = 2 * LOAD_RANGES * LOAD_PAGE_BYTES,
};

struct load {
  enum load_kind kind;
  const char* address;
  size_t size_bytes;  ///< Of an operation, or of each range of a batch.
  double seconds;
  double start;  ///< Set by the first call of load_goes_on().
  double elapsed;
  uint64_t operations;
};

/// Call it once before the load, and then often. It reads the clock.
bool load_goes_on(struct load* load);
__attribute__((noreturn)) void load_fails(const char* why);

/// Where the next read of a disk goes.
static inline uint64_t random_page_offset(uint64_t* state, uint64_t disk_bytes) {
  *state = *state * 6364136223846793005U + 1442695040888963407U;
  return (*state >> 32) % (disk_bytes / LOAD_PAGE_BYTES) * LOAD_PAGE_BYTES;
}

/// Where range `index` of a batch goes. No two are neighbours.
static inline uint64_t scattered_offset(size_t index) {
  return index * 37 % LOAD_RANGES * 2 * LOAD_PAGE_BYTES;
}

// The fabric's two ends share one worker, so that only the processor's time counts. Every operation
// has a completion, and a batch's list is made anew each time.

void disk_in_c(struct load* load);
void fabric_in_c(struct load* load);
void disk_in_cpp(struct load* load);
void fabric_in_cpp(struct load* load);

#ifdef __cplusplus
}
#endif
