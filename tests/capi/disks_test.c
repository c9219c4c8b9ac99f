// Disks, buffers and queues, against a target.
#include <poll.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "check.h"

enum { DISK_BYTES = 1 << 20, PAGE = 4096, DEPTH = 4 };

static char volume_address[256];

static farblock_status open_as(const char* name, uint32_t flags, farblock_disk** disk) {
  const farblock_disk_options options = {.struct_size = sizeof options,
                                         .flags = flags,
                                         .name = name,
                                         .io_timeout_ms = FARBLOCK_FOREVER};
  return farblock_disk_open(volume_address, &options, disk);
}

static bool is_filled(const char* data, size_t size_bytes, char value) {
  return data[0] == value && memcmp(data, data + 1, size_bytes - 1) == 0;
}

static void blocking_calls_move_any_memory(farblock_disk* disk) {
  static char data[2 * PAGE], copy[2 * PAGE];
  memset(data, 'a', sizeof data);
  OK(farblock_disk_write(disk, PAGE, data, sizeof data, FARBLOCK_IO_FORCE_UNIT_ACCESS));
  OK(farblock_disk_write_zeroes(disk, 2 * PAGE, PAGE, FARBLOCK_IO_UNMAP));
  OK(farblock_disk_discard(disk, 8 * PAGE, PAGE));
  OK(farblock_disk_flush(disk));
  OK(farblock_disk_read(disk, PAGE, copy, sizeof copy));
  CHECK(is_filled(copy, PAGE, 'a') && is_filled(copy + PAGE, PAGE, 0));

  FAILS(farblock_disk_read(disk, DISK_BYTES, copy, PAGE), OUT_OF_RANGE, "1048576");
  FAILS(farblock_disk_read(disk, 0, NULL, PAGE), INVALID_ARGUMENT, "`data` is NULL");
  FAILS(farblock_disk_write(disk, 0, data, PAGE, UNKNOWN_FLAG), UNSUPPORTED, "`flags`");
  OK(farblock_disk_check(disk));
}

static void extents_and_marks_show_a_write(farblock_disk* disk) {
  farblock_write_mark marks[3];
  farblock_written written;
  OK(farblock_disk_get_write_mark(disk, &marks[0]));
  OK(farblock_disk_get_write_mark(disk, &marks[1]));
  static const char page[PAGE] = "data";
  OK(farblock_disk_write(disk, DISK_BYTES - PAGE, page, PAGE, 0));
  OK(farblock_disk_get_write_mark(disk, &marks[2]));
  OK(farblock_written_between(&marks[0], &marks[1], &written));
  CHECK(written == FARBLOCK_WRITTEN_NO);
  OK(farblock_written_between(&marks[1], &marks[2], &written));
  CHECK(written == FARBLOCK_WRITTEN_YES);
  FAILS(farblock_written_between(&marks[0], NULL, &written), INVALID_ARGUMENT, "`later`");
  CHECK(written == FARBLOCK_WRITTEN_UNKNOWN);

  farblock_extent_map* map;
  FAILS(farblock_disk_get_extents(disk, 1, PAGE, &map), INVALID_ARGUMENT, "whole blocks");
  OK(farblock_disk_get_extents(disk, PAGE, DISK_BYTES - PAGE, &map));
  CHECK(map->count >= 1 && map->end_bytes == DISK_BYTES && map->extents[0].offset_bytes == PAGE);
  const farblock_extent last = map->extents[map->count - 1];
  CHECK(last.offset_bytes + last.size_bytes == DISK_BYTES);
  farblock_extent_map_free(map);
}

static farblock_status wait_for_tag(farblock_queue* queue, uint64_t tag) {
  farblock_io_completion done[2 * DEPTH];
  size_t count;
  OK(farblock_queue_wait(queue, done, 2 * DEPTH, FARBLOCK_FOREVER, &count));
  CHECK(count == 1 && done[0].tag == tag);
  return done[0].status;
}

