// Runs one load through the C API or the C++ API, and prints the operations a second.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "load.h"

bool load_goes_on(struct load* load) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  const double now = (double)time.tv_sec + (double)time.tv_nsec / 1e9;
  if (load->start == 0) load->start = now;
  load->elapsed = now - load->start;
  return load->elapsed < load->seconds;
}

void load_fails(const char* why) {
  fprintf(stderr, "%s\n", why);
  _Exit(1);
}

int main(int argc, char** argv) {
  const char* kinds[] = {"disk", "write", "message", "fetch-add", "batch"};
  for (enum load_kind kind = DISK_READ; argc == 6 && kind <= FABRIC_BATCH; ++kind) {
    if (strcmp(argv[2], kinds[kind]) != 0) continue;
    struct load load = {kind, argv[3], strtoul(argv[4], NULL, 10), strtod(argv[5], NULL)};
    if (strcmp(argv[1], "c") == 0) {
      (kind == DISK_READ ? disk_in_c : fabric_in_c)(&load);
    } else {
      (kind == DISK_READ ? disk_in_cpp : fabric_in_cpp)(&load);
    }
    printf("%f\n", (double)load.operations / load.elapsed);
    return 0;
  }
  fprintf(stderr, "usage: %s c|c++ disk|write|message|fetch-add|batch ADDRESS BYTES SECONDS\n",
          argv[0]);
  return 2;
}
