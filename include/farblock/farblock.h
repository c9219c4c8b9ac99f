// farblock for C11: keys, disks, volume management and the fabric. `man 3 farblock` is the
// overview, and each function has a page under its own name.
//
// Errors: a call returns FARBLOCK_OK, or a code; farblock_last_error() then has the message. A
//   handle that it would have made is NULL. The few calls that return a value give NULL, 0 or -1
//   for a NULL handle. No exception leaves a call.
// Arguments: strings, lists and options are copied by the call. Options may be NULL. So may any
//   other pointer that is marked "optional".
// Handles: you own those that you get through a `**`, except a farblock_endpoint. End each with its
//   _close or _free function, which ignores NULL. Handles may end in any order, unless their
//   comment says otherwise.
// Structs: one that starts with `struct_size` can grow in later versions. Start it with
//   FARBLOCK_INIT, also when a call fills it in. An option that is zero has its default. Every
//   other struct is fixed for ever.
#ifndef FARBLOCK_FARBLOCK_H
#define FARBLOCK_FARBLOCK_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// ---- Errors, and what all parts share: farblock(3) ----

/// Initialises a struct that can grow: `farblock_disk_info info =
/// FARBLOCK_INIT(farblock_disk_info)`.
#ifdef __cplusplus
#define FARBLOCK_INIT(type)           \
  [] {                                \
    auto value = type();              \
    value.struct_size = sizeof value; \
    return value;                     \
  }()
#else
#define FARBLOCK_INIT(type) \
  { .struct_size = sizeof(type) }
#endif

/// As any timeout: no limit.
#define FARBLOCK_FOREVER INT64_MAX

/// Later versions may add codes.
typedef int32_t farblock_status;
enum {
  FARBLOCK_OK = 0,
  FARBLOCK_INVALID_ARGUMENT = 1,  ///< The caller's input is wrong.
  FARBLOCK_QUEUE_FULL = 2,        ///< Nothing was started: poll, then try again.
  FARBLOCK_TIMED_OUT = 3,
  FARBLOCK_DISCONNECTED = 4,
  FARBLOCK_CANCELLED = 5,
  FARBLOCK_REFUSED = 6,        ///< Nothing listens there, or the peer said no.
  FARBLOCK_NOT_FOUND = 7,      ///< No such host, file, device or volume.
  FARBLOCK_ACCESS_DENIED = 8,  ///< A key or a right is missing.
  FARBLOCK_OUT_OF_RANGE = 9,   ///< Past the end of a volume or a region.
  FARBLOCK_READ_ONLY = 10,
  FARBLOCK_NO_SPACE = 11,
  FARBLOCK_IO_ERROR = 12,
  FARBLOCK_UNSUPPORTED = 13,     ///< Also for a flag or an option of a later version.
  FARBLOCK_PROTOCOL_ERROR = 14,  ///< The peer broke the protocol.
  FARBLOCK_BUSY = 15,            ///< Someone else holds it.
  FARBLOCK_NO_RESOURCES = 16,    ///< Memory, descriptors or a stated limit ran out.
  FARBLOCK_FENCED = 17,          ///< Another writer has taken the volume over.
  FARBLOCK_DATA_LOST = 18,       ///< Writes that were not yet flushed may be gone.
  FARBLOCK_TRUNCATED = 19,       ///< A message or a name was longer than its buffer.
};

/// One line about this thread's last failed call, or "". It is valid until another call fails on
/// this thread; one that succeeds leaves it alone.
const char* farblock_last_error(void);
/// A few words for `status`, such as "no space left". The text is static.
const char* farblock_describe(farblock_status status);
/// The library's version, such as "1.2.0". The text is static.
const char* farblock_version(void);

typedef int32_t farblock_log_level;
enum { FARBLOCK_LOG_DEBUG = 0, FARBLOCK_LOG_INFO, FARBLOCK_LOG_WARNING, FARBLOCK_LOG_ERROR };

/// Takes one line, with no newline. Any thread may call it, for as long as anything is open that
/// was made with it. It must not call the library.
typedef void farblock_log_callback(void* user_data, farblock_log_level level, const char* line);

// ---- Keys: farblock_key(3) ----

/// A pre-shared secret. A call that takes one keeps its own reference. Thread: any.
typedef struct farblock_key farblock_key;
/// The keys that listeners accept. They keep their own reference. Thread: any.
typedef struct farblock_key_ring farblock_key_ring;

enum { FARBLOCK_KEY_BYTES = 32 };

typedef struct farblock_named_key {
  const char* name;
  const farblock_key* key;
} farblock_named_key;

farblock_status farblock_key_load(const char* path, farblock_key** key);
/// Writes a new random key to a new file that only its owner can read.
farblock_status farblock_key_generate(const char* path, farblock_key** key);
/// `secret` is FARBLOCK_KEY_BYTES random bytes, not a password.
farblock_status farblock_key_from_secret(const void* secret, size_t size_bytes, farblock_key** key);
void farblock_key_free(farblock_key* key);

/// Until its keys are first replaced, its listeners ask for no key.
farblock_status farblock_key_ring_create(farblock_key_ring** ring);
/// From now on only holders of these keys can connect. Existing connections stay.
farblock_status farblock_key_ring_replace(farblock_key_ring* ring, const farblock_named_key* keys,
                                          size_t count);
/// Errors: FARBLOCK_NOT_FOUND if `key` is not in the ring now; FARBLOCK_TRUNCATED.
farblock_status farblock_key_ring_get_name(const farblock_key_ring* ring, const farblock_key* key,
                                           char* name, size_t capacity_bytes);
void farblock_key_ring_free(farblock_key_ring* ring);

// ---- The fabric's domains and regions: farblock_domain(3) ----

/// One provider, and the memory that is registered with it. Thread: any.
typedef struct farblock_domain farblock_domain;
/// Registered memory. Thread: any.
typedef struct farblock_region farblock_region;

enum {
  FARBLOCK_DOMAIN_TRAFFIC_CLASS = 1 << 0,  ///< Use `traffic_class` even if it is zero.
  FARBLOCK_DOMAIN_SERVICE_LEVEL = 1 << 1,  ///< Use `service_level` even if it is zero.
  FARBLOCK_DOMAIN_SHARED_RECEIVE_QUEUE = 1 << 2,
  FARBLOCK_DOMAIN_RELAXED_ORDERING = 1 << 3,
};

