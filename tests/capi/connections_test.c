// Workers, listeners, requests, and the life of an endpoint.
#include <poll.h>
#include <pthread.h>
#include <sys/stat.h>

#include "pair.h"

static void both_ends_learn_of_each_other(const char* address) {
  farblock_key* key;
  farblock_key_ring* ring;
  OK(farblock_key_from_secret("not random, as it is for a test", FARBLOCK_KEY_BYTES, &key));
  OK(farblock_key_ring_create(&ring));
  OK(farblock_key_ring_replace(ring, &(farblock_named_key){"alice", key}, 1));
  struct pair pair;
  listen_on(&pair, address, (farblock_listen_options){.keys = ring, .socket_mode = 0660});
  struct stat socket_file;
  if (strncmp(address, "shm:", 4) == 0) {
    CHECK(stat(address + 4, &socket_file) == 0 && (socket_file.st_mode & 0777) == 0660);
  }

  farblock_endpoint_options says = {
      .struct_size = sizeof says, .private_data = "ping", .private_data_bytes = 5};
  dial(&pair, &(farblock_connect_options){.struct_size = sizeof(farblock_connect_options),
                                          .endpoint = &says,
                                          .key = key,
                                          .client_id = 42,
                                          .timeout_ms = FARBLOCK_FOREVER});
  farblock_key_free(key);
  farblock_connection_info info = FARBLOCK_INIT(farblock_connection_info);
  OK(farblock_endpoint_get_info(pair.client.endpoint, &info));
  CHECK((info.flags & FARBLOCK_CONNECTION_OPEN) == 0 && info.peer_data_bytes == 0);

  farblock_request* request = take_request(&pair);
  OK(farblock_request_get_info(request, &info));
  CHECK(info.client_id == 42 && info.peer_data_bytes == 5 && info.peer_address[0] != '\0');
  SAME_TEXT(info.peer_data, "ping");
  SAME_TEXT(info.key_name, "alice");
  char name[8];
  OK(farblock_key_ring_get_name(ring, farblock_request_key(request), name, sizeof name));
  SAME_TEXT(name, "alice");
  farblock_key_ring_free(ring);
  says.private_data = "pong";
  OK(farblock_request_accept(request, &recorder, &pair.server, &says, &pair.server.endpoint));

  WAIT_UNTIL(pair.worker, pair.client.connected);
  OK(farblock_endpoint_get_info(pair.client.endpoint, &info));
  SAME_TEXT(info.peer_data, "pong");
  CHECK((info.flags & FARBLOCK_CONNECTION_OPEN) != 0 && info.inline_bytes >= 4096);
  CHECK(((info.flags & FARBLOCK_CONNECTION_ONE_SIDED) != 0) == (address[0] == 's'));
  CHECK(info.peer_instance != 0 && farblock_endpoint_worker(pair.client.endpoint) == pair.worker);

  farblock_endpoint_close(pair.client.endpoint);
  FAILS(farblock_endpoint_flush(pair.client.endpoint, 0, 0), DISCONNECTED, "is closing");
  WAIT_UNTIL(pair.worker, pair.client.closed && pair.server.closed);
  CHECK(pair.client.error == FARBLOCK_OK && pair.server.error == FARBLOCK_OK);
  free_pair(&pair);
}

static void expect_refusal(struct pair* pair, farblock_status status, const char* words) {
  WAIT_UNTIL(pair->worker, pair->client.closed);
  CHECK(pair->client.error == status && strstr(pair->client.error_text, words) != NULL);
}

static void any_answer_frees_a_request_and_reaches_its_peer(const char* address) {
  struct pair pair;
  listen_on(&pair, address, (farblock_listen_options){0});
  dial(&pair, NULL);
  farblock_request* request = take_request(&pair);
  CHECK(farblock_request_key(request) == NULL);
  OK(farblock_request_reject(request, FARBLOCK_BUSY, "not today"));
  expect_refusal(&pair, FARBLOCK_BUSY, "not today");

  dial(&pair, NULL);
  FAILS(farblock_request_reject(take_request(&pair), 999, "no"), INVALID_ARGUMENT, "`status`");
  expect_refusal(&pair, FARBLOCK_REFUSED, "no");

  dial(&pair, NULL);
  const farblock_endpoint_options deep = {.struct_size = sizeof deep, .depth = 1 << 20};
  FAILS(farblock_request_accept(take_request(&pair), NULL, NULL, &deep, NULL), INVALID_ARGUMENT,
        "the depth cannot be");
  expect_refusal(&pair, FARBLOCK_REFUSED, "unanswered");

  dial(&pair, NULL);
  request = take_request(&pair);
  fail_allocation_after(0);
  FAILS(farblock_request_accept(request, NULL, NULL, NULL, NULL), NO_RESOURCES, "out of memory");
  expect_refusal(&pair, FARBLOCK_REFUSED, "unanswered");

  dial(&pair, NULL);
  request = take_request(&pair);
  free_pair(&pair);
  FAILS(farblock_request_accept(request, NULL, NULL, NULL, NULL), DISCONNECTED, "has left");
}

static void record_turning_away(void* user_data, farblock_status status) {
  ((struct pair*)user_data)->server.error = status;
}

static void a_client_with_no_key_is_turned_away(const char* address) {
  farblock_key_ring* ring;
  OK(farblock_key_ring_create(&ring));
  OK(farblock_key_ring_replace(ring, NULL, 0));
  struct pair pair;
  listen_on(&pair, address,
            (farblock_listen_options){.keys = ring, .on_turned_away = record_turning_away});
  farblock_key_ring_free(ring);
  dial(&pair, NULL);
  expect_refusal(&pair, FARBLOCK_ACCESS_DENIED, "key");
  WAIT_UNTIL(pair.worker, pair.server.error != FARBLOCK_OK);
  CHECK(pair.server.error == FARBLOCK_ACCESS_DENIED);
  free_pair(&pair);
}

