#include "export/limit/limiter.h"

#include <algorithm>
#include <utility>

namespace farblock::exports {
namespace {

double bytes_moved_by(const volume::Request& request) {
  return block::moves_data(request.operation) ? static_cast<double>(request.length_bytes) : 0;
}

}  // namespace

void Limiter::set(block::Limits limits, TimePoint now) {
  const std::lock_guard lock(mutex_);
  limits_ = limits;
  operations_.set_rate(limits.iops, now);
  bytes_.set_rate(limits.bytes_per_second, now);
  has_limits_ = limits != block::Limits{};
}

block::Limits Limiter::limits() const {
  const std::lock_guard lock(mutex_);
  return limits_;
}

void Limiter::refill(TimePoint now) {
  operations_.refill(now);
  bytes_.refill(now);
}

bool Limiter::admits(Line& line, volume::Request& request, TimePoint now) {
  const double size_bytes = bytes_moved_by(request);
  const bool is_first = line.empty();
  const std::lock_guard lock(mutex_);
  refill(now);
  if (is_first && operations_.has(1) && bytes_.has(size_bytes)) {
    operations_.take(1);
    bytes_.take(size_bytes);
    return true;
  }
  delayed_.fetch_add(1, std::memory_order_relaxed);
  line.requests_.push(request);
  line.count_ += 1;
  line.total_bytes_ += size_bytes;
  update_accounts(line);
  return false;
}

volume::RequestList Limiter::release(Line& line, TimePoint now) {
  volume::RequestList released;
  const std::lock_guard lock(mutex_);
  refill(now);
  while (!line.empty()) {
    const double size_bytes = bytes_moved_by(line.front());
    if (!operations_.covers(line.operations_, 1) || !bytes_.covers(line.bytes_, size_bytes)) break;
    operations_.spend(line.operations_, 1);
    bytes_.spend(line.bytes_, size_bytes);
    line.count_ -= 1;
    line.total_bytes_ -= size_bytes;
    released.push(line.requests_.pop());
  }
  update_accounts(line);
  return released;
}

volume::RequestList Limiter::release_all(Line& line) {
  if (line.empty()) return {};
  const std::lock_guard lock(mutex_);
  const volume::RequestList released = std::exchange(line.requests_, {});
  line.count_ = line.total_bytes_ = 0;
  update_accounts(line);
  return released;
}

void Limiter::update_accounts(Line& line) {
  const double next_bytes = line.empty() ? 0 : bytes_moved_by(line.front());
  operations_.wait(line.operations_, 1, line.count_);
  bytes_.wait(line.bytes_, next_bytes, line.total_bytes_);
  if (line.empty()) return;
  line.due_ = std::max(operations_.due(line.operations_, 1), bytes_.due(line.bytes_, next_bytes));
}

}  // namespace farblock::exports
