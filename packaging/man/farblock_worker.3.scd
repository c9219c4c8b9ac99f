farblock_worker(3)

# NAME

farblock_worker, farblock_worker_create, farblock_worker_free,
farblock_worker_submit, farblock_worker_poll, farblock_worker_wait,
farblock_worker_fd, farblock_worker_arm, farblock_worker_post,
farblock_worker_get_counters, farblock_worker_listen,
farblock_listener_address, farblock_listener_close,
farblock_request_get_info, farblock_request_key,
farblock_request_worker, farblock_request_accept,
farblock_request_reject, farblock_worker_connect,
farblock_endpoint_get_info, farblock_endpoint_worker,
farblock_endpoint_set_handler, farblock_endpoint_close,
farblock_endpoint_abort - the fabric's connections, on a thread of yours

# SYNOPSIS

```
#include <farblock/farblock.h>

farblock_status farblock_worker_create(farblock_domain* domain,
    farblock_worker** worker);
void farblock_worker_free(farblock_worker* worker);
farblock_status farblock_worker_submit(farblock_worker* worker);
farblock_status farblock_worker_poll(farblock_worker* worker,
    bool* worked);
farblock_status farblock_worker_wait(farblock_worker* worker,
    int64_t timeout_ns, bool* worked);
int farblock_worker_fd(const farblock_worker* worker);
farblock_status farblock_worker_arm(farblock_worker* worker,
    bool* may_sleep);
farblock_status farblock_worker_post(farblock_worker* worker,
    void (*task)(void* user_data), void* user_data);
farblock_status farblock_worker_get_counters(
    const farblock_worker* worker, farblock_counters* counters);
farblock_status farblock_worker_listen(farblock_worker* worker,
    const char* address, const farblock_listen_options* options,
    farblock_listener** listener);
const char* farblock_listener_address(
    const farblock_listener* listener);
void farblock_listener_close(farblock_listener* listener);
farblock_status farblock_request_get_info(
    const farblock_request* request, farblock_connection_info* info);
const farblock_key* farblock_request_key(
    const farblock_request* request);
farblock_worker* farblock_request_worker(
    const farblock_request* request);
farblock_status farblock_request_accept(farblock_request* request,
    const farblock_handler* handler, void* user_data,
    const farblock_endpoint_options* options,
    farblock_endpoint** endpoint);
farblock_status farblock_request_reject(farblock_request* request,
    farblock_status status, const char* reason);
farblock_status farblock_worker_connect(farblock_worker* worker,
    const char* address, const farblock_handler* handler,
    void* user_data, const farblock_connect_options* options,
    farblock_endpoint** endpoint);
farblock_status farblock_endpoint_get_info(
    const farblock_endpoint* endpoint, farblock_connection_info* info);
farblock_worker* farblock_endpoint_worker(
    const farblock_endpoint* endpoint);
farblock_status farblock_endpoint_set_handler(
    farblock_endpoint* endpoint, const farblock_handler* handler,
    void* user_data);
void farblock_endpoint_close(farblock_endpoint* endpoint);
void farblock_endpoint_abort(farblock_endpoint* endpoint);
```

# DESCRIPTION

A _worker_ drives any number of listeners and connections. Nothing happens unless
you poll it, so the owner of a region must keep polling too. One thread at a
time may use a worker and what belongs to it; a call during another thread's
call aborts the program.

*farblock_worker_create*() makes one. *farblock_worker_free*() aborts and frees its
endpoints, without calling their handlers. Its listeners stop and its requests
are rejected, but you still own those handles.

*farblock_worker_submit*() sends all that was posted, as one batch.
*farblock_worker_poll*() submits, and calls the handlers for what has arrived.
*farblock_worker_wait*() polls, and sleeps when idle, until something happens.
_worked_, which may be NULL, says whether anything did. A timeout is no failure.

In your own event loop, poll until nothing happens, and call
*farblock_worker_arm*(). If it sets _may_sleep_, sleep until the descriptor from
*farblock_worker_fd*() is readable.

*farblock_worker_post*() is for any thread. It wakes the worker, whose poll then
runs _task_, unless the worker is freed first.

*farblock_worker_get_counters*() fills in a *farblock_counters*: the
_work_requests_ given to the device or socket, the one-sided _writes_ and _reads_
among them, the _doorbells_ that submitted them, how many were _signalled_, and
the _copied_bytes_ that the processor moved.

