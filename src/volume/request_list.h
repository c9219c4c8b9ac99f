// A first-in, first-out list of requests, linked through the requests themselves.
#pragma once

#include <utility>

#include "volume/volume.h"

namespace farblock::volume {

class RequestList {
 public:
  [[nodiscard]] bool empty() const { return first_ == nullptr; }

  void push(Request& request) {
    request.next = nullptr;
    (empty() ? first_ : last_->next) = &request;
    last_ = &request;
  }

  /// Null if it is empty.
  Request* pop() { return empty() ? nullptr : std::exchange(first_, first_->next); }

 private:
  Request* first_ = nullptr;
  Request* last_ = nullptr;
};

}  // namespace farblock::volume
