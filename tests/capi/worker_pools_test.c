// A server on a pool's threads, and its clients.
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "pair.h"

enum { SERVED_BYTES = 1 << 20, FETCH_LIMIT_BYTES = 1 << 16, ADDERS = 3, ADDS = 50 };
enum { REFUSED_ID = 1, OVERLONG_ID = 2 };

/// What a handler hands to the test's thread.
struct mailbox {
  sem_t posted;
  farblock_shared_endpoint* _Atomic endpoint;
  farblock_shared_message* message;
  uint32_t immediate;
};

struct service {
  farblock_worker_pool* pool;
  farblock_server* server;
  farblock_region* region;
  farblock_region* local;
  struct mailbox mailbox;
  atomic_int sessions;
  atomic_size_t echoes;
};

/// The server's state for one connection.
struct session {
  struct service* service;
  uint64_t client_id;
};

static void await(struct mailbox* mailbox) { CHECK(sem_wait(&mailbox->posted) == 0); }

static farblock_status admit(void* user_data, const farblock_connection_info* peer,
                             farblock_answer* answer) {
  struct service* service = user_data;
  CHECK(answer->user_data == service && peer->struct_size == sizeof *peer);
  if (peer->client_id == REFUSED_ID) {
    snprintf(answer->reason, sizeof answer->reason, "not you");
    return FARBLOCK_ACCESS_DENIED;
  }
  struct session* session = malloc(sizeof *session);
  CHECK(session != NULL);
  *session = (struct session){service, peer->client_id};
  ++service->sessions;
  answer->user_data = session;
  answer->private_data_bytes = peer->client_id == OVERLONG_ID ? 5000 : FARBLOCK_DESCRIPTOR_BYTES;
  return farblock_region_get_descriptor(service->region, answer->private_data,
                                        sizeof answer->private_data);
}

static void share_endpoint(void* user_data, const farblock_shared_endpoint* endpoint) {
  struct mailbox* mailbox = &((struct session*)user_data)->service->mailbox;
  farblock_shared_endpoint* shared;
  OK(farblock_shared_endpoint_share(endpoint, &shared));
  mailbox->endpoint = shared;
  sem_post(&mailbox->posted);
}

static void keep_message(void* mailbox, const farblock_shared_endpoint* endpoint,
                         const farblock_shared_message* message) {
  (void)endpoint;
  OK(farblock_shared_message_keep(message, &((struct mailbox*)mailbox)->message));
  FAILS(farblock_shared_message_accept(message, NULL, 0), INVALID_ARGUMENT, "has been kept");
  sem_post(&((struct mailbox*)mailbox)->posted);
}

/// Echoes a payload that is here. Takes a larger one into the region, and answers with no payload.
static void echo(void* user_data, const farblock_shared_endpoint* endpoint,
                 const farblock_shared_message* message) {
  struct service* service = ((struct session*)user_data)->service;
  const farblock_region* region = service->region;
  const bool is_here = message->payload != NULL;
  CHECK(is_here == (message->payload_bytes <= FETCH_LIMIT_BYTES));
  const farblock_slice all = {farblock_region_data(region), SERVED_BYTES, region};
  if (!is_here) OK(farblock_shared_message_accept(message, &all, 1));
  ++service->echoes;  // It also shows ThreadSanitizer the order that shm hides from it.
  const farblock_slice payload = {(void*)message->payload, message->payload_bytes, NULL};
  OK(farblock_shared_endpoint_send_active_copy(endpoint, message->header, message->header_bytes,
                                               &payload, is_here));
}

static void note_immediate(void* user_data, const farblock_shared_endpoint* endpoint,
                           uint32_t immediate, size_t size_bytes) {
  (void)endpoint;
  struct mailbox* mailbox = &((struct session*)user_data)->service->mailbox;
  mailbox->immediate = immediate + (uint32_t)size_bytes;
  sem_post(&mailbox->posted);
}

static void end_session(void* user_data, const farblock_shared_endpoint* endpoint) {
  struct session* session = user_data;
  CHECK((endpoint == NULL) == (session->client_id == OVERLONG_ID));
  --session->service->sessions;
  free(session);
}

static farblock_status connect_as(struct service* service, uint64_t client_id,
                                  const farblock_shared_handler* handler, void* user_data,
                                  farblock_shared_endpoint** endpoint) {
  const farblock_connect_options options = {.struct_size = sizeof options, .client_id = client_id};
  return farblock_worker_pool_connect(service->pool, farblock_server_address(service->server),
                                      handler, user_data, &options, endpoint);
}

