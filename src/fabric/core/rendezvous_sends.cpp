#include "fabric/core/rendezvous_sends.h"

namespace farblock::fabric::detail {

void RendezvousSends::Send::release() {
  ++releases;
  if (--users != 0) return;
  owner.finished_.push(this);
  owner.connection_.schedule();
}

RendezvousSends::Send& RendezvousSends::add(std::span<const Slice> slices, std::uint64_t size_bytes,
                                            const Post& post, std::uint64_t sequence) {
  Send& send = pool_.acquire(*this);
  send.arguments.keep(slices, connection_.argument_store());
  send.post = post;
  send.sequence = sequence;
  send.size_bytes = size_bytes;
  send.progress = {};
  send.users = 1;
  send.sent = send.pulled = send.taken = false;
  return send;
}

wire::Offer RendezvousSends::describe(const Send& send) const {
  const Slice& first = send.slices().front();
  if (!connection_.link_limits().one_sided || first.size_bytes != send.size_bytes ||
      !connection_.domain().has_registered(first)) {
    return {send.size_bytes, 0, 0, 0};
  }
  const RegionState* region = handle_of(first)->state;
  if (!allows(region->remote.access, Access::kRead)) return {send.size_bytes, 0, 0, 0};
  return {send.size_bytes, region->remote.key.id, region->remote.key.secret,
          static_cast<std::uint64_t>(first.data - region->bytes.data())};
}

RendezvousSends::Send* RendezvousSends::oldest() const {
  Send* found = nullptr;
  pool_.for_each([&](Send& send) {
    if (found == nullptr || send.sequence < found->sequence) found = &send;
  });
  return found;
}

void RendezvousSends::take_slot(Send& send, std::uint64_t sequence) {
  if (!send.in_use || send.sequence != sequence) return;
  send.has_slot = true;
  ++slots_;
}

bool RendezvousSends::on_frame(const wire::Prefix& prefix, Bytes fields) {
  Send* send = pool_.find(prefix.value);
  if (send == nullptr || !send->sent || send->taken) return false;
  if (prefix.type == wire::Type::kTaken) {
    send->taken = true;
    send->release();
    return true;
  }
  const auto pull = take<wire::Pull>(fields);
  if (!pull || send->pulled || pull->size_bytes > send->size_bytes) return false;
  send->pulled = true;
  control_frames_.stream({.type = wire::Type::kPulled, .value = pull->receive}, *send, 0,
                         pull->size_bytes, (prefix.flags & wire::kPlaced) != 0);
  return true;
}

void RendezvousSends::complete(Send& send, Errc status) {
  const Completion completion{Operation::kSend, status, send.post.context, send.size_bytes, 0};
  const bool report = !send.post.silent || status != Errc::kOk;
  send.arguments.drop(connection_.argument_store());
  if (std::exchange(send.has_slot, false)) --slots_;
  pool_.release(send);
  if (report) connection_.complete(completion);
}

void RendezvousSends::fail_all(Errc status) {
  finished_ = {};
  pool_.for_each([&](Send& send) { complete(send, status); });
}

bool RendezvousSends::uses_abandoned_memory() const {
  bool uses = false;
  pool_.for_each([&](Send& send) { uses |= send.users != 0 && send.arguments.is_abandoned(); });
  return uses;
}

Duration RendezvousSends::stalled_for(TimePoint now) const {
  Send* send = oldest();
  return send != nullptr ? send->progress.since(send->releases, now) : Duration();
}

}  // namespace farblock::fabric::detail
