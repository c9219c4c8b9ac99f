// Checks and converts the arguments of C calls. Use these inside guard(): they refuse() bad ones.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstring>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "capi/errors.h"

namespace farblock::capi {

template <typename T>
[[gnu::always_inline]] inline T& need(T* pointer, const char* name) {
  if (pointer == nullptr) refuse(name, "is NULL");
  return *pointer;
}

/// Clears an output first, so that it is NULL, zero or false after any failure.
template <typename T>
[[gnu::always_inline]] inline T& cleared(T* output, const char* name) {
  return need(output, name) = T{};
}

template <typename T>
[[gnu::always_inline]] inline void set_if_wanted(T* output, std::type_identity_t<T> value) {
  if (output != nullptr) *output = value;
}

/// Gives the caller a new handle of the result's value.
template <typename Handle, typename T>
Result<> make_handle(Result<T> result, Handle*& output) {
  if (!result) return tl::unexpected(std::move(result.error()));
  output = new Handle{std::move(*result)};
  return {};
}

inline Result<> to_result(std::optional<Error> error) {
  if (error) return tl::unexpected(std::move(*error));
  return {};
}

/// An empty list may be NULL.
template <typename T>
[[gnu::always_inline]] inline std::span<T> list_of(T* items, std::size_t count, const char* name) {
  if (items == nullptr && count != 0) refuse(name, "is NULL");
  return {items, count};
}

inline std::span<std::byte> bytes_of(void* data, std::size_t size_bytes, const char* name) {
  return list_of(static_cast<std::byte*>(data), size_bytes, name);
}

inline std::span<const std::byte> bytes_of(const void* data, std::size_t size_bytes,
                                           const char* name) {
  return list_of(static_cast<const std::byte*>(data), size_bytes, name);
}

/// Where `data` lies after `start`. If it lies before, the result is too large for any range check.
inline std::size_t offset_of(const void* data, const void* start) {
  return reinterpret_cast<std::uintptr_t>(data) - reinterpret_cast<std::uintptr_t>(start);
}

inline const char* text_of(const char* text, const char* name) { return &need(text, name); }
inline const char* or_empty(const char* text) { return text != nullptr ? text : ""; }

/// `list` is NULL, or ends with NULL.
std::vector<std::string> texts_of(const char* const* list);

/// Fills a struct's array, whose size is above the protocol's limit for that text.
template <std::size_t kBytes>
void copy_text(std::string_view text, char (&to)[kBytes]) {
  to[text.copy(to, kBytes - 1)] = '\0';
}

[[gnu::always_inline]] inline void check_flags(std::uint32_t flags, std::uint32_t known,
                                               const char* name = "flags") {
  if ((flags & ~known) != 0) {
    refuse(name, "has a flag that this version of farblock does not know for this call",
           Errc::kUnsupported);
  }
}
/// For a reserved member, which a later version may use.
void check_unused(std::uint64_t member, const char* name);

constexpr bool has(std::uint32_t flags, std::uint32_t flag) { return (flags & flag) != 0; }
constexpr std::uint32_t flag_if(bool condition, std::uint32_t flag) { return condition ? flag : 0; }

/// Leaves the default in place if the option is zero.
template <typename T>
void set_unless_zero(T& to, T option) {
  if (option != 0) to = option;
}
void set_unless_zero(std::chrono::milliseconds& to, std::int64_t option_ms);

/// Returns the `struct_size` at the start of a struct that can grow.
std::size_t checked_size(const void* growable, const char* name);
/// Copies what both versions of a struct have. A newer caller must have left the rest zero.
void copy_options(const void* options, std::span<std::byte> ours, const char* name);

/// Returns this version's form of the caller's options. Members that the caller lacks are zero.
template <typename Options>
Options read_options(const Options* options, const char* name) {
  static_assert(std::has_unique_object_representations_v<Options>, "padding cannot be checked");
  Options ours{};
  if (options != nullptr) copy_options(options, std::as_writable_bytes(std::span(&ours, 1)), name);
  return ours;
}

/// A struct of the caller's that a call fills in. Make it first, so that a command with a bad one
/// does not run.
template <typename Info>
class Output {
 public:
  /// With a null `info`, fill() does nothing.
  Output(Info* info, const char* name)
      : info_(info), size_bytes_(info != nullptr ? checked_size(info, name) : 0) {}

  /// Members that only a newer caller has become zero.
  void fill(Info ours) const {
    if (info_ == nullptr) return;
    ours.struct_size = size_bytes_;
    std::memset(static_cast<void*>(info_), 0, size_bytes_);
    std::memcpy(static_cast<void*>(info_), &ours, std::min(size_bytes_, sizeof ours));
  }

 private:
  Info* info_;
  std::size_t size_bytes_;
};

template <typename Info>
Output<Info> need_output(Info* info, const char* name) {
  return {&need(info, name), name};
}

LogCallback to_log(farblock_log_callback* log, void* user_data);

}  // namespace farblock::capi
