farblock_worker_pool(3)

# NAME

farblock_worker_pool, farblock_worker_pool_create,
farblock_worker_pool_free, farblock_worker_pool_serve,
farblock_server_address, farblock_server_close,
farblock_worker_pool_connect, farblock_shared_endpoint_share,
farblock_shared_endpoint_get_info, farblock_shared_endpoint_check,
farblock_shared_endpoint_close, farblock_shared_endpoint_abort,
farblock_shared_endpoint_free - the fabric's connections, on threads of
their own

# SYNOPSIS

```
#include <farblock/farblock.h>

farblock_status farblock_worker_pool_create(farblock_domain* domain,
    const farblock_worker_pool_options* options,
    farblock_worker_pool** pool);
void farblock_worker_pool_free(farblock_worker_pool* pool);
farblock_status farblock_worker_pool_serve(farblock_worker_pool* pool,
    const char* address, const farblock_serve_options* options,
    farblock_server** server);
const char* farblock_server_address(const farblock_server* server);
void farblock_server_close(farblock_server* server);
farblock_status farblock_worker_pool_connect(
    farblock_worker_pool* pool, const char* address,
    const farblock_shared_handler* handler, void* user_data,
    const farblock_connect_options* options,
    farblock_shared_endpoint** endpoint);
farblock_status farblock_shared_endpoint_share(
    const farblock_shared_endpoint* endpoint,
    farblock_shared_endpoint** other);
farblock_status farblock_shared_endpoint_get_info(
    const farblock_shared_endpoint* endpoint,
    farblock_connection_info* info);
farblock_status farblock_shared_endpoint_check(
    const farblock_shared_endpoint* endpoint);
void farblock_shared_endpoint_close(
    const farblock_shared_endpoint* endpoint);
void farblock_shared_endpoint_abort(
    const farblock_shared_endpoint* endpoint);
void farblock_shared_endpoint_free(farblock_shared_endpoint* endpoint);
```

# DESCRIPTION

A _worker pool_ runs workers on threads of its own, which take new connections in
turn and sleep when idle. Its connections are _shared endpoints_. Any number of
threads may use a pool, its servers and its endpoints at once.

*farblock_worker_pool_create*() starts the threads. A
*farblock_worker_pool_options* has the number of _workers_, 1 by default, and
optionally in _cpus_ the core to pin each to. *farblock_worker_pool_free*() ends
the handle. The threads live until all that came from the pool has ended too.

## Handlers

A *farblock_shared_handler* has a connection's callbacks, each of which may be
NULL. They come in order and one at a time, on the thread that has the
connection. Their endpoint lasts until _on_closed_ returns.

A callback may make blocking calls on any shared endpoint. Meanwhile its thread
goes on moving data, but calls no other handler. So it must not wait for what
only a handler of that thread can do.

_on_connected_
	The first call.

_on_message_
	Gets an active message; see *farblock_shared_endpoint*(3).

_on_immediate_
	A peer's write with an immediate has arrived, and its data is visible.

_on_closed_
	The last call. Every operation has ended.

_fetch_limit_bytes_
	The pool fetches a payload of up to this size before it calls _on_message_.
	The default is 1 MiB.

## Servers

*farblock_worker_pool_serve*() listens at _address_, or if that is NULL, where the
transport chooses. It accepts peers by itself, and owns their connections.
*farblock_server_address*() returns what peers connect to.
*farblock_server_close*() stops listening, closes the connections, and waits for
their _on_closed_.

A *farblock_serve_options* has the _handler_ and its _user_data_, the options for
each _endpoint_, the ring of _keys_, and optionally _on_request_. That runs on
several threads at once. It returns *FARBLOCK_OK* to admit a peer, or the code to
refuse it with, and may set these members of its *farblock_answer*:

_user_data_
	For this peer's handler, in place of the server's. _on_closed_ is sure to
	follow, and can free it. If the peer could not be accepted after all, that is
	the only call, and its endpoint is NULL.

_private_data_, _private_data_bytes_
	For this peer, in place of the server's.

_reason_
	The text that a refused peer gets.

## Endpoints

*farblock_worker_pool_connect*() blocks until the connection is made. Its options
are those of *farblock_worker_connect*(3). _handler_ may be NULL. Its first calls
may come before this returns, and it gets none if this fails.

*farblock_shared_endpoint_close*() lets the operations finish, and
*farblock_shared_endpoint_abort*() cancels them. The handle stays valid.
*farblock_shared_endpoint_free*() ends a handle that you own, once no other thread
is using it. If it came from connecting, that also closes the connection, and
waits for _on_closed_.

*farblock_shared_endpoint_share*() makes another handle that you own, which
neither holds the connection open nor closes it. A server uses it to reach a
client from other threads.

*farblock_shared_endpoint_get_info*() is like *farblock_endpoint_get_info*(3), but
leaves _inline_bytes_ and _flags_ zero. *farblock_shared_endpoint_check*() fails,
with the cause, if the connection has failed. A close by either side is no
failure.

# SEE ALSO

*farblock*(3), *farblock_shared_endpoint*(3), *farblock_worker*(3),
_docs/fabric.md_
