#include "fabric/memory/rkey_cache.h"

namespace farblock::fabric::detail {

using State = CachedRkey::State;

CachedRkey* RkeyCache::find(std::uint64_t id) {
  if (last_ != nullptr && last_->region.id == id) return last_;
  const auto found = entries_.find(id);
  return found == entries_.end() ? nullptr : (last_ = &found->second);
}

CachedRkey& RkeyCache::find_or_ask(const RemoteRegion::Key& rkey) {
  if (CachedRkey* entry = find(rkey.id)) return entry->region == rkey ? *entry : forged_;
  CachedRkey& entry = entries_[rkey.id];
  entry.region = rkey;
  if (started_) ask(entry);
  return entry;
}

void RkeyCache::ask(const CachedRkey& entry) {
  control_frames_.send({wire::Type::kAsk},
                       bytes_of(wire::Ask{entry.region.id, entry.region.secret}));
}

void RkeyCache::start() {
  started_ = true;
  for (const auto& [id, entry] : entries_) ask(entry);
}

void RkeyCache::drop(CachedRkey& entry) {
  // A link that is draining may still be using the import.
  if (&entry == &forged_ || !connection_.alive()) return;
  const wire::Named named{entry.region.id};
  const bool revoked = entry.state == State::kRevoked;
  last_ = nullptr;
  entries_.erase(named.id);
  if (revoked) control_frames_.send({wire::Type::kDropped}, bytes_of(named));
}

std::byte* RkeyCache::borrow(const RemoteRegion::Key& rkey, std::uint64_t offset_bytes,
                             std::size_t size_bytes, Access access) {
  CachedRkey& entry = acquire(rkey);
  const bool allowed = entry.direct && access != Access::kLocal &&
                       entry.check(offset_bytes, size_bytes, access) == Errc::kOk;
  std::byte* const start = allowed ? entry.direct->hold() : nullptr;
  if (start == nullptr) {
    release(entry);
    return nullptr;
  }
  ++entry.borrows;
  ++borrows_;
  return start + offset_bytes;
}

Errc RkeyCache::give_back(const RemoteRegion::Key& rkey) {
  CachedRkey* entry = find(rkey.id);
  if (entry == nullptr || entry->borrows == 0) return Errc::kInvalidArgument;
  const bool intact = entry->direct->release();
  --entry->borrows;
  release(*entry);
  if (--borrows_ == 0 && !connection_.alive()) connection_.schedule();
  return intact ? Errc::kOk : Errc::kIo;
}

bool RkeyCache::on_grant(const wire::Prefix& prefix, Bytes fields, Bytes rkey) {
  const auto grant = take<wire::Grant>(fields);
  CachedRkey* entry = grant ? find(grant->region) : nullptr;
  if (entry == nullptr || entry->state != State::kAsked || rkey.size() > kMaxRkeyBytes)
    return false;
  entry->access = static_cast<Access>(prefix.value & static_cast<unsigned>(Access::kReadWrite));
  entry->size_bytes = grant->size_bytes;
  if ((prefix.flags & wire::kDirect) != 0 && connection_.link_limits().one_sided) {
    const std::vector<std::byte> copy(rkey.begin(), rkey.end());  // The frame may be shared memory.
    auto imported = connection_.link().import_region(copy, entry->size_bytes, entry->access);
    if (!imported) {
      control_frames_.refuse(imported.error());
      return true;
    }
    entry->direct = std::move(*imported);
  }
  entry->state = State::kGranted;
  return true;
}

bool RkeyCache::on_frame(const wire::Prefix& prefix, Bytes fields, Bytes payload) {
  if (prefix.type == wire::Type::kGrant) return on_grant(prefix, fields, payload);
  const auto named = take<wire::Named>(fields);
  CachedRkey* entry = named ? find(named->id) : nullptr;
  const bool denied = prefix.type == wire::Type::kDeny;
  if (entry == nullptr || entry->state != (denied ? State::kAsked : State::kGranted)) return false;
  const State refusal = (prefix.flags & wire::kWithdrawn) != 0 ? State::kWithdrawn : State::kDenied;
  entry->state = denied ? refusal : State::kRevoked;
  if (entry->users == 0) drop(*entry);
  return true;
}

}  // namespace farblock::fabric::detail
