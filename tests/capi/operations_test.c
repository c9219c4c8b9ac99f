// Messages, regions, reads, writes, batches, atomics and flushes on an endpoint.
#include <unistd.h>

#include "pair.h"

enum { REGION_BYTES = 1 << 20, SLOTS = 4 };

struct rig {
  struct pair pair;
  farblock_endpoint* client;
  farblock_endpoint* server;
  farblock_region* own;  ///< The client's, of memory that it has registered.
  farblock_region* far;  ///< The server's.
  char* far_bytes;
  farblock_remote_region remote;
};

static char own_bytes[REGION_BYTES];

static farblock_completion expect_at(struct rig* rig, struct end* end, farblock_operation operation,
                                     uint64_t context, size_t size_bytes) {
  const farblock_completion done = next_completion(&rig->pair, end);
  OK(done.status);
  CHECK(done.operation == operation && done.context == context && done.size_bytes == size_bytes);
  return done;
}

static farblock_completion expect(struct rig* rig, farblock_operation operation, uint64_t context,
                                  size_t size_bytes) {
  return expect_at(rig, &rig->pair.client, operation, context, size_bytes);
}

static void flush(struct rig* rig) {
  OK(farblock_endpoint_flush(rig->client, 99, 0));
  expect(rig, FARBLOCK_OP_FLUSH, 99, 0);
}

static void plain_and_tagged_messages_are_gathered_and_matched(struct rig* rig) {
  char first[] = "ab", second[] = "cd", got[8] = "";
  const farblock_slice parts[] = {{first, 2, NULL}, {second, 3, NULL}};
  const farblock_slice room = {got, sizeof got, NULL};
  OK(farblock_endpoint_receive(rig->server, &room, 1, 1));
  OK(farblock_endpoint_send(rig->client, parts, 2, 2, 0));
  expect(rig, FARBLOCK_OP_SEND, 2, 5);
  expect_at(rig, &rig->pair.server, FARBLOCK_OP_RECEIVE, 1, 5);
  SAME_TEXT(got, "abcd");

  OK(farblock_endpoint_receive_tagged(rig->server, 0x100, 0xf00, &room, 1, 3));
  OK(farblock_worker_receive_tagged(rig->pair.worker, 0x200, 0xf00, &room, 1, 4));
  OK(farblock_endpoint_send_tagged(rig->client, 0x2aa, &parts[1], 1, 0, FARBLOCK_POST_SILENT));
  CHECK(expect_at(rig, &rig->pair.server, FARBLOCK_OP_RECEIVE, 4, 3).tag == 0x2aa);
  OK(farblock_endpoint_send_tagged(rig->client, 0x1bb, NULL, 0, 0, FARBLOCK_POST_SILENT));
  CHECK(expect_at(rig, &rig->pair.server, FARBLOCK_OP_RECEIVE, 3, 0).tag == 0x1bb);

  OK(farblock_worker_receive_tagged(rig->pair.worker, 0, 0, &room, 1, 5));
  OK(farblock_worker_cancel_receive(rig->pair.worker, 5));
  FAILS(farblock_worker_cancel_receive(rig->pair.worker, 5), NOT_FOUND, "no unmatched receive");
  OK(farblock_endpoint_receive(rig->server, &room, 1, 6));
  OK(farblock_endpoint_cancel_receive(rig->server, 6));
  CHECK(next_completion(&rig->pair, &rig->pair.server).status == FARBLOCK_CANCELLED);
}

static void an_active_message_is_accepted_at_once_or_kept(struct rig* rig) {
  struct end* server = &rig->pair.server;
  const farblock_slice large = {own_bytes, REGION_BYTES, rig->own};
  const farblock_slice inbox = {rig->far_bytes, REGION_BYTES, rig->far};
  memset(own_bytes, 'a', REGION_BYTES);
  server->inbox = &inbox;
  OK(farblock_endpoint_send_active(rig->client, "now", 4, &large, 1, 1, 0));
  expect_at(rig, server, FARBLOCK_OP_RECEIVE, 4, REGION_BYTES);
  expect(rig, FARBLOCK_OP_SEND, 1, REGION_BYTES);
  CHECK(memcmp(rig->far_bytes, own_bytes, REGION_BYTES) == 0);

  server->inbox = NULL;
  memset(own_bytes, 'b', REGION_BYTES);
  OK(farblock_endpoint_send_active(rig->client, "later", 6, &large, 1, 2, 0));
  WAIT_UNTIL(rig->pair.worker, server->kept != NULL);
  SAME_TEXT(server->kept->header, "later");
  CHECK(server->kept->payload == NULL && server->kept->payload_bytes == REGION_BYTES);
  FAILS(farblock_message_accept(server->kept, NULL, 0, 0), INVALID_ARGUMENT, "whole payload");
  OK(farblock_message_accept(server->kept, &inbox, 1, 3));
  farblock_message_free(server->kept);
  expect_at(rig, server, FARBLOCK_OP_RECEIVE, 3, REGION_BYTES);
  expect(rig, FARBLOCK_OP_SEND, 2, REGION_BYTES);
  CHECK(memcmp(rig->far_bytes, own_bytes, REGION_BYTES) == 0);

  server->kept = NULL;
  OK(farblock_endpoint_send_active(rig->client, NULL, 0, &(farblock_slice){own_bytes, 2, NULL}, 1,
                                   0, FARBLOCK_POST_SILENT));
  WAIT_UNTIL(rig->pair.worker, server->kept != NULL);
  CHECK(server->kept->payload_bytes == 2 && memcmp(server->kept->payload, "bb", 2) == 0);
  farblock_message_free(server->kept);
}

