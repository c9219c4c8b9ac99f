// The messages about rings. Each changes a ring's state, and apply() makes the device follow it.
#include <algorithm>
#include <bit>

#include "virtio/vhost_user/back_end.h"
#include "virtio/vhost_user/message_parts.h"
#include "virtio/vhost_user/peer_memory.h"

namespace farblock::virtio {

using vhost::Message;
using vhost::Request;

namespace {

bool is_aligned(const Ring& ring) {
  return reinterpret_cast<std::uintptr_t>(ring.available) % 2 == 0 &&
         reinterpret_cast<std::uintptr_t>(ring.used) % 2 == 0;
}

}  // namespace

Result<BackEnd::RingState*> BackEnd::ring_at(std::uint64_t index) {
  if (index < rings_.size()) return &rings_[index];
  return fail(Errc::kInvalidArgument, "there is no ring {}; there are {}", index, rings_.size());
}

Result<> BackEnd::set_ring_state(const Message& message) {
  const auto given = payload_of<vhost::RingState>(message);
  FARBLOCK_TRY(given);
  const auto ring = ring_at(given->index);
  FARBLOCK_TRY(ring);
  if (message.header.request == Request::kSetVringEnable) {
    (*ring)->enabled = given->value != 0;
  } else if (message.header.request == Request::kSetVringBase) {
    halt(given->index);
    (*ring)->next_available = given->value;
    (*ring)->given.base = true;
  } else if (std::has_single_bit(given->value) && given->value <= kMaxRingSize) {
    (*ring)->size = given->value;
    (*ring)->given.size = true;
  } else {
    return fail(Errc::kInvalidArgument, "a ring's size is a power of two up to {}, and not {}",
                kMaxRingSize, given->value);
  }
  auto applied = apply(given->index);
  suspend_if_stopped();
  return applied;
}

Result<> BackEnd::set_ring_addresses(const Message& message) {
  const auto given = payload_of<vhost::RingAddresses>(message);
  FARBLOCK_TRY(given);
  const auto ring = ring_at(given->index);
  FARBLOCK_TRY(ring);
  (*ring)->addresses = *given;
  (*ring)->given.addresses = true;
  return apply(given->index);
}

Result<> BackEnd::set_ring_fd(Message& message) {
  const auto given = payload_of<std::uint64_t>(message);
  FARBLOCK_TRY(given);
  const auto index = static_cast<std::uint32_t>(*given % vhost::kMaxRings);
  std::shared_ptr<const os::Fd> fd;
  if ((*given & vhost::kNoFd) == 0) {
    FARBLOCK_TRY(expect_fds(message, 1));
    FARBLOCK_TRY(check_eventfd(message.fds.front().get()));
    fd = std::make_shared<const os::Fd>(std::move(message.fds.front()));
  }
  RingState& ring = rings_[index];
  if (message.header.request == Request::kSetVringCall) {
    ring.call = fd;
  } else if (message.header.request == Request::kSetVringErr) {
    ring.error = fd;
  } else if (!fd) {
    return fail(Errc::kUnsupported, "a ring with no kick would keep a core busy; send an eventfd");
  } else {
    ring.kick = fd;
    if (is_unshared(ring) && !missed_reconnect()) {
      log(log_, LogLevel::kError,
          "ring {} cannot start: it is not in memory that the client has shared. Give QEMU "
          "-object memory-backend-memfd,id=ram,size=SIZE,share=on -machine memory-backend=ram",
          index);
    }
  }
  return apply(index);
}

Result<> BackEnd::stop_ring(const Message& message) {
  const auto given = payload_of<vhost::RingState>(message);
  FARBLOCK_TRY(given);
  const auto ring = ring_at(given->index);
  FARBLOCK_TRY(ring);
  halt(given->index);
  (*ring)->kick.reset();
  (*ring)->given = {};
  suspend_if_stopped();
  FARBLOCK_TRY(check_memory());  // With damaged memory, the ring's requests are left unfinished.
  return reply(message, bytes_of(vhost::RingState{given->index, (*ring)->next_available}));
}

std::optional<Ring> BackEnd::locate(const RingState& state) const {
  if (state.size == 0 || !state.addresses) return std::nullopt;
  const Ring ring{
      .table = memory_.find_user(state.addresses->table, Ring::table_bytes(state.size)),
      .available = memory_.find_user(state.addresses->available, Ring::available_bytes(state.size)),
      .used = memory_.find_user(state.addresses->used, Ring::used_bytes(state.size)),
      .size = state.size};
  if (ring.table == nullptr || ring.available == nullptr || ring.used == nullptr) return {};
  return ring;
}

// With share=off, QEMU sends a memory-backend-file's descriptor all the same.
bool BackEnd::is_unshared(const RingState& state) const {
  if (!state.ready() || state.size == 0 || !state.addresses) return false;
  if (!locate(state)) return true;
  if (device_started_) return false;
  const auto inode = privately_mapped_file(socket_, state.addresses->table);
  return std::any_of(files_.begin(), files_.end(),
                     [&](const SharedFile& file) { return file.inode == inode; });
}

RingLinks BackEnd::links_of(const RingState& state) const {
  RingLinks links{.memory = memory_,
                  .kick = state.kick,
                  .call = state.call,
                  .error = state.error,
                  .event_index = (features_ & kFeatureEventIndex) != 0,
                  .memory_in_flux = memory_in_flux_until_.has_value()};
  if ((features_ & vhost::kFeatureLogAll) != 0) links.log = dirty_log_;
  if ((state.addresses->flags & vhost::RingAddresses::kLogUsed) != 0) {
    links.used_log_address = state.addresses->used_log_address;
  }
  return links;
}

void BackEnd::announce_rings() {
  for (std::uint32_t index = 0; index < rings_.size(); ++index) {
    const RingState& state = rings_[index];
    const auto ring = state.kick && state.ready() && !state.running ? locate(state) : std::nullopt;
    if (!ring || !is_aligned(*ring)) continue;
    device_.expect_ring(index, *ring, memory_.guest_address_of(ring->table));
  }
}

// A ring whose memory is missing waits for it: a front end replaces a region in two steps.
Result<> BackEnd::apply(std::uint32_t index) {
  RingState& state = rings_[index];
  const auto wanted = state.kick && state.enabled && state.ready() ? locate(state) : std::nullopt;
  if (state.running != wanted) halt(index);
  if (!wanted) return {};
  if (state.running) return device_.relink_ring(index, links_of(state));

  if ((features_ & required_.feature) != required_.feature &&
      (protocol_features_ & vhost::kProtocolInFlight) == 0) {
    return fail(Errc::kProtocol, "{}", required_.why);
  }
  if (!is_aligned(*wanted)) return fail(Errc::kProtocol, "ring {} is at an odd address", index);
  const auto journal = in_flight_ ? in_flight_->journal(index, state.size) : RingJournal();
  FARBLOCK_TRY(journal);
  announce_rings();
  if (!std::exchange(device_started_, true)) started_since_log_ = true;
  FARBLOCK_TRY(
      device_.start_ring({index, *wanted, state.next_available, *journal, links_of(state)}));
  state.running = wanted;
  return {};
}

Result<> BackEnd::apply_all() {
  for (std::uint32_t index = 0; index < rings_.size(); ++index) FARBLOCK_TRY(apply(index));
  return {};
}

Result<> BackEnd::start_kicked_rings() {
  for (std::uint32_t index = 0; index < rings_.size(); ++index) {
    RingState& state = rings_[index];
    if (!state.kick || state.ready() || !os::wait_readable(state.kick->get(), {})) continue;
    if (os::wait_readable(socket_, {})) break;  // What was sent before the kick comes first.
    state.given = {true, true, true};
    FARBLOCK_TRY(apply(index));
  }
  return {};
}

void BackEnd::halt(std::uint32_t index) {
  RingState& state = rings_[index];
  if (std::exchange(state.running, std::nullopt)) state.next_available = device_.halt_ring(index);
}

void BackEnd::halt_all() {
  for (std::uint32_t index = 0; index < rings_.size(); ++index) halt(index);
}

bool BackEnd::suspended() const {
  return std::none_of(rings_.begin(), rings_.end(),
                      [](const RingState& ring) { return ring.kick && ring.enabled; });
}

// cloud-hypervisor only disables its rings before a migration, and hangs up after it.
void BackEnd::suspend_if_stopped() {
  if (suspended() && std::exchange(device_started_, false)) device_.suspend();
}

}  // namespace farblock::virtio
