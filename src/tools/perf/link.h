// What a perf client and server agree on, and what each end of a measuring connection does.
#pragma once

#include <memory>
#include <thread>

#include "farblock/fabric.h"
#include "os/bytes.h"
#include "os/thread/waiter.h"
#include "tools/perf/perf.h"

namespace farblock::tools {

/// The client's private data. The server's is the descriptor of its region.
struct PerfPlan {
  static constexpr std::uint32_t kMagic = 0x31667062;
  enum Kind : std::uint8_t { kLatency, kBandwidth, kSoak };

  Le32 magic = kMagic;
  Le32 window = 1;
  Le64 size_bytes = 0;  // Of a soak: the largest.
  Le32 chunk_bytes = 0;
  Kind kind = kLatency;
  PerfOperation operation = PerfOperation::kSend;  // Of a soak: kTagged or kActive.
  Le16 reserved = 0;
  fabric::RemoteRegion::Descriptor region{};

  /// Errors: kProtocol, for one that is cut short, foreign or out of range.
  static Result<PerfPlan> parse(Bytes bytes);
};
static_assert(sizeof(PerfPlan) == 56);

/// The longest that a perf thread sleeps before it looks at its stop flag and its timers.
inline constexpr Duration kPerfTick = std::chrono::milliseconds(50);

/// Pins the thread, and makes a worker for the provider of `address`.
Result<std::unique_ptr<fabric::Worker>> open_perf_worker(const PerfSettings& settings,
                                                         const std::string& address);

/// For a thread that waits for memory to change, which no event tells of: polls until the worker
/// has work or `changed` gives true, for at most kPerfTick. Where others would sleep it yields, or
/// takes a nap if another task wants the core.
template <typename Changed>
void watch_memory(fabric::Worker& worker, Changed changed) {
  os::Waiter& waiter = os::Waiter::of_this_thread();
  const auto poll = [&] { return changed() || worker.poll(); };
  if (poll()) return;
  waiter.wait(os::Awaited::kAnswer, kPerfTick, poll, [&](Duration /*left*/) {
    if (!waiter.yield()) std::this_thread::sleep_for(std::chrono::microseconds(1));
  });
}

/// One end of a test. Its region has the buffer that data arrives in, then the one it leaves from.
class PerfLink : public fabric::Handler {
 public:
  static std::size_t region_bytes(const PerfPlan& plan) { return 2 * half_bytes(plan); }
  PerfLink(const PerfPlan& plan, fabric::Region region);

  /// Whether the peer's operations show only in memory, so that look() must be called for them.
  [[nodiscard]] bool watches_memory() const { return watches_memory_; }
  [[nodiscard]] bool memory_changed() const {
    return std::atomic_ref(*watched_).load(std::memory_order_acquire) ==
           static_cast<std::byte>(arrivals_ + 1);
  }

 protected:
  /// One of the plan's operations. Of a write and a flush, only the flush follows `silent`.
  Errc post(bool silent);
  /// Keeps the plan's window of receives posted.
  void replenish();
  void look() {
    if (memory_changed()) arrive();
  }

  /// One more of the peer's operations has arrived.
  virtual void on_arrival() {}
  /// The peer's send_mark().
  virtual void on_mark(std::uint64_t count) = 0;
  Errc send_mark(std::uint64_t count);

  void on_completion(fabric::Endpoint& endpoint, const fabric::Completion& completion) override;
  void on_message(fabric::Endpoint& endpoint, fabric::Message& message) override;
  void on_immediate(fabric::Endpoint& endpoint, std::uint32_t immediate,
                    std::size_t size_bytes) override;

  const PerfPlan plan_;
  fabric::Region region_;
  fabric::RemoteRegion remote_;
  fabric::Endpoint* endpoint_ = nullptr;
  std::uint64_t posted_ = 0;
  std::uint64_t arrivals_ = 0;
  std::uint64_t completions_ = 0;

 private:
  static std::size_t half_bytes(const PerfPlan& plan) { return round_up(plan.size_bytes, 4096); }
  Errc start(fabric::Post how);
  void arrive() {
    ++arrivals_;
    on_arrival();
  }

  fabric::Slice incoming_;
  fabric::Slice outgoing_;
  bool watches_memory_;
  std::byte* watched_;
  std::uint64_t receives_ = 0;
  bool flush_is_due_ = false;
};

}  // namespace farblock::tools
