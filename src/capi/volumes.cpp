// Volume management.
#include "farblock/volumes.h"

#include "capi/disks.h"

struct farblock_volume_list {
  std::vector<farblock::VolumeInfo> volumes;
};

namespace farblock::capi {
namespace {

farblock_volume_info to_volume_info(const VolumeInfo& from, std::string_view nqn = {}) {
  farblock_volume_info to{.size_bytes = from.size_bytes,
                          .used_bytes = from.used_bytes.value_or(FARBLOCK_UNKNOWN_BYTES),
                          .block_size_bytes = from.block_size_bytes,
                          .flags = volume_flags(from) |
                                   flag_if(from.in_pool, FARBLOCK_VOLUME_IN_POOL) |
                                   flag_if(from.is_snapshot, FARBLOCK_VOLUME_IS_SNAPSHOT)};
  copy_text(from.name, to.name);
  copy_text(from.origin, to.origin);
  copy_text(nqn, to.nqn);
  return to;
}

ProgressCallback to_progress(farblock_progress_callback* progress, void* user_data) {
  if (progress == nullptr) return {};
  return [progress, user_data](const Progress& made) {
    try {
      return progress(user_data, made.done_bytes, made.total_bytes);
    } catch (...) {  // The command has been sent, so the caller must hear that it may go on.
      rethrow_if_cancelled();
      return false;
    }
  };
}

CreateOptions to_create_options(const farblock_create_options* given) {
  const farblock_create_options from = read_options(given, "options");
  check_flags(from.flags, FARBLOCK_CREATE_SHARED | FARBLOCK_CREATE_DIRECT, "options");
  return {.size_bytes = from.size_bytes,
          .from = or_empty(from.from),
          .block_size_bytes = from.block_size_bytes,
          .shared = has(from.flags, FARBLOCK_CREATE_SHARED),
          .direct = has(from.flags, FARBLOCK_CREATE_DIRECT),
          .readers = texts_of(from.readers),
          .writers = texts_of(from.writers),
          .hosts = texts_of(from.hosts),
          .iops = from.iops,
          .bytes_per_second = from.bytes_per_second,
          .progress = to_progress(from.progress, from.user_data)};
}

SnapshotOptions to_snapshot_options(const farblock_snapshot_options* given) {
  const farblock_snapshot_options from = read_options(given, "options");
  check_flags(from.flags, FARBLOCK_SNAPSHOT_DIRECT, "options");
  check_unused(from.reserved, "options");
  return {.direct = has(from.flags, FARBLOCK_SNAPSHOT_DIRECT),
          .readers = texts_of(from.readers),
          .hosts = texts_of(from.hosts),
          .iops = from.iops,
          .bytes_per_second = from.bytes_per_second,
          .progress = to_progress(from.progress, from.user_data)};
}

DeleteOptions to_delete_options(const farblock_delete_options* given) {
  const farblock_delete_options from = read_options(given, "options");
  check_flags(from.flags, FARBLOCK_DELETE_FORCE, "options");
  check_unused(from.reserved, "options");
  return {.force = has(from.flags, FARBLOCK_DELETE_FORCE),
          .progress = to_progress(from.progress, from.user_data)};
}

/// `command` takes the DiskArguments, and returns a Result<CreatedVolume>.
template <typename Command>
Result<CreatedVolume> make_volume(const char* address, const farblock_disk_options* connection,
                                  farblock_volume_info* info, bool* changed,
                                  const Command& command) {
  set_if_wanted(changed, false);
  const Output output(info, "info");
  Result<CreatedVolume> made = command(to_disk_arguments(address, connection, "connection"));
  if (!made) return made;
  output.fill(to_volume_info(made->volume, made->nqn));
  set_if_wanted(changed, made->changed);
  return made;
}

}  // namespace

extern "C" {

farblock_status farblock_list_volumes(const char* address, const farblock_disk_options* connection,
                                      farblock_volume_list** list) {
  return guard(__func__, [&] {
    farblock_volume_list*& made = cleared(list, "list");
    const DiskArguments target = to_disk_arguments(address, connection, "connection");
    return make_handle(list_volumes(target.addresses, target.options), made);
  });
}

size_t farblock_volume_list_count(const farblock_volume_list* list) {
  return guard_value<size_t>(__func__, 0, [&] { return need(list, "list").volumes.size(); });
}

farblock_status farblock_volume_list_get(const farblock_volume_list* list, size_t index,
                                         farblock_volume_info* info) {
  return guard(__func__, [&] {
    const std::vector<VolumeInfo>& volumes = need(list, "list").volumes;
    if (index >= volumes.size()) refuse("index", "is past the end of the list", Errc::kOutOfRange);
    need_output(info, "info").fill(to_volume_info(volumes[index]));
  });
}

void farblock_volume_list_free(farblock_volume_list* list) { delete list; }

farblock_status farblock_volume_create(const char* address, const farblock_create_options* options,
                                       const farblock_disk_options* connection,
                                       farblock_volume_info* info, bool* changed) {
  return guard(__func__, [&] {
    return make_volume(address, connection, info, changed, [&](const DiskArguments& target) {
      return create_volume(target.addresses, to_create_options(options), target.options);
    });
  });
}

farblock_status farblock_volume_snapshot(const char* address, const char* name,
                                         const farblock_snapshot_options* options,
                                         const farblock_disk_options* connection,
                                         farblock_volume_info* info, bool* changed) {
  return guard(__func__, [&] {
    return make_volume(address, connection, info, changed, [&](const DiskArguments& target) {
      return snapshot_volume(target.addresses, text_of(name, "name"), to_snapshot_options(options),
                             target.options);
    });
  });
}

farblock_status farblock_volume_delete(const char* address, const farblock_delete_options* options,
                                       const farblock_disk_options* connection, bool* changed) {
  return guard(__func__, [&] {
    set_if_wanted(changed, false);
    const DiskArguments target = to_disk_arguments(address, connection, "connection");
    auto deleted = delete_volume(target.addresses, to_delete_options(options), target.options);
    if (deleted) set_if_wanted(changed, deleted->changed);
    return deleted;
  });
}

farblock_status farblock_volume_resize(const char* address, uint64_t size_bytes,
                                       const farblock_disk_options* connection,
                                       farblock_volume_info* info) {
  return guard(__func__, [&] {
    const Output output(info, "info");
    const DiskArguments target = to_disk_arguments(address, connection, "connection");
    auto grown = resize_volume(target.addresses, size_bytes, target.options);
    if (grown) output.fill(to_volume_info(*grown));
    return grown;
  });
}

farblock_status farblock_pool_get_info(const char* address, const farblock_disk_options* connection,
                                       farblock_pool_info* info) {
  return guard(__func__, [&] {
    const Output output = need_output(info, "info");
    const DiskArguments target = to_disk_arguments(address, connection, "connection");
    auto pool = pool_info(target.addresses, target.options);
    if (!pool) return pool;
    output.fill({.used_bytes = pool->used_bytes.value_or(FARBLOCK_UNKNOWN_BYTES),
                 .free_bytes = pool->free_bytes.value_or(FARBLOCK_UNKNOWN_BYTES),
                 .flags = flag_if(pool->may_manage, FARBLOCK_POOL_MAY_MANAGE)});
    return pool;
  });
}

}  // extern "C"
}  // namespace farblock::capi
