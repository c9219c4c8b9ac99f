// A list of some of a queue's slots.
#pragma once

#include <cstddef>
#include <memory>

#include "os/error.h"

namespace farblock::initiator {

/// Like a std::vector that never grows. The code for growing would make every function that adds
/// to the list save its registers first, which takes more instructions than the adding.
template <typename T>
class SlotList {
 public:
  explicit SlotList(std::size_t depth) : items_(std::make_unique<T[]>(depth)), depth_(depth) {}

  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] const T* begin() const { return items_.get(); }
  [[nodiscard]] const T* end() const { return items_.get() + size_; }
  [[nodiscard]] T back() const { return items_[size_ - 1]; }
  T operator[](std::size_t index) const { return items_[index]; }

  void push_back(T item) {
    FARBLOCK_ASSERT(size_ < depth_);
    items_[size_++] = item;
  }
  void pop_back() { --size_; }
  void erase_first(std::size_t count) {
    size_ -= count;
    for (std::size_t i = 0; i < size_; ++i) items_[i] = items_[i + count];
  }
  void clear() { size_ = 0; }

 private:
  std::unique_ptr<T[]> items_;
  std::size_t depth_;
  std::size_t size_ = 0;
};

}  // namespace farblock::initiator
