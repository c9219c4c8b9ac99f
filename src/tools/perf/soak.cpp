// The soak client, which chooses requests, reconnects and reports.
#include <algorithm>

#include "fabric/setup/address.h"
#include "os/error.h"
#include "tools/perf/soak_connection.h"
#include "tools/random.h"

namespace farblock::tools {
namespace {

/// What all connections share.
struct SoakState {
  const PerfSettings& settings;
  const SoakOptions& options;
  std::uint64_t in_flight = 0;
  std::uint64_t completed = 0;
  bool ending = false;
  std::optional<Error> failure;
  SoakReport period;

  [[nodiscard]] bool wants_more() const {
    return !ending && !failure && completed + in_flight < options.iterations;
  }
};

class SoakClient final : public SoakConnection {
 public:
  SoakClient(SoakState& soak, const PerfParams& params, fabric::Region region,
             const std::string& address, std::uint64_t number)
      : SoakConnection(params, std::move(region), true),
        soak_(soak),
        address_(address),
        random_(Random::mix(soak.options.seed) + Random::mix(~number)),
        requests_(params.window) {}

  [[nodiscard]] bool is_open() const { return endpoint_ != nullptr; }
  [[nodiscard]] bool is_connected() const { return is_open() && endpoint_->connected(); }

  /// Connects after the retry interval, and replaces requests that other connections lost.
  void service(fabric::Worker& worker, TimePoint time) {
    if (is_connected()) return fill_window();
    if (is_open() || time < retry_at_ || !soak_.wants_more()) return;
    fabric::ConnectOptions options{endpoint_options(params_), soak_.options.timeout};
    options.key = soak_.settings.key;
    options.endpoint.private_data = bytes_of(params_);
    options.endpoint.timeout = options.endpoint.keep_alive = soak_.options.timeout;
    cause_ = make_error(Errc::kDisconnected, "{} closed the connection", address_);
    const Result<> started = assign(endpoint_, worker.connect(address_, *this, options));
    if (!started) soak_.failure = started.error();
  }

  void end(bool graceful) {
    if (graceful && is_connected()) return endpoint_->close();
    if (is_open()) endpoint_->abort();
  }

 private:
  struct Request {
    SoakHeader header;
    std::optional<TimePoint> start;  // While it is in flight.
  };

  std::uint64_t random() { return Random::mix(++random_); }

  void fill_window() {
    for (std::uint32_t slot = 0; slot < requests_.size(); ++slot) {
      if (!requests_[slot].start) issue(slot, os::now());
    }
  }

  void issue(std::uint32_t slot, TimePoint time) {
    if (!soak_.wants_more()) return;
    const SoakOptions& options = soak_.options;
    const bool read = random() % 100 < options.read_percent;
    const std::uint64_t extra = random() % (options.max_bytes - options.min_bytes + 1);
    requests_[slot] = {{slot, read ? 1U : 0U, options.min_bytes + extra, random()}, time};
    ++soak_.in_flight;
    send(requests_[slot].header);
  }

  void on_connected(fabric::Endpoint& endpoint) override {
    SoakConnection::on_connected(endpoint);
    if (std::exchange(was_connected_, true)) ++soak_.period.reconnects;
    fill_window();
  }

  void on_header(const SoakHeader& reply) override {
    Request& request = requests_[reply.slot];
    const SoakHeader& sent = request.header;
    if (!request.start || std::memcmp(&sent, &reply, offsetof(SoakHeader, wrong_byte)) != 0) {
      return on_violation(
          make_error(Errc::kIo, "{} answered a request that was not made", address_));
    }
    if (reply.wrong_byte != SoakHeader::kNoWrongByte) {
      return on_violation(
          make_error(Errc::kIo, "wrong data at byte {} of a {} of {} bytes, with {} (--seed {})",
                     reply.wrong_byte.get(), sent.is_read != 0 ? "read" : "write",
                     sent.size_bytes.get(), address_, soak_.options.seed));
    }
    const TimePoint time = os::now();
    soak_.period.latencies.record(time - *std::exchange(request.start, std::nullopt));
    ++(sent.is_read != 0 ? soak_.period.reads : soak_.period.writes);
    soak_.period.bytes += sent.size_bytes;
    --soak_.in_flight;
    ++soak_.completed;
    failures_ = 0;
    issue(sent.slot, time);
  }

  void on_violation(const Error& error) override {
    if (!soak_.failure) soak_.failure = error;
  }