/// All but the log is for `rdma`.
typedef struct farblock_domain_options {
  size_t struct_size;
  uint32_t flags;
  uint8_t traffic_class;
  uint8_t service_level;
  uint16_t reserved;
  const char* device;  ///< A name or a PCI address. Default: it follows from each address.
  int64_t ack_timeout_ms;
  farblock_log_callback* log;
  void* user_data;
} farblock_domain_options;

/// What peers may do with a region. Its owner may always use it in operations.
enum {
  FARBLOCK_ACCESS_LOCAL = 0,
  FARBLOCK_ACCESS_READ = 1 << 0,
  FARBLOCK_ACCESS_WRITE = 1 << 1,
  FARBLOCK_ACCESS_READ_WRITE = FARBLOCK_ACCESS_READ | FARBLOCK_ACCESS_WRITE,
};
/// farblock_region_register() takes these too.
enum {
  FARBLOCK_REGION_PERSISTENT = 1 << 8,  ///< Allow persistent flushes. Needs the mapping's file.
  FARBLOCK_REGION_NO_PIN = 1 << 9,      ///< Fail if the provider would have to pin the memory.
};

enum { FARBLOCK_DESCRIPTOR_BYTES = 32 };

/// A peer's region. It is a plain value: copy it freely, but change no member.
typedef struct farblock_remote_region {
  uint64_t id[2];
  uint64_t size_bytes;
  uint8_t access;
  bool persistent;
  uint8_t reserved[6];
} farblock_remote_region;

/// `address` is any address of the provider, or only its scheme: "shm", "tcp", "rdma" or "ucx".
farblock_status farblock_domain_open(const char* address, const farblock_domain_options* options,
                                     farblock_domain** domain);
/// The text lasts as long as the handle.
const char* farblock_domain_scheme(const farblock_domain* domain);
/// Whether its workers open TCP ports through which anyone can read this process's memory.
bool farblock_domain_exposes_memory(const farblock_domain* domain);
void farblock_domain_close(farblock_domain* domain);

/// Allocates zeroed memory, of the kind that is fastest on this provider.
farblock_status farblock_region_allocate(farblock_domain* domain, size_t size_bytes,
                                         uint32_t access, farblock_region** region);
/// Registers any memory of yours. `flags` is an access, and any FARBLOCK_REGION_ flags. `fd` is the
/// file that the memory is a shared mapping of, or -1.
farblock_status farblock_region_register(farblock_domain* domain, void* data, size_t size_bytes,
                                         uint32_t flags, int fd, uint64_t fd_offset_bytes,
                                         farblock_region** region);
/// Maps the start of a file, which is created or extended if need be.
farblock_status farblock_region_map_file(farblock_domain* domain, const char* path,
                                         size_t size_bytes, uint32_t access,
                                         farblock_region** region);
void* farblock_region_data(const farblock_region* region);
size_t farblock_region_size(const farblock_region* region);
/// Writes FARBLOCK_DESCRIPTOR_BYTES, to send to a peer. Whoever has them has the region's rights.
farblock_status farblock_region_get_descriptor(const farblock_region* region, void* descriptor,
                                               size_t capacity_bytes);
/// Takes every peer's access away, without blocking.
/// Errors: FARBLOCK_BUSY while anything can touch the memory: keep polling, and call it again.
farblock_status farblock_region_withdraw(farblock_region* region);
/// Free memory of your own only after farblock_region_withdraw() has succeeded.
void farblock_region_free(farblock_region* region);

farblock_status farblock_remote_region_parse(const void* descriptor, size_t size_bytes,
                                             farblock_remote_region* remote);

// ---- Disks: farblock_disk(3) ----

/// An open volume. It stays attached until it and all its queues and buffers have ended.
/// Thread: any; its calls block.
typedef struct farblock_disk farblock_disk;

enum {
  FARBLOCK_DISK_WRITABLE = 1 << 0,
  FARBLOCK_DISK_FORCE = 1 << 1,     ///< Take the volume from its present writer.
  FARBLOCK_DISK_SNAPSHOT = 1 << 2,  ///< Read the volume as it was when it was opened.
};

typedef struct farblock_disk_options {
  size_t struct_size;
  uint32_t flags;
  uint32_t reserved;
  const char* name;  ///< This client's name, which the target shows to others. Default: random.
  const farblock_key* key;
  const char* const* other_addresses;  ///< More paths to the same volume, and then NULL.
  int64_t control_timeout_ms;          ///< For connecting and each control step. Default: 5 s.
  int64_t io_timeout_ms;               ///< For requests, through reconnects. Default: 30 s.
  const farblock_domain_options* fabric;
  farblock_log_callback* log;
  void* user_data;
} farblock_disk_options;

/// The `flags` of farblock_disk_info and farblock_volume_info.
enum {
  FARBLOCK_VOLUME_READ_ONLY = 1 << 0,  ///< For everyone, or for this key.
  FARBLOCK_VOLUME_SHARED = 1 << 1,     ///< Several clients may write at once.
  FARBLOCK_VOLUME_IN_RAM = 1 << 2,
  FARBLOCK_VOLUME_IN_POOL = 1 << 3,      ///< Only in farblock_volume_info.
  FARBLOCK_VOLUME_IS_SNAPSHOT = 1 << 4,  ///< Only in farblock_volume_info.
};

typedef struct farblock_disk_info {
  size_t struct_size;
  uint64_t size_bytes;
  uint32_t block_size_bytes;  ///< Every request's offset and length are multiples of this.
  uint32_t flags;
  uint32_t max_request_bytes;  ///< For a queue's read or write.
  uint32_t max_segments;
  uint32_t max_queues;
  uint32_t max_depth;
  char transport[16];  ///< "shm", "tcp", "rdma", "ucx" or "vhost".
} farblock_disk_info;

/// The `flags` of a write or a write-zeroes.
enum {
  FARBLOCK_IO_FORCE_UNIT_ACCESS = 1 << 0,  ///< It is durable when it completes.
  FARBLOCK_IO_UNMAP = 1 << 1,              ///< A write-zeroes may free the space.
};

typedef struct farblock_extent {
  uint64_t offset_bytes;
  uint64_t size_bytes;
} farblock_extent;

