// Volume management, against a target with a pool.
#include <stdio.h>

#include "check.h"

enum { MIB = 1 << 20 };

static const char* pool_address;
static farblock_disk_options manager = FARBLOCK_INIT(farblock_disk_options);
static farblock_disk_options reader = FARBLOCK_INIT(farblock_disk_options);

/// The text lasts until the next call.
static const char* at(const char* name) {
  static char address[256];
  snprintf(address, sizeof address, "%s/%s", pool_address, name);
  return address;
}

static bool count_and_go_on(void* calls, uint64_t done_bytes, uint64_t total_bytes) {
  CHECK(done_bytes <= total_bytes);
  ++*(int*)calls;
  return true;
}

static bool give_up(void* user_data, uint64_t done_bytes, uint64_t total_bytes) {
  (void)user_data, (void)done_bytes, (void)total_bytes;
  return false;
}

static void a_volume_is_created_once_and_grows(void) {
  int calls = 0;
  const char* readers[] = {"reader", NULL};
  const char* writers[] = {"manager", NULL};
  const farblock_create_options options = {.struct_size = sizeof options,
                                           .flags = FARBLOCK_CREATE_SHARED,
                                           .block_size_bytes = 4096,
                                           .size_bytes = MIB,
                                           .readers = readers,
                                           .writers = writers,
                                           .iops = 5000,
                                           .bytes_per_second = 7 * MIB,
                                           .progress = count_and_go_on,
                                           .user_data = &calls};
  farblock_volume_info info = {0};
  bool changed = true;
  FAILS(farblock_volume_create(at("base"), &options, &manager, &info, &changed), INVALID_ARGUMENT,
        "`info` has a wrong struct_size");
  CHECK(!changed);
  info.struct_size = sizeof info;
  FAILS(farblock_volume_create(at("base"), &options, &reader, &info, NULL), ACCESS_DENIED, "");
  OK(farblock_volume_create(at("base"), &options, &manager, &info, &changed));
  CHECK(changed && calls >= 1 && info.size_bytes == MIB && info.block_size_bytes == 4096);
  CHECK(info.flags == (FARBLOCK_VOLUME_SHARED | FARBLOCK_VOLUME_IN_POOL));
  SAME_TEXT(info.name, "base");
  OK(farblock_volume_create(at("base"), &options, &manager, NULL, &changed));
  CHECK(!changed);
  OK(farblock_volume_resize(at("base"), 2 * MIB, &manager, &info));
  CHECK(info.size_bytes == 2 * MIB);
  FAILS(farblock_volume_resize(at("base"), MIB, &manager, NULL), INVALID_ARGUMENT, "");
}

static void a_snapshot_is_cloned_listed_and_deleted(void) {
  farblock_volume_info info = FARBLOCK_INIT(farblock_volume_info);
  const char* readers[] = {"manager", NULL};
  const farblock_snapshot_options private = {.struct_size = sizeof private, .readers = readers};
  FAILS(farblock_volume_snapshot(at("base"), NULL, NULL, &manager, NULL, NULL), INVALID_ARGUMENT,
        "`name` is NULL");
  OK(farblock_volume_snapshot(at("base"), "golden", &private, &manager, &info, NULL));
  CHECK((info.flags & FARBLOCK_VOLUME_IS_SNAPSHOT) && (info.flags & FARBLOCK_VOLUME_READ_ONLY));
  SAME_TEXT(info.origin, "base");
  const farblock_create_options clone = {.struct_size = sizeof clone, .from = "golden"};
  OK(farblock_volume_create(at("clone"), &clone, &manager, NULL, NULL));

  farblock_volume_list* list;
  OK(farblock_list_volumes(pool_address, &manager, &list));
  CHECK(farblock_volume_list_count(list) == 3);
  OK(farblock_volume_list_get(list, 1, &info));
  SAME_TEXT(info.name, "clone");
  SAME_TEXT(info.origin, "golden");
  CHECK(info.size_bytes == 2 * MIB && info.used_bytes < MIB);
  FAILS(farblock_volume_list_get(list, 3, &info), OUT_OF_RANGE, "`index`");
  farblock_volume_list_free(list);
  OK(farblock_list_volumes(pool_address, &reader, &list));
  CHECK(farblock_volume_list_count(list) == 1);
  farblock_volume_list_free(list);
  FAILS(farblock_list_volumes(pool_address, NULL, &list), ACCESS_DENIED, "key");

  bool changed;
  const farblock_delete_options force = {.struct_size = sizeof force,
                                         .flags = FARBLOCK_DELETE_FORCE};
  OK(farblock_volume_delete(at("golden"), &force, &manager, &changed));
  CHECK(changed);
  OK(farblock_volume_delete(at("golden"), NULL, &manager, &changed));
  CHECK(!changed);
}

static void a_callback_that_gives_up_or_throws_stops_only_the_waiting(void) {
  farblock_create_options options = {.struct_size = sizeof options, .size_bytes = MIB};
  options.progress = give_up;
  FAILS(farblock_volume_create(at("late"), &options, &manager, NULL, NULL), CANCELLED, "");
  options.progress = throw_in_progress;
  FAILS(farblock_volume_create(at("late"), &options, &manager, NULL, NULL), CANCELLED, "");
  options.progress = NULL;
  OK(farblock_volume_create(at("late"), &options, &manager, NULL, NULL));
}

static void the_pool_says_who_may_manage_it(void) {
  farblock_pool_info info = FARBLOCK_INIT(farblock_pool_info);
  OK(farblock_pool_get_info(pool_address, &manager, &info));
  CHECK(info.flags == FARBLOCK_POOL_MAY_MANAGE && info.used_bytes != FARBLOCK_UNKNOWN_BYTES);
  CHECK(info.free_bytes > 0 && info.free_bytes != FARBLOCK_UNKNOWN_BYTES);
  OK(farblock_pool_get_info(pool_address, &reader, &info));
  CHECK(info.flags == 0);
}

void test_volumes(const char* target) {
  farblock_key *manager_key, *reader_key;
  OK(farblock_key_load("manager.key", &manager_key));
  OK(farblock_key_load("reader.key", &reader_key));
  pool_address = target;
  manager.key = manager_key;
  reader.key = reader_key;
  a_volume_is_created_once_and_grows();
  a_snapshot_is_cloned_listed_and_deleted();
  a_callback_that_gives_up_or_throws_stops_only_the_waiting();
  the_pool_says_who_may_manage_it();
  farblock_key_free(manager_key);
  farblock_key_free(reader_key);
}
