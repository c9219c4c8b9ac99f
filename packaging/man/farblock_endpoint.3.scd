farblock_endpoint(3)

# NAME

farblock_endpoint, farblock_endpoint_send, farblock_endpoint_receive,
farblock_endpoint_send_tagged, farblock_endpoint_receive_tagged,
farblock_endpoint_cancel_receive, farblock_worker_receive_tagged,
farblock_worker_cancel_receive, farblock_endpoint_send_active,
farblock_message_accept, farblock_message_keep, farblock_message_free,
farblock_endpoint_write, farblock_endpoint_write_with_immediate,
farblock_endpoint_read, farblock_endpoint_write_batch,
farblock_endpoint_read_batch, farblock_endpoint_atomic_write,
farblock_endpoint_compare_swap, farblock_endpoint_fetch_add,
farblock_endpoint_try_compare_swap, farblock_endpoint_try_fetch_add,
farblock_endpoint_flush, farblock_endpoint_flush_persistent,
farblock_endpoint_prepare, farblock_endpoint_posted,
farblock_endpoint_finished - messages, reads, writes, batches and
atomics

# SYNOPSIS

```
#include <farblock/farblock.h>

farblock_status farblock_endpoint_send(farblock_endpoint* endpoint,
    const farblock_slice* slices, size_t count, uint64_t context,
    uint32_t flags);
farblock_status farblock_endpoint_receive(farblock_endpoint* endpoint,
    const farblock_slice* slices, size_t count, uint64_t context);
farblock_status farblock_endpoint_send_tagged(
    farblock_endpoint* endpoint, uint64_t tag,
    const farblock_slice* slices, size_t count, uint64_t context,
    uint32_t flags);
farblock_status farblock_endpoint_receive_tagged(
    farblock_endpoint* endpoint, uint64_t tag, uint64_t mask,
    const farblock_slice* slices, size_t count, uint64_t context);
farblock_status farblock_endpoint_cancel_receive(
    farblock_endpoint* endpoint, uint64_t context);
farblock_status farblock_worker_receive_tagged(farblock_worker* worker,
    uint64_t tag, uint64_t mask, const farblock_slice* slices,
    size_t count, uint64_t context);
farblock_status farblock_worker_cancel_receive(farblock_worker* worker,
    uint64_t context);
farblock_status farblock_endpoint_send_active(
    farblock_endpoint* endpoint, const void* header,
    size_t header_bytes, const farblock_slice* slices, size_t count,
    uint64_t context, uint32_t flags);
farblock_status farblock_message_accept(
    const farblock_message* message, const farblock_slice* slices,
    size_t count, uint64_t context);
farblock_status farblock_message_keep(const farblock_message* message,
    farblock_message** kept);
void farblock_message_free(farblock_message* kept);
farblock_status farblock_endpoint_write(farblock_endpoint* endpoint,
    const farblock_slice* slices, size_t count,
    const farblock_remote_region* remote, uint64_t offset_bytes,
    uint64_t context, uint32_t flags);
farblock_status farblock_endpoint_write_with_immediate(
    farblock_endpoint* endpoint, const farblock_slice* slices,
    size_t count, const farblock_remote_region* remote,
    uint64_t offset_bytes, uint32_t immediate, uint64_t context,
    uint32_t flags);
farblock_status farblock_endpoint_read(farblock_endpoint* endpoint,
    const farblock_slice* slices, size_t count,
    const farblock_remote_region* remote, uint64_t offset_bytes,
    uint64_t context, uint32_t flags);
farblock_status farblock_endpoint_write_batch(
    farblock_endpoint* endpoint, const farblock_batch_range* ranges,
    size_t count, uint64_t context, uint32_t flags);
farblock_status farblock_endpoint_read_batch(
    farblock_endpoint* endpoint, const farblock_batch_range* ranges,
    size_t count, uint64_t context, uint32_t flags);
farblock_status farblock_endpoint_atomic_write(
    farblock_endpoint* endpoint, const farblock_remote_region* remote,
    uint64_t offset_bytes, uint64_t value, uint64_t context,
    uint32_t flags);
farblock_status farblock_endpoint_compare_swap(
    farblock_endpoint* endpoint, const farblock_remote_region* remote,
    uint64_t offset_bytes, uint64_t expected, uint64_t desired,
    uint64_t context, uint32_t flags);
farblock_status farblock_endpoint_fetch_add(
    farblock_endpoint* endpoint, const farblock_remote_region* remote,
    uint64_t offset_bytes, uint64_t addend, uint64_t context,
    uint32_t flags);
bool farblock_endpoint_try_compare_swap(
    farblock_endpoint* endpoint, const farblock_remote_region* remote,
    uint64_t offset_bytes, uint64_t expected, uint64_t desired,
    uint64_t* old_value);
bool farblock_endpoint_try_fetch_add(
    farblock_endpoint* endpoint, const farblock_remote_region* remote,
    uint64_t offset_bytes, uint64_t addend, uint64_t* old_value);
farblock_status farblock_endpoint_flush(farblock_endpoint* endpoint,
    uint64_t context, uint32_t flags);
farblock_status farblock_endpoint_flush_persistent(
    farblock_endpoint* endpoint, const farblock_remote_region* remote,
    uint64_t offset_bytes, uint64_t size_bytes, uint64_t context,
    uint32_t flags);
farblock_status farblock_endpoint_prepare(farblock_endpoint* endpoint,
    const farblock_remote_region* remote);
uint64_t farblock_endpoint_posted(const farblock_endpoint* endpoint);
uint64_t farblock_endpoint_finished(const farblock_endpoint* endpoint);
```