static void a_queue_gathers_and_scatters(farblock_disk* disk, farblock_queue* queue,
                                         farblock_buffer* allocated) {
  const int file = memfd_create("buffer", MFD_CLOEXEC);
  CHECK(file >= 0 && ftruncate(file, PAGE) == 0);
  char* mapped = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  farblock_buffer* registered;
  OK(farblock_buffer_register(disk, mapped, PAGE, file, 0, &registered));
  char* bytes = farblock_buffer_data(allocated);
  memset(bytes + 7, 'x', PAGE);
  memset(mapped, 'y', PAGE);
  const farblock_segment out[] = {{bytes + 7, PAGE, allocated}, {mapped, PAGE, registered}};
  const farblock_segment in[] = {out[1], out[0]};
  OK(farblock_queue_write(queue, 16 * PAGE, out, 2, 1, 0));
  OK(wait_for_tag(queue, 1));
  OK(farblock_queue_read(queue, 16 * PAGE, in, 2, UINT64_MAX));
  FAILS(farblock_buffer_release(registered), BUSY, "still uses");
  OK(wait_for_tag(queue, UINT64_MAX));
  CHECK(is_filled(mapped, PAGE, 'x') && is_filled(bytes + 7, PAGE, 'y'));

  OK(farblock_queue_write_zeroes(queue, 16 * PAGE, PAGE, 3, FARBLOCK_IO_UNMAP));
  OK(wait_for_tag(queue, 3));
  OK(farblock_queue_discard(queue, 17 * PAGE, PAGE, 4));
  OK(wait_for_tag(queue, 4));
  OK(farblock_queue_flush(queue, 5));
  OK(wait_for_tag(queue, 5));
  OK(farblock_queue_read(queue, 16 * PAGE, in, 1, 6));
  OK(wait_for_tag(queue, 6));
  CHECK(is_filled(mapped, PAGE, 0));

  OK(farblock_buffer_release(registered));
  CHECK(farblock_buffer_data(registered) == NULL && farblock_buffer_size(registered) == 0);
  FAILS(farblock_queue_read(queue, 0, in, 1, 0), INVALID_ARGUMENT, "has not been released");
  farblock_buffer_free(registered);
  CHECK(munmap(mapped, PAGE) == 0 && close(file) == 0);
}

static void a_full_queue_drains_in_an_event_loop(farblock_queue* queue, farblock_buffer* buffer) {
  const farblock_segment page = {farblock_buffer_data(buffer), PAGE, buffer};
  for (uint64_t tag = 0; tag < DEPTH; ++tag) OK(farblock_queue_read(queue, 0, &page, 1, tag));
  const size_t allocations = allocations_of_this_thread();
  FAILS(farblock_queue_read(queue, 0, &page, 1, 0), QUEUE_FULL, "farblock_queue_read: ");
  CHECK(allocations_of_this_thread() == allocations);
  OK(farblock_queue_submit(queue));
  farblock_io_completion done;
  size_t count;
  for (unsigned tags = 0; tags != (1U << DEPTH) - 1;) {
    OK(farblock_queue_poll(queue, &done, 1, &count));
    bool may_sleep = false;
    if (count == 0) OK(farblock_queue_arm(queue, &may_sleep));
    if (may_sleep) poll(&(struct pollfd){.fd = farblock_queue_fd(queue), .events = POLLIN}, 1, -1);
    if (count != 0) OK(done.status);
    if (count != 0) tags |= 1U << done.tag;
  }
  OK(farblock_queue_wait(queue, &done, 1, 1000, &count));
  CHECK(count == 0);
}

static void a_wrong_request_says_why(farblock_queue* queue, farblock_buffer* buffer) {
  char* bytes = farblock_buffer_data(buffer);
  char elsewhere[PAGE];
  const farblock_segment wrong[] = {{bytes, 100, buffer},
                                    {bytes + PAGE + 1, PAGE, buffer},
                                    {bytes, ((size_t)1 << 32) + PAGE, buffer},
                                    {elsewhere, PAGE, buffer},
                                    {bytes, PAGE, NULL}};
  for (size_t i = 0; i < 5; ++i) {
    FAILS(farblock_queue_read(queue, 0, &wrong[i], 1, 0), INVALID_ARGUMENT, "buffer");
  }
  FAILS(farblock_queue_read(queue, 0, NULL, 1, 0), INVALID_ARGUMENT, "`segments` is NULL");
  FAILS(farblock_queue_read(queue, 0, wrong, 100000, 0), INVALID_ARGUMENT, "max_segments");
  FAILS(farblock_queue_discard(queue, 1, PAGE, 0), INVALID_ARGUMENT, "whole blocks");
  size_t count;
  FAILS(farblock_queue_poll(queue, NULL, 1, &count), INVALID_ARGUMENT, "`completions` is NULL");
  OK(farblock_queue_read(queue, DISK_BYTES, &(farblock_segment){bytes, PAGE, buffer}, 1, 1));
  CHECK(wait_for_tag(queue, 1) == FARBLOCK_OUT_OF_RANGE);
}

