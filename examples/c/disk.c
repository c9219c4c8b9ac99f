// A disk from C: writes 16 pages with one blocking call, and reads them back through a queue, all
// at once. It overwrites the first 64 KiB of the volume.
//
//   cc disk.c -o disk $(pkg-config --cflags --libs farblock)
//   farblock target --listen shm:t.sock --volume scratch=ram:64MiB &
//   ./disk shm:t.sock/scratch [KEY_FILE]
#include <farblock/farblock.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PAGES = 16, PAGE_BYTES = 4096 };

static void die(const char* why) {
  fprintf(stderr, "%s\n", why);
  exit(1);
}

static void must(farblock_status status) {
  if (status != FARBLOCK_OK) die(farblock_last_error());
}

static farblock_disk* open_disk(const char* address, const char* key_file) {
  farblock_key* key = NULL;
  if (key_file != NULL) must(farblock_key_load(key_file, &key));

  farblock_disk_options options = FARBLOCK_INIT(farblock_disk_options);
  options.flags = FARBLOCK_DISK_WRITABLE;
  options.key = key;
  farblock_disk* disk;
  must(farblock_disk_open(address, &options, &disk));
  farblock_key_free(key);  // The disk has its own reference.
  return disk;
}

// A queue's data lies in a buffer, which the target writes to directly.
static void read_pages(farblock_queue* queue, const farblock_buffer* buffer) {
  char* pages = farblock_buffer_data(buffer);
  for (uint64_t page = 0; page < PAGES; ++page) {
    const farblock_segment segment = {pages + page * PAGE_BYTES, PAGE_BYTES, buffer};
    must(farblock_queue_read(queue, page * PAGE_BYTES, &segment, 1, page));
  }
  for (size_t left = PAGES, count; left != 0; left -= count) {
    farblock_io_completion done[PAGES];
    must(farblock_queue_wait(queue, done, PAGES, FARBLOCK_FOREVER, &count));
    for (size_t i = 0; i < count; ++i) {
      if (done[i].status != FARBLOCK_OK) die(farblock_describe(done[i].status));
    }
  }
}

int main(int argc, char** argv) {
  if (argc != 2 && argc != 3) {
    fprintf(stderr, "usage: %s ADDRESS [KEY_FILE]\n", argv[0]);
    return 2;
  }
  farblock_disk* disk = open_disk(argv[1], argv[2]);
  farblock_disk_info info = FARBLOCK_INIT(farblock_disk_info);
  must(farblock_disk_get_info(disk, &info));
  printf("%" PRIu64 " bytes over %s\n", info.size_bytes, info.transport);

  // Blocking calls take any memory. A write is durable only after a flush.
  static char written[PAGES][PAGE_BYTES];
  for (int page = 0; page < PAGES; ++page) snprintf(written[page], PAGE_BYTES, "page %d", page);
  must(farblock_disk_write(disk, 0, written, sizeof written, 0));
  must(farblock_disk_flush(disk));

  farblock_buffer* buffer;
  farblock_queue* queue;
  must(farblock_buffer_allocate(disk, sizeof written, &buffer));
  must(farblock_queue_open(disk, PAGES, &queue));
  read_pages(queue, buffer);
  if (memcmp(farblock_buffer_data(buffer), written, sizeof written) != 0) die("the pages differ");
  printf("wrote %d pages, and read them back\n", PAGES);

  farblock_queue_close(queue);
  farblock_buffer_free(buffer);
  farblock_disk_close(disk);
  return 0;
}
