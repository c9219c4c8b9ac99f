// The loads in C. in_cpp.cpp has the same steps.
#include <farblock/farblock.h>

#include "load.h"

static void must(farblock_status status) {
  if (status != FARBLOCK_OK) load_fails(farblock_last_error());
}

void disk_in_c(struct load* load) {
  farblock_disk* disk;
  farblock_buffer* buffer;
  farblock_queue* queue;
  farblock_disk_info info = FARBLOCK_INIT(farblock_disk_info);
  must(farblock_disk_open(load->address, NULL, &disk));
  must(farblock_disk_get_info(disk, &info));
  must(farblock_buffer_allocate(disk, LOAD_DEPTH * load->size_bytes, &buffer));
  must(farblock_queue_open(disk, LOAD_DEPTH, &queue));
  char* pages = farblock_buffer_data(buffer);
  uint64_t state = 1;
  farblock_io_completion done[LOAD_DEPTH];
  size_t count = LOAD_DEPTH;
  for (size_t i = 0; i < count; ++i) done[i] = (farblock_io_completion){.tag = i};
  while (load_goes_on(load)) {
    for (size_t i = 0; i < count; ++i) {
      if (done[i].status != FARBLOCK_OK) load_fails(farblock_describe(done[i].status));
      const farblock_segment page = {pages + done[i].tag * load->size_bytes, load->size_bytes,
                                     buffer};
      must(farblock_queue_read(queue, random_page_offset(&state, info.size_bytes), &page, 1,
                               done[i].tag));
    }
    must(farblock_queue_wait(queue, done, LOAD_DEPTH, FARBLOCK_FOREVER, &count));
    load->operations += count;
  }
  farblock_queue_close(queue);
  farblock_buffer_free(buffer);
  farblock_disk_close(disk);
}

struct client {
  farblock_endpoint* endpoint;
  farblock_region* local;
  char* bytes;
  farblock_remote_region remote;
  uint64_t events;  ///< Completions, and messages that have arrived.
};

static void count_completion(void* client, farblock_endpoint* endpoint,
                             const farblock_completion* completion) {
  (void)endpoint;
  if (completion->status != FARBLOCK_OK) load_fails(farblock_describe(completion->status));
  ++((struct client*)client)->events;
}

static void count_message(void* client, farblock_endpoint* endpoint,
                          const farblock_message* message) {
  (void)endpoint;
  ((struct client*)client)->events += message->payload_bytes != 0;
}

static const farblock_handler counter = {
    .struct_size = sizeof counter, .on_completion = count_completion, .on_message = count_message};

static void accept_peer(void* client, farblock_request* request) {
  must(farblock_request_accept(request, &counter, client, NULL, NULL));
}

static farblock_status post(const struct load* load, const struct client* client, size_t index) {
  const farblock_slice slice = {client->bytes + index * load->size_bytes, load->size_bytes,
                                client->local};
  farblock_endpoint* to = client->endpoint;
  if (load->kind == FABRIC_WRITE) {
    return farblock_endpoint_write(to, &slice, 1, &client->remote, index * 64, index, 0);
  }
  if (load->kind == FABRIC_MESSAGE) {
    return farblock_endpoint_send_active(to, NULL, 0, &slice, 1, index, 0);
  }
  return farblock_endpoint_fetch_add(to, &client->remote, 0, 1, index, 0);
}

static farblock_status post_batch(const struct load* load, const struct client* client) {
  static farblock_batch_range ranges[LOAD_RANGES];
  for (size_t i = 0; i < LOAD_RANGES; ++i) {
    ranges[i] = (farblock_batch_range){
        {client->bytes + i * load->size_bytes, load->size_bytes, client->local},
        &client->remote,
        scattered_offset(i)};
  }
  return farblock_endpoint_read_batch(client->endpoint, ranges, LOAD_RANGES, 0, 0);
}

void fabric_in_c(struct load* load) {
  farblock_domain* domain;
  farblock_region* served;
  farblock_worker* worker;
  farblock_listener* listener;
  struct client client = {0};
  uint8_t descriptor[FARBLOCK_DESCRIPTOR_BYTES];
  must(farblock_domain_open(load->address, NULL, &domain));
  must(farblock_region_allocate(domain, LOAD_REMOTE_BYTES, FARBLOCK_ACCESS_READ_WRITE, &served));
  must(farblock_region_allocate(domain, LOAD_REMOTE_BYTES, FARBLOCK_ACCESS_LOCAL, &client.local));
  client.bytes = farblock_region_data(client.local);
  must(farblock_region_get_descriptor(served, descriptor, sizeof descriptor));
  must(farblock_remote_region_parse(descriptor, sizeof descriptor, &client.remote));
  must(farblock_worker_create(domain, &worker));
  const farblock_listen_options options = {
      .struct_size = sizeof options, .on_request = accept_peer, .user_data = &client};
  must(farblock_worker_listen(worker, load->address, &options, &listener));
  must(farblock_worker_connect(worker, farblock_listener_address(listener), &counter, &client, NULL,
                               &client.endpoint));

  const uint64_t events_each = load->kind == FABRIC_MESSAGE ? 2 : 1;
  while (load_goes_on(load)) {
    if (load->kind == FABRIC_BATCH) {
      must(post_batch(load, &client));
      ++load->operations;
    } else {
      for (size_t i = 0; i < LOAD_DEPTH; ++i) must(post(load, &client, i));
      load->operations += LOAD_DEPTH;
    }
    while (client.events < load->operations * events_each) must(farblock_worker_poll(worker, NULL));
  }
  farblock_listener_close(listener);
  farblock_worker_free(worker);
  farblock_region_free(client.local);
  farblock_region_free(served);
  farblock_domain_close(domain);
}