static void the_handler_answers_messages_of_any_size(struct service* service,
                                                     const farblock_shared_endpoint* client,
                                                     struct mailbox* answers) {
  char* bytes = farblock_region_data(service->local);
  for (size_t i = 0; i < SERVED_BYTES; ++i) bytes[i] = (char)(i % 251);
  const size_t sizes[] = {5, FETCH_LIMIT_BYTES, SERVED_BYTES};
  for (size_t i = 0; i < 3; ++i) {
    const farblock_slice payload = {bytes, sizes[i], service->local};
    OK(farblock_shared_endpoint_send_active(client, "head", 5, &payload, 1, 0));
    await(answers);
    CHECK(service->echoes == i + 1);
    const farblock_shared_message* answer = answers->message;
    SAME_TEXT(answer->header, "head");
    CHECK(answer->payload_bytes == (i < 2 ? sizes[i] : 0));
    const void* arrived = i < 2 ? answer->payload : farblock_region_data(service->region);
    CHECK(memcmp(arrived, bytes, sizes[i]) == 0);
    OK(farblock_shared_endpoint_check(answer->endpoint));
    farblock_shared_message_free(answers->message);
  }
}

static void receives_block_until_a_message_or_the_timeout(const farblock_shared_endpoint* client,
                                                          const farblock_shared_endpoint* server) {
  char text[] = "hello", got[8] = "";
  const farblock_slice said = {text, sizeof text, NULL}, room = {got, sizeof got, NULL};
  farblock_completion done;
  FAILS(farblock_shared_endpoint_receive(server, &room, 1, 1000, NULL), TIMED_OUT, "timed out");
  OK(farblock_shared_endpoint_send(client, &said, 1, 0));
  OK(farblock_shared_endpoint_receive(server, &room, 1, FARBLOCK_FOREVER, &done));
  CHECK(done.size_bytes == sizeof text);
  SAME_TEXT(got, "hello");
  OK(farblock_shared_endpoint_send_tagged(server, 0x1aa, &said, 1, 0));
  FAILS(farblock_shared_endpoint_receive_tagged(client, 0x100, 0xf00, NULL, 0, FARBLOCK_FOREVER,
                                                &done),
        TRUNCATED, "longer than its buffer");
  CHECK(done.tag == 0x1aa && done.size_bytes == sizeof text);
}

static void reads_see_earlier_writes(struct service* service,
                                     const farblock_shared_endpoint* client,
                                     const farblock_remote_region* remote) {
  char* bytes = farblock_region_data(service->local);
  memcpy(bytes, "abcd", 4);
  const farblock_slice two = {bytes, 2, service->local}, back = {bytes + 8, 6, service->local};
  farblock_batch_range swapped[] = {{{bytes + 2, 1, service->local}, remote, 105},
                                    {{bytes + 3, 1, service->local}, remote, 104}};
  OK(farblock_shared_endpoint_write(client, &two, 1, remote, 100, FARBLOCK_POST_SILENT));
  OK(farblock_shared_endpoint_write_with_immediate(client, &two, 1, remote, 102, 70, 0));
  OK(farblock_shared_endpoint_write_batch(client, swapped, 2, 0));
  OK(farblock_shared_endpoint_flush(client, 0));
  OK(farblock_shared_endpoint_read(client, &back, 1, remote, 100, 0));
  CHECK(memcmp(back.data, "ababdc", 6) == 0);
  swapped[0].offset_bytes = 100;
  swapped[1].offset_bytes = 101;
  OK(farblock_shared_endpoint_read_batch(client, swapped, 2, 0));
  CHECK(memcmp(bytes, "abab", 4) == 0);
  await(&service->mailbox);
  CHECK(service->mailbox.immediate == 72);
  FAILS(farblock_shared_endpoint_flush_persistent(client, remote, 0, 8, 0), UNSUPPORTED,
        "not persistent");
}

struct adder {
  const farblock_shared_endpoint* endpoint;
  const farblock_remote_region* remote;
};

static void* add_ones(void* argument) {
  const struct adder* adder = argument;
  for (int i = 0; i < ADDS; ++i) {
    OK(farblock_shared_endpoint_fetch_add(adder->endpoint, adder->remote, 8, 1, 0, NULL));
  }
  return NULL;
}

static void threads_share_an_endpoint(const farblock_shared_endpoint* client,
                                      const farblock_remote_region* remote) {
  OK(farblock_shared_endpoint_atomic_write(client, remote, 8, 1000, 0));
  struct adder adder = {client, remote};
  pthread_t threads[ADDERS];
  for (int i = 0; i < ADDERS; ++i) CHECK(pthread_create(&threads[i], NULL, add_ones, &adder) == 0);
  for (int i = 0; i < ADDERS; ++i) pthread_join(threads[i], NULL);
  uint64_t old = 0;
  OK(farblock_shared_endpoint_compare_swap(client, remote, 8, 1000 + ADDERS * ADDS, 5, 0, &old));
  CHECK(old == 1000 + ADDERS * ADDS);
  OK(farblock_shared_endpoint_fetch_add(client, remote, 8, 1, 0, &old));
  CHECK(old == 5);
  FAILS(farblock_shared_endpoint_fetch_add(client, remote, 8, 1, FARBLOCK_POST_SILENT, &old),
        INVALID_ARGUMENT, "`old_value`");
}

