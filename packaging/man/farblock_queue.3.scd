farblock_queue(3)

# NAME

farblock_queue, farblock_buffer_allocate, farblock_buffer_register,
farblock_buffer_data, farblock_buffer_size, farblock_buffer_release,
farblock_buffer_free, farblock_queue_open, farblock_queue_close,
farblock_queue_read, farblock_queue_write, farblock_queue_flush,
farblock_queue_discard, farblock_queue_write_zeroes,
farblock_queue_submit, farblock_queue_poll, farblock_queue_wait,
farblock_queue_fd, farblock_queue_arm - a disk's asynchronous requests,
and their memory

# SYNOPSIS

```
#include <farblock/farblock.h>

farblock_status farblock_buffer_allocate(farblock_disk* disk,
    size_t size_bytes, farblock_buffer** buffer);
farblock_status farblock_buffer_register(farblock_disk* disk,
    void* data, size_t size_bytes, int fd, uint64_t fd_offset_bytes,
    farblock_buffer** buffer);
void* farblock_buffer_data(const farblock_buffer* buffer);
size_t farblock_buffer_size(const farblock_buffer* buffer);
farblock_status farblock_buffer_release(farblock_buffer* buffer);
void farblock_buffer_free(farblock_buffer* buffer);
farblock_status farblock_queue_open(farblock_disk* disk, uint32_t depth,
    farblock_queue** queue);
void farblock_queue_close(farblock_queue* queue);
farblock_status farblock_queue_read(farblock_queue* queue,
    uint64_t offset_bytes, const farblock_segment* segments,
    size_t count, uint64_t tag);
farblock_status farblock_queue_write(farblock_queue* queue,
    uint64_t offset_bytes, const farblock_segment* segments,
    size_t count, uint64_t tag, uint32_t flags);
farblock_status farblock_queue_flush(farblock_queue* queue,
    uint64_t tag);
farblock_status farblock_queue_discard(farblock_queue* queue,
    uint64_t offset_bytes, uint64_t size_bytes, uint64_t tag);
farblock_status farblock_queue_write_zeroes(farblock_queue* queue,
    uint64_t offset_bytes, uint64_t size_bytes, uint64_t tag,
    uint32_t flags);
farblock_status farblock_queue_submit(farblock_queue* queue);
farblock_status farblock_queue_poll(farblock_queue* queue,
    farblock_io_completion* completions, size_t capacity,
    size_t* count);
farblock_status farblock_queue_wait(farblock_queue* queue,
    farblock_io_completion* completions, size_t capacity,
    int64_t timeout_ns, size_t* count);
int farblock_queue_fd(const farblock_queue* queue);
farblock_status farblock_queue_arm(farblock_queue* queue,
    bool* may_sleep);
```

# DESCRIPTION

## Buffers

A queue's data lies in a _buffer_: memory that the target may read and write.
Any thread, and any queue of its disk, may use it. Reuse a buffer, because its
first use on each queue costs a round trip.

*farblock_buffer_allocate*() gives zeroed, page-aligned memory of the fastest
kind. *farblock_buffer_data*() and *farblock_buffer_size*() say where it is.

*farblock_buffer_register*() makes a buffer of your own memory, which must
outlive it. _fd_ is the file that the memory is a shared mapping of, or -1.
Without a file, shm costs a copy, and vhost refuses the memory.

*farblock_buffer_release*() revokes the target's access, and leaves the buffer
empty. It fails with *FARBLOCK_BUSY* if a request uses the buffer, and with
*FARBLOCK_TIMED_OUT* if a stopped target may still touch the memory. You can
then call it again.

*farblock_buffer_free*() releases the buffer, and ends the handle. If a request
still uses it, allocated memory is kept until that completes. Registered memory
cannot be kept, so the program aborts. Close the queue first.

## Requests

*farblock_queue_open*() opens a queue for _depth_ requests at once, or 128 if
that is zero. One thread at a time may use it; a call during another thread's
call aborts the program. *farblock_queue_close*() waits until nothing can touch
the memory of its requests, and drops their results.

*farblock_queue_read*(), *farblock_queue_write*(), *farblock_queue_flush*(),
*farblock_queue_discard*() and *farblock_queue_write_zeroes*() start the
requests that *farblock_disk*(3) describes, with the same flags. None blocks.
Each *farblock_segment* is _size_bytes_ at _data_, inside its _buffer_, at any
alignment. Together the segments must be whole blocks.

A request that returns *FARBLOCK_OK* completes exactly once, and borrows its
memory until then. Any other does not start. Requests that are in flight
together run in any order, and a flush covers the writes that had completed.

*farblock_queue_submit*() sends the requests made so far, as one batch.

## Completions

*farblock_queue_poll*() submits, stores up to _capacity_ completions, and sets
_count_. Each *farblock_io_completion* has its request's _tag_ and a _status_.

*farblock_queue_wait*() polls, and sleeps when idle, until there is a
completion. A timeout is no failure: it gives a _count_ of zero.

In your own event loop, poll until nothing comes, and call
*farblock_queue_arm*(). If it sets _may_sleep_, sleep until the descriptor from
*farblock_queue_fd*() is readable.

# ERRORS

A completion has the errors of *farblock_disk*(3). A request is refused with:

*FARBLOCK_QUEUE_FULL*
	Take completions, and then try again.

*FARBLOCK_INVALID_ARGUMENT*
	It is not whole blocks, or exceeds the disk's limits. Or a segment is
	outside its buffer, or that has been released or is another disk's.

*FARBLOCK_READ_ONLY*
	The disk was not opened for writing.

# EXAMPLE

```
farblock_segment page = {farblock_buffer_data(buffer), 4096, buffer};
farblock_io_completion done;
size_t count;
if (farblock_queue_read(queue, 0, &page, 1, 7) ||
    farblock_queue_wait(queue, &done, 1, FARBLOCK_FOREVER, &count))
  puts(farblock_last_error());
else
  puts(farblock_describe(done.status));
```

# SEE ALSO

*farblock*(3), *farblock_disk*(3), _docs/library.md_
