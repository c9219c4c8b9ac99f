// The queue of events, and the scheduling of threads.
#include "simulation/world.h"

#include <algorithm>
#include <array>
#include <cstdio>

namespace farblock::simulation {
namespace {

// Stands in for the timers that wake idle threads.
constexpr Duration kBeat = 25ms;
constexpr Duration kWakeUp = 30us;

}  // namespace

// SplitMix64. The standard distributions differ between libraries, so a seed would not replay.
std::uint64_t World::draw() {
  std::uint64_t value = state_ += 0x9e3779b97f4a7c15;
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
  return value ^ (value >> 31);
}

TimePoint World::outage() {
  constexpr std::array<Duration, 4> kMax = {3ms, 100ms, 1s, 3s};
  return outage_of(up_to(kMax[below(kMax.size())]));
}

TimePoint World::outage_of(Duration length) {
  const TimePoint end = now_ + length;
  healed_at_ = std::max(healed_at_, end);
  trace("  for {:.6f} s", in_seconds(end - now_));
  return end;
}

void World::at(TimePoint time, std::function<void()> event) {
  events_.emplace(std::max(time, now_), std::move(event));
}

bool World::run(Duration length, const std::function<bool()>& done) {
  const TimePoint end = now_ + std::max(length, Duration::zero());
  while (violation_.empty()) {
    if (done && done()) return true;
    if (events_.empty() || events_.begin()->first > end) {
      now_ = end;
      break;
    }
    const auto event = events_.extract(events_.begin());
    now_ = event.key();
    event.mapped()();
  }
  return false;
}

void World::print(std::string_view line) const {
  std::puts(fmt::format("{:10.6f} {}", in_seconds(now_.time_since_epoch()), line).c_str());
}

LogCallback World::log_of(const std::string& who) const {
  if (!traced_) return {};
  return [this, who](LogLevel /*level*/, std::string_view line) { trace("{}: {}", who, line); };
}

void Process::beat() {
  if (!alive_) return;
  stir();
  world_.in(kBeat, [this] { beat(); });
}

void Process::stir() {
  for (Thread& thread : threads_) {
    if (std::exchange(thread.due, true)) continue;
    world_.in(world_.latency(kWakeUp), [this, &thread] { give_turn(thread); });
  }
}

void Process::give_turn(Thread& thread) {
  if (!alive_) return;
  if (world_.now() < thread.paused_until) {
    return world_.at(thread.paused_until + world_.latency(kWakeUp),
                     [this, &thread] { give_turn(thread); });
  }
  thread.due = false;
  if (thread.turn()) stir();
}

void Process::pause() {
  const TimePoint end = world_.outage();
  resumed_at_ = std::max(resumed_at_, end);
  const bool all = world_.one_in(2);
  const Thread& chosen = threads_[world_.below(threads_.size())];
  for (Thread& thread : threads_) {
    if (all || &thread == &chosen) thread.paused_until = std::max(thread.paused_until, end);
  }
}

}  // namespace farblock::simulation
