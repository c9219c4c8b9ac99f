// The frames of `tcp` and the rings of `shm`, through their providers and the fabric's core.
#include "fuzz/pair.h"

namespace farblock::fuzz {
namespace {

void fuzz_link(Input& input, std::string_view scheme) {
  Pair pair(input, scheme);
  pair.connect({}, true);
  if (!input.rarely()) pair.settle();
  while (!input.empty()) pair.step();
  pair.finish();
}

}  // namespace

void fuzz_tcp(Input& input) { fuzz_link(input, "tcp"); }
void fuzz_shm(Input& input) { fuzz_link(input, "shm"); }

}  // namespace farblock::fuzz
