// The memory behind a farblock.Buffer.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "farblock/result.h"

namespace farblock::python::disk {

/// Shared memory with two mappings: one for Python, and one that the library registers.
///
/// Memory from Disk::allocate() would not do. It keeps its disk attached, while an array on it may
/// outlive close(). And a request cannot be cancelled, so Ctrl-C would have to wait for a stopped
/// target. With two mappings, Python gets private copies of the pages that such a request uses.
///
/// Thread: any. Fork: a child's whole mapping for Python is private.
class Pages : public std::enable_shared_from_this<Pages> {
 public:
  static Result<std::shared_ptr<Pages>> allocate(std::size_t size_bytes);
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages();

  [[nodiscard]] std::span<std::byte> for_python() const { return {for_python_, size_bytes_}; }
  [[nodiscard]] std::span<std::byte> for_library() const { return {for_library_, size_bytes_}; }
  [[nodiscard]] int fd() const { return fd_; }

  /// Lets requests use the library's mapping while the result lives. Returns null if the memory is
  /// pinned, because make_private() would then leave a card with pages that Python no longer sees.
  [[nodiscard]] std::shared_ptr<void> lend_to_target();

  /// Keeps the pages behind `bytes` in place while the result lives, for a card that is about to
  /// pin them. Returns null if they are not in the mapping for Python of any Pages.
  /// Thread: one with the GIL, so that no fork() comes between.
  static Result<std::shared_ptr<void>> pin(std::span<const std::byte> bytes);

  /// Gives Python its own copy of each page of the range, for good. Other threads may go on using
  /// the memory meanwhile. Returns false if the kernel refuses.
  [[nodiscard]] bool make_private(std::size_t offset_bytes, std::size_t size_bytes);

  /// Whether the two mappings still share all of the range.
  [[nodiscard]] bool is_shared(std::size_t offset_bytes, std::size_t size_bytes) const {
    return !has_private_ || !any_private(offset_bytes, size_bytes);
  }

 private:
  Pages() = default;
  static void make_all_private_in_child();
  [[nodiscard]] std::shared_ptr<void> count_in(std::atomic<unsigned>& users);
  [[nodiscard]] bool make_private_locked(std::size_t offset_bytes, std::size_t size_bytes);
  [[nodiscard]] bool any_private(std::size_t offset_bytes, std::size_t size_bytes) const;
  [[nodiscard]] std::size_t end_of_shared(std::size_t page, std::size_t end_page) const;
  [[nodiscard]] bool map_privately(std::size_t page, std::size_t end_page) const;

  int fd_ = -1;
  std::size_t size_bytes_ = 0;
  std::byte* for_python_ = nullptr;
  std::byte* for_library_ = nullptr;
  // These two rise only with the mutex held.
  std::atomic<unsigned> loans_{0};
  std::atomic<unsigned> pins_{0};
  std::atomic<bool> has_private_{false};
  std::vector<bool> private_;  // By page. Empty until has_private_.
};

}  // namespace farblock::python::disk
