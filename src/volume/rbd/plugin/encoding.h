// Ceph's encoding of values, and calls of the methods that its OSDs run on RBD's objects.
#pragma once

#include <rados/librados.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "os/bytes.h"

namespace farblock::volume::rbd {

inline std::string encoded32(std::uint32_t number) { return raw_text_of(Le32(number)); }
inline std::string encoded64(std::uint64_t number) { return raw_text_of(Le64(number)); }
inline std::string encoded(const std::string& text) { return encoded32(text.size()) + text; }
/// A structure starts with its version, the oldest version that can read it, and its length.
inline std::string encoded_structure(const std::string& fields) { return "\1\1" + encoded(fields); }

/// Reads values in order. Past the end it gives zeros and empty strings, and ok() turns false.
/// It borrows its input.
class Decoder {
 public:
  explicit Decoder(std::string_view input) : rest_(bytes_of_text(input)) {}

  std::uint8_t byte() { return next<std::uint8_t>(); }
  std::uint32_t number32() { return next<Le32>(); }
  std::uint64_t number64() { return next<Le64>(); }
  std::string_view bytes(std::uint64_t count) {
    ok_ = ok_ && count <= rest_.size();
    if (!ok_) return {};
    const std::string_view taken = text_of(rest_.first(count));
    rest_ = rest_.subspan(count);
    return taken;
  }
  std::string text() { return std::string(bytes(number32())); }
  /// Steps to a structure's first field.
  void enter_structure() { bytes(6); }

  [[nodiscard]] bool ok() const { return ok_; }

 private:
  template <typename T>
  T next() {
    const auto value = take<T>(rest_);
    ok_ = ok_ && value;
    return value.value_or(T(0));
  }

  Bytes rest_;
  bool ok_ = true;
};

/// Adds a method of the class "rbd" to an operation.
inline void call(rados_write_op_t write, const char* method, const std::string& input) {
  rados_write_op_exec(write, "rbd", method, input.data(), input.size(), nullptr);
}

}  // namespace farblock::volume::rbd
