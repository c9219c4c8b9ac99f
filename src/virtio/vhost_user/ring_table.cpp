#include "virtio/vhost_user/ring_table.h"

#include <algorithm>
#include <bit>

namespace farblock::virtio {
namespace {

using vhost::Request;

// A front end replaces, splits or merges regions by removing and then adding, while its guest runs.
constexpr Duration kRegionReturnsWithin = std::chrono::seconds(2);

bool is_aligned(const Ring& ring) {
  return reinterpret_cast<std::uintptr_t>(ring.available) % 2 == 0 &&
         reinterpret_cast<std::uintptr_t>(ring.used) % 2 == 0;
}

}  // namespace

Result<> RingTable::set_state(Request request, const vhost::RingState& given) {
  Entry& entry = entries_[given.index];
  if (request == Request::kSetVringEnable) {
    entry.enabled = given.value != 0;
  } else if (request == Request::kSetVringBase) {
    halt(given.index);
    entry.next_available = given.value;
    entry.given.base = true;
  } else if (std::has_single_bit(given.value) && given.value <= kMaxRingSize) {
    entry.size = given.value;
    entry.given.size = true;
  } else {
    return fail(Errc::kInvalidArgument, "a ring's size is a power of two up to {}, and not {}",
                kMaxRingSize, given.value);
  }
  return {};
}

void RingTable::set_addresses(const vhost::RingAddresses& addresses) {
  entries_[addresses.index].addresses = addresses;
  entries_[addresses.index].given.addresses = true;
}

Result<> RingTable::set_fd(Request request, std::uint32_t index, std::shared_ptr<const os::Fd> fd) {
  if (request == Request::kSetVringCall) {
    entries_[index].call = std::move(fd);
  } else if (request == Request::kSetVringErr) {
    entries_[index].error = std::move(fd);
  } else if (fd) {
    entries_[index].kick = std::move(fd);
  } else {
    return fail(Errc::kUnsupported, "a ring with no kick would keep a core busy; send an eventfd");
  }
  return {};
}

void RingTable::enable_all() {
  for (Entry& entry : entries_) entry.enabled = true;
}

void RingTable::await_memory() { await_memory_until_ = os::now() + kRegionReturnsWithin; }

std::uint16_t RingTable::stop(std::uint32_t index) {
  halt(index);
  entries_[index].kick.reset();
  entries_[index].given = {};
  suspend_if_stopped();
  return entries_[index].next_available;
}

// The call and error descriptors stay, as does memory: QEMU does not send all of them again.
void RingTable::reset() {
  halt_all();
  for (Entry& entry : entries_) entry = {.call = entry.call, .error = entry.error};
  suspend_if_stopped();
}

std::optional<Ring> RingTable::locate(const Entry& entry) const {
  if (entry.size == 0 || !entry.addresses) return std::nullopt;
  const auto find = [this](std::uint64_t address, std::size_t size_bytes) {
    const GuestRegion* region = memory_.guest().find_user(address, size_bytes);
    return region != nullptr ? region->bytes.data() + (address - region->user_address) : nullptr;
  };
  const Ring ring{.table = find(entry.addresses->table, Ring::table_bytes(entry.size)),
                  .available = find(entry.addresses->available, Ring::available_bytes(entry.size)),
                  .used = find(entry.addresses->used, Ring::used_bytes(entry.size)),
                  .size = entry.size};
  if (ring.table == nullptr || ring.available == nullptr || ring.used == nullptr) return {};
  return ring;
}

// With share=off, QEMU sends a memory-backend-file's descriptor all the same.
bool RingTable::is_unshared(std::uint32_t index) const {
  const Entry& entry = entries_[index];
  if (!entry.ready() || entry.size == 0 || !entry.addresses) return false;
  if (!locate(entry)) return true;
  return !device_started_ && memory_.is_mapped_privately(socket_, entry.addresses->table);
}

RingResources RingTable::resources_of(const Entry& entry) const {
  RingResources resources{.memory = memory_.guest(),
                          .kick = entry.kick,
                          .call = entry.call,
                          .error = entry.error,
                          .event_index = (features_.device & kFeatureEventIndex) != 0,
                          .await_memory = await_memory_until_.has_value()};
  if ((features_.device & vhost::kFeatureLogAll) != 0) resources.log = memory_.dirty_log();
  if ((entry.addresses->flags & vhost::RingAddresses::kLogUsed) != 0) {
    resources.used_log_address = entry.addresses->used_log_address;
  }
  return resources;
}

void RingTable::announce_rings() {
  for (std::uint32_t index = 0; index < entries_.size(); ++index) {
    const Entry& entry = entries_[index];
    const auto ring = entry.kick && entry.ready() && !entry.running ? locate(entry) : std::nullopt;
    if (!ring || !is_aligned(*ring)) continue;
    const GuestRegion& region =
        *memory_.guest().find_user(entry.addresses->table, Ring::table_bytes(entry.size));
    device_.expect_ring(index, *ring, region.guest_address + (ring->table - region.bytes.data()));
  }
}

// A ring whose memory is missing waits for it: a front end replaces a region in two steps.
Result<> RingTable::apply(std::uint32_t index) {
  Entry& entry = entries_[index];
  const auto wanted = entry.kick && entry.enabled && entry.ready() ? locate(entry) : std::nullopt;
  if (entry.running != wanted) halt(index);
  if (!wanted) return {};
  if (entry.running) return device_.update_ring(index, resources_of(entry));

  if ((features_.device & required_.feature) != required_.feature &&
      (features_.protocol & vhost::kProtocolInFlight) == 0) {
    return fail(Errc::kProtocol, "{}", required_.why);
  }
  if (!is_aligned(*wanted)) return fail(Errc::kProtocol, "ring {} is at an odd address", index);
  const InFlightRegion* const in_flight = memory_.in_flight();
  const auto journal = in_flight != nullptr ? in_flight->journal(index, entry.size) : RingJournal();
  FARBLOCK_TRY(journal);
  announce_rings();
  if (!std::exchange(device_started_, true)) started_since_log_ = true;
  FARBLOCK_TRY(
      device_.start_ring({index, *wanted, entry.next_available, *journal, resources_of(entry)}));
  entry.running = wanted;
  return {};
}

Result<> RingTable::apply_all() {
  for (std::uint32_t index = 0; index < entries_.size(); ++index) FARBLOCK_TRY(apply(index));
  return {};
}

// In a migration, QEMU up to 7.1 starts the rings first. What they wrote meanwhile is unknown.
// A log that only replaces the one in use, as cloud-hypervisor's do at each pass, misses nothing.
Result<> RingTable::apply_dirty_log() {
  FARBLOCK_TRY(apply_all());
  const bool has_log = memory_.dirty_log() != nullptr;
  if (std::exchange(started_since_log_, !has_log) && device_started_ && has_log &&
      (features_.device & vhost::kFeatureLogAll) != 0) {
    memory_.mark_all_dirty();
  }
  return {};
}

Result<> RingTable::advance() {
  if (await_memory_until_ && os::now() >= *await_memory_until_ && !os::wait_readable(socket_, {})) {
    await_memory_until_.reset();
    FARBLOCK_TRY(apply_all());
  }
  for (std::uint32_t index = 0; index < entries_.size(); ++index) {
    Entry& entry = entries_[index];
    if (!entry.kick || entry.ready() || !os::wait_readable(entry.kick->get(), {})) continue;
    if (os::wait_readable(socket_, {})) break;  // What was sent before the kick comes first.
    entry.given = {true, true, true};
    FARBLOCK_TRY(apply(index));
  }
  return {};
}

void RingTable::halt(std::uint32_t index) {
  Entry& entry = entries_[index];
  if (std::exchange(entry.running, std::nullopt)) entry.next_available = device_.halt_ring(index);
}

void RingTable::halt_all() {
  for (std::uint32_t index = 0; index < entries_.size(); ++index) halt(index);
}

bool RingTable::suspended() const {
  return std::ranges::none_of(entries_,
                              [](const Entry& each) { return each.kick && each.enabled; });
}

// cloud-hypervisor only disables its rings before a migration, and hangs up after it.
void RingTable::suspend_if_stopped() {
  if (suspended() && std::exchange(device_started_, false)) device_.suspend();
}

}  // namespace farblock::virtio
