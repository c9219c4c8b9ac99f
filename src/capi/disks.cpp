#include "capi/disks.h"

#include <bit>

#include "capi/keys.h"
#include "capi/memory.h"

namespace farblock::capi {
namespace {

static_assert(FARBLOCK_WRITTEN_YES == static_cast<int>(Written::kYes));
static_assert(FARBLOCK_WRITTEN_UNKNOWN == static_cast<int>(Written::kUnknown));

struct OwnedExtentMap : farblock_extent_map {
  explicit OwnedExtentMap(const ExtentMap& map) {
    for (const Extent& extent : map.data) owned.push_back({extent.offset_bytes, extent.size_bytes});
    extents = owned.data();
    count = owned.size();
    end_bytes = map.end_bytes;
  }

  std::vector<farblock_extent> owned;
};

}  // namespace

DiskArguments to_disk_arguments(const char* address, const farblock_disk_options* given,
                                const char* name) {
  const farblock_disk_options from = read_options(given, name);
  check_flags(from.flags, FARBLOCK_DISK_WRITABLE | FARBLOCK_DISK_FORCE | FARBLOCK_DISK_SNAPSHOT,
              name);
  check_unused(from.reserved, name);
  DiskArguments to{texts_of(from.other_addresses),
                   {.writable = has(from.flags, FARBLOCK_DISK_WRITABLE),
                    .force = has(from.flags, FARBLOCK_DISK_FORCE),
                    .name = or_empty(from.name),
                    .fabric = to_domain_options(from.fabric, "fabric"),
                    .log = to_log(from.log, from.user_data),
                    .snapshot = has(from.flags, FARBLOCK_DISK_SNAPSHOT)}};
  to.addresses.emplace(to.addresses.begin(), text_of(address, "address"));
  if (from.key != nullptr) to.options.key = from.key->key;
  set_unless_zero(to.options.control_timeout, from.control_timeout_ms);
  set_unless_zero(to.options.io_timeout, from.io_timeout_ms);
  if (from.io_timeout_ms == FARBLOCK_FOREVER) to.options.io_timeout = {};
  return to;
}

extern "C" {

farblock_status farblock_disk_open(const char* address, const farblock_disk_options* options,
                                   farblock_disk** disk) {
  return guard(__func__, [&] {
    farblock_disk*& made = cleared(disk, "disk");
    const DiskArguments arguments = to_disk_arguments(address, options, "options");
    return make_handle(Disk::open(arguments.addresses, arguments.options), made);
  });
}

void farblock_disk_close(farblock_disk* disk) { delete disk; }

farblock_status farblock_disk_get_info(const farblock_disk* disk, farblock_disk_info* info) {
  return guard(__func__, [&] {
    const DiskInfo from = need(disk, "disk").disk.info();
    farblock_disk_info to{.size_bytes = from.size_bytes,
                          .block_size_bytes = from.block_size_bytes,
                          .flags = volume_flags(from),
                          .max_request_bytes = from.max_request_bytes,
                          .max_segments = from.max_segments,
                          .max_queues = from.max_queues,
                          .max_depth = from.max_depth};
    copy_text(from.transport, to.transport);
    need_output(info, "info").fill(to);
  });
}

farblock_status farblock_disk_check(const farblock_disk* disk) {
  return guard(__func__, [&] { return to_result(need(disk, "disk").disk.failure()); });
}

farblock_status farblock_disk_read(farblock_disk* disk, uint64_t offset_bytes, void* data,
                                   size_t size_bytes) {
  return guard(__func__, [&] {
    return need(disk, "disk").disk.read(offset_bytes, bytes_of(data, size_bytes, "data"));
  });
}

farblock_status farblock_disk_write(farblock_disk* disk, uint64_t offset_bytes, const void* data,
                                    size_t size_bytes, uint32_t flags) {
  return guard(__func__, [&] {
    Disk& to = need(disk, "disk").disk;
    return to.write(offset_bytes, bytes_of(data, size_bytes, "data"), to_io_options(flags));
  });
}

farblock_status farblock_disk_flush(farblock_disk* disk) {
  return guard(__func__, [&] { return need(disk, "disk").disk.flush(); });
}

farblock_status farblock_disk_discard(farblock_disk* disk, uint64_t offset_bytes,
                                      uint64_t size_bytes) {
  return guard(__func__, [&] { return need(disk, "disk").disk.discard(offset_bytes, size_bytes); });
}

farblock_status farblock_disk_write_zeroes(farblock_disk* disk, uint64_t offset_bytes,
                                           uint64_t size_bytes, uint32_t flags) {
  return guard(__func__, [&] {
    return need(disk, "disk").disk.write_zeroes(offset_bytes, size_bytes, to_io_options(flags));
  });
}

farblock_status farblock_disk_get_extents(farblock_disk* disk, uint64_t offset_bytes,
                                          uint64_t size_bytes, farblock_extent_map** map) {
  return guard(__func__, [&] {
    farblock_extent_map*& made = cleared(map, "map");
    auto found = need(disk, "disk").disk.extents(offset_bytes, size_bytes);
    if (found) made = new OwnedExtentMap(*found);
    return found;
  });
}

void farblock_extent_map_free(farblock_extent_map* map) {
  delete static_cast<OwnedExtentMap*>(map);
}

farblock_status farblock_disk_get_write_mark(farblock_disk* disk, farblock_write_mark* mark) {
  return guard(__func__, [&] {
    farblock_write_mark& to = cleared(mark, "mark");
    auto from = need(disk, "disk").disk.write_mark();
    if (from) to = std::bit_cast<farblock_write_mark>(*from);
    return from;
  });
}

farblock_status farblock_written_between(const farblock_write_mark* earlier,
                                         const farblock_write_mark* later,
                                         farblock_written* written) {
  return guard(__func__, [&] {
    need(written, "written") = FARBLOCK_WRITTEN_UNKNOWN;
    *written = static_cast<farblock_written>(
        written_between(std::bit_cast<WriteMark>(need(earlier, "earlier")),
                        std::bit_cast<WriteMark>(need(later, "later"))));
  });
}

}  // extern "C"
}  // namespace farblock::capi
