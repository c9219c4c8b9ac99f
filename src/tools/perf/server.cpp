// The perf server, which gives each client the memory and the answers that its test needs.
#include <unistd.h>

#include <cstdlib>

#include "os/error.h"
#include "os/fd.h"
#include "tools/perf/soak_connection.h"

namespace farblock::tools {
namespace {

class Responder;

struct ClientTable {
  struct Entry {
    std::unique_ptr<fabric::Handler> handler;  // Null once it is removed.
    std::uint64_t memory_bytes;
  };

  void remove(const fabric::Handler& handler) {
    for (Entry& entry : entries) {
      if (entry.handler.get() != &handler) continue;
      memory_bytes -= entry.memory_bytes;
      closed.push_back(std::move(entry.handler));
    }
    std::erase_if(entries, [](const Entry& entry) { return !entry.handler; });
  }

  const LogCallback& sink;
  std::vector<Entry> entries;
  std::vector<std::unique_ptr<fabric::Handler>> closed;  // Kept until the poll has returned.
  std::vector<Responder*> responders;
  std::uint64_t memory_bytes = 0;
};

class Responder final : public PerfConnection {
 public:
  Responder(ClientTable& clients, const PerfParams& params, fabric::Region region,
            const fabric::RemoteRegion& remote)
      : PerfConnection(params, std::move(region)), clients_(clients) {
    remote_ = remote;
  }

  /// Runs after each poll. It detects one-sided writes, and retries posts to a full queue.
  void service() {
    if (watches_memory()) check_memory();
    respond();
  }

 private:
  void respond() {
    if (params_.kind == PerfParams::kLatency && posted_ < arrivals_ && post(true) == Errc::kOk) {
      endpoint_->worker().submit();
    }
    if (arrivals_ >= awaited_count_ && send_count(arrivals_) == Errc::kOk)
      awaited_count_ = UINT64_MAX;
  }

  void on_connected(fabric::Endpoint& endpoint) override {
    endpoint_ = &endpoint;
    clients_.responders.push_back(this);
    post_receives();
  }
  void on_arrival() override {
    respond();
    post_receives();
  }
  void on_count(std::uint64_t count) override { awaited_count_ = count; }
  void on_error(fabric::Endpoint& /*endpoint*/, const Error& error) override {
    log(clients_.sink, LogLevel::kWarning, "{}", error.message);
  }
  void on_closed(fabric::Endpoint& /*endpoint*/) override {
    std::erase(clients_.responders, this);
    clients_.remove(*this);
  }

  ClientTable& clients_;
  std::uint64_t awaited_count_ = UINT64_MAX;  // The client waits until this many have arrived.
};

class SoakResponder final : public SoakConnection {
 public:
  SoakResponder(ClientTable& clients, const PerfParams& params, fabric::Region region)
      : SoakConnection(params, std::move(region), false), clients_(clients) {}

 private:
  void on_header(const SoakHeader& request) override { send(request); }
  void on_violation(const Error& error) override {
    log(clients_.sink, LogLevel::kWarning, "{}", error.message);
  }
  void on_error(fabric::Endpoint& /*endpoint*/, const Error& error) override {
    on_violation(error);
  }
  void on_closed(fabric::Endpoint& /*endpoint*/) override { clients_.remove(*this); }

  ClientTable& clients_;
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

Result<> admit(fabric::Request& request, const PerfServerOptions& options, ClientTable& clients) {
  const auto params = PerfParams::parse(request.private_data());
  FARBLOCK_TRY(params);
  const bool soak = params->kind == PerfParams::kSoak;
  const std::size_t bytes =
      soak ? SoakConnection::region_bytes(*params) : PerfConnection::region_bytes(*params);
  if (!within(clients.memory_bytes, bytes, options.memory_bytes)) {
    return fail(Errc::kNoResources, "the test needs {}, and the server has {} left of its --memory",
                format_size(bytes), format_size(options.memory_bytes - clients.memory_bytes));
  }
  const fabric::Domain& domain = request.worker().domain();
  auto region =
      params->operation == PerfOperation::kPersistentFlush
          ? map_scratch_file(domain, options.folder, bytes)
          : domain.allocate(bytes, soak ? fabric::Access::kRead : fabric::Access::kReadWrite);
  FARBLOCK_TRY(region);
  const auto descriptor = region->remote().serialize();
  fabric::EndpointOptions endpoint = SoakConnection::endpoint_options(*params);
  endpoint.keep_alive = kPerfKeepAlive;
  std::unique_ptr<fabric::Handler> handler;
  if (soak) {
    handler = std::make_unique<SoakResponder>(clients, *params, std::move(*region));
  } else {
    const auto remote = fabric::RemoteRegion::parse(params->region);
    FARBLOCK_TRY(remote);
    handler = std::make_unique<Responder>(clients, *params, std::move(*region), *remote);
    endpoint.private_data = descriptor;
  }
  FARBLOCK_TRY(request.accept(*handler, endpoint));
  clients.entries.push_back({std::move(handler), bytes});
  clients.memory_bytes += bytes;
  return {};
}

}  // namespace

Result<> serve_perf(const PerfSettings& settings, const PerfServerOptions& options,
                    const std::function<void(const std::string&)>& on_ready) {
  ClientTable clients{settings.fabric.log};
  const auto opened = open_perf_worker(settings, options.address);
  FARBLOCK_TRY(opened);
  fabric::Worker& worker = **opened;
  const auto on_request = [&](fabric::Request request) {
    if (const Result<> admitted = admit(request, options, clients); !admitted) {
      log(clients.sink, LogLevel::kWarning, "refused {}: {}", request.peer_address(),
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
    for (Responder* responder : clients.responders) responder->service();
    if (std::ranges::any_of(clients.responders, &Responder::watches_memory)) {
      watch_memory(worker, [&] {
        return std::ranges::any_of(clients.responders, [](const Responder* responder) {
          return responder->watches_memory() && responder->memory_changed();
        });
      });
    } else {
      worker.wait(kPerfTick);
    }
    clients.closed.clear();
  }
  return {};
}

}  // namespace farblock::tools