/// Describes a disk from the offset that was asked for up to `end_bytes`. All of that outside the
/// extents reads as zeros.
typedef struct farblock_extent_map {
  const farblock_extent* extents;
  size_t count;
  uint64_t end_bytes;
} farblock_extent_map;

/// How far a volume had been written at one moment.
typedef struct farblock_write_mark {
  uint8_t bytes[48];
} farblock_write_mark;

typedef int32_t farblock_written;
enum { FARBLOCK_WRITTEN_NO = 0, FARBLOCK_WRITTEN_YES, FARBLOCK_WRITTEN_UNKNOWN };

/// `address`: tcp://HOST[:PORT]/VOLUME, rdma://..., ucx://..., shm:SOCKET/VOLUME or vhost:SOCKET.
farblock_status farblock_disk_open(const char* address, const farblock_disk_options* options,
                                   farblock_disk** disk);
/// It does not flush.
void farblock_disk_close(farblock_disk* disk);
farblock_status farblock_disk_get_info(const farblock_disk* disk, farblock_disk_info* info);
/// Fails, with the cause, if every request will fail from now on.
farblock_status farblock_disk_check(const farblock_disk* disk);

/// These take any number of whole blocks, in any memory.
farblock_status farblock_disk_read(farblock_disk* disk, uint64_t offset_bytes, void* data,
                                   size_t size_bytes);
farblock_status farblock_disk_write(farblock_disk* disk, uint64_t offset_bytes, const void* data,
                                    size_t size_bytes, uint32_t flags);
/// Makes every write durable that has completed, on any queue too.
farblock_status farblock_disk_flush(farblock_disk* disk);
/// Afterwards the range's content is undefined.
farblock_status farblock_disk_discard(farblock_disk* disk, uint64_t offset_bytes,
                                      uint64_t size_bytes);
farblock_status farblock_disk_write_zeroes(farblock_disk* disk, uint64_t offset_bytes,
                                           uint64_t size_bytes, uint32_t flags);

/// The map may cover only a start of the range, but never nothing: ask again from its `end_bytes`.
farblock_status farblock_disk_get_extents(farblock_disk* disk, uint64_t offset_bytes,
                                          uint64_t size_bytes, farblock_extent_map** map);
void farblock_extent_map_free(farblock_extent_map* map);

farblock_status farblock_disk_get_write_mark(farblock_disk* disk, farblock_write_mark* mark);
/// Whether any client changed the volume between two marks.
farblock_status farblock_written_between(const farblock_write_mark* earlier,
                                         const farblock_write_mark* later,
                                         farblock_written* written);

// ---- A disk's buffers and queues: farblock_queue(3) ----

/// Memory that the target may read and write. Any queue of its disk can use it. Thread: any.
typedef struct farblock_buffer farblock_buffer;

/// Asynchronous requests. One that returns FARBLOCK_OK completes exactly once, in any order, and
/// borrows its memory until then. Any other does not start.
/// Thread: one at a time. A call during another thread's call aborts the program.
typedef struct farblock_queue farblock_queue;

/// A range of memory that lies inside `buffer`, at any alignment.
typedef struct farblock_segment {
  void* data;
  size_t size_bytes;
  const farblock_buffer* buffer;
} farblock_segment;

typedef struct farblock_io_completion {
  uint64_t tag;
  farblock_status status;
  uint32_t reserved;
} farblock_io_completion;

/// Allocates zeroed, page-aligned memory.
farblock_status farblock_buffer_allocate(farblock_disk* disk, size_t size_bytes,
                                         farblock_buffer** buffer);
/// Registers memory of yours, which must outlive the buffer. `fd` is the file that it is a shared
/// mapping of, or -1.
farblock_status farblock_buffer_register(farblock_disk* disk, void* data, size_t size_bytes, int fd,
                                         uint64_t fd_offset_bytes, farblock_buffer** buffer);
void* farblock_buffer_data(const farblock_buffer* buffer);
size_t farblock_buffer_size(const farblock_buffer* buffer);
/// Revokes the target's access, and leaves the buffer empty. It must still be freed.
/// Errors: FARBLOCK_BUSY if a request uses it; FARBLOCK_TIMED_OUT if a stopped target may still
///   touch the memory. After either it can be called again.
farblock_status farblock_buffer_release(farblock_buffer* buffer);
/// Releases it first. If a request still uses it, allocated memory is kept until that completes.
/// Registered memory cannot be kept, so the program aborts.
void farblock_buffer_free(farblock_buffer* buffer);

/// Opens a queue for up to `depth` requests at once. Zero means 128.
farblock_status farblock_queue_open(farblock_disk* disk, uint32_t depth, farblock_queue** queue);
/// Waits until nothing can touch the buffers of its requests, whose results are dropped.
void farblock_queue_close(farblock_queue* queue);

farblock_status farblock_queue_read(farblock_queue* queue, uint64_t offset_bytes,
                                    const farblock_segment* segments, size_t count, uint64_t tag);
farblock_status farblock_queue_write(farblock_queue* queue, uint64_t offset_bytes,
                                     const farblock_segment* segments, size_t count, uint64_t tag,
                                     uint32_t flags);
farblock_status farblock_queue_flush(farblock_queue* queue, uint64_t tag);
farblock_status farblock_queue_discard(farblock_queue* queue, uint64_t offset_bytes,
                                       uint64_t size_bytes, uint64_t tag);
farblock_status farblock_queue_write_zeroes(farblock_queue* queue, uint64_t offset_bytes,
                                            uint64_t size_bytes, uint64_t tag, uint32_t flags);

/// Sends the requests made so far, as one batch.
farblock_status farblock_queue_submit(farblock_queue* queue);
/// Submits, and takes up to `capacity` completions.
farblock_status farblock_queue_poll(farblock_queue* queue, farblock_io_completion* completions,
                                    size_t capacity, size_t* count);
/// Polls, and sleeps when idle, until there is a completion. After the timeout `*count` is 0.
farblock_status farblock_queue_wait(farblock_queue* queue, farblock_io_completion* completions,
                                    size_t capacity, int64_t timeout_ns, size_t* count);
/// For your own event loop: poll until nothing comes, and arm. If `*may_sleep`, sleep until the
/// descriptor is readable.
int farblock_queue_fd(const farblock_queue* queue);
farblock_status farblock_queue_arm(farblock_queue* queue, bool* may_sleep);

