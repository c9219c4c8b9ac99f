// The client that measures latency and bandwidth.
#include "os/error.h"
#include "tools/perf/perf_connection.h"

namespace farblock::tools {
namespace {

using enum PerfOperation;

// A burst of posts ends at the window or at this much data, so that the clock is read often enough.
constexpr std::uint64_t kBurstBytes = 4 * kMiB;
// Atomics that end within their call need no poll, except to keep the connection alive.
constexpr std::uint64_t kAtomicsPerPoll = 1024;
// The greatest depth that the fabric allows.
constexpr std::uint32_t kMaxSweepDepth = 32768;

class SweepClient final : public PerfConnection {
 public:
  SweepClient(const PerfSettings& settings, fabric::Worker& worker, const PerfParams& params,
              fabric::Region region)
      : PerfConnection(params, std::move(region)), settings_(settings), worker_(worker) {}

  ~SweepClient() override {
    if (endpoint_ != nullptr) endpoint_->close();
    while (endpoint_ != nullptr) worker_.wait(kPerfTick);
  }

  Result<> connect(const std::string& address, std::uint32_t posts_per_operation) {
    PerfParams asked = params_;
    if (asked.operation > kPersistentFlush) asked.operation = kRead;
    fabric::ConnectOptions options{.key = settings_.key};
    options.endpoint.private_data = bytes_of(asked);
    options.endpoint.depth = std::min(params_.window * posts_per_operation, kMaxSweepDepth);
    options.endpoint.keep_alive = kPerfKeepAlive;
    FARBLOCK_TRY(assign(endpoint_, worker_.connect(address, *this, options)));
    if (!await([this] { return endpoint_->connected(); })) return outcome();
    const auto remote = fabric::RemoteRegion::parse(endpoint_->peer_data());
    if (!remote) return fail(Errc::kProtocol, "{} is not a `farblock perf server`", address);
    remote_ = *remote;
    post_receives();
    return {};
  }

  /// Also checks that a batch which is written can be read back.
  Result<> prepare_batches(const BatchOptions& options, std::uint64_t range_bytes) {
    BatchLoad& load =
        batches_.emplace(options, range_bytes, region_.slice(0, options.span_bytes), remote_);
    const auto ranges = load.fill();
    if (!post_when_ready([&] { return endpoint_->write_batch(ranges); }) || !await_posts()) {
      return outcome();
    }
    load.clear();
    if (!post_when_ready([&] { return endpoint_->read_batch(ranges); }) || !await_posts()) {
      return outcome();
    }
    completions_ = 0;
    if (load.holds_what_was_filled()) return {};
    return fail(Errc::kIo, "a batch that was written and read back has changed");
  }

