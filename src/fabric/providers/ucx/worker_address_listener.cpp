// Hands knocks to their listeners, and refuses the rest.
#include "fabric/providers/ucx/worker_address_listener.h"

#include "fabric/providers/ucx/checked_blob.h"
#include "os/random.h"

namespace farblock::fabric::ucx {

class Door::AddressListener final : public ProviderListener {
 public:
  AddressListener(Door& door, OnIncoming on_incoming) : door_(door) {
    door_.listeners_.emplace(number_, std::move(on_incoming));
  }
  ~AddressListener() override { door_.listeners_.erase(number_); }

  [[nodiscard]] ProviderAddress address() const override {
    return {.path = to_hex(seal(kAddressLabel, {number_, door_.engine_.address()}))};
  }

 private:
  Door& door_;
  std::uint64_t number_ = os::random_id();
};

std::unique_ptr<ProviderListener> Door::listen(OnIncoming on_incoming) {
  return std::make_unique<AddressListener>(*this, std::move(on_incoming));
}

void Door::on_knock(Bytes message) {
  const std::optional<Sealed> knock = unseal(kAddressLabel, message);
  if (!knock) return;
  mailbox_->post([this, listener = knock->number,
                  caller = std::vector(knock->content.begin(), knock->content.end())]() mutable {
    answer(listener, std::move(caller));
  });
}

void Door::answer(std::uint64_t listener, std::vector<std::byte> caller) {
  if (const auto found = listeners_.find(listener); found != listeners_.end()) {
    found->second(std::make_unique<Caller>(*this, std::move(caller)));
  } else {
    refuse(caller);
  }
}

void Door::refuse(Bytes caller) {
  // A refusal stays until its caller hangs up, which UCX does not notice without keep-alives.
  constexpr std::size_t kMaxRefusals = 64;
  if (refusals_.size() == kMaxRefusals) refusals_.pop_front();
  Refusal& refusal = refusals_.emplace_back(static_cast<Channel::Observer&>(*this));
  if (refusal.channel.connect(engine_, caller)) {
    refusal.channel.send(refusal.request, Topic::kWelcome, {});
  } else {
    refusals_.pop_back();
  }
}

void Door::on_change() {
  mailbox_->post([this] {
    refusals_.remove_if([](const Refusal& refusal) { return !refusal.channel.usable(); });
  });
}

Caller::~Caller() {
  if (address_.empty()) return;
  mailbox_->post([door = &door_, address = std::move(address_)] { door->refuse(address); });
}

}  // namespace farblock::fabric::ucx
