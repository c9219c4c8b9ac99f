// Little-endian wire fields, conversions between structs and bytes, and arithmetic on ranges.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

namespace farblock {

template <typename T>
class LittleEndian {
 public:
  LittleEndian() = default;
  constexpr LittleEndian(T value) : stored_(convert(value)) {}
  constexpr operator T() const { return convert(stored_); }
  [[nodiscard]] constexpr T get() const { return convert(stored_); }

 private:
  static constexpr T convert(T value) {
    if constexpr (std::endian::native == std::endian::little) {
      return value;
    } else {
      return static_cast<T>(__builtin_bswap64(value) >> (64 - 8 * sizeof(T)));
    }
  }

  T stored_;
};

using Le16 = LittleEndian<std::uint16_t>;
using Le32 = LittleEndian<std::uint32_t>;
using Le64 = LittleEndian<std::uint64_t>;

using Bytes = std::span<const std::byte>;

template <typename T>
concept WireStruct = std::has_unique_object_representations_v<T>;

template <WireStruct T>
Bytes bytes_of(const T& value) {
  return {reinterpret_cast<const std::byte*>(&value), sizeof(T)};
}

/// Copies a T off the front of `bytes` and steps past it. Returns nothing if `bytes` is too short.
template <WireStruct T>
std::optional<T> take(Bytes& bytes) {
  if (bytes.size() < sizeof(T)) return std::nullopt;
  T value;
  std::memcpy(&value, bytes.data(), sizeof(T));
  // The source may be shared memory: the compiler must not load a field from it a second time.
  asm volatile("" ::: "memory");
  bytes = bytes.subspan(sizeof(T));
  return value;
}

inline Bytes bytes_of_text(std::string_view text) { return std::as_bytes(std::span(text)); }

inline std::string_view text_of(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

template <typename T>
std::string raw_text_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

/// FNV-1a. It gives the same value in every build, which std::hash does not promise.
constexpr std::uint64_t stable_hash(std::string_view bytes) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char c : bytes) hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001b3;
  return hash;
}

/// Whether [offset, offset + length) lies within [0, size), with no overflow.
constexpr bool within(std::uint64_t offset, std::uint64_t length, std::uint64_t size) {
  return offset <= size && length <= size - offset;
}

constexpr std::uint64_t round_down(std::uint64_t value, std::uint64_t unit) {
  return value - value % unit;
}

constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t unit) {
  return round_down(value + unit - 1, unit);
}

/// Data that two threads write is kept this far apart. Processors fetch lines in pairs.
inline constexpr std::size_t kFalseSharingBytes = 128;

}  // namespace farblock
