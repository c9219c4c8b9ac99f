// The fabric from C: a board of words in the server's memory. Each client reserves slots with one
// atomic, and fills them with one batch. The server prints the board at its end.
//
//   cc fabric.c -o fabric $(pkg-config --cflags --libs farblock)
//   ./fabric server shm:board.sock 2 &      # Serves 2 clients.
//   ./fabric client shm:board.sock hello from
//   ./fabric client shm:board.sock plain C
#include <farblock/farblock.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SLOTS = 64, SLOT_BYTES = 32 };

struct board {
  uint64_t used_slots;
  char slots[SLOTS][SLOT_BYTES];
};

static void die(const char* why) {
  fprintf(stderr, "%s\n", why);
  exit(1);
}

static void must(farblock_status status) {
  if (status != FARBLOCK_OK) die(farblock_last_error());
}

// ---- The server only hands out its region's descriptor, and keeps polling. ----

struct server {
  farblock_region* board;
  long clients_left;
};

static void on_client_left(void* user_data, farblock_endpoint* endpoint) {
  (void)endpoint;
  struct server* server = user_data;
  --server->clients_left;
}

static void on_request(void* user_data, farblock_request* request) {
  struct server* server = user_data;
  uint8_t descriptor[FARBLOCK_DESCRIPTOR_BYTES];
  must(farblock_region_get_descriptor(server->board, descriptor, sizeof descriptor));
  const farblock_endpoint_options options = {.struct_size = sizeof options,
                                             .private_data = descriptor,
                                             .private_data_bytes = sizeof descriptor};
  const farblock_handler handler = {.struct_size = sizeof handler, .on_closed = on_client_left};
  if (farblock_request_accept(request, &handler, server, &options, NULL) != FARBLOCK_OK) {
    fprintf(stderr, "%s\n", farblock_last_error());  // That peer has left. Others may come.
  }
}

static void serve(farblock_domain* domain, farblock_worker* worker, const char* address,
                  long clients) {
  struct server server = {.clients_left = clients};
  must(farblock_region_allocate(domain, sizeof(struct board), FARBLOCK_ACCESS_READ_WRITE,
                                &server.board));
  const farblock_listen_options options = {
      .struct_size = sizeof options, .on_request = on_request, .user_data = &server};
  farblock_listener* listener;
  must(farblock_worker_listen(worker, address, &options, &listener));
  printf("ready %s\n", farblock_listener_address(listener));
  fflush(stdout);
  while (server.clients_left > 0) must(farblock_worker_wait(worker, FARBLOCK_FOREVER, NULL));
  farblock_listener_close(listener);

  // Peers wrote all of this, so trust neither the count nor a word's final zero.
  const struct board* board = farblock_region_data(server.board);
  for (uint64_t slot = 0; slot < board->used_slots && slot < SLOTS; ++slot) {
    printf("%.*s\n", SLOT_BYTES, board->slots[slot]);
  }
  farblock_region_free(server.board);
}

// ---- The client goes from step to step in its handler. ----

struct client {
  farblock_region* words;  // One in each SLOT_BYTES.
  size_t count;
  farblock_remote_region board;
  uint64_t first_slot;
  bool closed;
};

static void reserve_slots(void* user_data, farblock_endpoint* endpoint) {
  struct client* client = user_data;
  farblock_connection_info info = FARBLOCK_INIT(farblock_connection_info);
  must(farblock_endpoint_get_info(endpoint, &info));
  must(farblock_remote_region_parse(info.peer_data, info.peer_data_bytes, &client->board));
  must(farblock_endpoint_fetch_add(endpoint, &client->board, offsetof(struct board, used_slots),
                                   client->count, 0, 0));
}

static void fill_slots(struct client* client, farblock_endpoint* endpoint) {
  if (client->first_slot > SLOTS - client->count) die("the board is full");
  farblock_batch_range ranges[SLOTS];
  for (size_t i = 0; i < client->count; ++i) {
    char* word = (char*)farblock_region_data(client->words) + i * SLOT_BYTES;
    ranges[i] = (farblock_batch_range){
        .local = {word, strlen(word), client->words},
        .remote = &client->board,
        .offset_bytes = offsetof(struct board, slots) + (client->first_slot + i) * SLOT_BYTES};
  }
  // Only the flush's completion proves that the words have arrived, so the batch needs none.
  must(farblock_endpoint_write_batch(endpoint, ranges, client->count, 0, FARBLOCK_POST_SILENT));
  must(farblock_endpoint_flush(endpoint, 0, 0));
}

static void on_completion(void* user_data, farblock_endpoint* endpoint,
                          const farblock_completion* completion) {
  struct client* client = user_data;
  if (completion->status != FARBLOCK_OK) die(farblock_describe(completion->status));
  if (completion->operation == FARBLOCK_OP_FETCH_ADD) {
    client->first_slot = completion->old_value;
    fill_slots(client, endpoint);
  } else {
    printf("wrote %zu words from slot %" PRIu64 "\n", client->count, client->first_slot);
    farblock_endpoint_close(endpoint);
  }
}

static void on_error(void* user_data, farblock_endpoint* endpoint, farblock_status status,
                     const char* text) {
  (void)user_data, (void)endpoint, (void)status;
  die(text);
}

static void on_closed(void* user_data, farblock_endpoint* endpoint) {
  (void)endpoint;
  struct client* client = user_data;
  client->closed = true;
}

static void post_words(farblock_domain* domain, farblock_worker* worker, const char* address,
                       char** words, size_t count) {
  struct client client = {.count = count};
  must(farblock_region_allocate(domain, count * SLOT_BYTES, FARBLOCK_ACCESS_LOCAL, &client.words));
  for (size_t i = 0; i < count; ++i) {
    if (strlen(words[i]) >= SLOT_BYTES) die("a word is too long for its slot");
    memcpy((char*)farblock_region_data(client.words) + i * SLOT_BYTES, words[i], strlen(words[i]));
  }
  const farblock_handler handler = {.struct_size = sizeof handler,
                                    .on_connected = reserve_slots,
                                    .on_completion = on_completion,
                                    .on_error = on_error,
                                    .on_closed = on_closed};
  must(farblock_worker_connect(worker, address, &handler, &client, NULL, NULL));
  while (!client.closed) must(farblock_worker_wait(worker, FARBLOCK_FOREVER, NULL));
  farblock_region_free(client.words);
}

int main(int argc, char** argv) {
  const bool is_server = argc == 4 && strcmp(argv[1], "server") == 0;
  const bool is_client = argc >= 4 && argc - 3 <= SLOTS && strcmp(argv[1], "client") == 0;
  if (!is_server && !is_client) {
    fprintf(stderr, "usage: %s server ADDRESS CLIENTS | client ADDRESS WORD...\n", argv[0]);
    return 2;
  }
  farblock_domain* domain;
  farblock_worker* worker;
  must(farblock_domain_open(argv[2], NULL, &domain));
  must(farblock_worker_create(domain, &worker));
  if (is_server) {
    serve(domain, worker, argv[2], strtol(argv[3], NULL, 10));
  } else {
    post_words(domain, worker, argv[2], argv + 3, (size_t)argc - 3);
  }
  farblock_worker_free(worker);
  farblock_domain_close(domain);
  return 0;
}
