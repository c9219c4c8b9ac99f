#include "fabric/providers/verbs/link_resources.h"

#include "os/error.h"

namespace farblock::fabric::verbs {

Result<> LinkResources::create(const CmId& id, bool needs_authentication) {
  FARBLOCK_TRY(assign(group, worker.group_for(id.get()->verbs)));
  isolated = needs_authentication && group->pd().isolated != nullptr;
  const ProtectionDomain& pd = isolated ? *group->pd().isolated : group->pd();
  const auto capacity =
      std::min<std::uint32_t>(kMaxWindow + kUpdateReceives, pd.device->limits().max_qp_wr);
  const std::uint32_t sends = send_depth_for(*pd.device);
  FARBLOCK_TRY(assign(reservation, group->join(link, sends + capacity)));
  // The shared receive queue is in another protection domain than an isolated link.
  if (group->shared() != nullptr && !isolated && group->shared()->has_room()) {
    FARBLOCK_TRY(group->shared()->join());
    shared = group->shared();
  } else {
    credits = Credits(capacity - kUpdateReceives);
    own_receives.emplace(pd, WorkTag{WorkTag::Kind::kReceive, reservation->link_index}, capacity,
                         kMessageBytes);
    FARBLOCK_TRY(own_receives->grow(capacity));
  }
  receives = own_receives ? &*own_receives : &shared->pool;
  auto made = QueuePair::create(pd, id,
                                {reservation->completions->get(),
                                 shared != nullptr ? shared->get() : nullptr, sends, capacity});
  FARBLOCK_TRY(made);
  sender = std::make_unique<Sender>(pd, made->limits(), reservation->link_index, credits,
                                    worker.counters);
  FARBLOCK_TRY(sender->allocate_buffers());
  pair = std::move(*made);
  group->add_pair(pair->get()->qp_num, link);
  if (const int error = receives->post(pair->get())) {
    return fail(errno_error(error), "cannot post receives to {}", pd.device->name());
  }
  return {};
}

void LinkResources::destroy_pair() {
  if (pair) group->remove_pair(pair->get()->qp_num);
  pair.reset();
}

void LinkResources::leave_group() {
  if (!reservation) return;
  if (shared != nullptr) std::exchange(shared, nullptr)->credit_pool.leave(credits);
  group->leave(*reservation);
  reservation.reset();
}

void LinkResources::reset() {
  sender.reset();
  receives = nullptr;
  own_receives.reset();
  credits = Credits(kMinWindow);
}

}  // namespace farblock::fabric::verbs
