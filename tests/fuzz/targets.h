// The fuzz targets, and how they report. libFuzzer and the replay test call the same functions.
#pragma once

#include <set>
#include <span>
#include <string_view>

#include "farblock/result.h"
#include "fuzz/input.h"

namespace farblock::fuzz {

struct Target {
  std::string_view name;
  void (*run)(Input& input);
  /// What its committed inputs must reach(), so that it cannot go shallow unnoticed.
  std::vector<std::string_view> goals;
};

std::span<const Target> targets();

void fuzz_addresses(Input& input);
void fuzz_admin(Input& input);
void fuzz_block(Input& input);
void fuzz_capsules(Input& input);
void fuzz_chains(Input& input);
void fuzz_handshake(Input& input);
void fuzz_nvme(Input& input);
void fuzz_pdus(Input& input);
void fuzz_pool(Input& input);
void fuzz_psk(Input& input);
void fuzz_shm(Input& input);
void fuzz_tcp(Input& input);
void fuzz_vhost(Input& input);

/// `goal` is a literal.
void reach(std::string_view goal);
std::set<std::string_view>& reached();

/// Aborts, which is a finding, unless the rule holds.
void require(bool holds, std::string_view rule);
/// Text that a peer had a part in is one line, with no control character.
void require_clean(std::string_view text);
/// A log that checks each line, and prints it if FARBLOCK_TRACE is set.
void checked_log(LogLevel level, std::string_view line);

template <typename T>
T must(Result<T> result) {
  if (!result) require(false, result.error().message);
  if constexpr (!std::is_void_v<T>) return std::move(*result);
}

/// Reads both ends, for AddressSanitizer to judge.
void touch(Bytes bytes);

}  // namespace farblock::fuzz