// ---- Volume management: farblock_volume(3) ----
//
// These calls block, and need no open disk. Of `connection` they ignore the flags and the name.

typedef struct farblock_volume_list farblock_volume_list;

/// An amount of space that the target cannot measure.
#define FARBLOCK_UNKNOWN_BYTES UINT64_MAX

typedef struct farblock_volume_info {
  size_t struct_size;
  uint64_t size_bytes;
  uint64_t used_bytes;  ///< Or FARBLOCK_UNKNOWN_BYTES.
  uint32_t block_size_bytes;
  uint32_t flags;
  char name[256];
  char origin[256];  ///< The volume of which it is a snapshot or a clone, or "".
  char nqn[256];     ///< After a create or a snapshot: its name for NVMe hosts, or "".
} farblock_volume_info;

enum { FARBLOCK_POOL_MAY_MANAGE = 1 << 0 };

typedef struct farblock_pool_info {
  size_t struct_size;
  uint64_t used_bytes;  ///< Or FARBLOCK_UNKNOWN_BYTES.
  uint64_t free_bytes;  ///< Or FARBLOCK_UNKNOWN_BYTES.
  uint32_t flags;
  uint32_t reserved;
} farblock_pool_info;

/// Called on the caller's thread once a command has been sent, and then several times a second.
/// Return false to stop waiting: the call fails with FARBLOCK_CANCELLED, and the target goes on.
typedef bool farblock_progress_callback(void* user_data, uint64_t done_bytes, uint64_t total_bytes);

enum {
  FARBLOCK_CREATE_SHARED = 1 << 0,  ///< Several clients may write at once.
  FARBLOCK_CREATE_DIRECT = 1 << 1,  ///< The target bypasses its page cache.
};

/// Each list of names ends with NULL.
typedef struct farblock_create_options {
  size_t struct_size;
  uint32_t flags;
  uint32_t block_size_bytes;
  uint64_t size_bytes;  ///< A clone has its source's size, unless this is larger.
  const char* from;     ///< The volume or snapshot to clone. Default: the volume reads as zeros.
  const char* const* readers;  ///< Names of the target's keys. Default: the caller's may write.
  const char* const* writers;
  const char* const* hosts;  ///< The NQNs of NVMe hosts that need no key.
  uint64_t iops;             ///< A limit on the requests of all clients together.
  uint64_t bytes_per_second;
  farblock_progress_callback* progress;
  void* user_data;
} farblock_create_options;

enum { FARBLOCK_SNAPSHOT_DIRECT = 1 << 1 };

typedef struct farblock_snapshot_options {
  size_t struct_size;
  uint32_t flags;
  uint32_t reserved;
  const char* const* readers;  ///< Default: the caller, and those who may use the source.
  const char* const* hosts;
  uint64_t iops;
  uint64_t bytes_per_second;
  farblock_progress_callback* progress;
  void* user_data;
} farblock_snapshot_options;

/// Delete it even if a writer that is not connected now may come back.
enum { FARBLOCK_DELETE_FORCE = 1 << 0 };

typedef struct farblock_delete_options {
  size_t struct_size;
  uint32_t flags;
  uint32_t reserved;
  farblock_progress_callback* progress;
  void* user_data;
} farblock_delete_options;

/// Lists the volumes that the key may use, sorted by name, or only the one that the address names.
farblock_status farblock_list_volumes(const char* address, const farblock_disk_options* connection,
                                      farblock_volume_list** list);
size_t farblock_volume_list_count(const farblock_volume_list* list);
farblock_status farblock_volume_list_get(const farblock_volume_list* list, size_t index,
                                         farblock_volume_info* info);
void farblock_volume_list_free(farblock_volume_list* list);

// `info` and `changed` are optional. A command is safe to repeat, and `*changed` is then false.

/// Makes the volume that the address names: a new one, or a clone.
farblock_status farblock_volume_create(const char* address, const farblock_create_options* options,
                                       const farblock_disk_options* connection,
                                       farblock_volume_info* info, bool* changed);
/// Makes the read-only volume `name` from the one that the address names, which may be in use.
farblock_status farblock_volume_snapshot(const char* address, const char* name,
                                         const farblock_snapshot_options* options,
                                         const farblock_disk_options* connection,
                                         farblock_volume_info* info, bool* changed);
farblock_status farblock_volume_delete(const char* address, const farblock_delete_options* options,
                                       const farblock_disk_options* connection, bool* changed);
/// Grows a volume, even while another client writes to it.
farblock_status farblock_volume_resize(const char* address, uint64_t size_bytes,
                                       const farblock_disk_options* connection,
                                       farblock_volume_info* info);
farblock_status farblock_pool_get_info(const char* address, const farblock_disk_options* connection,
                                       farblock_pool_info* info);

// ---- The fabric's workers and connections: farblock_worker(3) ----

/// Drives any number of endpoints and listeners. Thread: one at a time, for the worker and all that
/// belongs to it. A call during another thread's call aborts the program.
typedef struct farblock_worker farblock_worker;
typedef struct farblock_listener farblock_listener;
/// A peer that asks to connect. You own it until you accept or reject it, now or later.
typedef struct farblock_request farblock_request;
/// One connection. Its worker owns it, until `on_closed` returns or the worker is freed.
typedef struct farblock_endpoint farblock_endpoint;

enum {
  FARBLOCK_MAX_PRIVATE_DATA_BYTES = 1024,
  FARBLOCK_MAX_HEADER_BYTES = 256,  ///< Of an active message.
  FARBLOCK_MAX_SLICES = 32,         ///< Of one operation.
  FARBLOCK_MAX_BATCH_RANGES = 65536,
};

/// A range of our own memory. For a read or a write it must lie inside `region`. A message takes
/// any memory, and `region` may then be NULL.
typedef struct farblock_slice {
  void* data;
  size_t size_bytes;
  const farblock_region* region;
} farblock_slice;

typedef int32_t farblock_operation;
enum {
  FARBLOCK_OP_SEND = 0,
  FARBLOCK_OP_RECEIVE,
  FARBLOCK_OP_WRITE,  ///< A batch of writes too.
  FARBLOCK_OP_READ,   ///< A batch of reads too.
  FARBLOCK_OP_ATOMIC_WRITE,
  FARBLOCK_OP_FLUSH,
  FARBLOCK_OP_COMPARE_SWAP,
  FARBLOCK_OP_FETCH_ADD,
};

