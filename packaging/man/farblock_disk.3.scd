farblock_disk(3)

# NAME

farblock_disk, farblock_disk_open, farblock_disk_close,
farblock_disk_get_info, farblock_disk_check, farblock_disk_read,
farblock_disk_write, farblock_disk_flush, farblock_disk_discard,
farblock_disk_write_zeroes, farblock_disk_get_extents,
farblock_extent_map_free, farblock_disk_get_write_mark,
farblock_written_between - a remote volume, through blocking calls

# SYNOPSIS

```
#include <farblock/farblock.h>

farblock_status farblock_disk_open(const char* address,
    const farblock_disk_options* options, farblock_disk** disk);
void farblock_disk_close(farblock_disk* disk);
farblock_status farblock_disk_get_info(const farblock_disk* disk,
    farblock_disk_info* info);
farblock_status farblock_disk_check(const farblock_disk* disk);
farblock_status farblock_disk_read(farblock_disk* disk,
    uint64_t offset_bytes, void* data, size_t size_bytes);
farblock_status farblock_disk_write(farblock_disk* disk,
    uint64_t offset_bytes, const void* data, size_t size_bytes,
    uint32_t flags);
farblock_status farblock_disk_flush(farblock_disk* disk);
farblock_status farblock_disk_discard(farblock_disk* disk,
    uint64_t offset_bytes, uint64_t size_bytes);
farblock_status farblock_disk_write_zeroes(farblock_disk* disk,
    uint64_t offset_bytes, uint64_t size_bytes, uint32_t flags);
farblock_status farblock_disk_get_extents(farblock_disk* disk,
    uint64_t offset_bytes, uint64_t size_bytes,
    farblock_extent_map** map);
void farblock_extent_map_free(farblock_extent_map* map);
farblock_status farblock_disk_get_write_mark(farblock_disk* disk,
    farblock_write_mark* mark);
farblock_status farblock_written_between(
    const farblock_write_mark* earlier,
    const farblock_write_mark* later, farblock_written* written);
```

# DESCRIPTION

*farblock_disk_open*() attaches to a volume. _address_ is
tcp://HOST[:PORT]/VOLUME, the same with rdma:// or ucx://, shm:SOCKET/VOLUME, or
vhost:SOCKET. Any thread may call a disk, and its calls block. If the connection
breaks, the disk reconnects and sends the unanswered requests again.

*farblock_disk_close*() ends the handle, and does not flush. The volume stays
attached until the disk's queues and buffers have ended too.

A *farblock_disk_options* has these members:

_flags_
	*FARBLOCK_DISK_WRITABLE* opens it for writing, which only one client at a
	time can unless the volume is shared. *FARBLOCK_DISK_FORCE* takes the volume
	from its present writer. *FARBLOCK_DISK_SNAPSHOT* reads the volume as it was
	when it was opened, while others go on writing it.

_name_
	This client's name, which the target shows to others. A writer replaces one
	of the same name. The default is random.

_key_
	See *farblock_key*(3).

_other_addresses_
	More paths to the same volume, of the same transport, and then NULL. The
	disk fails over between them.

_control_timeout_ms_
	Limits connecting and each control step. The default is 5 s.

_io_timeout_ms_
	How long a request waits, through reconnects. The default is 30 s.

_fabric_
	RDMA settings; see *farblock_domain*(3).

_log_, _user_data_
	See *farblock*(3).

*farblock_disk_get_info*() fills in a *farblock_disk_info*:

_size_bytes_, _block_size_bytes_
	The size rises when the volume grows. Every request's offset and length are
	multiples of the block size.

_flags_
	Any of *FARBLOCK_VOLUME_READ_ONLY*, *FARBLOCK_VOLUME_SHARED* and
	*FARBLOCK_VOLUME_IN_RAM*.

_max_request_bytes_, _max_segments_, _max_queues_, _max_depth_
	The limits of its queues.

_transport_
	"shm", "tcp", "rdma", "ucx" or "vhost".

## Reading and writing

*farblock_disk_read*() and *farblock_disk_write*() move any number of whole
blocks, in any memory. *farblock_disk_write_zeroes*() zeroes a range, and with
*FARBLOCK_IO_UNMAP* may free its space. *farblock_disk_discard*() frees a range,
whose content is then undefined.

*farblock_disk_flush*() makes every write durable that has completed, on any
queue too. With *FARBLOCK_IO_FORCE_UNIT_ACCESS*, a write or a write-zeroes is
durable when it completes.

## Which ranges hold data

*farblock_disk_get_extents*() gives a *farblock_extent_map*, which you end with
*farblock_extent_map_free*(). Its _count_ _extents_ are in order, and each
*farblock_extent* has an _offset_bytes_ and a _size_bytes_. All else from the
offset that you asked for up to its _end_bytes_ reads as zeros. If that is not
the end of your range, ask again from there.

## Was it written?

*farblock_disk_get_write_mark*() stores in a *farblock_write_mark*, whose _bytes_
are opaque, how far the volume has been written. *farblock_written_between*()
says whether any client changed the volume between two marks:
*FARBLOCK_WRITTEN_NO*, *FARBLOCK_WRITTEN_YES* or *FARBLOCK_WRITTEN_UNKNOWN*.

# ERRORS

*farblock_disk_check*() fails, with the cause, if every request will fail from
now on. Then open the disk again.

*FARBLOCK_REFUSED*, *FARBLOCK_NOT_FOUND*, *FARBLOCK_ACCESS_DENIED*
	The target is not there, has no such volume, or wants another key.

*FARBLOCK_BUSY*
	Another client is writing the volume. The message names it.

*FARBLOCK_READ_ONLY*
	The volume is read-only, or the disk was not opened for writing.

*FARBLOCK_TIMED_OUT*
	The target did not answer. A write may or may not have reached the volume,
	but it cannot overwrite a later one.

*FARBLOCK_DATA_LOST*
	Writes since the last flush may be gone. If the check succeeds, write them
	again. Otherwise the target has come back with a different volume.

*FARBLOCK_FENCED*
	Another writer has taken the volume.

# SEE ALSO

*farblock*(3), *farblock_queue*(3), *farblock_volume*(3),
_docs/library.md_
