#include "capi/arguments.h"

namespace farblock::capi {
namespace {

// No struct will grow this large, so a larger size is uninitialised memory.
constexpr std::size_t kMaxStructBytes = 4096;
// As good as FARBLOCK_FOREVER, and it fits in nanoseconds.
constexpr std::chrono::milliseconds kMaxOptionTime = std::chrono::years(100);

static_assert(FARBLOCK_LOG_ERROR == static_cast<int>(LogLevel::kError));

}  // namespace

std::vector<std::string> texts_of(const char* const* list) {
  std::vector<std::string> texts;
  while (list != nullptr && *list != nullptr) texts.emplace_back(*list++);
  return texts;
}

void check_unused(std::uint64_t member, const char* name) {
  if (member == 0) return;
  refuse(name, "sets a member that this version of farblock does not know; upgrade the library",
         Errc::kUnsupported);
}

void set_unless_zero(std::chrono::milliseconds& to, std::int64_t option_ms) {
  if (option_ms < 0) {
    refuse("options", "has a negative time; use 0 for the default, or FARBLOCK_FOREVER");
  }
  if (option_ms != 0) to = std::min(std::chrono::milliseconds(option_ms), kMaxOptionTime);
}

std::size_t checked_size(const void* growable, const char* name) {
  std::size_t size_bytes = 0;
  std::memcpy(&size_bytes, growable, sizeof size_bytes);
  // No such struct is as small as a pointer, whose size a slip of sizeof gives.
  if (size_bytes <= sizeof growable || size_bytes > kMaxStructBytes ||
      size_bytes % sizeof size_bytes != 0) {
    refuse(name, "has a wrong struct_size; initialise it with FARBLOCK_INIT");
  }
  return size_bytes;
}

void copy_options(const void* options, std::span<std::byte> ours, const char* name) {
  const std::span theirs(static_cast<const std::byte*>(options), checked_size(options, name));
  const std::size_t common_bytes = std::min(theirs.size(), ours.size());
  for (const std::byte unknown : theirs.subspan(common_bytes)) {
    check_unused(std::to_integer<unsigned>(unknown), name);
  }
  std::memcpy(ours.data(), theirs.data(), common_bytes);
}

LogCallback to_log(farblock_log_callback* log, void* user_data) {
  if (log == nullptr) return {};
  return [log, user_data](LogLevel level, std::string_view line) {
    try {
      log(user_data, static_cast<farblock_log_level>(level), std::string(line).c_str());
    } catch (...) {  // This may be one of the library's threads, where no call could report it.
      rethrow_if_cancelled();
    }
  };
}

}  // namespace farblock::capi