static void writes_and_reads_move_the_bytes_that_they_name(struct rig* rig) {
  memcpy(own_bytes + 10, "written", 8);
  const farblock_slice text = {own_bytes + 10, 8, rig->own};
  const uint64_t before = farblock_endpoint_posted(rig->client);
  OK(farblock_endpoint_prepare(rig->client, &rig->remote));
  OK(farblock_endpoint_write(rig->client, &text, 1, &rig->remote, 100, 1, 0));
  OK(farblock_endpoint_write_with_immediate(rig->client, &text, 1, &rig->remote, 200, 77, 2, 0));
  OK(farblock_endpoint_read(rig->client, &(farblock_slice){own_bytes + 50, 5, rig->own}, 1,
                            &rig->remote, 103, 3, FARBLOCK_POST_FENCE));
  CHECK(farblock_endpoint_posted(rig->client) == before + 3);
  CHECK(farblock_endpoint_finished(rig->client) < before + 3);
  OK(farblock_worker_submit(rig->pair.worker));
  expect(rig, FARBLOCK_OP_WRITE, 1, 8);
  expect(rig, FARBLOCK_OP_WRITE, 2, 8);
  expect(rig, FARBLOCK_OP_READ, 3, 5);
  CHECK(farblock_endpoint_finished(rig->client) == before + 3);
  WAIT_UNTIL(rig->pair.worker, rig->pair.server.immediate != 0);
  CHECK(rig->pair.server.immediate == 77 && rig->pair.server.immediate_bytes == 8);
  SAME_TEXT(rig->far_bytes + 200, "written");
  SAME_TEXT(own_bytes + 50, "tten");
  farblock_counters counters = FARBLOCK_INIT(farblock_counters);
  OK(farblock_worker_get_counters(rig->pair.worker, &counters));
  CHECK(counters.work_requests >= 3);
}

static void a_batch_scatters_and_gathers_with_no_allocation(struct rig* rig) {
  enum { RANGES = 100 };
  farblock_batch_range ranges[RANGES];
  for (size_t i = 0; i < RANGES; ++i) {
    ranges[i] = (farblock_batch_range){{own_bytes + 2 * i, 1, rig->own}, &rig->remote, 999 - 3 * i};
  }
  for (char round = 0; round < 3; ++round) {
    for (size_t i = 0; i < RANGES; ++i) own_bytes[2 * i] = (char)(i + round);
    const size_t before = allocations_of_this_thread();
    OK(farblock_endpoint_write_batch(rig->client, ranges, RANGES, 1, 0));
    CHECK(round == 0 || allocations_of_this_thread() == before);
    expect(rig, FARBLOCK_OP_WRITE, 1, RANGES);
    flush(rig);
    memset(own_bytes, 0, 2 * RANGES);
    OK(farblock_endpoint_read_batch(rig->client, ranges, RANGES, 2, 0));
    expect(rig, FARBLOCK_OP_READ, 2, RANGES);
    for (size_t i = 0; i < RANGES; ++i) {
      CHECK(own_bytes[2 * i] == (char)(i + round) &&
            rig->far_bytes[999 - 3 * i] == own_bytes[2 * i]);
    }
  }
  OK(farblock_endpoint_write_batch(rig->client, NULL, 0, 3, 0));
  expect(rig, FARBLOCK_OP_WRITE, 3, 0);

  FAILS(farblock_endpoint_read_batch(rig->client, NULL, 1, 0, 0), INVALID_ARGUMENT, "`ranges`");
  FAILS(farblock_endpoint_read_batch(rig->client, ranges, FARBLOCK_MAX_BATCH_RANGES + 1, 0, 0),
        INVALID_ARGUMENT, "FARBLOCK_MAX_BATCH_RANGES");
  ranges[7].remote = NULL;
  FAILS(farblock_endpoint_read_batch(rig->client, ranges, RANGES, 0, 0), INVALID_ARGUMENT,
        "needs its remote region");
}

