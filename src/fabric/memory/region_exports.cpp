#include "fabric/memory/region_exports.h"

#include "fabric/memory/atomic_word.h"
#include "fabric/memory/persistence.h"

namespace farblock::fabric::detail {

using wire::Type;

RegionExports::Grant::Grant(RegionExports& exports, std::shared_ptr<RegionState> granted,
                            std::unique_ptr<Export> direct)
    : owner(exports),
      region(std::move(granted)),
      exported(std::move(direct)),
      whole(region->bytes.data(), region->bytes.size(), &region->handle),
      shard(exports.connection_.argument_store().shard) {}

RegionExports::Grant::~Grant() {
  exported.reset();
  if (users != 0) region->leave(shard);
  region->remove_holder(owner.connection_.ref());
}

bool RegionExports::Grant::enter() {
  if (users == 0 ? !region->enter(shard) : region->withdrawn()) return false;
  ++users;
  return true;
}

void RegionExports::Grant::release() {
  if (--users != 0) return;
  region->leave(shard);
  if (dropped) owner.erase(*this);
}

RegionExports::Grant* RegionExports::find(std::uint64_t region_id) {
  if (last_ != nullptr && last_->region->remote.key.id == region_id) return last_;
  const auto found = grants_.find(region_id);
  return found == grants_.end() ? nullptr : (last_ = &found->second);
}

void RegionExports::erase(const Grant& grant) {
  const std::uint64_t id = grant.region->remote.key.id;
  last_ = nullptr;
  grants_.erase(id);
}

void RegionExports::clear() {
  last_ = placing_ = nullptr;
  ahead_ = {};
  grants_.clear();
}

RegionExports::Grant* RegionExports::enter(const wire::Range& range, Access wanted) {
  Grant* grant = find(range.region);
  if (grant != nullptr && !allows(grant->region->remote.access, wanted)) {
    control_frames_.refuse({Errc::kAccessDenied, "the region's rights do not allow the access"});
  } else if (grant != nullptr &&
             !within(range.offset_bytes, range.size_bytes, grant->whole.size_bytes)) {
    control_frames_.refuse({Errc::kOutOfRange, "an access ran past the region's end"});
  } else if (grant == nullptr || !grant->enter()) {
    if (connection_.has_feature(wire::kDenials)) return nullptr;
    control_frames_.refuse({Errc::kAccessDenied, "the region's key is wrong, or it was withdrawn"});
  } else {
    return grant;
  }
  return nullptr;
}

void RegionExports::revoke(std::uint64_t region_id) {
  Grant* grant = find(region_id);
  if (grant == nullptr || !connection_.alive()) return;
  grant->revoked = true;
  control_frames_.send({Type::kRevoke}, bytes_of(wire::Named{region_id}));
  // Unless the peer has direct access, the memory need not wait for its answer.
  if (!grant->exported) drop(*grant);
}

void RegionExports::drop(Grant& grant) {
  grant.dropped = true;
  if (grant.users == 0) erase(grant);
}

bool RegionExports::on_ask(Bytes fields) {
  const auto ask = take<wire::Ask>(fields);
  if (!ask) return false;
  auto region = connection_.domain().find({ask->region, ask->secret});
  if (region && find(ask->region) != nullptr) return false;
  std::unique_ptr<Export> exported;
  if (!region || !region->add_holder(connection_.ref(), connection_.link(), exported)) {
    const bool withdrawn = connection_.domain().has_issued({ask->region, ask->secret});
    control_frames_.send({Type::kDeny, withdrawn ? wire::kWithdrawn : std::uint8_t{0}},
                         bytes_of(wire::Named{ask->region}));
    return true;
  }
  const Grant& grant =
      grants_.try_emplace(ask->region, *this, std::move(region), std::move(exported)).first->second;
  control_frames_.send({.type = Type::kGrant,
                        .flags = grant.exported ? wire::kDirect : std::uint8_t{0},
                        .value = static_cast<std::uint32_t>(grant.region->remote.access)},
                       bytes_of(wire::Grant{ask->region, grant.whole.size_bytes}),
                       grant.exported ? Bytes(grant.exported->rkey) : Bytes());
  return true;
}

bool RegionExports::on_dropped(Bytes fields) {
  const auto named = take<wire::Named>(fields);
  if (!named) return false;
  Grant* grant = find(named->id);
  if (grant == nullptr) return true;  // revoke() did not wait.
  if (!grant->revoked) return false;
  // A peer cannot have dropped an rkey that is still waiting to be sent.
  if (grant->exported && control_frames_.holds(grant->exported->rkey)) return false;
  drop(*grant);
  return true;
}

std::byte* RegionExports::payload_destination(Bytes fields, std::size_t payload_bytes) {
  const auto target = take<wire::Target>(fields);
  if (!target || placing_ != nullptr) return nullptr;
  placing_ = enter({target->region, target->offset_bytes, payload_bytes}, Access::kWrite);
  if (placing_ != nullptr) return placing_->whole.data + target->offset_bytes;
  if (!connection_.alive()) return nullptr;
  // The stream must get past the payload, which on_write() then drops. Other links may be filling
  // the same buffer, so it never moves.
  std::vector<std::byte>& discarded = connection_.worker_state().discarded;
  if (discarded.empty()) discarded.resize(connection_.chunk_bytes(true));
  return payload_bytes <= discarded.size() ? discarded.data() : nullptr;
}

std::optional<std::span<std::byte>> RegionExports::look_ahead(Bytes fields,
                                                              std::size_t payload_bytes) {
  const auto target = take<wire::Target>(fields);
  Grant* const grant = target && placing_ != nullptr ? find(target->region) : nullptr;
  if (grant == nullptr || grant->region->withdrawn() ||
      !allows(grant->region->remote.access, Access::kWrite) ||
      !within(target->offset_bytes, payload_bytes, grant->whole.size_bytes)) {
    return std::nullopt;
  }
  if (!grant->is_ahead) {
    if (!grant->enter()) return std::nullopt;
    grant->is_ahead = true;
    ahead_.push(*grant);
  }
  return std::span(grant->whole.data + target->offset_bytes, payload_bytes);
}

void RegionExports::end_placing() {
  while (Grant* grant = ahead_.try_pop()) {
    grant->is_ahead = false;
    grant->release();
  }
  std::exchange(placing_, nullptr)->release();
}

bool RegionExports::has_dropped_write_to(std::uint64_t region_id) {
  if (!dropped_write_) return false;
  const Grant* grant = find(region_id);
  return grant == nullptr || grant->region->withdrawn();
}

bool RegionExports::uses_abandoned_memory() const {
  return std::ranges::any_of(grants_, [](const auto& entry) {
    return entry.second.users != 0 && entry.second.region->is_abandoned();
  });
}

void RegionExports::deny(std::uint32_t token) {
  if (connection_.alive()) control_frames_.send({.type = Type::kDenied, .value = token});
}

bool RegionExports::on_write(const wire::Prefix& prefix, Bytes fields, Bytes payload) {
  if (placing_ != nullptr) {
    end_placing();
    return true;
  }
  const auto target = take<wire::Target>(fields);
  const bool word = prefix.type == Type::kWriteWord;
  const auto value = word ? take<std::uint64_t>(fields) : std::nullopt;
  if (!target || word != value.has_value()) return false;
  if (word && dropped_write_) return true;  // It may not land unless the writes before it have.
  Grant* grant =
      enter({target->region, target->offset_bytes, word ? sizeof(*value) : payload.size()},
            Access::kWrite);
  if (grant == nullptr) {
    dropped_write_ = true;
    return true;
  }
  std::byte* const address = grant->whole.data + target->offset_bytes;
  if (!word) {
    connection_.count_copy(scatter(payload, grant->slices(), target->offset_bytes));
  } else if (reinterpret_cast<std::uintptr_t>(address) % sizeof(*value) == 0) {
    std::atomic_ref(*reinterpret_cast<std::uint64_t*>(address))
        .store(*value, std::memory_order_release);
  } else {
    control_frames_.refuse({Errc::kInvalidArgument, "an atomic write was not 8-byte aligned"});
  }
  grant->release();
  return true;
}

bool RegionExports::on_read(const wire::Prefix& prefix, Bytes fields) {
  const auto range = take<wire::Range>(fields);
  if (!range) return false;
  if (Grant* grant = enter(*range, Access::kRead)) {
    control_frames_.stream({.type = Type::kReadData, .value = prefix.value}, *grant,
                           range->offset_bytes, range->size_bytes,
                           (prefix.flags & wire::kPlaced) != 0,
                           (prefix.flags & wire::kLookAhead) != 0);
    grant->release();
  } else {
    deny(prefix.value);
  }
  return true;
}

bool RegionExports::on_atomic(const wire::Prefix& prefix, Bytes fields) {
  const auto asked = take<wire::WordChange>(fields);
  if (!asked || !connection_.has_feature(wire::kAtomics)) return false;
  const wire::Range word{asked->region, asked->offset_bytes, sizeof(std::uint64_t)};
  // It may not take effect unless the writes before it have.
  Grant* grant = dropped_write_ ? nullptr : enter(word, Access::kReadWrite);
  if (grant == nullptr) {
    dropped_write_ = dropped_write_ || (prefix.flags & wire::kSilent) != 0;
    deny(prefix.value);
    return true;
  }
  const Atomic change{
      prefix.type == Type::kFetchAdd ? Atomic::Kind::kFetchAdd : Atomic::Kind::kCompareSwap,
      asked->operand, asked->expected};
  const Result<std::uint64_t> old_value =
      apply_for_peer(connection_.link(), grant->whole, word.offset_bytes, change);
  grant->release();
  if (old_value) {
    control_frames_.send({.type = Type::kOldValue, .value = prefix.value},
                         bytes_of(wire::OldValue{*old_value}));
  } else {
    control_frames_.refuse(old_value.error());
  }
  return true;
}

bool RegionExports::on_sync(const wire::Prefix& prefix, Bytes fields) {
  const auto range = take<wire::Range>(fields);
  if (!range || syncs_.size() == kMaxDepth) return false;
  Grant* grant = std::exchange(dropped_write_, false) ? nullptr : enter(*range, Access::kLocal);
  if (grant == nullptr) {
    deny(prefix.value);
    return true;
  }
  if (grant->region->remote.persistent) {
    syncs_.push({prefix.value, grant->region, *range});
    if (syncs_.size() == 1) start_sync();
  } else {
    control_frames_.refuse({Errc::kUnsupported, "the region cannot persist; map it from a file"});
  }
  grant->release();
  return true;
}

void RegionExports::start_sync() {
  const auto started =
      os::run_in_background([this, sync = syncs_.front(), ref = connection_.ref()] {
        std::optional<Result<>> outcome;
        if (sync.region->enter(kCallersShard)) {
          outcome = persist(*sync.region, sync.range.offset_bytes, sync.range.size_bytes);
          sync.region->leave(kCallersShard);
        }
        ref.post([this, outcome](Connection&) { finish_sync(outcome); });
      });
  if (!started) control_frames_.refuse(started.error());
}

void RegionExports::finish_sync(const std::optional<Result<>>& outcome) {
  if (outcome && !*outcome) control_frames_.refuse(outcome->error());
  if (!outcome && !connection_.has_feature(wire::kDenials)) {
    control_frames_.refuse({Errc::kAccessDenied, "the region was withdrawn before its sync"});
  }
  if (!connection_.alive()) return;
  control_frames_.send(
      {.type = outcome ? Type::kFlushed : Type::kDenied, .value = syncs_.pop().token});
  if (!syncs_.empty()) start_sync();
  connection_.schedule();
}

bool RegionExports::on_frame(const wire::Prefix& prefix, Bytes fields, Bytes payload) {
  switch (prefix.type) {
    case Type::kWrite:
    case Type::kWriteWord: return on_write(prefix, fields, payload);
    case Type::kRead: return on_read(prefix, fields);
    case Type::kCompareSwap:
    case Type::kFetchAdd: return on_atomic(prefix, fields);
    case Type::kSync: return on_sync(prefix, fields);
    case Type::kFlush: {
      const bool denied =
          (prefix.flags & wire::kForRead) == 0 && std::exchange(dropped_write_, false);
      control_frames_.send(
          {.type = denied ? Type::kDenied : Type::kFlushed, .value = prefix.value});
      return true;
    }
    case Type::kSettle:
      control_frames_.send(
          {Type::kSettled, dropped_write_ ? wire::kDroppedWrite : std::uint8_t{0}});
      return true;
    case Type::kAsk: return on_ask(fields);
    case Type::kDropped: return on_dropped(fields);
    default: return false;
  }
}

}  // namespace farblock::fabric::detail
