// PoolMessage: an active message that any thread can read, accept and drop.
#include "fabric/core/connection.h"
#include "fabric/library/pool_connection.h"
#include "os/process/misuse.h"

namespace farblock::fabric {
namespace {

detail::PoolArrival& arrival_in(const std::unique_ptr<detail::PoolArrival>& arrival) {
  return os::not_moved_from(arrival, "a PoolMessage");
}

}  // namespace

PoolMessage::PoolMessage(SharedEndpoint from, std::unique_ptr<detail::PoolArrival> arrival)
    : endpoint_(std::move(from)), arrival_(std::move(arrival)) {}

PoolMessage::PoolMessage(PoolMessage&&) noexcept = default;

PoolMessage& PoolMessage::operator=(PoolMessage&& other) noexcept {
  PoolMessage old(std::move(other));
  std::swap(endpoint_, old.endpoint_);
  std::swap(arrival_, old.arrival_);
  return *this;
}

PoolMessage::~PoolMessage() {
  if (!arrival_ || endpoint_.connection().inherited()) return;
  endpoint_.connection().inbox().release(std::move(arrival_));
}

std::span<const std::byte> PoolMessage::header() const { return arrival_in(arrival_).header; }
std::size_t PoolMessage::payload_bytes() const { return arrival_in(arrival_).size_bytes; }
std::span<const std::byte> PoolMessage::payload() const { return arrival_in(arrival_).payload; }

Pending PoolMessage::accept(Slices buffer) {
  detail::PoolArrival& arrival = arrival_in(arrival_);
  detail::PoolConnection& connection = endpoint_.connection();
  const std::optional<std::uint64_t> room_bytes = detail::total_size(buffer);
  if (arrival.accepted || !room_bytes || *room_bytes < arrival.size_bytes) {
    return {connection, {Operation::kReceive, Errc::kInvalidArgument}};
  }
  arrival.accepted = true;
  if (!arrival.offer) {
    detail::scatter(arrival.payload, buffer, 0);
    return {connection, {Operation::kReceive, Errc::kOk, 0, arrival.size_bytes}};
  }
  // The offer moves into the call, so that the message need not outlive it.
  const wire::Offer offer = *std::exchange(arrival.offer, std::nullopt);
  const auto start = [](Endpoint& from, Slices slices, const auto& with, Post how) {
    const wire::Offer moved{with.region.size_bytes, with.region.key.id, with.region.key.secret,
                            with.offset_bytes};
    return detail::PoolInbox::fetch(static_cast<detail::Connection&>(from), moved, with.value,
                                    slices, how.context);
  };
  const Pending::Arguments arguments{.post = start,
                                     .operation = Operation::kReceive,
                                     .region = {{offer.region, offer.secret}, offer.size_bytes},
                                     .offset_bytes = offer.offset_bytes,
                                     .value = arrival.offer_id,
                                     .accepts = true};
  return {connection, buffer, {}, arguments};
}

}  // namespace farblock::fabric
