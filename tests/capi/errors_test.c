// Error messages, structs of other versions, failed allocations, and keys.
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "check.h"

static void codes_have_words(void) {
  SAME_TEXT(farblock_describe(FARBLOCK_NO_SPACE), "no space left");
  SAME_TEXT(farblock_describe(-1), "unknown error");
  SAME_TEXT(farblock_describe(65536 + FARBLOCK_NO_SPACE), "unknown error");
  CHECK(strchr(farblock_version(), '.') != NULL);
}

static pthread_barrier_t all_have_failed;

static void* fail_to_load(void* path) {
  SAME_TEXT(farblock_last_error(), "");
  farblock_key* key;
  FAILS(farblock_key_load(path, &key), NOT_FOUND, path);
  pthread_barrier_wait(&all_have_failed);
  farblock_key_ring* ring;
  OK(farblock_key_ring_create(&ring));
  farblock_key_ring_free(ring);
  CHECK(key == NULL && strstr(farblock_last_error(), path) != NULL);
  return NULL;
}

static void each_thread_has_its_own_message_which_a_success_leaves_alone(void) {
  FAILS(farblock_disk_flush(NULL), INVALID_ARGUMENT, "");
  char paths[3][8] = {"no-one", "no-two", "no-six"};
  pthread_t threads[3];
  pthread_barrier_init(&all_have_failed, NULL, 3);
  for (int i = 0; i < 3; ++i) CHECK(pthread_create(&threads[i], NULL, fail_to_load, paths[i]) == 0);
  for (int i = 0; i < 3; ++i) pthread_join(threads[i], NULL);
  pthread_barrier_destroy(&all_have_failed);
  SAME_TEXT(farblock_last_error(), "farblock_disk_flush: `disk` is NULL");
}

static void a_very_long_message_is_cut_short(void) {
  static char text[4000];
  memset(text, 'x', sizeof text - 1);
  farblock_domain* domain;
  farblock_worker* worker;
  OK(farblock_domain_open("tcp", NULL, &domain));
  OK(farblock_worker_create(domain, &worker));
  OK(farblock_worker_post(worker, throw_in_task, text));
  FAILS(farblock_worker_poll(worker, NULL), IO_ERROR, "xxx...");
  CHECK(strlen(farblock_last_error()) == 2047);
  farblock_worker_free(worker);
  farblock_domain_close(domain);
}

static farblock_status open_and_close(const farblock_domain_options* options) {
  farblock_domain* domain = (farblock_domain*)&domain;
  const farblock_status status = farblock_domain_open("tcp", options, &domain);
  CHECK((domain != NULL) == (status == FARBLOCK_OK));
  farblock_domain_close(domain);
  return status;
}

static void options_of_an_older_caller_are_read_only_as_far_as_they_go(void) {
  farblock_domain_options options = FARBLOCK_INIT(farblock_domain_options);
  options.ack_timeout_ms = -1;
  FAILS(open_and_close(&options), INVALID_ARGUMENT, "negative time");
  options.struct_size = offsetof(farblock_domain_options, ack_timeout_ms);
  OK(open_and_close(&options));
  options.service_level = 16;
  FAILS(open_and_close(&options), INVALID_ARGUMENT, "no service level 16");
}

static void options_of_a_newer_caller_must_leave_what_is_unknown_zero(void) {
  struct {
    farblock_domain_options known;
    uint64_t added;
  } newer = {.known.struct_size = sizeof newer};
  OK(open_and_close(&newer.known));
  newer.added = (uint64_t)1 << 56;
  FAILS(open_and_close(&newer.known), UNSUPPORTED, "`options` sets a member");
  newer.added = 0;
  newer.known.reserved = 1;
  FAILS(open_and_close(&newer.known), UNSUPPORTED, "`options` sets a member");
  newer.known.reserved = 0;
  newer.known.flags = UNKNOWN_FLAG;
  FAILS(open_and_close(&newer.known), UNSUPPORTED, "`options` has a flag");
}

static void options_that_were_not_initialised_are_refused(void) {
  const size_t sizes[] = {0, sizeof(void*), 12, 8192, SIZE_MAX};
  for (size_t i = 0; i < 5; ++i) {
    const farblock_domain_options options = {.struct_size = sizes[i]};
    FAILS(open_and_close(&options), INVALID_ARGUMENT, "FARBLOCK_INIT");
  }
}