  void on_error(fabric::Endpoint& /*endpoint*/, const Error& error) override { cause_ = error; }

  void on_closed(fabric::Endpoint& /*endpoint*/) override {
    endpoint_ = nullptr;
    for (Request& request : requests_) {
      if (!std::exchange(request.start, std::nullopt)) continue;
      --soak_.in_flight;
      ++soak_.period.interrupted;
    }
    if (soak_.ending || soak_.failure) return;
    const std::uint32_t retries = soak_.options.retries;
    if (failures_++ == retries) {
      soak_.failure = fail(cause_, "gave up after {} retries", retries).value();
      return;
    }
    log(soak_.settings.fabric.log, LogLevel::kWarning, "{}; retry {} of {} follows", cause_.message,
        failures_, retries);
    retry_at_ = after(os::now(), soak_.options.retry_interval);
  }

  SoakState& soak_;
  const std::string& address_;
  std::uint64_t random_;
  std::vector<Request> requests_;
  Error cause_;
  std::uint32_t failures_ = 0;
  TimePoint retry_at_;
  bool was_connected_ = false;
};

using Clients = std::vector<std::unique_ptr<SoakClient>>;

Result<> add_clients(SoakState& soak, const fabric::Domain& domain, Clients& clients) {
  const SoakOptions& options = soak.options;
  const PerfParams params{
      .window = options.window,
      .size_bytes = options.max_bytes,
      .chunk_bytes = static_cast<std::uint32_t>(options.chunk_bytes),
      .kind = PerfParams::kSoak,
      .operation = options.tagged ? PerfOperation::kTagged : PerfOperation::kActive};
  for (const std::string& address : options.addresses) {
    for (std::uint32_t count = 0; count < options.clients; ++count) {
      auto region = domain.allocate(SoakConnection::region_bytes(params), fabric::Access::kRead);
      FARBLOCK_TRY(region);
      clients.push_back(
          std::make_unique<SoakClient>(soak, params, std::move(*region), address, clients.size()));
    }
  }
  return {};
}

/// Ends the present period at `elapsed` since the start, and adds it to `total`.
void close_period(SoakReport& period, const Clients& clients, Duration elapsed, SoakReport& total) {
  period.elapsed = elapsed - std::exchange(total.elapsed, elapsed);
  for (const auto& client : clients) period.connected += client->is_connected() ? 1 : 0;
  total.connected = period.connected;
  total.reads += period.reads;
  total.writes += period.writes;
  total.bytes += period.bytes;
  total.interrupted += period.interrupted;
  total.reconnects += period.reconnects;
  total.latencies.merge(period.latencies);
}

}  // namespace

Result<SoakReport> soak_perf(const PerfSettings& settings, const SoakOptions& options,
                             const std::function<void(const SoakReport&)>& on_report) {
  // With several servers, no one address may choose the RDMA device.
  const auto first = fabric::Address::parse(options.addresses.front());
  FARBLOCK_TRY(first);
  const auto worker = open_perf_worker(
      settings, options.addresses.size() == 1 ? options.addresses.front() : first->scheme);
  FARBLOCK_TRY(worker);
  SoakState soak{settings, options};
  Clients clients;
  FARBLOCK_TRY(add_clients(soak, (*worker)->domain(), clients));

  SoakReport total;
  const TimePoint start = os::now();
  TimePoint serviced;
  while (!soak.failure && !settings.stopped() && (soak.wants_more() || soak.in_flight > 0)) {
    const TimePoint time = os::now();
    soak.ending = time - start >= options.time;
    if (time - serviced >= kPerfTick) {
      serviced = time;
      for (const auto& client : clients) client->service(**worker, time);
    }
    if (time - start - total.elapsed >= options.report_interval) {
      close_period(soak.period, clients, time - start, total);
      on_report(soak.period);
      soak.period = {};
    }
    (*worker)->wait(kPerfTick);
  }
  close_period(soak.period, clients, os::now() - start, total);
  soak.ending = true;
  const bool graceful = soak.in_flight == 0;
  for (const auto& client : clients) client->end(graceful);
  while (std::ranges::any_of(clients, &SoakClient::is_open)) (*worker)->wait(kPerfTick);
  if (soak.failure) return fail(*soak.failure);
  if (soak.completed == 0 && !settings.stopped()) {
    return fail(Errc::kTimedOut, "no request was completed in {:.3g} s", in_seconds(total.elapsed));
  }
  return total;
}

}  // namespace farblock::tools
