// Owners of memory mappings.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "farblock/result.h"
#include "os/fd.h"

namespace farblock::os {

std::size_t page_bytes();

/// Anonymous shared memory whose size is sealed, so that no holder can shrink it.
Result<Fd> create_sealed_memory(const char* name, std::uint64_t size_bytes);

/// Whether a holder of `fd` could shrink it, or otherwise make an access to its mapping fault.
bool can_shrink(int fd);

/// Installs the SIGBUS handler that Mapping::of_peer relies on. The library never calls this.
Result<> install_bus_guard();

enum class Protection : std::uint8_t { kRead, kReadWrite };

/// Owns a mapping, which is left out of core files.
class Mapping {
 public:
  Mapping() = default;
  Mapping(Mapping&& other) noexcept { swap(other); }
  Mapping& operator=(Mapping&& other) noexcept {
    Mapping(std::move(other)).swap(*this);
    return *this;
  }
  ~Mapping();

  /// Private zeroed memory, taken from the system as it is touched. Large ones ask for huge pages.
  static Result<Mapping> anonymous(std::size_t size_bytes);

  /// A shared mapping of our own file. `offset_bytes` need not be aligned.
  static Result<Mapping> of_file(int fd, std::uint64_t offset_bytes, std::size_t size_bytes,
                                 Protection protection);

  /// The same for a file that others can change, which must hold the whole range. An access to a
  /// page that is missing sets damaged(); see os/memory/bus_guard.h.
  /// Errors: kUnsupported if the file can shrink and install_bus_guard() was not called.
  static Result<Mapping> of_peer(int fd, std::uint64_t offset_bytes, std::size_t size_bytes,
                                 Protection protection);

  [[nodiscard]] std::byte* data() const { return bytes_.data(); }
  [[nodiscard]] std::size_t size() const { return bytes_.size(); }
  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }

  /// Call this after an access, before trusting what it read or wrote.
  [[nodiscard]] bool damaged() const {
    std::atomic_signal_fence(std::memory_order_seq_cst);
    return damaged_ != nullptr && damaged_->load(std::memory_order_relaxed);
  }

 private:
  void swap(Mapping& other) noexcept;

  std::span<std::byte> whole_;
  std::span<std::byte> bytes_;
  std::atomic<bool>* damaged_ = nullptr;
  Fd file_;  // Kept for why_missing(), if it is a peer's and can shrink.
};

/// The memory of create_sealed_memory(), mapped for reading and writing.
struct SealedMemory {
  static Result<SealedMemory> create(const char* name, std::size_t size_bytes);

  Fd fd;
  Mapping mapping;
};

}  // namespace farblock::os
