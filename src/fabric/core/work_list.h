// A queue of objects that need attention, linked through the objects, so that it never allocates.
#pragma once

namespace farblock::fabric {

template <typename T>
class WorkList {
 public:
  /// An object's place in one list. It leaves the list when it is destroyed.
  class Entry {
   public:
    explicit Entry(T* owner) : owner_(owner) {}
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry() { leave(); }

    [[nodiscard]] bool listed() const { return next_ != this; }
    void leave() {
      previous_->next_ = next_;
      next_->previous_ = previous_;
      previous_ = next_ = this;
    }

   private:
    friend class WorkList;
    T* owner_;
    Entry* previous_ = this;
    Entry* next_ = this;
  };

  [[nodiscard]] bool empty() const { return !ends_.listed(); }

  /// Does nothing if the entry is listed already.
  void add(Entry& entry) {
    if (entry.listed()) return;
    entry.previous_ = ends_.previous_;
    entry.next_ = &ends_;
    ends_.previous_->next_ = &entry;
    ends_.previous_ = &entry;
  }

  /// `visit` may add entries, and remove the one that it is given but no other.
  template <typename Visit>
  void for_each(Visit visit) {
    for (Entry* entry = ends_.next_; entry != &ends_;) {
      Entry* next = entry->next_;
      visit(*entry->owner_);
      entry = next;
    }
  }

  /// Takes each entry off and visits it. Those that are added meanwhile stay for the next call.
  template <typename Visit>
  void drain(Visit visit) {
    if (empty()) return;
    add(stop_);
    while (ends_.next_ != &stop_) {
      Entry* entry = ends_.next_;
      entry->leave();
      visit(*entry->owner_);
    }
    stop_.leave();
  }

 private:
  Entry ends_{nullptr};
  Entry stop_{nullptr};
};

}  // namespace farblock::fabric
