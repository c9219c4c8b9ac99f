// The sender's side of a rendezvous.
#include "fabric/core/rendezvous_sends.h"

#include "fabric/core/connection.h"

namespace farblock::fabric::detail {

void Offers::Offered::release() {
  ++releases;
  if (--users != 0) return;
  owner.finished_.push(this);
  owner.connection_.schedule();
}

Offers::Offered& Offers::add(std::span<const Slice> slices, std::uint64_t size_bytes,
                             const Post& post, std::uint64_t sequence) {
  Offered& offered = pool_.acquire(*this);
  offered.arguments.slices = slices;
  offered.arguments.keep(connection_.argument_store());
  offered.post = post;
  offered.sequence = sequence;
  offered.size_bytes = size_bytes;
  offered.stall = {};
  offered.users = 1;
  offered.sent = offered.pulled = offered.taken = false;
  return offered;
}

wire::Offer Offers::describe(const Offered& offered) const {
  const Slice& first = offered.slices().front();
  const RegionState* region = first.region != nullptr ? handle_of(first)->state : nullptr;
  if (!connection_.link_limits().one_sided || first.size_bytes != offered.size_bytes ||
      region == nullptr || !connection_.domain().has_registered(first) ||
      !allows(region->remote.access, Access::kRead)) {
    return {offered.size_bytes, 0, 0, 0};
  }
  return {offered.size_bytes, region->remote.key.id, region->remote.key.secret,
          static_cast<std::uint64_t>(first.data - region->bytes.data())};
}

Offers::Offered* Offers::oldest() const {
  Offered* found = nullptr;
  for (std::size_t i = 0; i < pool_.capacity() && count() != 0; ++i) {
    Offered* offered = pool_.find(i);
    if (offered != nullptr && (found == nullptr || offered->sequence < found->sequence))
      found = offered;
  }
  return found;
}

void Offers::take_slot(Offered& offered, std::uint64_t sequence) {
  if (!offered.in_use || offered.sequence != sequence) return;
  offered.has_slot = true;
  ++slots_;
}

bool Offers::on_frame(const wire::Prefix& prefix, Bytes fields) {
  Offered* offered = pool_.find(prefix.value);
  if (offered == nullptr || !offered->sent || offered->taken) return false;
  if (prefix.type == wire::Type::kTaken) {
    offered->taken = true;
    offered->release();
    return true;
  }
  const auto pull = take<wire::Pull>(fields);
  if (!pull || offered->pulled || pull->size_bytes > offered->size_bytes) return false;
  offered->pulled = true;
  connection_.outbox.stream({.type = wire::Type::kPulled, .value = pull->receive}, *offered, 0,
                            pull->size_bytes, (prefix.flags & wire::kPlaced) != 0);
  return true;
}

void Offers::complete(Offered& offered, Errc status) {
  const Completion completion{Operation::kSend, status, offered.post.context, offered.size_bytes,
                              0};
  const bool report = !offered.post.silent || status != Errc::kOk;
  offered.arguments.drop(connection_.argument_store());
  if (std::exchange(offered.has_slot, false)) --slots_;
  pool_.release(offered);
  if (report) connection_.complete(completion);
}

void Offers::deliver() {
  while (!finished_.empty()) complete(*finished_.pop(), Errc::kOk);
}

void Offers::fail_all(Errc status) {
  finished_ = {};
  for (std::size_t i = 0; i < pool_.capacity(); ++i) {
    if (Offered* offered = pool_.find(i)) complete(*offered, status);
  }
}

bool Offers::uses_abandoned_memory() const {
  for (std::size_t i = 0; i < pool_.capacity(); ++i) {
    const Offered* offered = pool_.find(i);
    if (offered != nullptr && offered->users != 0 && offered->arguments.is_abandoned()) return true;
  }
  return false;
}

Duration Offers::stall(TimePoint now) const {
  Offered* offered = oldest();
  return offered != nullptr ? offered->stall.since(offered->releases, now) : Duration();
}

}  // namespace farblock::fabric::detail