static farblock_worker* placed;

static farblock_worker* place(void* user_data) {
  (void)user_data;
  return placed;
}

static void a_request_comes_on_the_worker_that_was_picked(const char* address) {
  struct pair pair;
  listen_on(&pair, address, (farblock_listen_options){.place = place});
  placed = NULL;
  dial(&pair, NULL);
  farblock_request* request = take_request(&pair);
  CHECK(farblock_request_worker(request) == pair.worker);
  OK(farblock_request_reject(request, FARBLOCK_REFUSED, ""));
  expect_refusal(&pair, FARBLOCK_REFUSED, "");

  OK(farblock_worker_create(pair.domain, &placed));
  dial(&pair, NULL);
  while (pair.request == NULL) {
    OK(farblock_worker_poll(pair.worker, NULL));
    OK(farblock_worker_wait(placed, 100000, NULL));
  }
  CHECK(farblock_request_worker(pair.request) == placed);
  farblock_endpoint* accepted;
  OK(farblock_request_accept(pair.request, NULL, NULL, NULL, &accepted));
  CHECK(farblock_endpoint_worker(accepted) == placed);
  farblock_endpoint_abort(pair.client.endpoint);
  WAIT_UNTIL(pair.worker, pair.client.closed);
  farblock_worker_free(placed);
  free_pair(&pair);
}

static void count_task(void* user_data) { ++*(int*)user_data; }

static int tasks_run;

static void* post_task(void* worker) {
  OK(farblock_worker_post(worker, count_task, &tasks_run));
  return NULL;
}

static void a_task_from_another_thread_wakes_an_armed_worker(const char* address) {
  struct pair pair;
  listen_on(&pair, address, (farblock_listen_options){0});
  bool worked = true, may_sleep = false;
  while (worked || !may_sleep) {
    OK(farblock_worker_wait(pair.worker, 1000, &worked));
    OK(farblock_worker_arm(pair.worker, &may_sleep));
  }
  tasks_run = 0;
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, post_task, pair.worker) == 0);
  CHECK(poll(&(struct pollfd){.fd = farblock_worker_fd(pair.worker), .events = POLLIN}, 1, -1) ==
        1);
  pthread_join(thread, NULL);
  OK(farblock_worker_poll(pair.worker, &worked));
  CHECK(worked && tasks_run == 1);
  FAILS(farblock_worker_post(pair.worker, NULL, NULL), INVALID_ARGUMENT, "`task` is NULL");
  free_pair(&pair);
}

static void an_exception_from_a_callback_fails_the_poll_and_loses_nothing(const char* address) {
  struct pair pair;
  listen_on(&pair, address, (farblock_listen_options){0});
  int count = 0;
  OK(farblock_worker_post(pair.worker, throw_in_task, "thrown by a test"));
  OK(farblock_worker_post(pair.worker, count_task, &count));
  FAILS(farblock_worker_poll(pair.worker, NULL), IO_ERROR, "thrown by a test");
  CHECK(count == 1);

  connect_ends(&pair, NULL);
  const farblock_handler throwing = {.struct_size = sizeof throwing, .on_closed = throw_in_event};
  OK(farblock_endpoint_set_handler(pair.client.endpoint, &throwing, NULL));
  farblock_endpoint_abort(pair.client.endpoint);
  farblock_status status = FARBLOCK_OK;
  while (status == FARBLOCK_OK) status = farblock_worker_wait(pair.worker, FARBLOCK_FOREVER, NULL);
  FAILS(status, IO_ERROR, "farblock_worker_wait: an exception was thrown");
  WAIT_UNTIL(pair.worker, pair.server.closed);
  CHECK(!pair.client.closed);
  free_pair(&pair);
}

static void wrong_arguments_make_no_listener_and_no_endpoint(const char* address) {
  struct pair pair;
  listen_on(&pair, address, (farblock_listen_options){0});
  farblock_listener* listener;
  FAILS(farblock_worker_listen(pair.worker, NULL, NULL, &listener), INVALID_ARGUMENT, "on_request");
  farblock_endpoint* endpoint = (farblock_endpoint*)&endpoint;
  FAILS(farblock_worker_connect(pair.worker, NULL, NULL, NULL, NULL, &endpoint), INVALID_ARGUMENT,
        "`address` is NULL");
  CHECK(listener == NULL && endpoint == NULL);
  const char* own = farblock_listener_address(pair.listener);
  const farblock_handler unset = {0};
  FAILS(farblock_worker_connect(pair.worker, own, &unset, NULL, NULL, NULL), INVALID_ARGUMENT,
        "`handler` has a wrong struct_size");
  const farblock_connect_options options = {.struct_size = sizeof options, .source = "no address"};
  FAILS(farblock_worker_connect(pair.worker, own, NULL, NULL, &options, NULL), INVALID_ARGUMENT,
        "no address");
  free_pair(&pair);
}

void test_connections(const char* address) {
  both_ends_learn_of_each_other(address);
  any_answer_frees_a_request_and_reaches_its_peer(address);
  a_client_with_no_key_is_turned_away(address);
  a_request_comes_on_the_worker_that_was_picked(address);
  a_task_from_another_thread_wakes_an_armed_worker(address);
  an_exception_from_a_callback_fails_the_poll_and_loses_nothing(address);
  wrong_arguments_make_no_listener_and_no_endpoint(address);
}