typedef struct farblock_completion {
  farblock_operation operation;
  farblock_status status;
  uint64_t context;
  size_t size_bytes;   ///< For a receive: the message's whole length, even if truncated.
  uint64_t tag;        ///< For a tagged receive: the sender's tag.
  uint64_t old_value;  ///< For a compare-and-swap or fetch-and-add: what the word held before.
} farblock_completion;

/// An active message. One that is neither accepted nor kept is dropped when `on_message` returns.
/// On `shm` the peer can still write to these bytes: copy first, then check the copy.
typedef struct farblock_message {
  const void* header;
  size_t header_bytes;
  const void* payload;  ///< NULL if it is empty, or is still with the sender.
  size_t payload_bytes;
  void* internal;
} farblock_message;

/// An endpoint's events. Each is optional, and is called only from its worker's poll or wait. It
/// may post, connect, accept and close, but must not poll or free its worker. The completion, the
/// message and the text last until it returns.
typedef struct farblock_handler {
  size_t struct_size;
  /// Called before any message is delivered.
  void (*on_connected)(void* user_data, farblock_endpoint* endpoint);
  void (*on_completion)(void* user_data, farblock_endpoint* endpoint,
                        const farblock_completion* completion);
  void (*on_message)(void* user_data, farblock_endpoint* endpoint, const farblock_message* message);
  /// A peer's write with an immediate has arrived, and its data is visible.
  void (*on_immediate)(void* user_data, farblock_endpoint* endpoint, uint32_t immediate,
                       size_t size_bytes);
  /// The connection failed or could not be made. Failed completions follow.
  void (*on_error)(void* user_data, farblock_endpoint* endpoint, farblock_status status,
                   const char* text);
  /// The last call. Every operation has ended.
  void (*on_closed)(void* user_data, farblock_endpoint* endpoint);
} farblock_handler;

/// An operation on a withdrawn region ends the connection too.
enum { FARBLOCK_ENDPOINT_END_ON_ANY_FAILURE = 1 << 0 };

typedef struct farblock_endpoint_options {
  size_t struct_size;
  uint32_t flags;
  uint32_t depth;  ///< Slots for operations, and as many again for receives. Default: 256.
  const void* private_data;  ///< For the peer's `peer_data`.
  size_t private_data_bytes;
  int64_t timeout_ms;         ///< For the oldest operation's progress. Default: 30 s.
  int64_t keep_alive_ms;      ///< Fail if the peer is silent for this long. Default: never.
  uint32_t unexpected_bytes;  ///< Of messages that wait for a receive. Default: 256 KiB.
  uint32_t reserved;
} farblock_endpoint_options;

typedef struct farblock_connect_options {
  size_t struct_size;
  const farblock_endpoint_options* endpoint;
  const farblock_key* key;
  const char* source;  ///< The local address to connect from: IP, IP:PORT or [IPV6]:PORT.
  uint64_t client_id;  ///< Any number. The listener can read it.
  int64_t timeout_ms;  ///< Default: 5 s.
} farblock_connect_options;

typedef struct farblock_listen_options {
  size_t struct_size;
  /// Required. Called from the poll of the worker that has the connection.
  void (*on_request)(void* user_data, farblock_request* request);
  /// Picks that worker, of the same domain. Default, also if it returns NULL: the listener's own.
  farblock_worker* (*place)(void* user_data);
  /// For counting the connections that end before they become a request.
  void (*on_turned_away)(void* user_data, farblock_status status);
  void* user_data;
  const farblock_key_ring* keys;
  int64_t timeout_ms;            ///< For the handshake and the answer. Default: 5 s.
  uint32_t max_unauthenticated;  ///< Default: 256.
  uint32_t socket_mode;          ///< Of an `shm` socket. Default: 0600.
  const char* socket_group;
} farblock_listen_options;

enum {
  FARBLOCK_CONNECTION_OPEN = 1 << 0,
  FARBLOCK_CONNECTION_ONE_SIDED = 1 << 1,  ///< Reads and writes need no work from the owner.
};

/// The pointers last as long as the handle; on an endpoint that is still connecting, until its next
/// poll. What is not known yet is zero or "".
typedef struct farblock_connection_info {
  size_t struct_size;
  const void* peer_data;
  size_t peer_data_bytes;
  const char* peer_address;
  const char* local_address;
  const char* key_name;  ///< On a server: its name for the client's key.
  uint64_t client_id;
  uint64_t peer_instance;  ///< Changes when the peer restarts.
  uint32_t inline_bytes;   ///< Messages up to this size travel with their header.
  uint32_t flags;
} farblock_connection_info;

/// Totals of one worker since it was made.
typedef struct farblock_counters {
  size_t struct_size;
  uint64_t work_requests;  ///< Frames, reads and writes given to the device or socket.
  uint64_t doorbells;      ///< Calls that submitted work requests.
  uint64_t signalled;      ///< Send-side completions asked of an RDMA device.
  uint64_t writes;         ///< Of the work requests, one-sided writes.
  uint64_t reads;          ///< Of the work requests, one-sided reads.
  uint64_t copied_bytes;   ///< Payload that the fabric copied with the processor.
} farblock_counters;

farblock_status farblock_worker_create(farblock_domain* domain, farblock_worker** worker);
/// Aborts and frees its endpoints, without calling their handlers. Its listeners stop, and its
/// requests are rejected, but you still own those handles.
void farblock_worker_free(farblock_worker* worker);

/// Sends all that was posted, as one batch.
farblock_status farblock_worker_submit(farblock_worker* worker);
/// Submits, and calls the handlers for what has arrived. `worked` is optional.
farblock_status farblock_worker_poll(farblock_worker* worker, bool* worked);
/// Polls, and sleeps when idle, until something happens. After the timeout `*worked` is false.
farblock_status farblock_worker_wait(farblock_worker* worker, int64_t timeout_ns, bool* worked);
/// For your own event loop, as with a queue.
int farblock_worker_fd(const farblock_worker* worker);
farblock_status farblock_worker_arm(farblock_worker* worker, bool* may_sleep);
/// Any thread: runs `task` from the worker's poll, unless the worker is freed first.
farblock_status farblock_worker_post(farblock_worker* worker, void (*task)(void* user_data),
                                     void* user_data);
