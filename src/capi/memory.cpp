#include "capi/memory.h"

namespace farblock::capi {
namespace {

static_assert(FARBLOCK_ACCESS_READ == static_cast<int>(fabric::Access::kRead));
static_assert(FARBLOCK_ACCESS_WRITE == static_cast<int>(fabric::Access::kWrite));
static_assert(FARBLOCK_DESCRIPTOR_BYTES == sizeof(fabric::RemoteRegion::Descriptor));
static_assert(FARBLOCK_MAX_SLICES == fabric::kMaxSlices);
static_assert(FARBLOCK_MAX_BATCH_RANGES == fabric::kMaxBatchRanges);

// For to_remote().
static_assert(sizeof(farblock_remote_region) == sizeof(fabric::RemoteRegion));
static_assert(offsetof(farblock_remote_region, size_bytes) ==
              offsetof(fabric::RemoteRegion, size_bytes));
static_assert(offsetof(farblock_remote_region, access) == offsetof(fabric::RemoteRegion, access));
static_assert(offsetof(farblock_remote_region, persistent) ==
              offsetof(fabric::RemoteRegion, persistent));

fabric::Access to_access(std::uint32_t access) {
  check_flags(access, FARBLOCK_ACCESS_READ_WRITE, "access");
  return static_cast<fabric::Access>(access);
}

}  // namespace

fabric::DomainOptions to_domain_options(const farblock_domain_options* given, const char* name) {
  const farblock_domain_options from = read_options(given, name);
  check_flags(from.flags,
              FARBLOCK_DOMAIN_TRAFFIC_CLASS | FARBLOCK_DOMAIN_SERVICE_LEVEL |
                  FARBLOCK_DOMAIN_SHARED_RECEIVE_QUEUE | FARBLOCK_DOMAIN_RELAXED_ORDERING,
              name);
  check_unused(from.reserved, name);
  fabric::DomainOptions to{
      .device = or_empty(from.device),
      .shared_receive_queue = has(from.flags, FARBLOCK_DOMAIN_SHARED_RECEIVE_QUEUE),
      .log = to_log(from.log, from.user_data),
      .relaxed_ordering = has(from.flags, FARBLOCK_DOMAIN_RELAXED_ORDERING)};
  if (from.traffic_class != 0 || has(from.flags, FARBLOCK_DOMAIN_TRAFFIC_CLASS)) {
    to.traffic_class = from.traffic_class;
  }
  if (from.service_level != 0 || has(from.flags, FARBLOCK_DOMAIN_SERVICE_LEVEL)) {
    to.service_level = from.service_level;
  }
  if (from.ack_timeout_ms != 0) set_unless_zero(to.ack_timeout.emplace(), from.ack_timeout_ms);
  return to;
}

void SliceList::convert(const farblock_slice* slices) {
  if (count_ > fabric::kMaxSlices) refuse("count", "is above FARBLOCK_MAX_SLICES");
  fabric::Slice* next = room_.slices;
  for (const farblock_slice& slice : list_of(slices, count_, "slices")) {
    new (next++) fabric::Slice(to_slice(slice));
  }
}

std::span<const fabric::BatchRange> to_batch(const farblock_batch_range* ranges, std::size_t count,
                                             std::vector<fabric::BatchRange>& room) {
  if (count > fabric::kMaxBatchRanges) refuse("count", "is above FARBLOCK_MAX_BATCH_RANGES");
  if (room.size() < count) room.resize(count);
  fabric::BatchRange* next = room.data();
  for (const farblock_batch_range& range : list_of(ranges, count, "ranges")) {
    *next++ = {to_slice(range.local), to_remote(range.remote), range.offset_bytes};
  }
  return {room.data(), count};
}

extern "C" {

farblock_status farblock_domain_open(const char* address, const farblock_domain_options* options,
                                     farblock_domain** domain) {
  return guard(__func__, [&] {
    farblock_domain*& made = cleared(domain, "domain");
    return make_handle(
        fabric::Domain::open(text_of(address, "address"), to_domain_options(options, "options")),
        made);
  });
}

const char* farblock_domain_scheme(const farblock_domain* domain) {
  return guard_value<const char*>(__func__, nullptr,
                                  [&] { return need(domain, "domain").scheme.c_str(); });
}

bool farblock_domain_exposes_memory(const farblock_domain* domain) {
  return guard_value(__func__, false,
                     [&] { return need(domain, "domain").domain.exposes_memory(); });
}

void farblock_domain_close(farblock_domain* domain) { delete domain; }

farblock_status farblock_region_allocate(farblock_domain* domain, size_t size_bytes,
                                         uint32_t access, farblock_region** region) {
  return guard(__func__, [&] {
    farblock_region*& made = cleared(region, "region");
    return make_handle(need(domain, "domain").domain.allocate(size_bytes, to_access(access)), made);
  });
}

farblock_status farblock_region_register(farblock_domain* domain, void* data, size_t size_bytes,
                                         uint32_t flags, int fd, uint64_t fd_offset_bytes,
                                         farblock_region** region) {
  return guard(__func__, [&] {
    farblock_region*& made = cleared(region, "region");
    constexpr std::uint32_t kAccess = FARBLOCK_ACCESS_READ_WRITE;
    check_flags(flags, kAccess | FARBLOCK_REGION_PERSISTENT | FARBLOCK_REGION_NO_PIN);
    const fabric::RegionOptions options{.access = to_access(flags & kAccess),
                                        .fd = fd,
                                        .fd_offset_bytes = fd_offset_bytes,
                                        .persistent = has(flags, FARBLOCK_REGION_PERSISTENT),
                                        .may_pin = !has(flags, FARBLOCK_REGION_NO_PIN)};
    const auto memory = bytes_of(data, size_bytes, "data");
    return make_handle(need(domain, "domain").domain.register_memory(memory, options), made);
  });
}

farblock_status farblock_region_map_file(farblock_domain* domain, const char* path,
                                         size_t size_bytes, uint32_t access,
                                         farblock_region** region) {
  return guard(__func__, [&] {
    farblock_region*& made = cleared(region, "region");
    const fabric::Domain& in = need(domain, "domain").domain;
    return make_handle(in.map_file(text_of(path, "path"), size_bytes, to_access(access)), made);
  });
}

void* farblock_region_data(const farblock_region* region) {
  return guard_value<void*>(__func__, nullptr,
                            [&] { return need(region, "region").region.data(); });
}

size_t farblock_region_size(const farblock_region* region) {
  return guard_value<size_t>(__func__, 0,
                             [&] { return need(region, "region").region.size_bytes(); });
}

farblock_status farblock_region_get_descriptor(const farblock_region* region, void* descriptor,
                                               size_t capacity_bytes) {
  return guard(__func__, [&] {
    const auto bytes = need(region, "region").region.remote().serialize();
    if (capacity_bytes < bytes.size()) {
      refuse("capacity_bytes", "is below FARBLOCK_DESCRIPTOR_BYTES");
    }
    std::ranges::copy(bytes, bytes_of(descriptor, capacity_bytes, "descriptor").begin());
  });
}

farblock_status farblock_region_withdraw(farblock_region* region) {
  return guard(__func__, [&] { return need(region, "region").region.withdraw(); });
}

void farblock_region_free(farblock_region* region) { delete region; }

farblock_status farblock_remote_region_parse(const void* descriptor, size_t size_bytes,
                                             farblock_remote_region* remote) {
  return guard(__func__, [&] {
    farblock_remote_region& to = cleared(remote, "remote");
    const auto from = fabric::RemoteRegion::parse(bytes_of(descriptor, size_bytes, "descriptor"));
    if (!from) {
      refuse("descriptor",
             "is not a region's; pass all the bytes of farblock_region_get_descriptor()");
    }
    to = {.id = {from->key.id, from->key.secret},
          .size_bytes = from->size_bytes,
          .access = static_cast<std::uint8_t>(from->access),
          .persistent = from->persistent};
  });
}

}  // extern "C"
}  // namespace farblock::capi
