// What a user gave for a setting, on the command line or in a configuration file.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "farblock/result.h"
#include "os/text/scalar.h"

namespace farblock::service {

struct Entry;

/// A scalar, or a table of a configuration file.
struct Value {
  Scalar scalar;
  std::string location;  ///< For errors: "--cpu" or "target.toml:3: cpu".
  std::string file;      ///< The configuration file. Empty for a flag.
  bool is_table = false;
  std::vector<Entry> fields;  ///< The table's entries.

  [[nodiscard]] std::string text() const { return to_text(scalar); }
};

/// A setting's name with its values: one, or several from a repeated flag or a list.
struct Entry {
  std::string name;
  std::vector<Value> values;
  std::string line;  ///< "target.toml:3". Empty for a flag.
};

// Errors, of all functions below: kInvalidArgument, in one line that shows the right form.

Result<std::uint64_t> read_count(const Scalar& value, std::uint64_t min, std::uint64_t max);
Result<std::uint64_t> read_size(const Scalar& value, std::uint64_t min, std::uint64_t max);
/// Returns the index of `text`, in any letter case, among `words`, which are in lower case.
Result<std::size_t> read_choice(std::string_view text, const std::vector<std::string>& words);
/// Reads a socket's permissions, which are octal however they are written: 660, 0660 or 0o660.
Result<std::uint32_t> read_mode(const Value& value);

/// Resolves `path`, which is part of `value`. In a configuration file a path is relative to that
/// file, and may start with $CREDENTIALS_DIRECTORY, $RUNTIME_DIRECTORY or $STATE_DIRECTORY.
Result<std::string> resolve_path(const Value& value, const std::string& path);
/// Resolves the socket path of an `shm:` address in the same way. Other addresses are unchanged.
Result<std::string> resolve_address(const Value& value, const std::string& address);

}  // namespace farblock::service
