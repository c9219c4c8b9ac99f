// A region's portable descriptor, its holders, and its withdrawal.
#include <algorithm>

#include "fabric/core/connection.h"
#include "fabric/memory/domain.h"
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
// Far more than a round trip, yet short enough that a stopped peer does not block a withdrawal.
constexpr Duration kTimeToDropRkey = std::chrono::milliseconds(100);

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

RegionState::RegionState(std::shared_ptr<detail::DomainState> of, std::span<std::byte> memory)
    : domain(std::move(of)), bytes(memory), shards_(detail::DomainState::shard_count()) {
  handle.bytes = memory;
  handle.state = this;
  handle.shards = shards_.data();
  handle.buffer_stride_bytes = 0;
  handle.domain = domain.get();
  handle.dropped = false;
}

RegionState::~RegionState() {
  handle.registration.reset();  // Before the memory and the provider go.
  detail::RegionHandle::release(handle);
}

void RegionState::divide_into_buffers(std::size_t stride_bytes) {
  buffer_counts_ = std::vector<detail::UseCount>(bytes.size() / stride_bytes);
  handle.buffer_counts = buffer_counts_.data();
  handle.buffer_stride_bytes = stride_bytes;
}

bool RegionState::is_in_use() const {
  const auto has_uses = [](const detail::UseCount& count) {
    return (count.load(std::memory_order_acquire) & ~detail::kAbandoned) != 0;
  };
  return std::ranges::any_of(shards_, has_uses, &detail::ShardCounts::uses) ||
         std::ranges::any_of(buffer_counts_, has_uses);
}

bool RegionState::is_being_accessed() const {
  return std::ranges::any_of(shards_,
                             [](const detail::ShardCounts& shard) { return shard.accesses != 0; });
}

bool RegionState::add_holder(const ConnectionRef& holder, Link& link,
                             std::unique_ptr<Export>& exported) {
  const std::lock_guard lock(mutex_);
  if (withdrawn()) return false;
  if (link.limits().one_sided) exported = link.export_region(*handle.registration);
  holders_.push_back(holder);
  return true;
}

void RegionState::remove_holder(const ConnectionRef& holder) {
  const std::lock_guard lock(mutex_);
  std::erase(holders_, holder);
}

bool RegionState::may_revoke() const {
  if (!handle.registration->revoke_breaks_links || is_abandoned()) return true;
  return !is_in_use() && (holders_.empty() || !domain->waits_for_peers ||
                          os::now() >= withdrawn_at_ + kTimeToDropRkey);
}

bool RegionState::withdraw() {
  const std::lock_guard lock(mutex_);
  if (!withdrawn_.exchange(true)) {
    handle.domain = nullptr;
    withdrawn_at_ = os::now();
    domain->remove(remote.key.id);
    for (const ConnectionRef& holder : holders_) {
      holder.post([id = remote.key.id](Connection& connection) { connection.exports.revoke(id); });
    }
  }
  revoking_ = revoking_ || may_revoke();
  revoked_ = revoked_ || (revoking_ && handle.registration->revoke());
  return revoked_ && !is_being_accessed() && !is_in_use();
}

bool RegionState::has_work_left() {
  if (withdraw()) return false;
  const std::lock_guard lock(mutex_);
  return !revoking_ || is_in_use();
}

// A connection whose peer can still touch the memory keeps the state, and so the mapping, alive.
// The domain keeps it alive for local operations.
void RegionState::drop(const std::shared_ptr<RegionState>& region) {
  region->handle.dropped = true;
  const bool has_work = region->has_work_left();  // First, so that no further access begins.
  if (region->is_abandoned() && (region->is_in_use() || region->is_being_accessed())) {
    for (detail::ShardCounts& shard : region->shards_) shard.uses |= detail::kAbandoned;
    for (detail::UseCount& count : region->buffer_counts_) count |= detail::kAbandoned;
    region->domain->report_abandoned_memory();
  }
  if (!has_work) return;
  region->domain->keep_dropped(region);
  region->domain->free_dropped_regions();  // Its last user may have ended meanwhile.
}

Region::Region(Region&& other) noexcept
    : state_(std::exchange(other.state_, {std::shared_ptr<void>(), &detail::RegionHandle::none()})),
      bytes_(std::exchange(other.bytes_, {})) {}

Region& Region::operator=(Region&& other) noexcept {
  Region old(std::move(other));
  std::swap(state_, old.state_);
  std::swap(bytes_, old.bytes_);
  return *this;
}

Region::~Region() {
  RegionState* const region = detail::state_of(state_);
  if (region == nullptr) return;
  if (region->domain->process.inherited()) {
    os::leave_to_parent(state_);
  } else {
    RegionState::drop({state_, region});
  }
}

RemoteRegion Region::remote() const {
  const RegionState* const region = detail::state_of(state_);
  return region != nullptr ? region->remote : RemoteRegion{};
}

Errc Region::withdraw() {
  RegionState* const region = detail::state_of(state_);
  // No peer can touch a child's memory.
  if (region == nullptr || region->domain->process.inherited()) return Errc::kOk;
  return region->withdraw() ? Errc::kOk : Errc::kBusy;
}

}  // namespace farblock::fabric
