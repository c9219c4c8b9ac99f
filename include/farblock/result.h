// Failures as values, the log callback and the library's version.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <tl/expected.hpp>

// Such a program would link, and then disagree with the library on what a std::string is.
#if defined(__GLIBCXX__) && !_GLIBCXX_USE_CXX11_ABI
#error "farblock's calls pass the std::string of C++11: build without -D_GLIBCXX_USE_CXX11_ABI=0"
#endif

namespace farblock {

/// Why something failed. The I/O path carries only this. The numbers travel on the wire.
// clang-format off
enum class [[nodiscard]] Errc : std::uint16_t {
    // clang-format on
    kOk = 0,
    kInvalidArgument = 1,  ///< The caller's input is wrong.
    kQueueFull = 2,        ///< Nothing was started: poll, then try again.
    kTimedOut = 3,
    kDisconnected = 4,
    kCancelled = 5,
    kRefused = 6,       ///< Nothing listens there, or the peer said no.
    kNotFound = 7,      ///< No such host, file, device or volume.
    kAccessDenied = 8,  ///< A key or a right is missing.
    kOutOfRange = 9,    ///< Past the end of a volume or a region.
    kReadOnly = 10,
    kNoSpace = 11,
    kIo = 12,
    kUnsupported = 13,
    kProtocol = 14,     ///< The peer broke the protocol.
    kBusy = 15,         ///< Someone else holds it.
    kNoResources = 16,  ///< Memory, descriptors or a stated limit ran out.
    kFenced = 17,       ///< Another writer has taken the volume over.
    kDataLost = 18,     ///< Writes that were not yet flushed may be gone.
    kTruncated = 19,    ///< A message was longer than its buffer.
};

/// A few words for `code`, such as "no space left".
std::string_view describe(Errc code);

/// A code, and one line that says what failed, the cause and the remedy.
struct Error {
  Errc code = Errc::kIo;
  std::string message{};
};

/// A value or an Error.
template <typename T = void>
class [[nodiscard]] Result : public tl::expected<T, Error> {
 public:
  using tl::expected<T, Error>::expected;
};

enum class LogLevel : std::uint8_t { kDebug, kInfo, kWarning, kError };

/// Takes one line, with no newline. Any thread may call it. An empty callback drops the lines.
using LogCallback = std::function<void(LogLevel, std::string_view)>;

/// Such as "1.2.0".
std::string_view version();

}  // namespace farblock
