// The libFuzzer program: fuzzer --target=NAME [libFuzzer's arguments]. It ignores flags that start
// with two dashes.
#include <fmt/format.h>

#include <cstdlib>

#include "fuzz/targets.h"
#include "os/error.h"

// Debian's libfmt, built by GCC, has this one under another name than clang 14 gives it.
template void fmt::detail::vformat_to<char>(buffer<char>&, string_view, format_args, locale_ref);

namespace {

const farblock::fuzz::Target* chosen = nullptr;

}  // namespace

extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  for (const farblock::fuzz::Target& target : farblock::fuzz::targets()) {
    if (*count > 1 && (*arguments)[1] == fmt::format("--target={}", target.name)) chosen = &target;
  }
  if (chosen != nullptr) return 0;
  fmt::print(stderr, "the first argument is --target=NAME, where NAME is one of:");
  for (const auto& target : farblock::fuzz::targets()) fmt::print(stderr, " {}", target.name);
  fmt::print(stderr, "\n");
  std::exit(2);
}

extern "C" int LLVMFuzzerTestOneInput(const std::byte* data, std::size_t size_bytes) {
  farblock::fuzz::Input input({data, size_bytes});
  chosen->run(input);
  return 0;
}
