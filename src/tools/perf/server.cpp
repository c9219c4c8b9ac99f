// The perf server: gives each client the memory and the answers that its plan asks for.
#include <unistd.h>

#include <cstdlib>

#include "os/error.h"
#include "os/fd.h"
#include "tools/perf/soak_link.h"

namespace farblock::tools {
namespace {

constexpr std::chrono::seconds kKeepAlive(30);

class Responder;

/// The clients that are connected.
struct Roster {
  struct Entry {
    std::unique_ptr<fabric::Handler> handler;  // Null once it has left.
    std::uint64_t memory_bytes;
  };

  void leave(const fabric::Handler& handler) {
    for (Entry& entry : entries) {
      if (entry.handler.get() != &handler) continue;
      memory_bytes -= entry.memory_bytes;
      departed.push_back(std::move(entry.handler));
    }
    std::erase_if(entries, [](const Entry& entry) { return !entry.handler; });
  }

  const LogCallback& sink;
  std::vector<Entry> entries;
  std::vector<std::unique_ptr<fabric::Handler>> departed;  // Kept until the poll has returned.
  std::vector<Responder*> responders;
  std::uint64_t memory_bytes = 0;
};

/// The server's end of a latency or bandwidth test.
class Responder final : public PerfLink {
 public:
  Responder(Roster& roster, const PerfPlan& plan, fabric::Region region,
            const fabric::RemoteRegion& remote)
      : PerfLink(plan, std::move(region)), roster_(roster) {
    remote_ = remote;
  }

  /// After each poll: sees writes, and posts what found the queue full.
  void tend() {
    if (watches_memory()) look();
    respond();
  }

 private:
  void respond() {
    if (plan_.kind == PerfPlan::kLatency && posted_ < arrivals_ && post(true) == Errc::kOk) {
      endpoint_->worker().submit();
    }
    if (arrivals_ >= mark_ && send_mark(arrivals_) == Errc::kOk) mark_ = UINT64_MAX;
  }

  void on_connected(fabric::Endpoint& endpoint) override {
    endpoint_ = &endpoint;
    roster_.responders.push_back(this);
    replenish();
  }
  void on_arrival() override {
    respond();
    replenish();
  }
  void on_mark(std::uint64_t count) override { mark_ = count; }
  void on_error(fabric::Endpoint& /*endpoint*/, const Error& error) override {
    log(roster_.sink, LogLevel::kWarning, "{}", error.message);
  }
  void on_closed(fabric::Endpoint& /*endpoint*/) override {
    std::erase(roster_.responders, this);
    roster_.leave(*this);
  }

  Roster& roster_;
  std::uint64_t mark_ = UINT64_MAX;  // The client waits to hear that so many have arrived.
};

class SoakResponder final : public SoakLink {
 public:
  SoakResponder(Roster& roster, const PerfPlan& plan, fabric::Region region)
      : SoakLink(plan, std::move(region), false), roster_(roster) {}

 private:
  void on_note(const SoakNote& request) override { send(request); }
  void on_violation(const Error& error) override {
    log(roster_.sink, LogLevel::kWarning, "{}", error.message);
  }
  void on_error(fabric::Endpoint& /*endpoint*/, const Error& error) override {
    on_violation(error);
  }
  void on_closed(fabric::Endpoint& /*endpoint*/) override { roster_.leave(*this); }

  Roster& roster_;
};

Result<fabric::Region> map_scratch_file(const fabric::Domain& domain, const std::string& folder,
                                        std::size_t size_bytes) {
  if (folder.empty()) {
    return fail(Errc::kUnsupported, "persistent flushes need a server that has --folder");
  }
  std::string path = folder + "/farblock-perf-XXXXXX";
  const os::Fd file(mkstemp(path.data()));
  if (!file) return fail_errno("cannot make a file in {}", folder);
  auto region = domain.map_file(path, size_bytes, fabric::Access::kReadWrite);
  unlink(path.c_str());
  if (!region || region->remote().persistent) return region;
  return fail(Errc::kUnsupported, "{} lives in RAM; give the server a --folder on a disk", folder);
}

Result<> admit(fabric::Request& request, const PerfServerOptions& options, Roster& roster) {
  const auto plan = PerfPlan::parse(request.private_data());
  FARBLOCK_TRY(plan);
  const bool soak = plan->kind == PerfPlan::kSoak;
  const std::size_t bytes = soak ? SoakLink::region_bytes(*plan) : PerfLink::region_bytes(*plan);
  if (!within(roster.memory_bytes, bytes, options.memory_bytes)) {
    return fail(Errc::kNoResources, "the test needs {}, and the server has {} left of its --memory",
                format_size(bytes), format_size(options.memory_bytes - roster.memory_bytes));
  }
  const fabric::Domain& domain = request.worker().domain();
  auto region =
      plan->operation == PerfOperation::kPersistentFlush
          ? map_scratch_file(domain, options.folder, bytes)
          : domain.allocate(bytes, soak ? fabric::Access::kRead : fabric::Access::kReadWrite);
  FARBLOCK_TRY(region);
  const auto descriptor = region->remote().serialize();
  fabric::EndpointOptions endpoint = SoakLink::endpoint_options(*plan);
  endpoint.keep_alive = kKeepAlive;
  std::unique_ptr<fabric::Handler> handler;
  if (soak) {
    handler = std::make_unique<SoakResponder>(roster, *plan, std::move(*region));
  } else {
    const auto remote = fabric::RemoteRegion::parse(plan->region);
    FARBLOCK_TRY(remote);
    handler = std::make_unique<Responder>(roster, *plan, std::move(*region), *remote);
    endpoint.private_data = descriptor;
  }
  FARBLOCK_TRY(request.accept(*handler, endpoint));
  roster.entries.push_back({std::move(handler), bytes});
  roster.memory_bytes += bytes;
  return {};
}

}  // namespace

Result<> serve_perf(const PerfSettings& settings, const PerfServerOptions& options,
                    const std::function<void(const std::string&)>& on_ready) {
  Roster roster{settings.fabric.log};
  const auto opened = open_perf_worker(settings, options.address);
  FARBLOCK_TRY(opened);
  fabric::Worker& worker = **opened;
  const auto on_request = [&](fabric::Request request) {
    if (const Result<> admitted = admit(request, options, roster); !admitted) {
      log(roster.sink, LogLevel::kWarning, "refused {}: {}", request.peer_address(),
          admitted.error().message);
      request.reject(admitted.error().message, admitted.error().code);
    }
  };
  fabric::ListenOptions listening{on_request};
  if (settings.key) FARBLOCK_TRY(listening.keys.replace({{"perf", *settings.key}}));
  const auto listener = worker.listen(options.address, listening);
  FARBLOCK_TRY(listener);
  on_ready(listener->address());

  while (!settings.stopped()) {
    bool watching = false;
    for (Responder* responder : roster.responders) {
      responder->tend();
      watching |= responder->watches_memory();
    }
    if (watching) {
      watch_memory(worker, [&] {
        return std::ranges::any_of(roster.responders, [](const Responder* responder) {
          return responder->watches_memory() && responder->memory_changed();
        });
      });
    } else {
      worker.wait(kPerfTick);
    }
    roster.departed.clear();
  }
  return {};
}

}  // namespace farblock::tools