farblock_status farblock_worker_get_counters(const farblock_worker* worker,
                                             farblock_counters* counters);

/// `address`: tcp://HOST[:PORT], rdma://..., ucx://... or shm:SOCKET. If NULL, the provider picks.
farblock_status farblock_worker_listen(farblock_worker* worker, const char* address,
                                       const farblock_listen_options* options,
                                       farblock_listener** listener);
/// The address to connect to. The text lasts as long as the handle.
const char* farblock_listener_address(const farblock_listener* listener);
void farblock_listener_close(farblock_listener* listener);

farblock_status farblock_request_get_info(const farblock_request* request,
                                          farblock_connection_info* info);
/// The key that the peer has proved to hold, or NULL. It lasts as long as the request.
const farblock_key* farblock_request_key(const farblock_request* request);
farblock_worker* farblock_request_worker(const farblock_request* request);
/// These two free the request, even if they fail. `handler` and `endpoint` are optional.
farblock_status farblock_request_accept(farblock_request* request, const farblock_handler* handler,
                                        void* user_data, const farblock_endpoint_options* options,
                                        farblock_endpoint** endpoint);
/// The peer's `on_error` gets `status`, and a text that ends in `reason`.
farblock_status farblock_request_reject(farblock_request* request, farblock_status status,
                                        const char* reason);

/// Starts to connect; `on_connected` or `on_error` follows. `handler` and `endpoint` are optional.
farblock_status farblock_worker_connect(farblock_worker* worker, const char* address,
                                        const farblock_handler* handler, void* user_data,
                                        const farblock_connect_options* options,
                                        farblock_endpoint** endpoint);
farblock_status farblock_endpoint_get_info(const farblock_endpoint* endpoint,
                                           farblock_connection_info* info);
farblock_worker* farblock_endpoint_worker(const farblock_endpoint* endpoint);
farblock_status farblock_endpoint_set_handler(farblock_endpoint* endpoint,
                                              const farblock_handler* handler, void* user_data);
/// Refuses further posts, and lets the accepted ones finish. `on_closed` follows.
void farblock_endpoint_close(farblock_endpoint* endpoint);
/// Ends the connection at once. Operations end with FARBLOCK_CANCELLED, and `on_closed` follows.
void farblock_endpoint_abort(farblock_endpoint* endpoint);

// ---- An endpoint's operations: farblock_endpoint(3) ----
//
// None blocks. A post that returns FARBLOCK_OK completes exactly once, with its `context`; any
// other does not start. It borrows the slices' memory until then. It leaves at the worker's next
// submit or poll, and may be made before the connection is.

/// The `flags` of a post.
enum {
  FARBLOCK_POST_SILENT = 1 << 0,  ///< Report only a failure.
  FARBLOCK_POST_FENCE = 1 << 1,   ///< Start only when all earlier operations have taken effect.
};

/// One part of a batch: a range of our registered memory, and one as long in a peer's region.
typedef struct farblock_batch_range {
  farblock_slice local;
  const farblock_remote_region* remote;
  uint64_t offset_bytes;
} farblock_batch_range;

/// Sends to the peer's oldest receive.
farblock_status farblock_endpoint_send(farblock_endpoint* endpoint, const farblock_slice* slices,
                                       size_t count, uint64_t context, uint32_t flags);
farblock_status farblock_endpoint_receive(farblock_endpoint* endpoint, const farblock_slice* slices,
                                          size_t count, uint64_t context);
farblock_status farblock_endpoint_send_tagged(farblock_endpoint* endpoint, uint64_t tag,
                                              const farblock_slice* slices, size_t count,
                                              uint64_t context, uint32_t flags);
/// Matches a message whose tag equals `tag` in the bits that are set in `mask`.
farblock_status farblock_endpoint_receive_tagged(farblock_endpoint* endpoint, uint64_t tag,
                                                 uint64_t mask, const farblock_slice* slices,
                                                 size_t count, uint64_t context);
/// Ends the unmatched receives that have this context, with FARBLOCK_CANCELLED.
farblock_status farblock_endpoint_cancel_receive(farblock_endpoint* endpoint, uint64_t context);
/// For a message from any of the worker's endpoints. That endpoint's handler gets the completion.
farblock_status farblock_worker_receive_tagged(farblock_worker* worker, uint64_t tag, uint64_t mask,
                                               const farblock_slice* slices, size_t count,
                                               uint64_t context);
/// The buffers are free at once, and no completion follows.
farblock_status farblock_worker_cancel_receive(farblock_worker* worker, uint64_t context);

/// Sends to the peer's `on_message`. The header is copied.
farblock_status farblock_endpoint_send_active(farblock_endpoint* endpoint, const void* header,
                                              size_t header_bytes, const farblock_slice* slices,
                                              size_t count, uint64_t context, uint32_t flags);
/// Receives the payload, with a completion. Thread: the worker's.
farblock_status farblock_message_accept(const farblock_message* message,
                                        const farblock_slice* slices, size_t count,
                                        uint64_t context);
/// Makes a copy, to read or accept after `on_message` has returned.
farblock_status farblock_message_keep(const farblock_message* message, farblock_message** kept);
/// Only for a kept message. Thread: any.
void farblock_message_free(farblock_message* kept);

farblock_status farblock_endpoint_write(farblock_endpoint* endpoint, const farblock_slice* slices,
                                        size_t count, const farblock_remote_region* remote,
                                        uint64_t offset_bytes, uint64_t context, uint32_t flags);
farblock_status farblock_endpoint_write_with_immediate(farblock_endpoint* endpoint,
                                                       const farblock_slice* slices, size_t count,
                                                       const farblock_remote_region* remote,
                                                       uint64_t offset_bytes, uint32_t immediate,
                                                       uint64_t context, uint32_t flags);
farblock_status farblock_endpoint_read(farblock_endpoint* endpoint, const farblock_slice* slices,
                                       size_t count, const farblock_remote_region* remote,
                                       uint64_t offset_bytes, uint64_t context, uint32_t flags);
/// A batch is one write or read, with one completion. If one range is wrong, none starts.
farblock_status farblock_endpoint_write_batch(farblock_endpoint* endpoint,
                                              const farblock_batch_range* ranges, size_t count,
                                              uint64_t context, uint32_t flags);