  Result<> run(Duration time, std::uint64_t iterations, SweepResult& result) {
    if (params_.kind == PerfParams::kLatency) {
      measure_latency(time, iterations, result);
      return outcome();
    }
    const std::uint64_t first = posted_;
    const TimePoint start = os::now();
    const std::uint64_t last = first + std::min(iterations, UINT64_MAX - first);
    if (stream(after(start, time), last, result.operation_bytes())) drain();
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

  bool await_posts() {
    return await([this] { return endpoint_->finished() == endpoint_->posted(); });
  }

  template <typename Post>
  bool post_when_ready(Post attempt) {
    Errc code = Errc::kOk;
    if (!await([&] { return (code = attempt()) != Errc::kQueueFull; })) return false;
    if (code == Errc::kDisconnected) return await([] { return false; });  // Waits for the cause.
    if (code == Errc::kUnsupported && returns_old_value(params_.operation)) {
      error_ = Error{code, "the server is too old for this operation; upgrade it"};
    } else if (code != Errc::kOk) {
      error_ = make_error(code, "cannot post: {}", describe(code));
    }
    return !error_;
  }

  /// Does the next operation within this call, if it is an atomic that can be done so.
  bool does_at_once() {
    // The old values are checked in order, so every completion must have come.
    if (!returns_old_value(params_.operation) || counter_ != posted_ || endpoint_ == nullptr)
      return false;
    const auto old_value = params_.operation == kFetchAdd
                               ? endpoint_->try_fetch_add(remote_, 0, 1)
                               : endpoint_->try_compare_swap(remote_, 0, posted_, posted_ + 1);
    if (!old_value) return false;
    ++posted_;
    ++completions_;
    check_old_value(*old_value);
    return true;
  }

  void check_old_value(std::uint64_t found) {
    if (found == counter_++) return;
    error_ =
        make_error(Errc::kIo, "the server's counter was {} instead of {}", found, counter_ - 1);
  }

  bool start_sample(bool silent) {
    if (does_at_once()) {
      if (posted_ % kAtomicsPerPoll != 0) return true;
      worker_.poll();
      return !error_ && !settings_.stopped();
    }
    if (!post_when_ready([&] { return post(silent); })) return false;
    worker_.submit();
    post_receives();
    return true;
  }

  // A sample runs from one submit to the next: the clock is read while an operation is under way,
  // where it adds nothing to the latency.
  void measure_latency(Duration time, std::uint64_t iterations, SweepResult& result) {
    const bool ping_pong = params_.operation < kRead;
    const std::uint64_t& answers = ping_pong ? arrivals_ : completions_;
    TimePoint start;
    TimePoint previous;
    for (std::uint64_t count = 0; start_sample(ping_pong); ++count) {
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

  bool stream(TimePoint end, std::uint64_t last, std::uint64_t operation_bytes) {
    const std::uint64_t burst =
        std::clamp<std::uint64_t>(kBurstBytes / operation_bytes, 1, params_.window);
    do {
      const std::uint64_t burst_end = std::min(last, posted_ + burst);
      while (posted_ < burst_end) {
        if (does_at_once()) continue;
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
    confirmed_ = !counted;
    if (post_when_ready([this] { return endpoint_->flush(); }) &&
        (!counted || post_when_ready([this] { return send_count(posted_); }))) {
      if (await_posts()) await([this] { return confirmed_; });
    }
  }

  void on_completion(fabric::Endpoint& endpoint, const fabric::Completion& completion) override {
    PerfConnection::on_completion(endpoint, completion);
    const bool counts = completion.operation == fabric::Operation::kCompareSwap ||
                        completion.operation == fabric::Operation::kFetchAdd;
    if (counts && completion.status == Errc::kOk) check_old_value(completion.old_value);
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
  std::uint64_t counter_ = 0;  // What the next atomic must find.
};

Result<> measure(const PerfSettings& settings, const SweepOptions& options, fabric::Worker& worker,
                 SweepResult& result) {
  const bool latency = result.mode == PerfMode::kLatency;
  const bool batches = is_batch(result.operation);
  if (batches && result.size_bytes > options.batch.span_bytes) {
    return fail(Errc::kInvalidArgument, "a range of {} does not fit in {}; give a larger --span",
                format_size(result.size_bytes), format_size(options.batch.span_bytes));
  }
  // With one operation at a time, a few slots are still needed for those that end silently.
  PerfParams params{.window = latency ? 16 : options.window,
                    .size_bytes = batches ? options.batch.span_bytes : result.size_bytes,
                    .kind = latency ? PerfParams::kLatency : PerfParams::kBandwidth,
                    .operation = result.operation};
  auto region =
      worker.domain().allocate(PerfConnection::region_bytes(params), fabric::Access::kReadWrite);
  FARBLOCK_TRY(region);
  params.region = region->remote().serialize();
  SweepClient test(settings, worker, params, std::move(*region));
  FARBLOCK_TRY(test.connect(options.address, options.batch.one_by_one ? result.ranges : 1));
  if (batches) FARBLOCK_TRY(test.prepare_batches(options.batch, result.size_bytes));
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
      const bool atomic = operation == kAtomicWrite || returns_old_value(operation);
      for (const std::uint64_t size : atomic ? one_word : options.sizes_bytes) {
        SweepResult result{operation, mode, size, is_batch(operation) ? options.batch.ranges : 1};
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
