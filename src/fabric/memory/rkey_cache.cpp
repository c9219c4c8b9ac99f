// Asking for, lending and dropping a peer's keys.
#include "fabric/memory/rkey_cache.h"

#include "fabric/core/connection.h"

namespace farblock::fabric::detail {

using State = CachedKey::State;

CachedKey* Keys::find(std::uint64_t id) {
  if (last_ != nullptr && last_->key.id == id) return last_;
  const auto found = entries_.find(id);
  return found == entries_.end() ? nullptr : (last_ = &found->second);
}

CachedKey& Keys::find_or_ask(const RemoteRegion::Key& key) {
  if (CachedKey* entry = find(key.id)) return entry->key == key ? *entry : forged_;
  CachedKey& entry = entries_[key.id];
  entry.key = key;
  if (started_) ask(entry);
  return entry;
}

void Keys::ask(const CachedKey& entry) {
  connection_.outbox.send({wire::Type::kAsk}, bytes_of(wire::Ask{entry.key.id, entry.key.secret}));
}

void Keys::start() {
  started_ = true;
  for (const auto& [id, entry] : entries_) ask(entry);
}

void Keys::drop(CachedKey& entry) {
  // A link that is draining may still be using the import.
  if (&entry == &forged_ || !connection_.alive()) return;
  const wire::Named named{entry.key.id};
  const bool revoked = entry.state == State::kRevoked;
  last_ = nullptr;
  entries_.erase(named.id);
  if (revoked) connection_.outbox.send({wire::Type::kDropped}, bytes_of(named));
}

std::byte* Keys::borrow(const RemoteRegion::Key& key, std::uint64_t offset_bytes,
                        std::size_t size_bytes, Access access) {
  CachedKey& entry = acquire(key);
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

Errc Keys::give_back(const RemoteRegion::Key& key) {
  CachedKey* entry = find(key.id);
  if (entry == nullptr || entry->borrows == 0) return Errc::kInvalidArgument;
  const bool intact = entry->direct->release();
  --entry->borrows;
  release(*entry);
  if (--borrows_ == 0 && !connection_.alive()) connection_.schedule();
  return intact ? Errc::kOk : Errc::kIo;
}

bool Keys::on_grant(const wire::Prefix& prefix, Bytes fields, Bytes key) {
  const auto grant = take<wire::Grant>(fields);
  CachedKey* entry = grant ? find(grant->region) : nullptr;
  if (entry == nullptr || entry->state != State::kAsked || key.size() > kMaxRkeyBytes) return false;
  entry->access = static_cast<Access>(prefix.value & static_cast<unsigned>(Access::kReadWrite));
  entry->size_bytes = grant->size_bytes;
  if ((prefix.flags & wire::kDirect) != 0 && connection_.link_limits().one_sided) {
    const std::vector<std::byte> copy(key.begin(), key.end());  // The frame may be shared memory.
    auto imported = connection_.link().import_region(copy, entry->size_bytes, entry->access);
    if (!imported) {
      connection_.refuse(imported.error());
      return true;
    }
    entry->direct = std::move(*imported);
  }
  entry->state = State::kGranted;
  return true;
}

bool Keys::on_frame(const wire::Prefix& prefix, Bytes fields, Bytes payload) {
  if (prefix.type == wire::Type::kGrant) return on_grant(prefix, fields, payload);
  const auto named = take<wire::Named>(fields);
  CachedKey* entry = named ? find(named->id) : nullptr;
  const bool denied = prefix.type == wire::Type::kDeny;
  if (entry == nullptr || entry->state != (denied ? State::kAsked : State::kGranted)) return false;
  const State refusal = (prefix.flags & wire::kWithdrawn) != 0 ? State::kWithdrawn : State::kDenied;
  entry->state = denied ? refusal : State::kRevoked;
  if (entry->users == 0) drop(*entry);
  return true;
}

}  // namespace farblock::fabric::detail