static void atomics_give_the_old_value(struct rig* rig) {
  OK(farblock_endpoint_atomic_write(rig->client, &rig->remote, 16, 40, 1, 0));
  OK(farblock_endpoint_fetch_add(rig->client, &rig->remote, 16, 2, 2, FARBLOCK_POST_FENCE));
  OK(farblock_endpoint_compare_swap(rig->client, &rig->remote, 16, 41, 1, 3, FARBLOCK_POST_FENCE));
  OK(farblock_endpoint_compare_swap(rig->client, &rig->remote, 16, 42, 7, 4, FARBLOCK_POST_FENCE));
  expect(rig, FARBLOCK_OP_ATOMIC_WRITE, 1, 8);
  CHECK(expect(rig, FARBLOCK_OP_FETCH_ADD, 2, 8).old_value == 40);
  CHECK(expect(rig, FARBLOCK_OP_COMPARE_SWAP, 3, 8).old_value == 42);
  CHECK(expect(rig, FARBLOCK_OP_COMPARE_SWAP, 4, 8).old_value == 42);
  CHECK(rig->far_bytes[16] == 7);
  uint64_t old_value = 0;
  const bool at_once =
      farblock_endpoint_try_fetch_add(rig->client, &rig->remote, 16, 2, &old_value);
  CHECK(old_value == (at_once ? 7 : 0));
  CHECK(farblock_endpoint_try_compare_swap(rig->client, &rig->remote, 16, 9, 5, NULL) == at_once);
  CHECK(rig->far_bytes[16] == (at_once ? 5 : 7));
  CHECK(!farblock_endpoint_try_fetch_add(NULL, &rig->remote, 16, 2, NULL));
  FAILS(farblock_endpoint_fetch_add(rig->client, &rig->remote, 4, 1, 0, 0), INVALID_ARGUMENT,
        "multiple of 8");
}

static void a_mapped_file_takes_a_persistent_flush_unless_it_is_in_ram(struct rig* rig) {
  FAILS(farblock_endpoint_flush_persistent(rig->client, &rig->remote, 0, 8, 0, 0), UNSUPPORTED,
        "not persistent");
  farblock_region* file;
  OK(farblock_region_map_file(rig->pair.domain, "file", 4096, FARBLOCK_ACCESS_WRITE, &file));
  CHECK(unlink("file") == 0);
  const farblock_remote_region remote = remote_of(file);
  CHECK(remote.size_bytes == 4096 && remote.access == FARBLOCK_ACCESS_WRITE);
  FAILS(farblock_endpoint_read(rig->client, NULL, 0, &remote, 0, 0, 0), ACCESS_DENIED, "grant");
  const farblock_status status =
      farblock_endpoint_flush_persistent(rig->client, &remote, 8, 16, 1, 0);
  CHECK(status == (remote.persistent ? FARBLOCK_OK : FARBLOCK_UNSUPPORTED));
  if (remote.persistent) expect(rig, FARBLOCK_OP_FLUSH, 1, 16);
  farblock_region_free(file);
}

static farblock_status write_slice(struct rig* rig, farblock_slice slice, uint64_t offset_bytes) {
  return farblock_endpoint_write(rig->client, &slice, 1, &rig->remote, offset_bytes, 0, 0);
}

static void a_wrong_post_starts_nothing_and_says_why(struct rig* rig) {
  const uint64_t before = farblock_endpoint_posted(rig->client);
  FAILS(write_slice(rig, (farblock_slice){own_bytes, 8, NULL}, 0), INVALID_ARGUMENT,
        "farblock_endpoint_write: invalid argument; each slice must lie inside its region");
  FAILS(write_slice(rig, (farblock_slice){own_bytes + 1, REGION_BYTES, rig->own}, 0),
        INVALID_ARGUMENT, "inside its region");
  FAILS(write_slice(rig, (farblock_slice){own_bytes, 8, rig->far}, 0), INVALID_ARGUMENT, "inside");
  FAILS(write_slice(rig, (farblock_slice){NULL, 8, rig->own}, 0), INVALID_ARGUMENT, "inside");
  FAILS(write_slice(rig, (farblock_slice){own_bytes, 8, rig->own}, REGION_BYTES - 7), OUT_OF_RANGE,
        "remote region");
  FAILS(farblock_endpoint_write(rig->client, NULL, 0, NULL, 0, 0, 0), INVALID_ARGUMENT, "`remote`");
  FAILS(farblock_endpoint_send(rig->client, NULL, 1, 0, 0), INVALID_ARGUMENT, "`slices` is NULL");
  const farblock_slice many[FARBLOCK_MAX_SLICES + 1] = {{0}};
  FAILS(farblock_endpoint_send(rig->client, many, FARBLOCK_MAX_SLICES + 1, 0, 0), INVALID_ARGUMENT,
        "FARBLOCK_MAX_SLICES");
  FAILS(farblock_endpoint_flush(rig->client, 0, UNKNOWN_FLAG), UNSUPPORTED, "`flags`");
  FAILS(farblock_endpoint_send_active(rig->client, NULL, 1, NULL, 0, 0, 0), INVALID_ARGUMENT,
        "`header` is NULL");
  CHECK(farblock_endpoint_posted(rig->client) == before);

  for (int i = 0; i < SLOTS; ++i) OK(farblock_endpoint_flush(rig->client, i, 0));
  FAILS(farblock_endpoint_flush(rig->client, 0, 0), QUEUE_FULL, "try again");
  for (int i = 0; i < SLOTS; ++i) expect(rig, FARBLOCK_OP_FLUSH, i, 0);
}

