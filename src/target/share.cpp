// Setting up staging memory, and a share's reserve.
#include "target/share.h"

#include "os/error.h"

namespace farblock::target {

Result<std::unique_ptr<Pool>> Pool::create(Result<Staging> staging,
                                           std::span<const fabric::Domain> domains) {
  if (!staging) return fail(staging.error(), "cannot set up staging memory");
  auto pool = std::make_unique<Pool>(Pool{std::move(*staging)});
  for (const fabric::Domain& domain : domains) {
    auto region = domain.register_memory(pool->staging.memory());
    if (!region) return fail(region.error(), "cannot set up staging memory");
    pool->pinned |= pins_pages(domain);
    pool->regions.push_back(std::move(*region));
  }
  return pool;
}

std::optional<Share::Room> Share::take_reserved(std::size_t size_bytes, std::size_t domain) {
  if (!common_.staging.is_within_share(size_bytes, held_ + held_in_reserve_)) return std::nullopt;
  const auto block = reserve_->staging.take(size_bytes, held_in_reserve_);
  if (!block) return std::nullopt;
  unused_for_ = 0;
  return Room{ticket_of(*block, kReserved), &reserve_->regions[domain], Staging::offset_of(*block)};
}

void Share::lend(std::unique_ptr<Pool> reserve) {
  reserve_ = std::move(reserve);
  unused_for_ = 0;
}

bool Share::end_loan_after(unsigned calls) {
  if (held_in_reserve_ != 0 || ++unused_for_ < calls) return false;
  reserve_.reset();
  return true;
}

}  // namespace farblock::target
