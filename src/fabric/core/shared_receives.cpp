#include "fabric/core/shared_receives.h"

#include "fabric/core/receive_matcher.h"

namespace farblock::fabric::detail {

Errc SharedReceives::post(std::uint64_t tag, std::uint64_t mask, std::span<const Slice> buffer,
                          std::uint64_t context) {
  const std::optional<std::uint64_t> room_bytes = total_size(buffer);
  if (!room_bytes) return Errc::kInvalidArgument;
  ReceiveMatcher* oldest = nullptr;
  ReceiveMatcher::Waiting found{};
  with_unexpected_.for_each([&](ReceiveMatcher& matcher) {
    const auto waiting = matcher.oldest_tagged(tag, mask);
    if (!waiting || (oldest != nullptr && found.number < waiting->number)) return;
    oldest = &matcher;
    found = *waiting;
  });
  if (oldest != nullptr) {
    oldest->receive_for_worker(found, buffer, *room_bytes, context);
    return Errc::kOk;
  }
  if (posted_.size() == kMaxDepth) return Errc::kQueueFull;
  Receive& receive = pool_.acquire();
  receive.arguments.keep(buffer, store_);
  receive.tag = tag;
  receive.mask = mask;
  receive.context = context;
  receive.room_bytes = *room_bytes;
  posted_.push(&receive);
  return Errc::kOk;
}

SharedReceives::Receive* SharedReceives::take(std::uint64_t tag) {
  for (std::size_t i = 0; i < posted_.size(); ++i) {
    if (((posted_[i]->tag ^ tag) & posted_[i]->mask) == 0) return posted_.take(i);
  }
  return nullptr;
}

void SharedReceives::release(Receive& receive) {
  receive.arguments.drop(store_);
  pool_.release(receive);
}

}  // namespace farblock::fabric::detail
