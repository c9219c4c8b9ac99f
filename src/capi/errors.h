// Turns whatever a C++ call returns or throws into a code, and keeps its message for the thread.
#pragma once

#include <type_traits>

#include "farblock/farblock.h"
#include "farblock/result.h"

namespace farblock::capi {

// Each of these sets the thread's last error, and returns its code. None allocates.

[[gnu::cold]] farblock_status report(const Error& error);
/// For the I/O path: it only stores its arguments, which must be static. The message is made if
/// someone asks for it. `rule` says what kInvalidArgument means for this call.
farblock_status report(const char* function, Errc code, const char* rule);
/// Call it from a `catch (...)`. It throws only to let a thread's cancellation go on.
[[gnu::cold]] farblock_status report_exception(const char* function);

/// Call it from a `catch (...)` that drops the exception, to let a thread's cancellation go on.
void rethrow_if_cancelled();

/// Ends the guard() around it with the message "FUNCTION: `NAME` PROBLEM". Both texts must be
/// static. It throws, because every call must catch anyway, and a good argument then costs nothing.
[[noreturn, gnu::cold]] void refuse(const char* name, const char* problem,
                                    Errc code = Errc::kInvalidArgument);

/// Runs the body of the C function `function`. It may return nothing, an Errc or a Result.
template <typename Body>
[[gnu::always_inline]] inline farblock_status guard(const char* function, const char* rule,
                                                    const Body& body) {
  using Returned = decltype(body());
  try {
    if constexpr (std::is_void_v<Returned>) {
      body();
    } else if constexpr (std::is_same_v<Returned, Errc>) {
      if (const Errc code = body(); code != Errc::kOk) [[unlikely]] {
        return report(function, code, rule);
      }
    } else if (const Returned result = body(); !result) {
      return report(result.error());
    }
    return FARBLOCK_OK;
  } catch (...) {
    return report_exception(function);
  }
}

template <typename Body>
[[gnu::always_inline]] inline farblock_status guard(const char* function, const Body& body) {
  return guard(function, nullptr, body);
}

/// The same for a C function that returns the body's value, or `value` if that fails.
template <typename Value, typename Body>
Value guard_value(const char* function, Value value, const Body& body) {
  guard(function, [&] { value = body(); });
  return value;
}

}  // namespace farblock::capi