static void wrong_regions_are_refused(struct rig* rig) {
  farblock_domain* domain = rig->pair.domain;
  farblock_region* region;
  FAILS(farblock_region_allocate(domain, 8, 4, &region), UNSUPPORTED, "`access`");
  FAILS(farblock_region_allocate(domain, 0, 0, &region), INVALID_ARGUMENT, "cannot be empty");
  FAILS(farblock_region_register(domain, NULL, 8, 0, -1, 0, &region), INVALID_ARGUMENT, "`data`");
  FAILS(farblock_region_register(domain, own_bytes, 8, FARBLOCK_REGION_PERSISTENT, -1, 0, &region),
        UNSUPPORTED, "cannot persist");
  farblock_remote_region remote;
  FAILS(farblock_remote_region_parse("short", 5, &remote), INVALID_ARGUMENT, "not a region's");
  FAILS(farblock_region_get_descriptor(rig->far, own_bytes, 31), INVALID_ARGUMENT, "capacity");
}

static void a_region_is_withdrawn_once_nothing_uses_it(struct rig* rig) {
  OK(farblock_endpoint_receive(rig->server, &(farblock_slice){rig->far_bytes, 8, rig->far}, 1, 1));
  FAILS(farblock_region_withdraw(rig->far), BUSY, "can still touch it");
  OK(farblock_endpoint_cancel_receive(rig->server, 1));
  while (farblock_region_withdraw(rig->far) != FARBLOCK_OK) {
    OK(farblock_worker_poll(rig->pair.worker, NULL));
  }
  OK(farblock_endpoint_fetch_add(rig->client, &rig->remote, 0, 1, 2, 0));
  CHECK(next_completion(&rig->pair, &rig->pair.client).status == FARBLOCK_ACCESS_DENIED);
  // The connection was made with FARBLOCK_ENDPOINT_END_ON_ANY_FAILURE.
  WAIT_UNTIL(rig->pair.worker, rig->pair.client.closed);
}

void test_operations(const char* address) {
  struct rig rig;
  listen_on(&rig.pair, address, (farblock_listen_options){0});
  const farblock_endpoint_options shallow = {.struct_size = sizeof shallow,
                                             .flags = FARBLOCK_ENDPOINT_END_ON_ANY_FAILURE,
                                             .depth = SLOTS,
                                             .timeout_ms = FARBLOCK_FOREVER,
                                             .keep_alive_ms = FARBLOCK_FOREVER};
  const farblock_connect_options options = {.struct_size = sizeof options, .endpoint = &shallow};
  connect_ends(&rig.pair, &options);
  rig.client = rig.pair.client.endpoint;
  rig.server = rig.pair.server.endpoint;
  OK(farblock_region_register(rig.pair.domain, own_bytes, REGION_BYTES, FARBLOCK_REGION_NO_PIN, -1,
                              0, &rig.own));
  OK(farblock_region_allocate(rig.pair.domain, REGION_BYTES, FARBLOCK_ACCESS_READ_WRITE, &rig.far));
  CHECK(farblock_region_data(rig.own) == own_bytes);
  CHECK(farblock_region_size(rig.far) == REGION_BYTES);
  rig.far_bytes = farblock_region_data(rig.far);
  rig.remote = remote_of(rig.far);

  plain_and_tagged_messages_are_gathered_and_matched(&rig);
  an_active_message_is_accepted_at_once_or_kept(&rig);
  writes_and_reads_move_the_bytes_that_they_name(&rig);
  a_batch_scatters_and_gathers_with_no_allocation(&rig);
  atomics_give_the_old_value(&rig);
  a_mapped_file_takes_a_persistent_flush_unless_it_is_in_ram(&rig);
  a_wrong_post_starts_nothing_and_says_why(&rig);
  wrong_regions_are_refused(&rig);
  a_region_is_withdrawn_once_nothing_uses_it(&rig);

  free_pair(&rig.pair);
  farblock_region_free(rig.own);
  farblock_region_free(rig.far);
}
