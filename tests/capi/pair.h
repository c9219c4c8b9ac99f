// Two ends of a connection on one worker, which record their events.
#pragma once

#include "check.h"

enum { MAX_RECORDED = 64 };

struct end {
  farblock_endpoint* endpoint;  ///< NULL once it has closed.
  bool connected;
  bool closed;
  farblock_status error;
  char error_text[256];
  farblock_completion completions[MAX_RECORDED];  ///< A ring.
  size_t completed;
  size_t taken;
  uint32_t immediate;
  size_t immediate_bytes;
  /// If set, a message's payload is accepted into it. Otherwise the message is kept.
  const farblock_slice* inbox;
  farblock_message* kept;
};

struct pair {
  farblock_domain* domain;
  farblock_worker* worker;
  farblock_listener* listener;
  farblock_request* request;  ///< The last one, until someone answers it.
  struct end client;
  struct end server;
};

/// Its `user_data` is a `struct end`.
extern const farblock_handler recorder;

#define WAIT_UNTIL(worker, condition) \
  while (!(condition)) OK(farblock_worker_wait(worker, FARBLOCK_FOREVER, NULL))

/// `options` gets its `on_request` and its `user_data`, the pair, here.
void listen_on(struct pair* pair, const char* address, farblock_listen_options options);
/// Starts to connect a fresh client.
void dial(struct pair* pair, const farblock_connect_options* options);
/// Waits for the next request, which the caller then owns.
farblock_request* take_request(struct pair* pair);
/// Connects a fresh client to a fresh server.
void connect_ends(struct pair* pair, const farblock_connect_options* options);
farblock_completion next_completion(struct pair* pair, struct end* end);
void free_pair(struct pair* pair);

farblock_remote_region remote_of(const farblock_region* region);