# DESCRIPTION

These calls _post_, or start, an operation. None blocks. A post that returns
*FARBLOCK_OK* completes exactly once, and borrows its memory until then. Any other
does not start. Posts leave at the worker's next submit or poll.

Local memory is a list of up to *FARBLOCK_MAX_SLICES* slices. A *farblock_slice* is
_size_bytes_ at _data_. For a read or a write it must lie inside its _region_. A
message takes any memory, and _region_ may then be NULL.

With *FARBLOCK_POST_SILENT* in _flags_, only a failure is reported. With
*FARBLOCK_POST_FENCE*, the operation starts only when all earlier ones have taken
effect; without it, a write may overtake an earlier read or write.

The handler's _on_completion_ gets a *farblock_completion*, with the post's
_context_, a _status_, the _size_bytes_, and one of these as its _operation_:
*FARBLOCK_OP_SEND*, *FARBLOCK_OP_RECEIVE*, *FARBLOCK_OP_WRITE*, *FARBLOCK_OP_READ*,
*FARBLOCK_OP_ATOMIC_WRITE*, *FARBLOCK_OP_FLUSH*, *FARBLOCK_OP_COMPARE_SWAP* or
*FARBLOCK_OP_FETCH_ADD*. Receives and large sends complete when they are matched,
and the others in the order of their posts.

*farblock_endpoint_posted*() counts the accepted posts, except receives. The
memory of the first *farblock_endpoint_finished*() of them is free, whether they
were silent or not.

## Messages

*farblock_endpoint_send*() sends to the peer's oldest *farblock_endpoint_receive*().
A longer message completes with *FARBLOCK_TRUNCATED*, and its whole length.

*farblock_endpoint_send_tagged*() sends to the oldest
*farblock_endpoint_receive_tagged*() whose tag is the same in the bits of its
_mask_. If there is none, it goes to a *farblock_worker_receive_tagged*(), which
serves all the worker's endpoints. The completion has the sender's _tag_.

*farblock_endpoint_cancel_receive*() ends the unmatched receives that have a
context, with *FARBLOCK_CANCELLED*. *farblock_worker_cancel_receive*() does so for
the worker's, with no completion.

## Active messages

*farblock_endpoint_send_active*() needs no receive. It copies a header of up to
*FARBLOCK_MAX_HEADER_BYTES*, and the peer's _on_message_ gets a *farblock_message*:
_header_, _header_bytes_, _payload_ and _payload_bytes_. Its member _internal_ is
the library's. _payload_ is NULL if it is empty, or is still with the sender. On
shm the peer can still write to these bytes: copy first, then check the copy.

*farblock_message_accept*() receives the payload, with a completion. A message
that is not accepted is dropped when the callback returns. To use it later, call
*farblock_message_keep*(), and in the end *farblock_message_free*().

## Reads and writes

*farblock_endpoint_read*() and *farblock_endpoint_write*() copy from and to a peer's
region. *farblock_endpoint_write_with_immediate*() then gives a number to the
owner's _on_immediate_, where the data is visible.

*farblock_endpoint_read_batch*() and *farblock_endpoint_write_batch*() move up to
*FARBLOCK_MAX_BATCH_RANGES* ranges in any order, as one operation with one
completion. Each *farblock_batch_range* has a _local_ slice, a _remote_ region and
an _offset_bytes_ in that. If one range is wrong, none starts.

A write's completion frees its memory, and proves nothing about the peer.
*farblock_endpoint_flush*() completes when all earlier writes are visible there.
*farblock_endpoint_flush_persistent*() also waits until the owner has synced a
range of a persistent region.

A region's first use costs a round trip. *farblock_endpoint_prepare*() pays that
ahead of time, and has no completion.

## Atomics

These work on a little-endian word of 8 bytes. Its offset and its region's start
must be multiples of 8.
*farblock_endpoint_atomic_write*() stores it all at once, after all earlier
operations.

*farblock_endpoint_fetch_add*() adds to it. *farblock_endpoint_compare_swap*()
stores _desired_ if it holds _expected_. Both are atomic among all the region's
peers, and need *FARBLOCK_ACCESS_READ_WRITE*. The completion's _old_value_ is what
the word held before. They take effect after the endpoint's earlier reads and
writes, and before its later operations, with no fence. While others may be
changing a word, use only these two on it: on rdma, a write to it can be lost.

*farblock_endpoint_try_fetch_add*() and *farblock_endpoint_try_compare_swap*() do
the same within the call, with no completion, where the processor can, as on shm.
They then return true, and set _old_value_ unless it is NULL. Otherwise nothing has
happened: post the operation, which also gives any cause. As after a post, the
owner cannot withdraw the region until the worker's next submit or poll.

# ERRORS

A failed operation ends its connection, unless it is a truncated or cancelled
receive, or its region was withdrawn. A post is refused with:

*FARBLOCK_QUEUE_FULL*
	The endpoint has no free slot. Poll, and then try again.

*FARBLOCK_INVALID_ARGUMENT*
	A slice is outside its region, or a word's offset is no multiple of 8.

*FARBLOCK_OUT_OF_RANGE*, *FARBLOCK_ACCESS_DENIED*
	The remote region is too small, or does not allow the operation.

*FARBLOCK_UNSUPPORTED*
	The region is not persistent, or the peer is too old for atomics.

*FARBLOCK_DISCONNECTED*
	The connection is closing, or has ended.

# SEE ALSO

*farblock*(3), *farblock_domain*(3), *farblock_worker*(3),
_docs/fabric.md_