## Endpoints

An _endpoint_ is one end of a connection. Its worker owns it, and frees it when
_on_closed_ returns. *farblock_endpoint_worker*() returns that worker.

*farblock_worker_connect*() starts to connect to tcp://HOST[:PORT], the same with
rdma:// or ucx://, or shm:SOCKET. It never blocks, and you may post at once.
_handler_ and _endpoint_ may be NULL. A *farblock_connect_options* has a _key_,
the local address _source_, any number as a _client_id_, a _timeout_ms_ of 5 s by
default, and as _endpoint_ a *farblock_endpoint_options*:

_private_data_, _private_data_bytes_
	Up to *FARBLOCK_MAX_PRIVATE_DATA_BYTES*, for the peer.

_depth_
	Slots for operations, and as many again for receives. The default is 256.

_timeout_ms_
	The connection fails if its oldest operation makes no progress for this
	long. The default is 30 s.

_keep_alive_ms_
	If set, the connection fails when the peer has been silent for this long.

_unexpected_bytes_
	How much of the peer's messages may wait here. The default is 256 KiB.

_flags_
	With *FARBLOCK_ENDPOINT_END_ON_ANY_FAILURE*, an operation on a withdrawn
	region ends the connection, as any other failure does.

*farblock_endpoint_close*() refuses further posts, and lets the others finish.
*farblock_endpoint_abort*() cancels them. After either, _on_closed_ follows.

*farblock_endpoint_get_info*() fills in a *farblock_connection_info*. Its pointers
last as long as the endpoint, or while that is connecting, until the next poll.

_peer_data_, _peer_data_bytes_
	The peer's private data.

_peer_address_, _local_address_, _client_id_, _key_name_
	The last is a server's name for the client's key, or "".

_peer_instance_
	A number that changes when the peer restarts.

_inline_bytes_
	Messages up to this size, at least 4 KiB, travel with their header.

_flags_
	*FARBLOCK_CONNECTION_OPEN*, and *FARBLOCK_CONNECTION_ONE_SIDED* if reads and
	writes need no work from the owner.

## Handlers

A *farblock_handler* has an endpoint's callbacks, each of which may be NULL. They
get the _user_data_ that came with the handler, and run only inside a poll or a
wait. They may post, connect, accept and close, but must not poll or free their
worker. *farblock_endpoint_set_handler*() replaces them.

_on_connected_
	Comes before any message.

_on_completion_, _on_message_, _on_immediate_
	See *farblock_endpoint*(3).

_on_error_
	The connection failed or could not be made. Failed completions follow. A
	close by either side is no error.

_on_closed_
	The last call, also after an error. Every operation has ended.

## Listeners

*farblock_worker_listen*() listens at _address_, or if that is NULL, where the
transport chooses. *farblock_listener_address*() returns what peers connect to.
*farblock_listener_close*() stops, and leaves the accepted connections open. A
*farblock_listen_options* has:

_on_request_, _user_data_
	Required. It gets a request for each peer.

_place_
	Picks the worker, of the same domain, that gets a new connection and calls
	_on_request_. By default, or if it returns NULL, that is the listener's.

_keys_
	The ring of which a peer must prove a key.

_timeout_ms_, _max_unauthenticated_
	The limits on a handshake's time, with your answer, and on their number. The
	defaults are 5 s and 256.

_on_turned_away_
	Gets the cause when a connection ends before it is a request.

_socket_mode_, _socket_group_
	The permissions of an shm socket. The default is 0600.

You own a request until you answer it, now or later, on the thread of the worker
that *farblock_request_worker*() returns. *farblock_request_get_info*() describes
the peer, and leaves the last three members zero. *farblock_request_key*()
returns the key that it has proved, or NULL. Both last as long as the request.

*farblock_request_accept*() makes the endpoint. *farblock_request_reject*() gives
the peer's _on_error_ a code and a reason. Both free the request, even if they
fail. Accepting fails with *FARBLOCK_DISCONNECTED* if the peer has left.

# SEE ALSO

*farblock*(3), *farblock_domain*(3), *farblock_endpoint*(3),
*farblock_key*(3), _docs/fabric.md_
