#include "fabric/providers/ucx/setup/worker_address_listener.h"

#include "fabric/providers/ucx/setup/checked_blob.h"
#include "os/random.h"
#include "os/text/lists.h"

namespace farblock::fabric::ucx {

class WorkerAddressListener::Handle final : public ProviderListener {
 public:
  Handle(WorkerAddressListener& owner, OnIncoming on_incoming) : owner_(owner) {
    owner_.listeners_.emplace(number_, std::move(on_incoming));
  }
  ~Handle() override { owner_.listeners_.erase(number_); }

  [[nodiscard]] ProviderAddress address() const override {
    return {.path = to_hex(pack_blob(kAddressLabel, {number_, owner_.ucp_worker_.address()}))};
  }

 private:
  WorkerAddressListener& owner_;
  std::uint64_t number_ = os::random_id();
};

std::unique_ptr<ProviderListener> WorkerAddressListener::listen(OnIncoming on_incoming) {
  return std::make_unique<Handle>(*this, std::move(on_incoming));
}

void WorkerAddressListener::on_connect_request(Bytes message) {
  const std::optional<CheckedBlob> request = unpack_blob(kAddressLabel, message);
  if (!request) return;
  std::vector client(request->content.begin(), request->content.end());
  mailbox_->post([this, listener = request->number, client = std::move(client)] {
    const auto found = listeners_.find(listener);
    if (found == listeners_.end()) return refuse(client);
    found->second(std::make_unique<AddressIncoming>(*this, client));
  });
}

void WorkerAddressListener::refuse(Bytes client) {
  // A refusal stays until its client disconnects, which UCX does not notice without keep-alives.
  constexpr std::size_t kMaxRefusals = 64;
  if (refusals_.size() == kMaxRefusals) refusals_.pop_front();
  Refusal& refusal = refusals_.emplace_back(static_cast<UcpEndpoint::Observer&>(*this));
  if (refusal.endpoint.connect(ucp_worker_, client)) {
    refusal.endpoint.send(refusal.request, AmId::kConnectReply, {});
  } else {
    refusals_.pop_back();
  }
}

void WorkerAddressListener::on_change() {
  mailbox_->post([this] {
    refusals_.remove_if([](const Refusal& refusal) { return !refusal.endpoint.usable(); });
  });
}

AddressIncoming::~AddressIncoming() {
  if (address_.empty()) return;
  mailbox_->post([owner = &owner_, address = std::move(address_)] { owner->refuse(address); });
}

}  // namespace farblock::fabric::ucx
