// Making and passing on errors, and asserting our own invariants.
#pragma once

#include <fmt/format.h>

#include <cerrno>
#include <string>
#include <string_view>
#include <utility>

#include "farblock/result.h"

namespace farblock {

using Failure = tl::unexpected<Error>;

template <typename... Args>
Error make_error(Errc code, fmt::format_string<Args...> text, Args&&... args) {
  return {code, fmt::format(text, std::forward<Args>(args)...)};
}

inline Failure fail(Error error) { return Failure(std::move(error)); }

template <typename... Args>
Failure fail(Errc code, fmt::format_string<Args...> text, Args&&... args) {
  return fail(make_error(code, text, std::forward<Args>(args)...));
}

/// Passes `cause` upwards as "CONTEXT: CAUSE".
template <typename... Args>
Failure fail(const Error& cause, fmt::format_string<Args...> context, Args&&... args) {
  return fail(cause.code, "{}: {}", fmt::format(context, std::forward<Args>(args)...),
              cause.message);
}

/// Moves the value of `result` into `destination`, or passes its error on.
template <typename Destination, typename T>
Result<> assign(Destination& destination, Result<T> result) {
  if (!result) return fail(std::move(result.error()));
  destination = std::move(*result);
  return {};
}

Errc errc_from_errno(int number);

Error errno_error(int number);

/// Fails with "CONTEXT: MESSAGE", where the code and the message are those of errno.
template <typename... Args>
Failure fail_errno(fmt::format_string<Args...> context, Args&&... args) {
  return fail(errno_error(errno), context, std::forward<Args>(args)...);
}

/// Converts a code that a peer sent. One that this version does not know becomes kIo.
Errc errc_from_wire(std::uint32_t number);

/// Returns the word for an Errc's number in JSON and metrics, such as "no_space", or else "".
std::string_view cause_name(std::size_t number);

/// Makes a peer's text safe to log: shortens it, and escapes all but printable ASCII.
std::string printable(std::string_view text, std::size_t limit_bytes = 512);

template <typename... Args>
void log(const LogCallback& sink, LogLevel level, fmt::format_string<Args...> text,
         Args&&... args) {
  if (sink) sink(level, fmt::format(text, std::forward<Args>(args)...));
}

[[noreturn]] void invariant_broken(const char* condition, const char* file, int line);

}  // namespace farblock

/// Returns from the calling function if the Result `expression` holds an error.
#define FARBLOCK_TRY(expression)                 \
  do {                                           \
    if (auto&& tried = (expression); !tried) {   \
      return ::farblock::Failure(tried.error()); \
    }                                            \
  } while (false)

/// For our invariants only, in every build. Nothing from a peer, guest or user may reach one.
#define FARBLOCK_ASSERT(condition)    \
  (__builtin_expect(!!(condition), 1) \
       ? void()                       \
       : ::farblock::invariant_broken(#condition, __FILE__, __LINE__))
