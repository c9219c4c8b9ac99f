#include "pair.h"

#include <stdio.h>

static struct end* end_of(void* user_data, const farblock_endpoint* endpoint) {
  struct end* end = user_data;
  CHECK(end->endpoint == endpoint);
  return end;
}

static void record_connected(void* user_data, farblock_endpoint* endpoint) {
  end_of(user_data, endpoint)->connected = true;
}

static void record_completion(void* user_data, farblock_endpoint* endpoint,
                              const farblock_completion* completion) {
  struct end* end = end_of(user_data, endpoint);
  CHECK(end->completed - end->taken < MAX_RECORDED);
  end->completions[end->completed++ % MAX_RECORDED] = *completion;
}

static void record_message(void* user_data, farblock_endpoint* endpoint,
                           const farblock_message* message) {
  struct end* end = end_of(user_data, endpoint);
  if (end->inbox != NULL) {
    OK(farblock_message_accept(message, end->inbox, 1, message->header_bytes));
  } else {
    OK(farblock_message_keep(message, &end->kept));
  }
}

static void record_immediate(void* user_data, farblock_endpoint* endpoint, uint32_t immediate,
                             size_t size_bytes) {
  struct end* end = end_of(user_data, endpoint);
  end->immediate = immediate;
  end->immediate_bytes = size_bytes;
}

static void record_error(void* user_data, farblock_endpoint* endpoint, farblock_status status,
                         const char* text) {
  struct end* end = end_of(user_data, endpoint);
  end->error = status;
  snprintf(end->error_text, sizeof end->error_text, "%s", text);
}

static void record_closed(void* user_data, farblock_endpoint* endpoint) {
  struct end* end = end_of(user_data, endpoint);
  end->closed = true;
  end->endpoint = NULL;
}

const farblock_handler recorder = {.struct_size = sizeof recorder,
                                   .on_connected = record_connected,
                                   .on_completion = record_completion,
                                   .on_message = record_message,
                                   .on_immediate = record_immediate,
                                   .on_error = record_error,
                                   .on_closed = record_closed};

static void record_request(void* user_data, farblock_request* request) {
  struct pair* pair = user_data;
  CHECK(pair->request == NULL);
  pair->request = request;
}

void listen_on(struct pair* pair, const char* address, farblock_listen_options options) {
  *pair = (struct pair){0};
  OK(farblock_domain_open(address, NULL, &pair->domain));
  OK(farblock_worker_create(pair->domain, &pair->worker));
  options.struct_size = sizeof options;
  options.on_request = record_request;
  options.user_data = pair;
  OK(farblock_worker_listen(pair->worker, address, &options, &pair->listener));
}

void dial(struct pair* pair, const farblock_connect_options* options) {
  pair->client = (struct end){0};
  OK(farblock_worker_connect(pair->worker, farblock_listener_address(pair->listener), &recorder,
                             &pair->client, options, &pair->client.endpoint));
}

farblock_request* take_request(struct pair* pair) {
  WAIT_UNTIL(pair->worker, pair->request != NULL || pair->client.closed);
  farblock_request* request = pair->request;
  CHECK(request != NULL);
  pair->request = NULL;
  return request;
}

void connect_ends(struct pair* pair, const farblock_connect_options* options) {
  dial(pair, options);
  pair->server = (struct end){0};
  OK(farblock_request_accept(take_request(pair), &recorder, &pair->server, NULL,
                             &pair->server.endpoint));
  WAIT_UNTIL(pair->worker,
             (pair->client.connected && pair->server.connected) || pair->client.closed);
  CHECK(!pair->client.closed);
}

farblock_completion next_completion(struct pair* pair, struct end* end) {
  WAIT_UNTIL(pair->worker, end->completed != end->taken || end->closed);
  CHECK(end->completed != end->taken);
  return end->completions[end->taken++ % MAX_RECORDED];
}

void free_pair(struct pair* pair) {
  farblock_domain_close(pair->domain);
  farblock_worker_free(pair->worker);
  farblock_listener_close(pair->listener);
}

farblock_remote_region remote_of(const farblock_region* region) {
  uint8_t descriptor[FARBLOCK_DESCRIPTOR_BYTES];
  farblock_remote_region remote;
  OK(farblock_region_get_descriptor(region, descriptor, sizeof descriptor));
  OK(farblock_remote_region_parse(descriptor, sizeof descriptor, &remote));
  return remote;
}
