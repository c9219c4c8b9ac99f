// Lists that are linked through their elements, so that they never allocate.
//
// A list does not own its elements, and takes no lock.
#pragma once

#include <utility>

namespace farblock::os {

/// A singly linked first-in, first-out queue. An element must stay alive while it is queued, and
/// can be in only one queue for each `Next` member. A copy of a queue shares its elements, so only
/// one of the two may be used afterwards.
template <typename T, T* T::*Next = &T::next>
class IntrusiveFifo {
 public:
  [[nodiscard]] bool empty() const { return front_ == nullptr; }
  /// The queue must not be empty.
  [[nodiscard]] T& front() const { return *front_; }

  void push(T& element) {
    element.*Next = nullptr;
    (empty() ? front_ : back_->*Next) = &element;
    back_ = &element;
  }
  void push_front(T& element) {
    if (empty()) back_ = &element;
    element.*Next = std::exchange(front_, &element);
  }

  /// The queue must not be empty.
  T& pop() { return *std::exchange(front_, front_->*Next); }
  /// Returns null if the queue is empty.
  T* try_pop() { return empty() ? nullptr : &pop(); }

  /// Searches from the front. Returns false if `element` is not in this queue.
  bool remove(T& element) {
    T* previous = nullptr;
    for (T* at = front_; at != &element; at = at->*Next) {
      if (at == nullptr) return false;
      previous = at;
    }
    (previous == nullptr ? front_ : previous->*Next) = element.*Next;
    if (back_ == &element) back_ = previous;
    return true;
  }

 private:
  T* front_ = nullptr;
  T* back_ = nullptr;  // Not meaningful while the queue is empty.
};

/// A doubly linked list, in the order of adding. An element has one Entry member for each list that
/// it can be in, and removes itself in constant time.
template <typename T>
class IntrusiveList {
 public:
  /// Unlinks itself when it is destroyed.
  class Entry {
   public:
    explicit Entry(T* owner) : owner_(owner) {}
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry() { unlink(); }

    [[nodiscard]] bool linked() const { return next_ != this; }
    /// Does nothing if the entry is in no list.
    void unlink() {
      previous_->next_ = next_;
      next_->previous_ = previous_;
      previous_ = next_ = this;
    }

   private:
    friend class IntrusiveList;
    T* owner_;
    Entry* previous_ = this;
    Entry* next_ = this;
  };

  [[nodiscard]] bool empty() const { return !head_.linked(); }
  /// The list must not be empty. Do not call it during drain().
  [[nodiscard]] T& front() const { return *head_.next_->owner_; }

  /// Appends the entry. Does nothing if it is linked already.
  void add(Entry& entry) {
    if (entry.linked()) return;
    entry.previous_ = head_.previous_;
    entry.next_ = &head_;
    head_.previous_->next_ = &entry;
    head_.previous_ = &entry;
  }

  /// `visit` may add entries, and may unlink the one that it is given but no other.
  template <typename Visit>
  void for_each(Visit visit) {
    for (Entry* entry = head_.next_; entry != &head_;) {
      Entry* next = entry->next_;
      visit(*entry->owner_);
      entry = next;
    }
  }

  /// Unlinks each entry and then visits it. `visit` may add and unlink any entry, but must not walk
  /// this list. Entries that it adds stay for the next call.
  template <typename Visit>
  void drain(Visit visit) {
    if (empty()) return;
    add(drain_end_);
    while (head_.next_ != &drain_end_) {
      Entry* entry = head_.next_;
      entry->unlink();
      visit(*entry->owner_);
    }
    drain_end_.unlink();
  }

 private:
  Entry head_{nullptr};
  Entry drain_end_{nullptr};
};

}  // namespace farblock::os