static void one_client_does_everything(struct service* service) {
  struct mailbox answers = {0};
  sem_init(&answers.posted, 0, 0);
  const farblock_shared_handler keeper = {.struct_size = sizeof keeper, .on_message = keep_message};
  farblock_shared_endpoint* client;
  OK(connect_as(service, 42, &keeper, &answers, &client));
  await(&service->mailbox);
  farblock_shared_endpoint* server = service->mailbox.endpoint;
  farblock_connection_info info = FARBLOCK_INIT(farblock_connection_info);
  OK(farblock_shared_endpoint_get_info(server, &info));
  CHECK(info.client_id == 42);
  OK(farblock_shared_endpoint_get_info(client, &info));
  farblock_remote_region remote;
  OK(farblock_remote_region_parse(info.peer_data, info.peer_data_bytes, &remote));

  the_handler_answers_messages_of_any_size(service, client, &answers);
  receives_block_until_a_message_or_the_timeout(client, server);
  reads_see_earlier_writes(service, client, &remote);
  threads_share_an_endpoint(client, &remote);

  farblock_shared_endpoint_close(client);
  FAILS(farblock_shared_endpoint_flush(client, 0), DISCONNECTED, "");
  farblock_shared_endpoint_free(client);
  farblock_shared_endpoint_free(server);
  sem_destroy(&answers.posted);
}

static void an_operation_that_fails_with_its_connection_has_the_cause(struct service* service) {
  farblock_shared_endpoint* client;
  OK(connect_as(service, 42, NULL, NULL, &client));
  await(&service->mailbox);
  farblock_shared_endpoint_abort(service->mailbox.endpoint);
  farblock_shared_endpoint_free(service->mailbox.endpoint);
  FAILS(farblock_shared_endpoint_receive(client, NULL, 0, FARBLOCK_FOREVER, NULL), DISCONNECTED,
        "lost the connection");
  FAILS(farblock_shared_endpoint_check(client), DISCONNECTED, "lost the connection");
  farblock_shared_endpoint_free(client);
}

static void an_exception_from_a_handler_ends_its_connection(struct service* service) {
  farblock_shared_handler throwing = FARBLOCK_INIT(farblock_shared_handler);
  throwing.on_connected = throw_in_shared_event;
  const farblock_serve_options options = {.struct_size = sizeof options, .handler = &throwing};
  farblock_server* server;
  OK(farblock_worker_pool_serve(service->pool, NULL, &options, &server));
  farblock_shared_endpoint* client;
  farblock_status status = farblock_worker_pool_connect(
      service->pool, farblock_server_address(server), NULL, NULL, NULL, &client);
  // The end may come before the client has seen the connection made.
  if (status == FARBLOCK_OK) {
    status = farblock_shared_endpoint_receive(client, NULL, 0, FARBLOCK_FOREVER, NULL);
  }
  CHECK(status == FARBLOCK_DISCONNECTED || status == FARBLOCK_CANCELLED ||
        status == FARBLOCK_REFUSED);
  farblock_shared_endpoint_free(client);
  farblock_server_close(server);
}

void test_worker_pools(const char* address) {
  struct service service = {0};
  sem_init(&service.mailbox.posted, 0, 0);
  farblock_domain* domain;
  OK(farblock_domain_open(address, NULL, &domain));
  OK(farblock_region_allocate(domain, SERVED_BYTES, FARBLOCK_ACCESS_READ_WRITE, &service.region));
  OK(farblock_region_allocate(domain, SERVED_BYTES, FARBLOCK_ACCESS_LOCAL, &service.local));
  const unsigned no_such_cpu = 100000;
  farblock_worker_pool_options threads = {.struct_size = sizeof threads, .cpus = &no_such_cpu};
  FAILS(farblock_worker_pool_create(domain, &threads, &service.pool), INVALID_ARGUMENT, "100000");
  threads = (farblock_worker_pool_options){.struct_size = sizeof threads, .workers = 2};
  OK(farblock_worker_pool_create(domain, &threads, &service.pool));
  farblock_domain_close(domain);

  const farblock_shared_handler handler = {.struct_size = sizeof handler,
                                           .on_connected = share_endpoint,
                                           .on_message = echo,
                                           .on_immediate = note_immediate,
                                           .on_closed = end_session,
                                           .fetch_limit_bytes = FETCH_LIMIT_BYTES};
  const farblock_serve_options options = {.struct_size = sizeof options,
                                          .handler = &handler,
                                          .on_request = admit,
                                          .user_data = &service};
  OK(farblock_worker_pool_serve(service.pool, address, &options, &service.server));

  farblock_shared_endpoint* refused;
  FAILS(connect_as(&service, REFUSED_ID, NULL, NULL, &refused), ACCESS_DENIED, "not you");
  FAILS(connect_as(&service, OVERLONG_ID, NULL, NULL, &refused), INVALID_ARGUMENT, "too long");
  one_client_does_everything(&service);
  an_operation_that_fails_with_its_connection_has_the_cause(&service);
  an_exception_from_a_handler_ends_its_connection(&service);

  farblock_worker_pool_free(service.pool);
  farblock_server_close(service.server);
  CHECK(service.sessions == 0);
  farblock_region_free(service.region);
  farblock_region_free(service.local);
  sem_destroy(&service.mailbox.posted);
}
