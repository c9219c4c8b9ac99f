// Containers that allocate only when they grow past their largest size so far.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

namespace farblock::fabric::detail {

template <typename T>
class Fifo {
 public:
  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] std::size_t size() const { return size_; }
  T& operator[](std::size_t index) { return items_[(first_ + index) & (items_.size() - 1)]; }
  T& front() { return items_[first_]; }

  void push(T item) {
    if (size_ == items_.size()) grow();
    (*this)[size_++] = std::move(item);
  }

  T pop() {
    T item = std::move(front());
    first_ = (first_ + 1) & (items_.size() - 1);
    --size_;
    return item;
  }

  /// Removes one item, and keeps the order of the others.
  T take(std::size_t index) {
    for (; index > 0; --index) std::swap((*this)[index], (*this)[index - 1]);
    return pop();
  }

  /// Removes the items for which `remove` returns true, oldest first, and returns how many.
  template <typename Remove>
  std::size_t remove_if(Remove remove) {
    const std::size_t before = size_;
    for (std::size_t left = before; left > 0; --left) {
      if (T item = pop(); !remove(item)) push(std::move(item));
    }
    return before - size_;
  }

 private:
  void grow() {
    std::vector<T> larger(items_.empty() ? 16 : 2 * items_.size());
    for (std::size_t i = 0; i < size_; ++i) larger[i] = std::move((*this)[i]);
    items_ = std::move(larger);
    first_ = 0;
  }

  std::vector<T> items_;
  std::size_t first_ = 0;
  std::size_t size_ = 0;
};

/// Reusable objects with fixed addresses. T has the members `index` and `in_use`.
template <typename T>
class Pool {
 public:
  [[nodiscard]] std::size_t in_use() const { return all_.size() - free_.size(); }

  template <typename... Args>
  T& acquire(Args&... args) {
    if (free_.empty()) {
      all_.push_back(std::make_unique<T>(args...));
      all_.back()->index = static_cast<std::uint32_t>(all_.size() - 1);
      free_.reserve(all_.capacity());
      free_.push_back(all_.back().get());
    }
    T& item = *free_.back();
    free_.pop_back();
    item.in_use = true;
    return item;
  }

  void release(T& item) {
    item.in_use = false;
    free_.push_back(&item);
  }

  /// Null unless the object at `index`, which may come from a peer, is in use.
  [[nodiscard]] T* find(std::size_t index) const {
    return index < all_.size() && all_[index]->in_use ? all_[index].get() : nullptr;
  }

  /// Visits the objects in use. `visit` may acquire and release objects.
  template <typename Visit>
  void for_each(Visit visit) const {
    for (std::size_t i = 0; i < all_.size() && in_use() != 0; ++i) {
      if (all_[i]->in_use) visit(*all_[i]);
    }
  }

 private:
  std::vector<std::unique_ptr<T>> all_;
  std::vector<T*> free_;
};

}  // namespace farblock::fabric::detail
