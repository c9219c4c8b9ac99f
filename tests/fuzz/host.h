// A fabric worker and the memory that it offers. It lives on from input to input, for speed.
#pragma once

#include <array>
#include <memory>
#include <optional>

#include "farblock/fabric.h"
#include "fuzz/shared_file.h"

namespace farblock::fuzz {

class Host {
 public:
  /// Above what a frame holds on any provider.
  static constexpr std::size_t kLargeBytes = 80 * 1024;
  enum Kind : std::uint8_t { kHeap, kFile, kReadOnlyHeap, kReadOnlyShared };

  /// `index` is 0 or 1.
  static Host& of(std::string_view scheme, std::size_t index);
  explicit Host(std::string_view scheme);

  /// Polls, and looks at the sockets too.
  bool poll() const;
  /// Withdraws kHeap or kFile and, unless a peer is in the way, frees it and makes another.
  bool renew(Kind kind);
  void shrink_file(std::size_t size_bytes);
  /// After an input, with no connection left: checks what peers did, and undoes it.
  void tidy();

  const fabric::Domain domain;
  const std::unique_ptr<fabric::Worker> worker;
  const fabric::Region local;
  std::array<fabric::Region, 4> regions;

 private:
  Buffer heap_;
  Buffer read_only_;
  std::optional<SharedFile> file_;
  std::array<bool, 2> spoilt_{};
};

}  // namespace farblock::fuzz
