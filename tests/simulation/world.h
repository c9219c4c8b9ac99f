// Simulated time, chance and threads. All that happens in a run follows from its seed.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <string>

#include "os/clock.h"
#include "os/error.h"

namespace farblock::simulation {

using namespace std::chrono_literals;

class World {
 public:
  World(std::uint64_t seed, bool traced) : state_(seed), traced_(traced) {}

  std::uint64_t draw();
  std::size_t below(std::size_t bound) { return draw() % bound; }
  bool one_in(std::size_t odds) { return below(odds) == 0; }
  Duration up_to(Duration longest) { return Duration(below(longest.count()) + 1); }
  /// Mostly up to `usual`, and now and then many times that.
  Duration latency(Duration usual) { return up_to(one_in(16) ? 20 * usual : usual); }
  /// The end of a fault that begins now: over in a moment, or outlasting every timeout.
  TimePoint outage();
  TimePoint outage_of(Duration length);
  /// When the last outage() is over.
  [[nodiscard]] TimePoint healed_at() const { return healed_at_; }

  [[nodiscard]] TimePoint now() const { return now_; }
  void at(TimePoint time, std::function<void()> event);
  void in(Duration delay, std::function<void()> event) { at(now_ + delay, std::move(event)); }
  /// Runs events until `done`, which is the result, or until `length` has passed or a rule broke.
  bool run(Duration length, const std::function<bool()>& done = {});

  template <typename... Args>
  void trace(fmt::format_string<Args...> text, Args&&... args) const {
    if (traced_) print(fmt::format(text, std::forward<Args>(args)...));
  }
  /// The product's log, into the trace.
  [[nodiscard]] LogCallback log_of(const std::string& who) const;

  /// Ends the run. The first one is kept.
  template <typename... Args>
  void violate(fmt::format_string<Args...> text, Args&&... args) {
    if (!violation_.empty()) return;
    violation_ = fmt::format(text, std::forward<Args>(args)...);
    trace("VIOLATION: {}", violation_);
  }
  [[nodiscard]] const std::string& violation() const { return violation_; }
  /// Differs between two runs unless they took the same course.
  [[nodiscard]] std::uint64_t digest() const { return state_ ^ now_.time_since_epoch().count(); }

 private:
  void print(std::string_view line) const;

  std::uint64_t state_;
  const bool traced_;
  TimePoint now_{1s};  // The product takes zero for "no time".
  TimePoint healed_at_;
  std::multimap<TimePoint, std::function<void()>> events_;
  std::string violation_;
};

/// The threads of one process. Each takes turns, at moments of the world's choosing.
/// It must outlive the world's last run().
class Process {
 public:
  explicit Process(World& world) : world_(world) { beat(); }
  Process(const Process&) = delete;

  /// `turn` tells whether it found work.
  void add_thread(std::function<bool()> turn) { threads_.push_back({std::move(turn)}); }
  /// Gives each thread a turn soon.
  void stir();
  /// Stops one thread, or all of them, for a while.
  void pause();
  void kill() { alive_ = false; }

  [[nodiscard]] bool alive() const { return alive_; }
  [[nodiscard]] TimePoint resumed_at() const { return resumed_at_; }

  /// Nothing travels to or from it before this.
  TimePoint partitioned_until;

 private:
  struct Thread {
    std::function<bool()> turn;
    TimePoint paused_until{};
    bool due = false;
  };

  void beat();
  void give_turn(Thread& thread);

  World& world_;
  std::deque<Thread> threads_;
  TimePoint resumed_at_;
  bool alive_ = true;
};

}  // namespace farblock::simulation
