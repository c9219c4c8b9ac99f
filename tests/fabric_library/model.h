// The fabric's contract as a model: what a sequence of operations may lead to, whatever fails.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "farblock/fabric.h"

namespace farblock::fabric {

/// The owner's region: data, then one word for atomic writes, and one in which each
/// compare-and-swap and fetch-and-add sets the bit of its step.
inline constexpr std::size_t kDataBytes = 96 * 1024;
inline constexpr std::size_t kBitsOffsetBytes = kDataBytes + 8;
inline constexpr std::size_t kRegionBytes = kBitsOffsetBytes + 8;
inline constexpr std::size_t kMaxSteps = 48;

struct Step {
  enum Kind {
    kWrite,
    kWriteImmediate,
    kRead,
    kAtomic,
    kFlush,
    kPersist,
    kSend,
    kCompareSwap,
    kFetchAdd,
    kKinds
  };

  int kind = kWrite;
  std::size_t offset_bytes = 0;
  std::size_t size_bytes = 0;
  bool silent = false;
  bool batched = false;  ///< A plain read or write of some bytes, as a batch of its pieces.
  int polls = 0;         ///< Afterwards. Bit 0: the initiator; bit 1: the owner.

  [[nodiscard]] bool writes() const { return kind == kWrite || kind == kWriteImmediate; }
  [[nodiscard]] bool sets_bit() const { return kind == kCompareSwap || kind == kFetchAdd; }
};

/// Steps are numbered from 1, and every byte says which step wrote it. A call that finds the
/// contract broken notes the first such finding in `violation`.
class Model {
 public:
  /// Fills `memory`, the owner's, as step 0.
  Model(const std::vector<Step>& steps, std::span<std::byte> memory);

  /// Whether the step would otherwise have no order with an earlier one that it overlaps.
  [[nodiscard]] bool needs_fence(std::size_t id) const;
  /// The word of bits, once all earlier steps have taken effect.
  [[nodiscard]] std::uint64_t bits_before(std::size_t id) const;
  /// Before the step is posted: fills its buffer.
  void prepare(std::size_t id, std::span<std::byte> buffer);
  /// The post was accepted. `ordered` is false for a send by rendezvous.
  void posted(std::size_t id, bool ordered);

  // What the initiator sees.
  void completed(const Completion& completion);
  void buffers_free(std::size_t up_to_id);

  // What the owner sees.
  void immediate_arrived(std::size_t id, std::size_t size_bytes);
  void message_arrived(std::size_t id, std::span<const std::byte> data);
  void look_at_words();
  /// From now on nothing may change the owner's memory.
  void memory_is_safe();
  /// The region is being withdrawn, and that will not end the connection. From now on only a flush
  /// speaks for the writes before it.
  void goes_on_after_failures() { goes_on_ = true; }

  /// After both ends have closed. `flawless`: nothing was done that could make a step fail.
  void conclude(bool flawless);

  void require(bool holds, std::size_t id, const char* rule);
  [[nodiscard]] bool failed(std::size_t id) const { return states_[id].failed; }

  std::string violation;

 private:
  struct State {
    Step step;
    std::span<std::byte> buffer;
    std::vector<std::byte> expected;  // Of a read.
    bool ordered = true;
    bool reported = false;
    bool failed = false;
    bool released = false;
    bool arrived = false;
  };

  [[nodiscard]] std::uint64_t word_at(std::size_t offset_bytes) const;
  void release(std::size_t id);
  void require_visible(std::size_t up_to_id);
  void require_only_posted_data();

  std::vector<State> states_;
  std::span<std::byte> memory_;
  std::vector<std::byte> ideal_;  // The data, once all that was posted has taken effect.
  std::vector<std::byte> frozen_;
  std::size_t posted_ = 0;
  std::size_t last_ordered_ = 0;
  std::size_t last_immediate_ = 0;
  std::size_t last_word_ = 0;
  std::size_t visible_ = 0;
  bool any_failure_ = false;
  bool goes_on_ = false;
};

}  // namespace farblock::fabric
