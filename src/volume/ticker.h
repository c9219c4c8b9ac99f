// Calling a function once a second, on a thread that all volumes share.
#pragma once

#include <functional>
#include <list>
#include <memory>

#include "farblock/result.h"

namespace farblock::volume {

/// Thread: any but that of `tick`.
class Ticker {
 public:
  /// `tick` must not block for long, since the others wait for it.
  static Result<std::unique_ptr<Ticker>> start(std::function<void()> tick);
  Ticker(const Ticker&) = delete;
  Ticker& operator=(const Ticker&) = delete;
  /// Waits for a call under way.
  ~Ticker();

 private:
  struct Thread;
  Ticker(std::shared_ptr<Thread> thread, std::function<void()> tick);

  const std::shared_ptr<Thread> thread_;
  std::list<std::function<void()>>::iterator entry_;
};

}  // namespace farblock::volume
