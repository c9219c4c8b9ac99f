// Runs jobs in order, and only a few at a time.
#pragma once

#include <deque>
#include <utility>

#include "export/effects.h"

namespace farblock::exports {

/// So a storage that hangs cannot take all the threads that other volumes' saves need.
/// Thread: the tables'.
class JobLine {
 public:
  JobLine(Effects& effects, std::size_t max_running) : effects_(effects), free_(max_running) {}

  /// See Effects::run().
  void run(Effects::Job job) {
    if (free_ == 0) return waiting_.push_back(std::move(job));
    --free_;
    effects_.run([this, work = std::move(job)]() -> Effects::Completion {
      return [this, done = work()] {
        ++free_;
        if (!waiting_.empty()) {
          Effects::Job next = std::move(waiting_.front());
          waiting_.pop_front();
          run(std::move(next));
        }
        done();
      };
    });
  }

 private:
  Effects& effects_;
  std::size_t free_;
  std::deque<Effects::Job> waiting_;
};

}  // namespace farblock::exports