farblock_status farblock_endpoint_read_batch(farblock_endpoint* endpoint,
                                             const farblock_batch_range* ranges, size_t count,
                                             uint64_t context, uint32_t flags);

/// These three work on a little-endian word at an 8-byte-aligned address. The last two are atomic
/// among all the region's peers, and need FARBLOCK_ACCESS_READ_WRITE.
farblock_status farblock_endpoint_atomic_write(farblock_endpoint* endpoint,
                                               const farblock_remote_region* remote,
                                               uint64_t offset_bytes, uint64_t value,
                                               uint64_t context, uint32_t flags);
farblock_status farblock_endpoint_compare_swap(farblock_endpoint* endpoint,
                                               const farblock_remote_region* remote,
                                               uint64_t offset_bytes, uint64_t expected,
                                               uint64_t desired, uint64_t context, uint32_t flags);
farblock_status farblock_endpoint_fetch_add(farblock_endpoint* endpoint,
                                            const farblock_remote_region* remote,
                                            uint64_t offset_bytes, uint64_t addend,
                                            uint64_t context, uint32_t flags);
/// The same with no completion, where the processor can do it at once, as on shm. If they return
/// false, nothing has happened: post it, which also gives any cause. `old_value` may be NULL.
bool farblock_endpoint_try_compare_swap(farblock_endpoint* endpoint,
                                        const farblock_remote_region* remote, uint64_t offset_bytes,
                                        uint64_t expected, uint64_t desired, uint64_t* old_value);
bool farblock_endpoint_try_fetch_add(farblock_endpoint* endpoint,
                                     const farblock_remote_region* remote, uint64_t offset_bytes,
                                     uint64_t addend, uint64_t* old_value);

/// Completes when all earlier writes are visible at the owner.
farblock_status farblock_endpoint_flush(farblock_endpoint* endpoint, uint64_t context,
                                        uint32_t flags);
/// Also waits until the owner has synced this range to stable storage.
farblock_status farblock_endpoint_flush_persistent(farblock_endpoint* endpoint,
                                                   const farblock_remote_region* remote,
                                                   uint64_t offset_bytes, uint64_t size_bytes,
                                                   uint64_t context, uint32_t flags);
/// A region's first use costs a round trip. This pays it ahead of time, with no completion.
farblock_status farblock_endpoint_prepare(farblock_endpoint* endpoint,
                                          const farblock_remote_region* remote);

/// `posted` counts the accepted posts, except receives. The buffers of the first `finished` of them
/// are free, whether they were silent or not.
uint64_t farblock_endpoint_posted(const farblock_endpoint* endpoint);
uint64_t farblock_endpoint_finished(const farblock_endpoint* endpoint);

// ---- Worker pools, for servers and clients with many threads: farblock_worker_pool(3) ----

/// Workers on threads of their own. They live until the pool and all that came from it have ended.
/// Thread: any.
typedef struct farblock_worker_pool farblock_worker_pool;
/// Accepts peers by itself, and owns their connections. Thread: any.
typedef struct farblock_server farblock_server;
/// A connection of a pool. Thread: any number at once.
typedef struct farblock_shared_endpoint farblock_shared_endpoint;

typedef struct farblock_worker_pool_options {
  size_t struct_size;
  size_t workers;        ///< Default: 1.
  const unsigned* cpus;  ///< If set: the core to pin each of the `workers` to.
} farblock_worker_pool_options;

/// An active message of a pool's connection. One that is neither accepted nor kept is dropped when
/// `on_message` returns. Thread: one at a time.
typedef struct farblock_shared_message {
  const void* header;
  size_t header_bytes;
  const void* payload;  ///< NULL if it is empty, or is still with the sender.
  size_t payload_bytes;
  const farblock_shared_endpoint* endpoint;  ///< Where it came from. It lasts as the message does.
  void* internal;
} farblock_shared_message;

/// The events of a pool's connection. Each is optional. They come in order and one at a time, on
/// the pool's thread that has the connection. They may make any call of this part. While one
/// blocks, its thread goes on moving data, but calls no other handler. `endpoint` lasts until
/// `on_closed` returns.
typedef struct farblock_shared_handler {
  size_t struct_size;
  void (*on_connected)(void* user_data, const farblock_shared_endpoint* endpoint);
  void (*on_message)(void* user_data, const farblock_shared_endpoint* endpoint,
                     const farblock_shared_message* message);
  void (*on_immediate)(void* user_data, const farblock_shared_endpoint* endpoint,
                       uint32_t immediate, size_t size_bytes);
  /// The last call. It is also made for a peer that `on_request` admitted, but that could not be
  /// accepted; `endpoint` is then NULL.
  void (*on_closed)(void* user_data, const farblock_shared_endpoint* endpoint);
  size_t fetch_limit_bytes;  ///< A payload up to this size comes with its message. Default: 1 MiB.
} farblock_shared_handler;

/// What `on_request` may set for one peer.
typedef struct farblock_answer {
  void* user_data;            ///< For its handler. It starts as the server's.
  size_t private_data_bytes;  ///< If not zero, the peer gets this in place of the server's.
  uint8_t private_data[FARBLOCK_MAX_PRIVATE_DATA_BYTES];
  char reason[256];  ///< For a peer that is refused.
} farblock_answer;

typedef struct farblock_serve_options {
  size_t struct_size;
  const farblock_shared_handler* handler;
  /// Returns FARBLOCK_OK to admit a peer, or the code to refuse it with. It runs like a handler, so
  /// on several threads at once. Default: every peer is admitted.
  farblock_status (*on_request)(void* user_data, const farblock_connection_info* peer,
                                farblock_answer* answer);
  void* user_data;
  const farblock_endpoint_options* endpoint;
  const farblock_key_ring* keys;
} farblock_serve_options;

farblock_status farblock_worker_pool_create(farblock_domain* domain,
                                            const farblock_worker_pool_options* options,
                                            farblock_worker_pool** pool);
void farblock_worker_pool_free(farblock_worker_pool* pool);

/// If `address` is NULL, the provider picks one.
farblock_status farblock_worker_pool_serve(farblock_worker_pool* pool, const char* address,
                                           const farblock_serve_options* options,
                                           farblock_server** server);
/// The address to connect to. The text lasts as long as the handle.
const char* farblock_server_address(const farblock_server* server);
/// Stops listening, closes its connections, and waits for their `on_closed`.
void farblock_server_close(farblock_server* server);

