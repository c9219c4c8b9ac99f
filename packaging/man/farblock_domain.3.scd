farblock_domain(3)

# NAME

farblock_domain, farblock_domain_open, farblock_domain_scheme,
farblock_domain_exposes_memory, farblock_domain_close,
farblock_region_allocate, farblock_region_register,
farblock_region_map_file, farblock_region_data, farblock_region_size,
farblock_region_get_descriptor, farblock_region_withdraw,
farblock_region_free, farblock_remote_region_parse - the fabric's
registered memory

# SYNOPSIS

```
#include <farblock/farblock.h>

farblock_status farblock_domain_open(const char* address,
    const farblock_domain_options* options, farblock_domain** domain);
const char* farblock_domain_scheme(const farblock_domain* domain);
bool farblock_domain_exposes_memory(const farblock_domain* domain);
void farblock_domain_close(farblock_domain* domain);
farblock_status farblock_region_allocate(farblock_domain* domain,
    size_t size_bytes, uint32_t access, farblock_region** region);
farblock_status farblock_region_register(farblock_domain* domain,
    void* data, size_t size_bytes, uint32_t flags, int fd,
    uint64_t fd_offset_bytes, farblock_region** region);
farblock_status farblock_region_map_file(farblock_domain* domain,
    const char* path, size_t size_bytes, uint32_t access,
    farblock_region** region);
void* farblock_region_data(const farblock_region* region);
size_t farblock_region_size(const farblock_region* region);
farblock_status farblock_region_get_descriptor(
    const farblock_region* region, void* descriptor,
    size_t capacity_bytes);
farblock_status farblock_region_withdraw(farblock_region* region);
void farblock_region_free(farblock_region* region);
farblock_status farblock_remote_region_parse(const void* descriptor,
    size_t size_bytes, farblock_remote_region* remote);
```

# DESCRIPTION

A _domain_ is one open transport, with the memory that is registered with it.
Any thread may use a domain and its regions.

*farblock_domain_open*() takes any address of the transport, or only its scheme:
"shm", "tcp", "rdma" or "ucx". *farblock_domain_scheme*() returns that scheme.
*farblock_domain_close*() ends the handle; its regions, workers and pools go on.

*farblock_domain_exposes_memory*() says whether its workers open TCP ports
through which anyone, with or without a key, can read this process's memory.
Only ucx does, where it has no RDMA device.

A *farblock_domain_options* has a _log_ and its _user_data_, as in *farblock*(3).
The rest is for rdma:

_device_
	A device's name or PCI address. By default it follows from each address.

_traffic_class_, _service_level_
	For RoCE and for InfiniBand. To ask for a value of zero, set the flag
	*FARBLOCK_DOMAIN_TRAFFIC_CLASS* or *FARBLOCK_DOMAIN_SERVICE_LEVEL*.

_ack_timeout_ms_
	How long the device waits before it sends a lost packet again. The default
	is 67 ms.

_flags_
	With *FARBLOCK_DOMAIN_SHARED_RECEIVE_QUEUE*, a worker's endpoints share their
	receive buffers. With *FARBLOCK_DOMAIN_RELAXED_ORDERING*, two writes to one
	place may swap, so leave it off where regions take atomic writes.

## Regions

A _region_ is registered memory. Its access says what peers may do:
*FARBLOCK_ACCESS_LOCAL*, which is nothing, *FARBLOCK_ACCESS_READ*,
*FARBLOCK_ACCESS_WRITE* or *FARBLOCK_ACCESS_READ_WRITE*.

*farblock_region_allocate*() gives zeroed memory of the fastest kind.
*farblock_region_data*() and *farblock_region_size*() say where a region is.

*farblock_region_map_file*() maps the start of a file, which is created or
extended if need be. The region is persistent unless the file lives in RAM.

*farblock_region_register*() makes a region of your own memory. _fd_ is the file
that the memory is a shared mapping of, or -1. _flags_ is an access, and any of:

*FARBLOCK_REGION_PERSISTENT*
	Allow persistent flushes. It needs a file on stable storage.

*FARBLOCK_REGION_NO_PIN*
	Fail with *FARBLOCK_UNSUPPORTED* if the transport would have to pin the
	memory. Use it if someone may take the pages away.

*farblock_region_withdraw*() takes every peer's access away, and never blocks. It
fails with *FARBLOCK_BUSY* while a peer, or an operation of yours, can still
touch the memory: keep the worker polling, and call it again.

*farblock_region_free*() ends the handle. Memory that the library allocated or
mapped stays until nothing uses it. Free your own memory only after a withdrawal
has succeeded.

## Descriptors

*farblock_region_get_descriptor*() writes *FARBLOCK_DESCRIPTOR_BYTES* bytes, for
you to send as private data or in a message. Anyone who has them and can connect
has the region's rights.

*farblock_remote_region_parse*() makes a *farblock_remote_region* of them. That
is a plain value with the region's _id_, _size_bytes_ and _access_, and whether
it is _persistent_. Copy it freely, but change no member.

# ERRORS

*FARBLOCK_UNSUPPORTED*, *FARBLOCK_NOT_FOUND*
	The transport cannot work on this machine.

*FARBLOCK_NO_RESOURCES*
	Memory has run out. If the locked-memory limit is the cause, the message
	names it.

*FARBLOCK_INVALID_ARGUMENT*
	The region is empty, its memory does not allow the access, or the bytes are
	no descriptor.

# SEE ALSO

*farblock*(3), *farblock_worker*(3), *farblock_worker_pool*(3),
_docs/fabric.md_
