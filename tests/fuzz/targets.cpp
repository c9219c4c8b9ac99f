// The list of targets, and the checks that they share.
#include "fuzz/targets.h"

#include <algorithm>
#include <cstdlib>

#include "os/error.h"

namespace farblock::fuzz {

std::span<const Target> targets() {
  static const std::vector<Target> all = {
      {"addresses", fuzz_addresses, {"fabric address", "disk address", "volume", "size"}},
      {"admin", fuzz_admin, {"proved", "queue", "notice", "taken over", "flushed", "failed"}},
      {"block", fuzz_block, {"attached", "read", "written", "failed", "detached", "mapped"}},
      {"capsules", fuzz_capsules, {"accepted", "rejected", "keyed", "in capsule", "failed"}},
      {"chains", fuzz_chains, {"transfer", "range", "bad chain", "bad ring", "recovered"}},
      {"handshake", fuzz_handshake, {"tls", "notes", "frames", "turned away", "key file"}},
      {"nvme", fuzz_nvme, {"read", "written", "transferred", "failed"}},
      {"pdus", fuzz_pdus, {"capsule", "data", "damaged", "fault"}},
      {"pool", fuzz_pool, {"changed", "listed", "notice", "refused", "waited", "evicted"}},
      {"psk", fuzz_psk, {"offer", "no offer"}},
      {"shm", fuzz_shm, {"received", "read", "violation", "borrowed", "shrunk"}},
      {"tcp", fuzz_tcp, {"received", "read", "violation"}},
      {"vhost", fuzz_vhost, {"ring started", "ring updated", "memory removed", "journal"}},
  };
  return all;
}

std::set<std::string_view>& reached() {
  static std::set<std::string_view> goals;
  return goals;
}

void reach(std::string_view goal) { reached().insert(goal); }

void require(bool holds, std::string_view rule) {
  if (holds) return;
  fmt::print(stderr, "broken: {}\n", printable(rule));
  std::abort();
}

void require_clean(std::string_view text) {
  const auto is_control = [](unsigned char letter) { return letter < ' ' || letter == 0x7f; };
  if (text.empty() || std::any_of(text.begin(), text.end(), is_control)) {
    require(false, fmt::format("a message is one clean line, unlike '{}'", text));
  }
}

void checked_log(LogLevel /*level*/, std::string_view line) {
  static const bool traced = std::getenv("FARBLOCK_TRACE") != nullptr;
  if (traced) fmt::print(stderr, "{}\n", line);
  require_clean(line);
}

void touch(Bytes bytes) {
  if (bytes.empty()) return;
  [[maybe_unused]] const volatile std::byte ends = bytes.front() ^ bytes.back();
}

}  // namespace farblock::fuzz
