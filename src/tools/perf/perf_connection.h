// The parameters of a perf test, and the operations that both ends of a measurement perform.
#pragma once

#include <memory>
#include <thread>

#include "farblock/fabric.h"
#include "os/bytes.h"
#include "os/thread/waiter.h"
#include "tools/perf/batch_load.h"
#include "tools/perf/perf.h"

namespace farblock::tools {

/// The client sends these as its private data. The server answers with its region's descriptor.
struct PerfParams {
  static constexpr std::uint32_t kMagic = 0x31667062;
  enum Kind : std::uint8_t { kLatency, kBandwidth, kSoak };

  Le32 magic = kMagic;
  Le32 window = 1;
  Le64 size_bytes = 0;  // In a soak, the largest size. For batches, the span.
  Le32 chunk_bytes = 0;
  Kind kind = kLatency;
  PerfOperation operation = PerfOperation::kSend;  // In a soak, kTagged or kActive.
  Le16 reserved = 0;
  fabric::RemoteRegion::Descriptor region{};

  /// Errors: kProtocol, if the data is too short, from another program, or out of range.
  static Result<PerfParams> parse(Bytes bytes);
};
static_assert(sizeof(PerfParams) == 56);

/// The longest that a perf thread sleeps before it checks its stop flag and its timers.
inline constexpr Duration kPerfTick = std::chrono::milliseconds(50);
inline constexpr std::chrono::seconds kPerfKeepAlive(30);

Result<std::unique_ptr<fabric::Worker>> open_perf_worker(const PerfSettings& settings,
                                                         const std::string& address);

/// Polls until the worker has work or `changed` returns true, for at most kPerfTick. No event
/// signals a one-sided write, so the thread cannot block. It yields instead, or sleeps briefly if
/// another task wants the core.
template <typename Changed>
void watch_memory(fabric::Worker& worker, Changed changed) {
  os::Waiter& waiter = os::Waiter::of_this_thread();
  const auto poll = [&] { return changed() || worker.poll(); };
  if (poll()) return;
  waiter.wait(os::Awaited::kAnswer, kPerfTick, poll, [&](Duration /*left*/) {
    if (!waiter.yield()) std::this_thread::sleep_for(std::chrono::microseconds(1));
  });
}

/// One end of a latency or bandwidth test. Its region holds a receive buffer, then a send buffer.
class PerfConnection : public fabric::Handler {
 public:
  static std::size_t region_bytes(const PerfParams& params) { return 2 * half_bytes(params); }
  PerfConnection(const PerfParams& params, fabric::Region region);

  /// Whether the peer's operations show only in memory, so that check_memory() must detect them.
  [[nodiscard]] bool watches_memory() const { return watches_memory_; }
  [[nodiscard]] bool memory_changed() const {
    return std::atomic_ref(*watched_).load(std::memory_order_acquire) ==
           static_cast<std::byte>(arrivals_ + 1);
  }

 protected:
  /// Posts the test's operation once. The write before a flush is always silent.
  Errc post(bool silent);
  void post_receives();
  void check_memory() {
    if (memory_changed()) arrive();
  }

  /// Called for each of the peer's operations that arrives.
  virtual void on_arrival() {}
  /// Called for the peer's send_count(), with which the two compare their numbers of messages.
  virtual void on_count(std::uint64_t count) = 0;
  Errc send_count(std::uint64_t count);

  void on_completion(fabric::Endpoint& endpoint, const fabric::Completion& completion) override;
  void on_message(fabric::Endpoint& endpoint, fabric::Message& message) override;
  void on_immediate(fabric::Endpoint& endpoint, std::uint32_t immediate,
                    std::size_t size_bytes) override;

  const PerfParams params_;
  fabric::Region region_;
  fabric::RemoteRegion remote_;
  fabric::Endpoint* endpoint_ = nullptr;
  std::optional<BatchLoad> batches_;
  std::uint64_t posted_ = 0;
  std::uint64_t arrivals_ = 0;
  std::uint64_t completions_ = 0;

 private:
  static std::size_t half_bytes(const PerfParams& params) {
    return round_up(params.size_bytes, 4096);
  }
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
