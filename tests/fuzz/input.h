// A fuzzer's bytes, read as a series of choices.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <vector>

#include "os/bytes.h"

namespace farblock::fuzz {

using Buffer = std::vector<std::byte>;

/// `parts`, wire structs, one after the other.
template <WireStruct... Parts>
Buffer joined(const Parts&... parts) {
  Buffer all;
  (all.insert(all.end(), bytes_of(parts).begin(), bytes_of(parts).end()), ...);
  return all;
}

/// Most bytes choose what a correct peer would do, so that random input gets deep. Past its end the
/// input reads as zeros, which always do. Make one choice at most in the arguments of a call:
/// compilers differ in their order, and a finding must replay under each.
class Input {
 public:
  explicit Input(Bytes bytes) : rest_(bytes) {}

  [[nodiscard]] bool empty() const { return rest_.empty(); }
  Bytes rest() { return bytes(rest_.size()); }
  /// Fewer, if the input ends.
  Bytes bytes(std::size_t count);
  std::uint8_t byte();
  /// `bound` is at most 65536.
  std::size_t below(std::size_t bound);
  bool flip() { return byte() % 2 != 0; }
  bool rarely() { return byte() >= 248; }

  template <typename List>
  auto& among(List& list) {
    return list[below(std::size(list))];
  }
  template <typename T>
  T one_of(std::initializer_list<T> list) {
    return std::data(list)[below(list.size())];
  }

  /// Near `anchor`, near a power of two or its negative, or anything.
  std::uint64_t odd_number(std::uint64_t anchor);
  std::uint64_t usually(std::uint64_t right) { return rarely() ? odd_number(right) : right; }
  /// Changes a field of `bytes`, which stay as many.
  void damage(std::span<std::byte> bytes);
  /// Rarely damaged, cut short or padded.
  Buffer usually(Buffer right);

 private:
  Bytes rest_;
};

}  // namespace farblock::fuzz
