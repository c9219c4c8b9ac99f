// Runs the suites of the C API: `fabric`, `disks TARGET` or `volumes TARGET`.
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "check.h"

void check_true(bool holds, const char* what, const char* file, int line) {
  if (holds) return;
  fprintf(stderr, "%s:%d: failed: %s\nthe last error: %s\n", file, line, what,
          farblock_last_error());
  _exit(1);
}

void check_status(farblock_status status, farblock_status wanted, const char* words,
                  const char* file, int line) {
  if (status == wanted && strstr(farblock_last_error(), words) != NULL) return;
  char what[256];
  snprintf(what, sizeof what, "got %d (%s), and wanted %d with '%s'", status,
           farblock_describe(status), wanted, words);
  check_true(false, what, file, line);
}

static void test_without_a_target(void) {
  char folder[] = "/tmp/farblock-capi-XXXXXX";
  CHECK(mkdtemp(folder) != NULL && chdir(folder) == 0);
  test_errors();
  test_keys();
  const char* addresses[] = {"shm:fabric.sock", "tcp://127.0.0.1:0"};
  for (size_t i = 0; i < 2; ++i) {
    printf("on %s\n", addresses[i]);
    fflush(stdout);
    test_connections(addresses[i]);
    test_operations(addresses[i]);
    test_worker_pools(addresses[i]);
  }
  CHECK(chdir("/") == 0 && rmdir(folder) == 0);
}

int main(int argc, char** argv) {
  if (argc == 2 && strcmp(argv[1], "fabric") == 0) {
    test_without_a_target();
  } else if (argc == 3 && strcmp(argv[1], "disks") == 0) {
    test_disks(argv[2]);
  } else if (argc == 3 && strcmp(argv[1], "volumes") == 0) {
    test_volumes(argv[2]);
  } else {
    fprintf(stderr, "usage: %s fabric | disks TARGET | volumes TARGET\n", argv[0]);
    return 2;
  }
  puts("passed");
  return 0;
}
