#include "os/process/misuse.h"

#include <cstdio>
#include <cstdlib>

namespace farblock::os {

void misuse(const char* object, const char* mistake) {
  std::fprintf(stderr, "farblock: misuse: %s %s\n", object, mistake);
  std::abort();
}

bool CallerCheck::admit_slowly() {
  if (inherited()) return false;
  const void* const thread = __builtin_thread_pointer();
  if (last_.exchange(thread) != thread && (is_in(kPost) || is_in(kPoll) || is_in(kWait))) {
    misuse(object_, "was used by two threads at once; it is for one thread at a time");
  }
  usual_ = thread;
  return true;
}

}  // namespace farblock::os
