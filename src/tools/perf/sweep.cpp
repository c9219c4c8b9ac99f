// The client that measures latency and bandwidth.
#include "os/error.h"
#include "tools/perf/perf_connection.h"

namespace farblock::tools {
namespace {

using enum PerfOperation;

// A batch ends at the window or at this much data, so that the clock is read often enough.
constexpr std::uint64_t kBatchBytes = 4 * kMiB;

class SweepClient final : public PerfConnection {
 public:
  SweepClient(const PerfSettings& settings, fabric::Worker& worker, const PerfParams& params,
              fabric::Region region)
      : PerfConnection(params, std::move(region)), settings_(settings), worker_(worker) {}

  ~SweepClient() override {
    if (endpoint_ != nullptr) endpoint_->close();
    while (endpoint_ != nullptr) worker_.wait(kPerfTick);
  }

  Result<> connect(const std::string& address) {
    fabric::ConnectOptions options{.key = settings_.key};
    options.endpoint.private_data = bytes_of(params_);
    options.endpoint.depth = params_.window;
    options.endpoint.keep_alive = kPerfKeepAlive;
    FARBLOCK_TRY(assign(endpoint_, worker_.connect(address, *this, options)));
    if (!await([this] { return endpoint_->connected(); })) return outcome();
    const auto remote = fabric::RemoteRegion::parse(endpoint_->peer_data());
    if (!remote) return fail(Errc::kProtocol, "{} is not a `farblock perf server`", address);
    remote_ = *remote;
    post_receives();
    return {};
  }

  Result<> run(Duration time, std::uint64_t iterations, SweepResult& result) {
    if (params_.kind == PerfParams::kLatency) {
      measure_latency(time, iterations, result);
      return outcome();
    }
    const std::uint64_t first = posted_;
    const TimePoint start = os::now();
    if (stream(after(start, time), first + std::min(iterations, UINT64_MAX - first))) drain();
    result.elapsed = os::now() - start;
    result.iterations = posted_ - first;
    return outcome();
  }

 private:
  [[nodiscard]] Result<> outcome() const { return error_ ? fail(*error_) : Result<>(); }

  /// Polls until `met` returns true. Returns false if the test fails or is stopped first.
  template <typename Condition>
  bool await(Condition met) {
    while (!error_ && !met()) {
      if (watches_memory()) {
        watch_memory(worker_, [this] { return memory_changed(); });
        check_memory();
      } else {
        worker_.wait(kPerfTick);
      }
      if (settings_.stopped() && !error_) endpoint_->abort();
    }
    return !error_;
  }

  template <typename Post>
  bool post_when_ready(Post attempt) {
    Errc code = Errc::kOk;
    if (!await([&] { return (code = attempt()) != Errc::kQueueFull; })) return false;
    if (code == Errc::kDisconnected) return await([] { return false; });  // Waits for the cause.
    if (code != Errc::kOk) error_ = make_error(code, "cannot post: {}", describe(code));
    return !error_;
  }

  // A sample runs from one submit to the next: the clock is read while an operation is under way,
  // where it adds nothing to the latency.
  void measure_latency(Duration time, std::uint64_t iterations, SweepResult& result) {
    const bool ping_pong = params_.operation < kRead;
    const std::uint64_t& answers = ping_pong ? arrivals_ : completions_;
    TimePoint start;
    TimePoint previous;
    for (std::uint64_t count = 0; post_when_ready([&] { return post(ping_pong); }); ++count) {
      worker_.submit();
      post_receives();
      const TimePoint stamp = os::now();
      if (count == 0) {
        start = stamp;
      } else {
        result.latencies.record(ping_pong ? (stamp - previous) / 2 : stamp - previous);
      }
      previous = stamp;
      result.iterations = count;
      result.elapsed = stamp - start;
      const bool last = count > 0 && (count == iterations || result.elapsed >= time);
      if (!await([&] { return answers == posted_; }) || last) return;
    }
  }

  bool stream(TimePoint end, std::uint64_t last) {
    const std::uint64_t batch =
        std::clamp<std::uint64_t>(kBatchBytes / params_.size_bytes, 1, params_.window);
    do {
      const std::uint64_t batch_end = std::min(last, posted_ + batch);
      while (posted_ < batch_end) {
        if (post(true) != Errc::kOk && !post_when_ready([this] { return post(true); }))
          return false;
      }
      worker_.poll();
    } while (posted_ < last && !error_ && !settings_.stopped() && os::now() < end);
    return !error_;
  }

  // The time runs until every operation has ended and the server has counted every message.
  void drain() {
    const bool counted = params_.operation <= kActive || params_.operation == kWriteImmediate;
    const std::uint64_t flushed = completions_ + 1;
    confirmed_ = !counted;
    if (post_when_ready([this] { return endpoint_->flush(); }) &&
        (!counted || post_when_ready([this] { return send_count(posted_); }))) {
      await([&] { return confirmed_ && completions_ == flushed; });
    }
  }

  void on_count(std::uint64_t count) override {
    confirmed_ = true;
    if (count == posted_) return;
    error_ = make_error(Errc::kIo, "{} messages were sent, but {} arrived", posted_, count);
  }

  void on_error(fabric::Endpoint& /*endpoint*/, const Error& error) override { error_ = error; }

  void on_closed(fabric::Endpoint& /*endpoint*/) override {
    endpoint_ = nullptr;
    if (!error_) error_ = make_error(Errc::kDisconnected, "the server closed the connection");
  }

  const PerfSettings& settings_;
  fabric::Worker& worker_;
  std::optional<Error> error_;
  bool confirmed_ = false;
};

Result<> measure(const PerfSettings& settings, const SweepOptions& options, fabric::Worker& worker,
                 SweepResult& result) {
  const bool latency = result.mode == PerfMode::kLatency;
  // With one operation at a time, a few slots are still needed for those that end silently.
  PerfParams params{.window = latency ? 16 : options.window,
                    .size_bytes = result.size_bytes,
                    .kind = latency ? PerfParams::kLatency : PerfParams::kBandwidth,
                    .operation = result.operation};
  auto region =
      worker.domain().allocate(PerfConnection::region_bytes(params), fabric::Access::kReadWrite);
  FARBLOCK_TRY(region);
  params.region = region->remote().serialize();
  SweepClient test(settings, worker, params, std::move(*region));
  FARBLOCK_TRY(test.connect(options.address));
  FARBLOCK_TRY(test.run(options.time / 10, options.iterations / 10 + 1, result));
  result.latencies = {};
  return test.run(options.time, options.iterations, result);
}

}  // namespace

Result<> sweep_perf(const PerfSettings& settings, const SweepOptions& options,
                    const std::function<void(const SweepResult&)>& on_result) {
  const auto worker = open_perf_worker(settings, options.address);
  FARBLOCK_TRY(worker);
  const std::vector<std::uint64_t> one_word{sizeof(std::uint64_t)};
  for (const PerfMode mode : options.modes) {
    for (const PerfOperation operation : options.operations) {
      for (const std::uint64_t size : operation == kAtomicWrite ? one_word : options.sizes_bytes) {
        SweepResult result{operation, mode, size};
        Result<> measured = measure(settings, options, **worker, result);
        if (settings.stopped()) return {};
        FARBLOCK_TRY(measured);
        on_result(result);
      }
    }
  }
  return {};
}

}  // namespace farblock::tools
