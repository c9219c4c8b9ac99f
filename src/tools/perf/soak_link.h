// One end of a soak connection: notes that carry seeded data, by tagged or by active messages.
#pragma once

#include <array>
#include <vector>

#include "tools/perf/link.h"

namespace farblock::tools {

/// A request, or the reply to one. A write's request and a read's reply bring the data.
struct SoakNote {
  static constexpr std::uint64_t kAllRight = UINT64_MAX;

  Le32 slot = 0;
  Le32 is_read = 0;
  Le64 size_bytes = 0;
  Le64 seed = 0;
  Le64 wrong_byte = kAllRight;  // The offset of the first that the data's receiver found wrong.
};
static_assert(sizeof(SoakNote) == 32);

/// A well-mixed function of `value`: the finaliser of SplitMix64.
constexpr std::uint64_t scramble(std::uint64_t value) {
  value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
  value = (value ^ value >> 27) * 0x94d049bb133111eb;
  return value ^ value >> 31;
}

/// Has the plan's window of slots. The two ends take turns to send a note on each.
class SoakLink : public fabric::Handler {
 public:
  static std::size_t region_bytes(const PerfPlan& plan) {
    return 2 * buffer_bytes(plan) * plan.window;
  }
  static fabric::EndpointOptions endpoint_options(const PerfPlan& plan) {
    // A note and its data, and large data takes a second slot until its offer has left.
    return {.depth = 4 * plan.window};
  }
  SoakLink(const PerfPlan& plan, fabric::Region region, bool is_client);

 protected:
  /// Makes the data, if this note brings any.
  void send(const SoakNote& note);
  /// The peer's note has come, its data has been checked, and the slot is ours.
  virtual void on_note(const SoakNote& note) = 0;
  /// The peer has broken the rules, and the endpoint is being aborted.
  virtual void on_violation(const Error& error) = 0;

  void on_connected(fabric::Endpoint& endpoint) override;

  const PerfPlan plan_;
  fabric::Endpoint* endpoint_ = nullptr;

 private:
  struct Slot {
    SoakNote sent;
    SoakNote received;
    unsigned sends = 0;  // Unfinished ones.
    bool receiving = false;
    bool arrived = false;
  };

  struct Chunks {
    std::array<fabric::Slice, fabric::kMaxSlices> slices;
    std::size_t count = 0;
    [[nodiscard]] std::span<const fabric::Slice> list() const { return {slices.data(), count}; }
  };

  static std::size_t buffer_bytes(const PerfPlan& plan) { return round_up(plan.size_bytes, 64); }
  [[nodiscard]] Chunks chunks_of(const SoakNote& note, bool outgoing) const;
  void on_message(fabric::Endpoint& endpoint, fabric::Message& message) override;
  void on_completion(fabric::Endpoint& endpoint, const fabric::Completion& completion) override;
  void expect_note(std::uint64_t index);
  void take_note(const SoakNote& note, fabric::Message* message);
  void deliver(Slot& slot);
  void check(Errc posted);
  void give_up(std::string_view why);

  fabric::Region region_;
  bool is_client_;
  std::vector<Slot> slots_;
  std::vector<SoakNote> inbox_;  // Where tagged notes arrive.
};

}  // namespace farblock::tools
