farblock_volume(3)

# NAME

farblock_volume, farblock_list_volumes, farblock_volume_list_count,
farblock_volume_list_get, farblock_volume_list_free,
farblock_volume_create, farblock_volume_snapshot,
farblock_volume_delete, farblock_volume_resize, farblock_pool_get_info - list
and manage a target's volumes

# SYNOPSIS

```
#include <farblock/farblock.h>

farblock_status farblock_list_volumes(const char* address,
    const farblock_disk_options* connection,
    farblock_volume_list** list);
size_t farblock_volume_list_count(const farblock_volume_list* list);
farblock_status farblock_volume_list_get(
    const farblock_volume_list* list, size_t index,
    farblock_volume_info* info);
void farblock_volume_list_free(farblock_volume_list* list);
farblock_status farblock_volume_create(const char* address,
    const farblock_create_options* options,
    const farblock_disk_options* connection, farblock_volume_info* info,
    bool* changed);
farblock_status farblock_volume_snapshot(const char* address,
    const char* name, const farblock_snapshot_options* options,
    const farblock_disk_options* connection, farblock_volume_info* info,
    bool* changed);
farblock_status farblock_volume_delete(const char* address,
    const farblock_delete_options* options,
    const farblock_disk_options* connection, bool* changed);
farblock_status farblock_volume_resize(const char* address,
    uint64_t size_bytes, const farblock_disk_options* connection,
    farblock_volume_info* info);
farblock_status farblock_pool_get_info(const char* address,
    const farblock_disk_options* connection, farblock_pool_info* info);
```

# DESCRIPTION

These calls block, and need no open disk. _address_ and _connection_ are as for
*farblock_disk_open*(3), but the flags and the name are ignored.

*farblock_list_volumes*() lists the volumes that the key may use, sorted by name,
or only the one that the address names. Read the list with
*farblock_volume_list_count*() and *farblock_volume_list_get*(), and end it with
*farblock_volume_list_free*(). A *farblock_volume_info* has:

_name_, _size_bytes_, _block_size_bytes_
	As the target serves it.

_used_bytes_
	The space that it takes, or *FARBLOCK_UNKNOWN_BYTES*.

_flags_
	Those of a disk, *FARBLOCK_VOLUME_IN_POOL* and *FARBLOCK_VOLUME_IS_SNAPSHOT*.

_origin_
	The volume of which it is a snapshot or a clone, or "".

_nqn_
	After a create or a snapshot: its name for NVMe hosts, or "".

*farblock_volume_resize*() grows a volume, even while another client writes it.
_info_ may be NULL.

*farblock_pool_get_info*() fills in a *farblock_pool_info*: the _used_bytes_ and
_free_bytes_ of the target's pool, or *FARBLOCK_UNKNOWN_BYTES*, and the flag
*FARBLOCK_POOL_MAY_MANAGE* if the key may give the commands below.

## Commands

These need a target with a pool. Each is safe to repeat, and sets _changed_ to
false if there was nothing left to do. _info_ and _changed_ may be NULL.

*farblock_volume_create*() makes the volume that the address names, and returns
when it is durable and served. A *farblock_create_options* has these members,
whose defaults are the pool's. Each list ends with NULL.

_size_bytes_, _block_size_bytes_
	A clone has its source's size, unless this one is larger.

_from_
	The volume or snapshot to clone. Without it, the volume reads as zeros.

_flags_
	With *FARBLOCK_CREATE_SHARED*, several clients may write at once. With
	*FARBLOCK_CREATE_DIRECT*, the target bypasses its page cache.

_readers_, _writers_
	Names of the target's keys. Without either, the caller's key may write.

_hosts_
	The NQNs of NVMe hosts that need no key.

_iops_, _bytes_per_second_
	Limits on the requests of all clients together.

*farblock_volume_snapshot*() makes the read-only volume _name_ from the one that
the address names, which may be in use. It holds every write that was
acknowledged before the call. A *farblock_snapshot_options* has the members above
that suit a snapshot, and the flag *FARBLOCK_SNAPSHOT_DIRECT*. By default the
caller, and those who may use the source, may read it.

*farblock_volume_delete*() deletes a volume. Its snapshots and clones stay. With
*FARBLOCK_DELETE_FORCE* in its *farblock_delete_options*, it does so even if a
writer that is not connected now may come back.

A command waits for as long as the target reports that it is at work. If its
options have a _progress_ callback, that is called on your thread once the
command has been sent, and then several times a second:

```
bool progress(void* user_data, uint64_t done_bytes, uint64_t total_bytes);
```

The total is zero until the target has begun to copy. Return false to stop
waiting.

# ERRORS

*FARBLOCK_UNSUPPORTED*
	The target has no pool, or is too old.

*FARBLOCK_ACCESS_DENIED*
	The key may not manage the pool.

*FARBLOCK_BUSY*
	A different volume has that name, or the volume to delete is in use.

*FARBLOCK_TIMED_OUT*, *FARBLOCK_DISCONNECTED*, *FARBLOCK_CANCELLED*
	The command may be done, or still be running. Repeat it to wait for it.

# SEE ALSO

*farblock*(3), *farblock_disk*(3), _docs/pools.md_