/// Blocks until the connection is made. `handler` is optional, and gets no call if this fails.
farblock_status farblock_worker_pool_connect(farblock_worker_pool* pool, const char* address,
                                             const farblock_shared_handler* handler,
                                             void* user_data,
                                             const farblock_connect_options* options,
                                             farblock_shared_endpoint** endpoint);
/// Makes another handle to the connection, which neither holds it open nor closes it.
farblock_status farblock_shared_endpoint_share(const farblock_shared_endpoint* endpoint,
                                               farblock_shared_endpoint** other);
/// It leaves `inline_bytes` and `flags` zero.
farblock_status farblock_shared_endpoint_get_info(const farblock_shared_endpoint* endpoint,
                                                  farblock_connection_info* info);
/// Fails, with the cause, if the connection has failed. A close by either side is no failure.
farblock_status farblock_shared_endpoint_check(const farblock_shared_endpoint* endpoint);
/// As on a farblock_endpoint. The handle stays valid.
void farblock_shared_endpoint_close(const farblock_shared_endpoint* endpoint);
void farblock_shared_endpoint_abort(const farblock_shared_endpoint* endpoint);
/// The handle from farblock_worker_pool_connect() also closes, and waits for `on_closed`.
void farblock_shared_endpoint_free(farblock_shared_endpoint* endpoint);

// ---- A shared endpoint's operations: farblock_shared_endpoint(3) ----
//
// They are those of a farblock_endpoint, but each blocks, and returns its completion's status. They
// take effect in the order that they were called. One with FARBLOCK_POST_SILENT returns as soon as
// the pool has it, and borrows its memory until a later one frees that; if it fails, so does each
// thread's next flush.

farblock_status farblock_shared_endpoint_send(const farblock_shared_endpoint* endpoint,
                                              const farblock_slice* slices, size_t count,
                                              uint32_t flags);
/// `completion` is optional. After the timeout the receive is cancelled, with FARBLOCK_TIMED_OUT.
farblock_status farblock_shared_endpoint_receive(const farblock_shared_endpoint* endpoint,
                                                 const farblock_slice* slices, size_t count,
                                                 int64_t timeout_ns,
                                                 farblock_completion* completion);
farblock_status farblock_shared_endpoint_send_tagged(const farblock_shared_endpoint* endpoint,
                                                     uint64_t tag, const farblock_slice* slices,
                                                     size_t count, uint32_t flags);
farblock_status farblock_shared_endpoint_receive_tagged(const farblock_shared_endpoint* endpoint,
                                                        uint64_t tag, uint64_t mask,
                                                        const farblock_slice* slices, size_t count,
                                                        int64_t timeout_ns,
                                                        farblock_completion* completion);
farblock_status farblock_shared_endpoint_send_active(const farblock_shared_endpoint* endpoint,
                                                     const void* header, size_t header_bytes,
                                                     const farblock_slice* slices, size_t count,
                                                     uint32_t flags);
/// Sends a copy, and never blocks: the usual way for a handler to answer.
/// Errors: FARBLOCK_QUEUE_FULL while 16 MiB are unsent, but never in this connection's handler.
farblock_status farblock_shared_endpoint_send_active_copy(const farblock_shared_endpoint* endpoint,
                                                          const void* header, size_t header_bytes,
                                                          const farblock_slice* slices,
                                                          size_t count);

/// Receives the payload, of any size.
farblock_status farblock_shared_message_accept(const farblock_shared_message* message,
                                               const farblock_slice* slices, size_t count);
/// Moves the message into `kept`, for any thread. Afterwards use only that.
farblock_status farblock_shared_message_keep(const farblock_shared_message* message,
                                             farblock_shared_message** kept);
/// Only for a kept message.
void farblock_shared_message_free(farblock_shared_message* kept);

farblock_status farblock_shared_endpoint_write(const farblock_shared_endpoint* endpoint,
                                               const farblock_slice* slices, size_t count,
                                               const farblock_remote_region* remote,
                                               uint64_t offset_bytes, uint32_t flags);
farblock_status farblock_shared_endpoint_write_with_immediate(
    const farblock_shared_endpoint* endpoint, const farblock_slice* slices, size_t count,
    const farblock_remote_region* remote, uint64_t offset_bytes, uint32_t immediate,
    uint32_t flags);
farblock_status farblock_shared_endpoint_read(const farblock_shared_endpoint* endpoint,
                                              const farblock_slice* slices, size_t count,
                                              const farblock_remote_region* remote,
                                              uint64_t offset_bytes, uint32_t flags);
farblock_status farblock_shared_endpoint_write_batch(const farblock_shared_endpoint* endpoint,
                                                     const farblock_batch_range* ranges,
                                                     size_t count, uint32_t flags);
farblock_status farblock_shared_endpoint_read_batch(const farblock_shared_endpoint* endpoint,
                                                    const farblock_batch_range* ranges,
                                                    size_t count, uint32_t flags);
farblock_status farblock_shared_endpoint_atomic_write(const farblock_shared_endpoint* endpoint,
                                                      const farblock_remote_region* remote,
                                                      uint64_t offset_bytes, uint64_t value,
                                                      uint32_t flags);
/// `old_value` is optional, and must be NULL with FARBLOCK_POST_SILENT.
farblock_status farblock_shared_endpoint_compare_swap(const farblock_shared_endpoint* endpoint,
                                                      const farblock_remote_region* remote,
                                                      uint64_t offset_bytes, uint64_t expected,
                                                      uint64_t desired, uint32_t flags,
                                                      uint64_t* old_value);
farblock_status farblock_shared_endpoint_fetch_add(const farblock_shared_endpoint* endpoint,
                                                   const farblock_remote_region* remote,
                                                   uint64_t offset_bytes, uint64_t addend,
                                                   uint32_t flags, uint64_t* old_value);
farblock_status farblock_shared_endpoint_flush(const farblock_shared_endpoint* endpoint,
                                               uint32_t flags);
farblock_status farblock_shared_endpoint_flush_persistent(const farblock_shared_endpoint* endpoint,
                                                          const farblock_remote_region* remote,
                                                          uint64_t offset_bytes,
                                                          uint64_t size_bytes, uint32_t flags);

#ifdef __cplusplus
}
#endif

#endif
