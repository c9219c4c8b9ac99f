// The stateless clients that have lost a volume's claim to another writer. What they have cached of
// the volume is outdated, and they do not know it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "os/bytes.h"

namespace farblock::exports {

/// Its size is bounded, and yet it forgets nobody: of all but the latest clients it keeps one of 64
/// bits. A client that shares such a bit counts as superseded too.
class Superseded {
 public:
  static constexpr std::size_t kMaxExact = 32;

  static Superseded parse(std::string_view stored);
  /// Empty if nobody is superseded.
  [[nodiscard]] std::string stored() const;

  /// `generation` is that of the claim which the client has lost.
  void add(const std::string& holder, std::uint64_t generation);
  /// Clears no bit.
  void remove(const std::string& holder);
  /// That generation or a later one; 0 if the client is not superseded.
  [[nodiscard]] std::uint64_t since(const std::string& holder) const;

 private:
  struct Entry {
    Le64 name = 0;  // A hash.
    Le64 generation = 0;
  };

  Entry older_;                // Their bits, and the last of their generations.
  std::vector<Entry> latest_;  // Oldest first.
};

/// What one target knows of a client and cannot save: a cluster's record changes only under its
/// lock, which another writer may have.
struct Standing {
  std::uint64_t superseded_since = 0;  ///< As Superseded::since().
  std::uint64_t left_after = 0;        ///< It has left in order since it lost that generation.
};

}  // namespace farblock::exports