static void a_reader_cannot_write_and_a_snapshot_stays_as_it_was(farblock_disk* writer) {
  farblock_disk* reader;
  farblock_queue* queue;
  OK(open_as(NULL, FARBLOCK_DISK_SNAPSHOT, &reader));
  char page[PAGE];
  OK(farblock_disk_write_zeroes(writer, PAGE, PAGE, 0));
  OK(farblock_disk_read(reader, PAGE, page, PAGE));
  CHECK(is_filled(page, PAGE, 'a'));
  OK(farblock_queue_open(reader, 0, &queue));
  FAILS(farblock_queue_discard(queue, 0, PAGE, 0), READ_ONLY, "FARBLOCK_DISK_WRITABLE");
  farblock_queue_close(queue);
  farblock_disk_close(reader);
}

static void a_forced_writer_fences_the_first(farblock_disk* first) {
  farblock_disk* second;
  FAILS(open_as("second", FARBLOCK_DISK_WRITABLE, &second), BUSY, "first");
  OK(open_as("second", FARBLOCK_DISK_WRITABLE | FARBLOCK_DISK_FORCE, &second));
  FAILS(farblock_disk_write_zeroes(first, 0, PAGE, 0), FENCED, "");
  FAILS(farblock_disk_check(first), FENCED, "");
  farblock_disk_close(second);
}

static void count_line(void* user_data, farblock_log_level level, const char* line) {
  if (level == FARBLOCK_LOG_WARNING && strstr(line, "descriptor") != NULL) ++*(int*)user_data;
}

static void another_address_is_tried_and_the_log_gets_lines(void) {
  int warnings = 0;
  const char* others[] = {volume_address, NULL};
  const farblock_disk_options options = {.struct_size = sizeof options,
                                         .other_addresses = others,
                                         .log = count_line,
                                         .user_data = &warnings};
  farblock_disk* disk;
  FAILS(farblock_disk_open("shm:nowhere.sock/v", NULL, &disk), REFUSED, "nowhere.sock");
  OK(farblock_disk_open("shm:nowhere.sock/v", &options, &disk));
  static char no_mapping[PAGE];
  const int file = memfd_create("other", MFD_CLOEXEC);
  CHECK(file >= 0 && ftruncate(file, PAGE) == 0);
  farblock_buffer* buffer;
  OK(farblock_buffer_register(disk, no_mapping, PAGE, file, 0, &buffer));
  farblock_buffer_free(buffer);
  farblock_disk_close(disk);
  CHECK(warnings == 1 && close(file) == 0);
}

void test_disks(const char* target) {
  snprintf(volume_address, sizeof volume_address, "%s/v", target);
  farblock_disk* disk;
  fail_allocation_after(0);
  FAILS(open_as("first", 0, &disk), NO_RESOURCES, "out of memory");
  FAILS(open_as("first", UNKNOWN_FLAG, &disk), UNSUPPORTED, "has a flag");
  OK(open_as("first", FARBLOCK_DISK_WRITABLE, &disk));
  farblock_disk_info info = FARBLOCK_INIT(farblock_disk_info);
  OK(farblock_disk_get_info(disk, &info));
  CHECK(info.size_bytes == DISK_BYTES && info.flags == FARBLOCK_VOLUME_IN_RAM);
  CHECK(info.block_size_bytes == 512 && info.max_request_bytes == 4 << 20);
  CHECK(info.max_segments == 256 && info.max_queues == 256 && info.max_depth == 1024);
  CHECK(strlen(info.transport) == 3 && strncmp(info.transport, target, 3) == 0);

  farblock_buffer* buffer;
  farblock_queue* queue;
  FAILS(farblock_queue_open(disk, info.max_depth + 1, &queue), INVALID_ARGUMENT, "depth");
  OK(farblock_queue_open(disk, DEPTH, &queue));
  OK(farblock_buffer_allocate(disk, 2 * PAGE, &buffer));
  CHECK(farblock_buffer_size(buffer) == 2 * PAGE);

  blocking_calls_move_any_memory(disk);
  extents_and_marks_show_a_write(disk);
  a_queue_gathers_and_scatters(disk, queue, buffer);
  a_full_queue_drains_in_an_event_loop(queue, buffer);
  a_wrong_request_says_why(queue, buffer);
  a_reader_cannot_write_and_a_snapshot_stays_as_it_was(disk);
  if (strcmp(info.transport, "shm") == 0) {
    a_forced_writer_fences_the_first(disk);
    another_address_is_tried_and_the_log_gets_lines();
  }

  // Handles may end in any order.
  farblock_disk_close(disk);
  farblock_buffer_free(buffer);
  farblock_queue_close(queue);
}
