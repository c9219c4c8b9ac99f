// The rules of the model.
#include "model.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cstring>

namespace farblock::fabric {
namespace {

// No step has the number that this stands for.
constexpr std::byte kPoison{0xff};

/// The low six bits name the step, and the others depend on the place.
std::byte stamp(std::size_t id, std::size_t place) {
  return static_cast<std::byte>(id | (place * 2654435761U >> 13 & 0xc0));
}

std::size_t writer_of(std::byte value) { return static_cast<std::size_t>(value) & 0x3f; }

bool covers(const Step& step, std::size_t place) {
  return place - step.offset_bytes < step.size_bytes;
}

}  // namespace

Model::Model(const std::vector<Step>& steps, std::span<std::byte> memory)
    : states_(steps.size() + 1), memory_(memory) {
  static const std::vector<std::byte> initial = [] {
    std::vector<std::byte> bytes(kDataBytes);
    for (std::size_t place = 0; place < kDataBytes; ++place) bytes[place] = stamp(0, place);
    return bytes;
  }();
  states_[0].step.size_bytes = kDataBytes;
  for (std::size_t index = 0; index < steps.size(); ++index) states_[index + 1].step = steps[index];
  ideal_ = initial;
  std::memcpy(memory.data(), initial.data(), kDataBytes);
  std::memset(memory.data() + kDataBytes, 0, kRegionBytes - kDataBytes);
}

void Model::require(bool holds, std::size_t id, const char* rule) {
  if (!holds && violation.empty()) violation = fmt::format("at step {}: {}", id, rule);
}

bool Model::needs_fence(std::size_t id) const {
  const Step& step = states_[id].step;
  return step.writes() && std::any_of(&states_[1], &states_[id], [&](const State& earlier) {
           const Step& other = earlier.step;
           return (other.writes() || other.kind == Step::kRead) &&
                  (covers(other, step.offset_bytes) || covers(step, other.offset_bytes));
         });
}

std::uint64_t Model::bits_before(std::size_t id) const {
  std::uint64_t bits = 0;
  for (std::size_t earlier = 1; earlier < id; ++earlier) {
    if (states_[earlier].step.sets_bit()) bits |= std::uint64_t{1} << earlier;
  }
  return bits;
}

std::uint64_t Model::word_at(std::size_t offset_bytes) const {
  const auto* const address = reinterpret_cast<const std::uint64_t*>(&memory_[offset_bytes]);
  return __atomic_load_n(address, __ATOMIC_ACQUIRE);
}

void Model::prepare(std::size_t id, std::span<std::byte> buffer) {
  State& state = states_[id];
  state.buffer = buffer;
  const bool reads = state.step.kind == Step::kRead;
  std::byte* const bytes = buffer.data();
  for (std::size_t at = 0; at < state.step.size_bytes; ++at) {
    bytes[at] = reads ? kPoison : stamp(id, state.step.offset_bytes + at);
  }
}

void Model::posted(std::size_t id, bool ordered) {
  State& state = states_[id];
  posted_ = id;
  state.ordered = ordered;
  std::byte* const range = ideal_.data() + state.step.offset_bytes;
  if (state.step.writes()) std::copy(state.buffer.begin(), state.buffer.end(), range);
  if (state.step.kind == Step::kRead) state.expected.assign(range, range + state.buffer.size());
}

// A buffer is poisoned as soon as it is free, so that any later use of it shows.
void Model::release(std::size_t id) {
  State& state = states_[id];
  if (std::exchange(state.released, true)) return;
  if (state.step.kind == Step::kRead && !state.failed) {
    require(std::equal(state.buffer.begin(), state.buffer.end(), state.expected.begin()), id,
            "a read sees exactly the earlier writes");
  }
  std::fill(state.buffer.begin(), state.buffer.end(), kPoison);
}

void Model::buffers_free(std::size_t up_to_id) {
  for (std::size_t id = 1; id <= up_to_id; ++id) {
    if (states_[id].ordered) release(id);
  }
}

void Model::completed(const Completion& completion) {
  const std::size_t id = completion.context;
  if (id == 0 || id > posted_) return require(false, id, "only an accepted post completes");
  State& state = states_[id];
  state.failed = completion.status != Errc::kOk;
  require(!std::exchange(state.reported, true), id, "an operation ends once");
  require(state.failed || !state.step.silent, id, "a silent operation reports only a failure");
  require(state.failed || !any_failure_ || goes_on_, id, "after a failure nothing succeeds");
  require(!state.failed || !state.released, id, "what a later success has proved does not fail");
  any_failure_ = any_failure_ || state.failed;
  release(id);
  if (!state.ordered) return;
  require(std::exchange(last_ordered_, id) < id, id, "completions come in posting order");
  const bool flush = state.step.kind == Step::kFlush || state.step.kind == Step::kPersist;
  // A flush that has failed has told of the writes before it, so no later one speaks for them.
  if (state.failed && flush && goes_on_) visible_ = std::max(visible_, id);
  if (state.failed) return;
  buffers_free(id);
  const bool sets_bit = state.step.sets_bit();
  require(!sets_bit || completion.old_value == bits_before(id), id,
          "an atomic sees exactly the earlier ones");
  if (flush || sets_bit || (state.step.kind == Step::kRead && !goes_on_)) require_visible(id);
}

// Overlapping writes are fenced, so a byte only ever passes to a later step.
void Model::require_visible(std::size_t up_to_id) {
  for (; visible_ < up_to_id; ++visible_) {
    const std::size_t id = visible_ + 1;
    const Step& step = states_[id].step;
    if (goes_on_ && states_[id].failed) continue;
    if (step.kind == Step::kAtomic) {
      require(writer_of(memory_[kDataBytes]) >= id, up_to_id, "earlier atomic writes are visible");
    }
    // One that the owner has denied is not known to have failed until its completion.
    if (step.sets_bit() && !goes_on_) {
      require((word_at(kBitsOffsetBytes) >> id & 1) != 0, up_to_id, "earlier atomics are visible");
    }
    if (!step.writes()) continue;
    const std::byte* const start = memory_.data() + step.offset_bytes;
    require(std::all_of(start, start + step.size_bytes,
                        [id](std::byte value) { return writer_of(value) >= id; }),
            up_to_id, "earlier writes are visible");
  }
}

void Model::immediate_arrived(std::size_t id, std::size_t size_bytes) {
  std::size_t next = last_immediate_ + 1;
  while (next <= posted_ && states_[next].step.kind != Step::kWriteImmediate) ++next;
  if (goes_on_) next = std::max(next, id);
  if (id != next || id > posted_) return require(false, id, "immediates arrive once, in order");
  require(size_bytes == states_[id].step.size_bytes, id, "an immediate brings its write's length");
  last_immediate_ = id;
  states_[id].arrived = true;
  if (!goes_on_ || size_bytes != 0) require_visible(id);
}

void Model::message_arrived(std::size_t id, std::span<const std::byte> data) {
  State& state = states_[id];
  bool right = id <= posted_ && data.size() == state.step.size_bytes;
  for (std::size_t at = 0; right && at < data.size(); ++at) {
    right = data[at] == stamp(id, state.step.offset_bytes + at);
  }
  require(right, id, "a message arrives as it was sent");
  state.arrived = true;
  if (right && !goes_on_) require_visible(id);
}

void Model::look_at_words() {
  if (const std::uint64_t bits = word_at(kBitsOffsetBytes); bits != 0) {
    const std::size_t last = std::bit_width(bits) - 1;
    if (last > posted_ || bits != bits_before(last + 1)) {
      return require(false, last, "atomics take effect once and in order");
    }
    require_visible(last);
  }
  const std::uint64_t word = word_at(kDataBytes);
  const std::size_t id = word & 0xff;
  if (word != id * 0x0101010101010101 || id < last_word_ || id > posted_) {
    return require(false, id, "atomic writes land whole and in order");
  }
  last_word_ = id;
  require_visible(id);
}

void Model::memory_is_safe() {
  if (frozen_.empty()) frozen_.assign(memory_.begin(), memory_.end());
}

void Model::require_only_posted_data() {
  const std::byte* const actual = memory_.data();
  const std::byte* const ideal = ideal_.data();
  for (std::size_t place = 0; place < kDataBytes; ++place) {
    if (actual[place] == ideal[place]) continue;
    const std::size_t id = writer_of(actual[place]);
    require(id <= posted_ && states_[id].step.writes() && covers(states_[id].step, place) &&
                actual[place] == stamp(id, place),
            id, "the owner's memory holds only what was written there");
  }
}

void Model::conclude(bool flawless) {
  look_at_words();
  require_only_posted_data();
  require(std::memcmp(frozen_.data(), memory_.data(), kRegionBytes) == 0, posted_,
          "nothing touches memory that is closed or withdrawn");
  bool behind_failure = false;
  for (std::size_t id = 1; id <= posted_; ++id) {
    const State& state = states_[id];
    const bool arrives = state.step.kind == Step::kSend || state.step.kind == Step::kWriteImmediate;
    require(state.reported || state.step.silent, id, "an accepted operation ends");
    require(state.failed || !state.ordered || !behind_failure || goes_on_, id,
            "all fail behind a failure");
    behind_failure = behind_failure || (state.failed && state.ordered);
    require(!flawless || !state.failed, id, "nothing fails without a cause");
    require(!flawless || !arrives || state.arrived, id, "a graceful close delivers everything");
    release(id);
    require(std::all_of(state.buffer.begin(), state.buffer.end(),
                        [](std::byte value) { return value == kPoison; }),
            id, "nothing touches a buffer that was handed back");
  }
  if (flawless) require_visible(posted_);
}

}  // namespace farblock::fabric
