// The plug-in's second entry point, with the devices, workers and listeners of net/rdma/api.h.
#include <algorithm>

#include "net/rdma/cm/cm_listener.h"
#include "net/rdma/server/channel.h"
#include "os/error.h"

namespace farblock::net::rdma {
namespace {

struct ServerRequest final : api::Request {
  explicit ServerRequest(CmId taken) : id(std::move(taken)) {}
  void reject(Bytes data) override { id.reject(data); }

  CmId id;
};

class ServerListener final : public api::Listener {
 public:
  ServerListener(ChannelContext& context, api::ListenOptions options)
      : devices_(context.devices),
        options_(std::move(options)),
        listener_(devices_, context.loop.epoll(), options_.scheme, options_.address,
                  [this](CmEvent request) { return admit(std::move(request)); }) {}

  Result<> start() { return listener_.start(); }
  [[nodiscard]] os::IpAddress address() const override { return listener_.address(); }

 private:
  Result<> admit(CmEvent event) {
    Result<CmId> id = CmId::take_over(std::move(event.requester), options_.if_unusable);
    FARBLOCK_TRY(id);
    const Result<const ProtectionDomain*> pd = devices_.pd_for(id->get()->verbs);
    if (!pd) {
      id->reject(options_.if_unusable);
      return fail(pd.error());
    }
    auto request = std::make_unique<ServerRequest>(std::move(*id));
    request->local = request->id.local_address();
    request->peer = request->id.peer_address();
    request->private_data = std::move(event.private_data);
    request->read_depth = event.outgoing_reads;
    request->isolated = (*pd)->device->is_iwarp();
    return options_.on_request(std::move(request));
  }

  const DeviceSet& devices_;
  const api::ListenOptions options_;
  CmListener listener_;
};

class ServerWorker final : public api::Worker {
 public:
  ServerWorker(const DeviceSet& devices, std::uint32_t message_bytes)
      : context_(devices, message_bytes) {}
  Result<> start() { return context_.loop.start(); }

  Result<std::unique_ptr<api::Listener>> listen(api::ListenOptions options) override {
    auto listener = std::make_unique<ServerListener>(context_, std::move(options));
    FARBLOCK_TRY(listener->start());
    return listener;
  }

  std::unique_ptr<api::Channel> adopt(std::unique_ptr<api::Request> request,
                                      api::Owner& owner) override {
    return std::make_unique<ServerChannel>(
        context_, std::move(static_cast<ServerRequest&>(*request).id), request->read_depth, owner);
  }

  Polled poll() override {
    context_.events.clear();
    const bool worked = context_.loop.poll();
    return {context_.events, worked};
  }

  void recycle() override {
    for (const auto& group : context_.loop.groups()) {
      PooledReceives* const shared = group->shared();
      if (shared != nullptr && shared->pool.post(shared->get()) != 0) shared->broken = true;
    }
    context_.to_recycle.drain([](ServerChannel& channel) { channel.recycle(); });
  }

  bool arm() override { return context_.loop.arm(); }
  [[nodiscard]] int fd() const override { return context_.loop.epoll().fd(); }

 private:
  ChannelContext context_;
};

class ServerDevices final : public api::Devices,
                            public std::enable_shared_from_this<ServerDevices> {
 public:
  explicit ServerDevices(DeviceSet devices) : devices_(std::move(devices)) {}

  Result<std::unique_ptr<api::Worker>> create_worker(std::uint32_t message_bytes) override {
    auto worker = std::make_unique<ServerWorker>(devices_, message_bytes);
    FARBLOCK_TRY(worker->start());
    return worker;
  }

  [[nodiscard]] bool uses_registrations() const override {
    return std::ranges::any_of(devices_.pds(),
                               [](const auto& pd) { return !pd.device->is_iwarp(); });
  }

  Result<std::unique_ptr<api::Registration>> register_memory(std::span<std::byte> memory) override {
    // A read's data is used only after its completion, so it may arrive in any order.
    constexpr unsigned kAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING;
    auto made = std::make_unique<Regions>();
    made->devices = shared_from_this();
    for (const ProtectionDomain& pd : devices_.pds()) {
      Owned<ibv_mr>& region = made->regions.emplace_back();
      if (!pd.device->is_iwarp()) FARBLOCK_TRY(assign(region, pin(pd, memory, kAccess)));
      made->local_keys.push_back(region ? region->lkey : 0);
    }
    return made;
  }

 private:
  struct Regions final : api::Registration {
    std::shared_ptr<ServerDevices> devices;  // Keeps the protection domains.
    std::vector<Owned<ibv_mr>> regions;
  };

  const DeviceSet devices_;
};

Result<std::shared_ptr<api::Devices>> open_devices(std::span<const os::IpAddress> addresses,
                                                   const Options& options) {
  Result<DeviceSet> devices = DeviceSet::open(addresses, options);
  FARBLOCK_TRY(devices);
  return std::make_shared<ServerDevices>(std::move(*devices));
}

}  // namespace
}  // namespace farblock::net::rdma

extern "C" const farblock::net::rdma::api::Entry farblock_rdma_v1 = {
    farblock::net::rdma::open_devices};
