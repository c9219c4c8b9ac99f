farblock_shared_endpoint(3)

# NAME

farblock_shared_endpoint, farblock_shared_endpoint_send,
farblock_shared_endpoint_receive, farblock_shared_endpoint_send_tagged,
farblock_shared_endpoint_receive_tagged,
farblock_shared_endpoint_send_active,
farblock_shared_endpoint_send_active_copy,
farblock_shared_message_accept, farblock_shared_message_keep,
farblock_shared_message_free, farblock_shared_endpoint_write,
farblock_shared_endpoint_write_with_immediate,
farblock_shared_endpoint_read, farblock_shared_endpoint_write_batch,
farblock_shared_endpoint_read_batch,
farblock_shared_endpoint_atomic_write,
farblock_shared_endpoint_compare_swap,
farblock_shared_endpoint_fetch_add, farblock_shared_endpoint_flush,
farblock_shared_endpoint_flush_persistent - the fabric's operations, as
blocking calls

# SYNOPSIS

```
#include <farblock/farblock.h>

farblock_status farblock_shared_endpoint_send(
    const farblock_shared_endpoint* endpoint,
    const farblock_slice* slices, size_t count, uint32_t flags);
farblock_status farblock_shared_endpoint_receive(
    const farblock_shared_endpoint* endpoint,
    const farblock_slice* slices, size_t count, int64_t timeout_ns,
    farblock_completion* completion);
farblock_status farblock_shared_endpoint_send_tagged(
    const farblock_shared_endpoint* endpoint, uint64_t tag,
    const farblock_slice* slices, size_t count, uint32_t flags);
farblock_status farblock_shared_endpoint_receive_tagged(
    const farblock_shared_endpoint* endpoint, uint64_t tag,
    uint64_t mask, const farblock_slice* slices, size_t count,
    int64_t timeout_ns, farblock_completion* completion);
farblock_status farblock_shared_endpoint_send_active(
    const farblock_shared_endpoint* endpoint, const void* header,
    size_t header_bytes, const farblock_slice* slices, size_t count,
    uint32_t flags);
farblock_status farblock_shared_endpoint_send_active_copy(
    const farblock_shared_endpoint* endpoint, const void* header,
    size_t header_bytes, const farblock_slice* slices, size_t count);
farblock_status farblock_shared_message_accept(
    const farblock_shared_message* message,
    const farblock_slice* slices, size_t count);
farblock_status farblock_shared_message_keep(
    const farblock_shared_message* message,
    farblock_shared_message** kept);
void farblock_shared_message_free(farblock_shared_message* kept);
farblock_status farblock_shared_endpoint_write(
    const farblock_shared_endpoint* endpoint,
    const farblock_slice* slices, size_t count,
    const farblock_remote_region* remote, uint64_t offset_bytes,
    uint32_t flags);
farblock_status farblock_shared_endpoint_write_with_immediate(
    const farblock_shared_endpoint* endpoint,
    const farblock_slice* slices, size_t count,
    const farblock_remote_region* remote, uint64_t offset_bytes,
    uint32_t immediate, uint32_t flags);
farblock_status farblock_shared_endpoint_read(
    const farblock_shared_endpoint* endpoint,
    const farblock_slice* slices, size_t count,
    const farblock_remote_region* remote, uint64_t offset_bytes,
    uint32_t flags);
farblock_status farblock_shared_endpoint_write_batch(
    const farblock_shared_endpoint* endpoint,
    const farblock_batch_range* ranges, size_t count, uint32_t flags);
farblock_status farblock_shared_endpoint_read_batch(
    const farblock_shared_endpoint* endpoint,
    const farblock_batch_range* ranges, size_t count, uint32_t flags);
farblock_status farblock_shared_endpoint_atomic_write(
    const farblock_shared_endpoint* endpoint,
    const farblock_remote_region* remote, uint64_t offset_bytes,
    uint64_t value, uint32_t flags);
farblock_status farblock_shared_endpoint_compare_swap(
    const farblock_shared_endpoint* endpoint,
    const farblock_remote_region* remote, uint64_t offset_bytes,
    uint64_t expected, uint64_t desired, uint32_t flags,
    uint64_t* old_value);
farblock_status farblock_shared_endpoint_fetch_add(
    const farblock_shared_endpoint* endpoint,
    const farblock_remote_region* remote, uint64_t offset_bytes,
    uint64_t addend, uint32_t flags, uint64_t* old_value);
farblock_status farblock_shared_endpoint_flush(
    const farblock_shared_endpoint* endpoint, uint32_t flags);
farblock_status farblock_shared_endpoint_flush_persistent(
    const farblock_shared_endpoint* endpoint,
    const farblock_remote_region* remote, uint64_t offset_bytes,
    uint64_t size_bytes, uint32_t flags);
```

# DESCRIPTION

These are the operations of *farblock_endpoint*(3), on a connection of a worker
pool. Each blocks, and returns the status of its completion. Any number of
threads may call them at once. They take effect in the order of the calls, so
they need no fence.

A call with *FARBLOCK_POST_SILENT* returns as soon as the pool has it. Its memory
stays borrowed until a later call, such as a flush, frees it. If it fails, so
does each thread's next flush.

## Messages

*farblock_shared_endpoint_send*() and *farblock_shared_endpoint_send_tagged*() send
to the peer's receives. *farblock_shared_endpoint_receive*() and
*farblock_shared_endpoint_receive_tagged*() wait for a message, and fail with
*FARBLOCK_TIMED_OUT* if none has begun to arrive in time. _completion_, which may
be NULL, gets its size and tag.

*farblock_shared_endpoint_send_active*() sends to the peer's _on_message_.

*farblock_shared_endpoint_send_active_copy*() sends a copy, and never blocks. It
is the usual way for a handler to answer. While 16 MiB of copies are unsent, the
connection's handler gets no messages, and other callers get
*FARBLOCK_QUEUE_FULL*.

A pool's _on_message_ gets a *farblock_shared_message*. It is like a
*farblock_message*, but its bytes are its own, and it names the _endpoint_ that it
came from. If _payload_ is NULL and _payload_bytes_ is not zero, the payload is
still with the sender, and *farblock_shared_message_accept*() receives it.

A message is dropped when the callback returns. To use it later or on another
thread, move it with *farblock_shared_message_keep*(). Afterwards use only the
kept one, and end that with *farblock_shared_message_free*().

## Memory

*farblock_shared_endpoint_read*(), *farblock_shared_endpoint_write*() and
*farblock_shared_endpoint_write_with_immediate*() copy one range of a peer's
region. *farblock_shared_endpoint_read_batch*() and
*farblock_shared_endpoint_write_batch*() copy many.

Only *farblock_shared_endpoint_flush*() proves that earlier writes are visible at
the owner. *farblock_shared_endpoint_flush_persistent*() also has a range synced.

*farblock_shared_endpoint_atomic_write*() stores a word.
*farblock_shared_endpoint_compare_swap*() and
*farblock_shared_endpoint_fetch_add*() change one, and set _old_value_ to what it
held. That may be NULL, and must be in a silent call.

# ERRORS

Those of *farblock_endpoint*(3), but a call that finds no free slot waits for one.
If an operation fails with its connection, the message has the cause.

# SEE ALSO

*farblock*(3), *farblock_endpoint*(3), *farblock_worker_pool*(3),
_docs/fabric.md_
