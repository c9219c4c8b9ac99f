// What every test uses: assertions on results, scratch folders, and skips that CI does not allow.
#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <ostream>
#include <string>
#include <vector>

#include "farblock/result.h"

namespace farblock {

inline void PrintTo(Errc code, std::ostream* out) { *out << describe(code); }

namespace test {

::testing::AssertionResult succeeded(Errc code);

template <typename T>
::testing::AssertionResult succeeded(const Result<T>& result) {
  if (result) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << result.error().message;
}

/// Whether `error` has this code, and `words` in its message.
::testing::AssertionResult failed_with(const Error& error, Errc code, std::string_view words = "");

template <typename T>
::testing::AssertionResult failed_with(const Result<T>& result, Errc code,
                                       std::string_view words = "") {
  if (result) return ::testing::AssertionFailure() << "it succeeded";
  return failed_with(result.error(), code, words);
}

/// The value of a step that the test cannot do without; a failure ends the test.
template <typename T>
T must(Result<T> result) {
  if (!result) throw std::runtime_error(result.error().message);
  if constexpr (!std::is_void_v<T>) return std::move(*result);
}

/// Calls `done` until it is true; false if that takes longer than any healthy run could.
bool eventually(const std::function<bool()>& done,
                std::chrono::seconds limit = std::chrono::seconds(30));

/// The same bytes for the same seed.
std::vector<std::byte> random_bytes(std::size_t size_bytes, std::uint64_t seed);

/// A folder that is removed with all that is in it.
class Scratch {
 public:
  /// In the system's folder for temporary files, unless `parent` is given.
  explicit Scratch(const std::string& parent = "");
  Scratch(const Scratch&) = delete;
  ~Scratch();
  [[nodiscard]] std::string path(const std::string& name = "") const { return root_ + "/" + name; }

 private:
  std::string root_;
};

/// Runs `body` on a thread for which, and for whose threads, seccomp fails these system calls.
void with_calls_failing(std::initializer_list<long> calls, int error,
                        const std::function<void()>& body);

bool in_ci();

}  // namespace test
}  // namespace farblock

/// For a Result or an Errc.
#define ASSERT_OK(outcome) ASSERT_TRUE(::farblock::test::succeeded(outcome))
#define EXPECT_OK(outcome) EXPECT_TRUE(::farblock::test::succeeded(outcome))

/// Ends a test whose real part is missing: a skip with the reason, and in CI a failure.
#define SKIP_REQUIRED(reason)                                            \
  do {                                                                   \
    if (::farblock::test::in_ci()) FAIL() << "cannot run: " << (reason); \
    GTEST_SKIP() << (reason);                                            \
  } while (false)
