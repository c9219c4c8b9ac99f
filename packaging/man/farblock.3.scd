farblock(3)

# NAME

farblock, farblock_last_error, farblock_describe, farblock_version - remote
disks and the fabric, from C

# SYNOPSIS

```
#include <farblock/farblock.h>

const char* farblock_last_error(void);
const char* farblock_describe(farblock_status status);
const char* farblock_version(void);
```

# DESCRIPTION

The library opens the volumes of a farblock target, manages them, and offers
the _fabric_: messages and remote memory access over shared memory, TCP, RDMA
and UCX. The header is C11, and is also valid C++. Build with:

```
cc main.c $(pkg-config --cflags --libs farblock)
```

Each function has a page under its own name:

*farblock_disk*(3), *farblock_queue*(3)
	A volume, through blocking calls and through asynchronous queues.

*farblock_volume*(3)
	Listing, creating, cloning, growing and deleting volumes, and snapshots.

*farblock_key*(3)
	The keys with which clients and servers authenticate each other.

*farblock_domain*(3)
	The fabric's registered memory.

*farblock_worker*(3), *farblock_endpoint*(3)
	The fabric on a thread of yours, with callbacks.

*farblock_worker_pool*(3), *farblock_shared_endpoint*(3)
	The fabric on threads of its own, with blocking calls.

*farblock_version*() returns the library's version, such as "1.2.0".

## Handles

You own each handle that you get through a pointer to a pointer, except a
*farblock_endpoint*. End it with its close or free function, which ignores NULL.
Handles may end in any order, unless a page says otherwise: a queue keeps its
disk attached, and a region keeps its domain open.

A call copies its strings, lists and options. Options may be NULL.

## Structs that can grow

A struct whose first member is _struct_size_ may gain members in later versions.
Start it with *FARBLOCK_INIT*, which sets that size and zeroes the rest. Do so
also when a call fills it in.

```
farblock_disk_options options = FARBLOCK_INIT(farblock_disk_options);
options.flags = FARBLOCK_DISK_WRITABLE;
```

An option that is zero has its default. Leave each member named _reserved_ zero.
If a program sets a member or a flag that its library is too old to know, the
call fails with *FARBLOCK_UNSUPPORTED*. In a result, such members are zero.
Every other struct is fixed for ever.

Options give times in milliseconds, and waits take nanoseconds. In both,
*FARBLOCK_FOREVER* means no limit. A wait of zero or less only polls.

## The log

The library prints nothing. It passes each line to the *farblock_log_callback*
in a disk's or a domain's options:

```
void log(void* user_data, farblock_log_level level, const char* line);
```

The level is *FARBLOCK_LOG_DEBUG*, *FARBLOCK_LOG_INFO*, *FARBLOCK_LOG_WARNING*
or *FARBLOCK_LOG_ERROR*. Any thread may call it, for as long as anything is open
that was made with it. It must not call the library.

## Fork

In a child of *fork*(2), the parent's handles give *FARBLOCK_DISCONNECTED*, and
ending them does not affect the parent. On shm and tcp, the child can open its
own.

# ERRORS

A call returns *FARBLOCK_OK*, which is zero, or one of the codes below. Later
versions may add codes. After a failure, a handle that the call would have made
is NULL. The few calls that return a value give NULL, 0 or -1 for a NULL handle.

*farblock_last_error*() returns one line about this thread's last failed call:
what failed, the cause and the remedy. The text is valid until another call
fails on this thread. A call that succeeds leaves it alone.

*farblock_describe*() returns a few static words for any code. Use it for the
status of a completion, which has no message.

*FARBLOCK_INVALID_ARGUMENT*
	An argument is wrong, or is NULL where it must not be.

*FARBLOCK_QUEUE_FULL*
	Nothing was started. Poll, and then try again.

*FARBLOCK_TIMED_OUT*, *FARBLOCK_DISCONNECTED*, *FARBLOCK_CANCELLED*
	The operation has not finished. A write may or may not have taken effect.

*FARBLOCK_REFUSED*
	Nothing listens at the address, or the peer said no.

*FARBLOCK_NOT_FOUND*
	There is no such host, file, device or volume.

*FARBLOCK_ACCESS_DENIED*, *FARBLOCK_READ_ONLY*
	A key or a right is missing.

*FARBLOCK_OUT_OF_RANGE*
	The range goes past the end of a volume or a region.

*FARBLOCK_NO_SPACE*, *FARBLOCK_IO_ERROR*
	The storage is full, or has failed.

*FARBLOCK_UNSUPPORTED*
	The library, the peer or the memory cannot do that.

*FARBLOCK_PROTOCOL_ERROR*
	The peer broke the protocol.

*FARBLOCK_BUSY*
	Someone else holds it.

*FARBLOCK_NO_RESOURCES*
	Memory, file descriptors or a stated limit ran out.

*FARBLOCK_FENCED*
	Another writer has taken the volume over.

*FARBLOCK_DATA_LOST*
	Writes that were not yet flushed may be gone.

*FARBLOCK_TRUNCATED*
	A message or a name was longer than its buffer.

No C++ exception leaves a call. If a worker's callback throws one, the poll
finishes its work and returns *FARBLOCK_IO_ERROR*. One from a pool's handler ends
its connection, one from a progress callback stops the waiting, and one from the
log is dropped. Never leave a callback by *longjmp*(3).

# SEE ALSO

*farblock*(1), _docs/c.md_
