// The helpers of support/testing.h.
#include "support/testing.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <future>
#include <thread>

namespace farblock::test {

::testing::AssertionResult succeeded(Errc code) {
  if (code == Errc::kOk) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << describe(code);
}

::testing::AssertionResult failed_with(const Error& error, Errc code, std::string_view words) {
  if (error.code == code && error.message.find(words) != std::string::npos) {
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "[" << describe(error.code) << "] " << error.message;
}

bool eventually(const std::function<bool()>& done, std::chrono::seconds limit) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  for (unsigned tries = 1; !done(); ++tries) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    if (tries % 64 == 0) std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  return true;
}

std::vector<std::byte> random_bytes(std::size_t size_bytes, std::uint64_t seed) {
  std::vector<std::byte> bytes(size_bytes);
  std::byte* const out = bytes.data();
  for (std::size_t at = 0; at < size_bytes; at += sizeof(seed)) {
    seed = seed * 6364136223846793005U + 1442695040888963407U;
    const std::uint64_t word = seed ^ (seed >> 29);
    std::memcpy(out + at, &word, std::min(sizeof(word), size_bytes - at));
  }
  return bytes;
}

Scratch::Scratch(const std::string& parent)
    : root_((parent.empty() ? std::filesystem::temp_directory_path().string() : parent) +
            "/farblock-test-XXXXXX") {
  if (mkdtemp(root_.data()) == nullptr) throw std::runtime_error("cannot create " + root_);
}

Scratch::~Scratch() {
  std::error_code ignored;
  std::filesystem::remove_all(root_, ignored);
}

void with_calls_failing(std::initializer_list<long> calls, int error,
                        const std::function<void()>& body) {
  std::vector<sock_filter> filter = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr))};
  for (const long call : calls) {
    filter.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, static_cast<__u32>(call), 0, 1));
    filter.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | static_cast<__u32>(error)));
  }
  filter.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
  const sock_fprog program{static_cast<unsigned short>(filter.size()), filter.data()};
  std::async(std::launch::async, [&] {
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0) {
      throw std::runtime_error("cannot install a seccomp filter");
    }
    body();
  }).get();
}

bool in_ci() {
  const char* value = std::getenv("CI");
  return value != nullptr && *value != '\0';
}

}  // namespace farblock::test