static void an_output_is_filled_as_far_as_the_caller_has_room(void) {
  farblock_domain* domain;
  farblock_worker* worker;
  OK(farblock_domain_open("tcp", NULL, &domain));
  OK(farblock_worker_create(domain, &worker));
  farblock_domain_close(domain);
  struct {
    farblock_counters known;
    uint64_t added;
  } newer = {.known = {.struct_size = 16, .work_requests = 7, .doorbells = 7}, .added = 7};
  OK(farblock_worker_get_counters(worker, &newer.known));
  CHECK(newer.known.struct_size == 16 && newer.known.work_requests == 0);
  CHECK(newer.known.doorbells == 7 && newer.added == 7);
  newer.known.struct_size = sizeof newer;
  OK(farblock_worker_get_counters(worker, &newer.known));
  CHECK(newer.known.struct_size == sizeof newer && newer.known.doorbells == 0 && newer.added == 0);
  newer.known.struct_size = 0;
  FAILS(farblock_worker_get_counters(worker, &newer.known), INVALID_ARGUMENT, "`counters` has");
  FAILS(farblock_worker_get_counters(worker, NULL), INVALID_ARGUMENT, "`counters` is NULL");
  farblock_worker_free(worker);
}

static void each_failed_allocation_gives_an_error_and_no_handle(void) {
  farblock_domain* domain;
  int failures = 0;
  for (;; ++failures) {
    fail_allocation_after(failures);
    const farblock_status status = farblock_domain_open("tcp", NULL, &domain);
    if (!allocation_failed()) break;
    FAILS(status, NO_RESOURCES, "farblock_domain_open: out of memory");
    CHECK(domain == NULL);
  }
  CHECK(failures >= 2);
  SAME_TEXT(farblock_domain_scheme(domain), "tcp");
  CHECK(!farblock_domain_exposes_memory(domain));
  farblock_domain_close(domain);
}

static void an_exception_from_the_log_is_dropped(void) {
  int calls = 0;
  const farblock_domain_options options = {
      .struct_size = sizeof options, .log = throw_in_log, .user_data = &calls};
  farblock_domain* domain;
  OK(farblock_domain_open("tcp", &options, &domain));
  // It logs a warning, for this memory is no mapping of that file.
  static char memory[4096];
  FILE* file = tmpfile();
  CHECK(file != NULL && ftruncate(fileno(file), sizeof memory) == 0);
  farblock_region* region;
  OK(farblock_region_register(domain, memory, sizeof memory, 0, fileno(file), 0, &region));
  CHECK(calls == 1);
  fclose(file);
  farblock_region_free(region);
  farblock_domain_close(domain);
}

void test_errors(void) {
  codes_have_words();
  each_thread_has_its_own_message_which_a_success_leaves_alone();
  a_very_long_message_is_cut_short();
  options_of_an_older_caller_are_read_only_as_far_as_they_go();
  options_of_a_newer_caller_must_leave_what_is_unknown_zero();
  options_that_were_not_initialised_are_refused();
  an_output_is_filled_as_far_as_the_caller_has_room();
  each_failed_allocation_gives_an_error_and_no_handle();
  an_exception_from_the_log_is_dropped();
}

void test_keys(void) {
  farblock_key *made, *loaded, *other;
  OK(farblock_key_generate("a.key", &made));
  FAILS(farblock_key_generate("a.key", &other), BUSY, "a.key");
  OK(farblock_key_load("a.key", &loaded));
  CHECK(unlink("a.key") == 0);
  const char secret[FARBLOCK_KEY_BYTES] = "not random, as it is for a test";
  FAILS(farblock_key_from_secret(secret, 31, &other), INVALID_ARGUMENT, "FARBLOCK_KEY_BYTES");
  FAILS(farblock_key_from_secret(NULL, sizeof secret, &other), INVALID_ARGUMENT, "`secret`");
  OK(farblock_key_from_secret(secret, sizeof secret, &other));

  farblock_key_ring* ring;
  OK(farblock_key_ring_create(&ring));
  OK(farblock_key_ring_replace(ring, &(farblock_named_key){"alice", made}, 1));
  farblock_key_free(made);
  FAILS(farblock_key_ring_replace(ring, &(farblock_named_key){NULL, other}, 1), INVALID_ARGUMENT,
        "name` is NULL");
  FAILS(farblock_key_ring_replace(ring, &(farblock_named_key){"bob", NULL}, 1), INVALID_ARGUMENT,
        "key` is NULL");
  char name[6];
  OK(farblock_key_ring_get_name(ring, loaded, name, sizeof name));
  SAME_TEXT(name, "alice");
  FAILS(farblock_key_ring_get_name(ring, loaded, name, 5), TRUNCATED, "too short");
  SAME_TEXT(name, "");
  FAILS(farblock_key_ring_get_name(ring, other, name, sizeof name), NOT_FOUND, "not in the ring");
  OK(farblock_key_ring_replace(ring, NULL, 0));
  FAILS(farblock_key_ring_get_name(ring, loaded, name, sizeof name), NOT_FOUND, "");
  farblock_key_ring_free(ring);
  farblock_key_free(loaded);
  farblock_key_free(other);
}
