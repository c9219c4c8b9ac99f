#include "target/nvmf/rdma/transport.h"

#include "os/error.h"
#include "os/process/plugin.h"
#include "target/nvmf/rdma/connection.h"

namespace farblock::target::nvmf::rdma {
namespace {

/// It polls a plug-in worker of its own, which has no channels.
class RdmaListener final : public Listener, private os::Poller {
 public:
  RdmaListener(std::uint16_t port_id, os::Loop& loop, ChooseServer choose,
               std::unique_ptr<api::Worker> worker)
      : port_id_(port_id), loop_(loop), choose_(std::move(choose)), worker_(std::move(worker)) {}

  ~RdmaListener() override {
    loop_.unwatch(worker_->fd());
    loop_.forget(*this);
  }

  Result<> start(const os::IpAddress& address) {
    const nvme::rdma::RejectData exhausted(nvme::rdma::RejectStatus::kNoResources);
    const Bytes if_unusable = bytes_of(exhausted);
    auto listener =
        worker_->listen({.scheme = scheme_of(TransportType::kRdma),
                         .address = address,
                         .if_unusable = {if_unusable.begin(), if_unusable.end()},
                         .on_request = [this](auto request) { return admit(std::move(request)); }});
    FARBLOCK_TRY(assign(listener_, std::move(listener)));
    return loop_.watch(*this, worker_->fd());
  }

  [[nodiscard]] os::IpAddress address() const override { return listener_->address(); }

 private:
  bool poll() override { return worker_->poll().worked; }
  bool arm() override { return worker_->arm(); }

  Result<> admit(std::unique_ptr<api::Request> request) {
    const auto wanted =
        nvme::rdma::parse_connect_request(request->private_data, request->read_depth);
    if (!wanted) {
      request->reject(bytes_of(nvme::rdma::RejectData(wanted.error().status)));
      return fail(Errc::kProtocol, "{}", wanted.error().why);
    }
    Server& server = choose_();
    server.context.loop.post(
        [&server, port_id = port_id_, queue = *wanted, taken = std::move(request)]() mutable {
          auto& group = static_cast<RdmaPollGroup&>(server.poll_group(TransportType::kRdma));
          server.add(std::make_unique<RdmaConnection>(group, port_id, std::move(taken), queue));
        });
    return {};
  }

  const std::uint16_t port_id_;
  os::Loop& loop_;
  const ChooseServer choose_;
  const std::unique_ptr<api::Worker> worker_;
  std::unique_ptr<api::Listener> listener_;
};

class RdmaTransport final : public Transport {
 public:
  explicit RdmaTransport(std::shared_ptr<api::Devices> devices) : devices_(std::move(devices)) {}

  Result<std::unique_ptr<PollGroup>> create_poll_group(Server& server) override {
    auto worker = devices_->create_worker(nvme::rdma::kMaxCapsuleBytes);
    FARBLOCK_TRY(worker);
    auto group = std::make_unique<RdmaPollGroup>(server, std::move(*worker));
    FARBLOCK_TRY(group->start());
    return group;
  }

  Result<std::unique_ptr<Listener>> listen(const Port& port, os::Loop& loop,
                                           ChooseServer choose) override {
    auto worker = devices_->create_worker(0);
    FARBLOCK_TRY(worker);
    auto listener =
        std::make_unique<RdmaListener>(port.id, loop, std::move(choose), std::move(*worker));
    FARBLOCK_TRY(listener->start(port.address));
    return listener;
  }

  Result<std::unique_ptr<exports::MemoryRegistration>> register_memory(
      std::span<std::byte> memory, volume::Volume* volume) override {
    if (!devices_->uses_registrations()) return nullptr;
    if (volume != nullptr) volume->keep_pages();
    auto pinned = std::make_unique<PinnedMemory>();
    pinned->memory = memory;
    pinned->pins_pages = true;
    FARBLOCK_TRY(assign(pinned->registration, devices_->register_memory(memory)));
    return pinned;
  }

 private:
  const std::shared_ptr<api::Devices> devices_;
};

}  // namespace

Result<std::unique_ptr<Transport>> open_transport(const TransportSetup& setup) {
  const auto symbol = os::load_plugin("verbs", api::kApiSymbol, api::kPackages);
  if (!symbol) {
    return fail(Errc::kUnsupported, "nvme+rdma:// is not available: {}, or use nvme+tcp://",
                symbol.error().message);
  }
  auto devices = static_cast<const api::Entry*>(*symbol)->open(setup.addresses, setup.options);
  FARBLOCK_TRY(devices);
  return std::make_unique<RdmaTransport>(std::move(*devices));
}

}  // namespace farblock::target::nvmf::rdma
