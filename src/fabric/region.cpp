// A region's portable descriptor, its holders, and its withdrawal.
#include <algorithm>

#include "fabric/connection.h"
#include "fabric/domain.h"
#include "os/error.h"

namespace farblock::fabric {

using detail::RegionState;

namespace {

struct Fields {
  Le64 id;
  Le64 secret;
  Le64 size_bytes;
  Le32 magic;
  std::uint8_t access;
  std::uint8_t persistent;
  Le16 reserved;
};
static_assert(sizeof(Fields) == sizeof(RemoteRegion::Descriptor));

constexpr std::uint32_t kDescriptorMagic = 0x31726266;  // "fbr1"

}  // namespace

RemoteRegion::Descriptor RemoteRegion::serialize() const {
  return std::bit_cast<Descriptor>(Fields{key.id, key.secret, size_bytes, kDescriptorMagic,
                                          static_cast<std::uint8_t>(access), persistent, 0});
}

Result<RemoteRegion> RemoteRegion::parse(std::span<const std::byte> descriptor) {
  const std::size_t given_bytes = descriptor.size();
  const auto fields = take<Fields>(descriptor);
  if (!fields || fields->magic != kDescriptorMagic ||
      fields->access > static_cast<std::uint8_t>(Access::kReadWrite)) {
    return fail(Errc::kInvalidArgument,
                "these {} bytes are not a region's descriptor; pass all {} of serialize()",
                given_bytes, sizeof(Descriptor));
  }
  return RemoteRegion{.key = {fields->id, fields->secret},
                      .size_bytes = fields->size_bytes,
                      .access = static_cast<Access>(fields->access),
                      .persistent = fields->persistent != 0};
}

// The base's member would otherwise outlive the memory and the provider.
RegionState::~RegionState() { registration.reset(); }

bool RegionState::add_holder(const ConnectionRef& holder, Link& link,
                             std::unique_ptr<Export>& exported) {
  const std::lock_guard lock(mutex_);
  if (withdrawn()) return false;
  if (link.limits().one_sided) exported = link.export_region(*registration);
  holders_.push_back(holder);
  return true;
}

void RegionState::remove_holder(const ConnectionRef& holder) {
  const std::lock_guard lock(mutex_);
  std::erase(holders_, holder);
}

bool RegionState::withdraw() {
  const std::lock_guard lock(mutex_);
  if ((gate_.fetch_or(kWithdrawn) & kWithdrawn) == 0) {
    domain->remove(remote.key.id);
    for (const ConnectionRef& holder : holders_) {
      holder.post([id = remote.key.id](Connection& connection) { connection.grants.revoke(id); });
    }
  }
  revoked_ = revoked_ || registration->revoke();
  return revoked_ && gate_.load(std::memory_order_acquire) == kWithdrawn;
}

Region& Region::operator=(Region&& other) noexcept {
  Region old(std::move(*this));
  state_ = std::move(other.state_);
  bytes_ = std::exchange(other.bytes_, {});
  return *this;
}

// Whatever can still touch the memory holds the state, and with it the mapping.
Region::~Region() { static_cast<void>(withdraw()); }

RemoteRegion Region::remote() const {
  return state_ ? static_cast<const RegionState&>(*state_).remote : RemoteRegion{};
}

Errc Region::withdraw() {
  return !state_ || static_cast<RegionState&>(*state_).withdraw() ? Errc::kOk : Errc::kBusy;
}

}  // namespace farblock::fabric
