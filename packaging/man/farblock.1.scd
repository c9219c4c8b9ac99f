farblock(1)

# NAME

farblock - remote disks at close to the speed of the link

# SYNOPSIS

*farblock* _COMMAND_ [_OPTIONS_]

*farblock* [_COMMAND_] *--help*

*farblock --version*

# DESCRIPTION

farblock gives virtual machines and programs a disk that is stored on another
host. The *target* is the daemon on that host. It serves *volumes*: files, block
devices, Ceph images or RAM. The *bridge* is the daemon on the host of the
virtual machines. It offers each volume on a Unix socket, as a vhost-user-blk
disk. It can also open a volume itself, with no target. That disk is *local*.
A target can also serve any host by NVMe over Fabrics; see *nvme-connect*(1).

A volume has one writer at a time, and the right to write is called its *claim*.
A *key* is a secret file of which a target and its client each have a copy.

An _ADDRESS_ names a volume or a disk:

*tcp://*_HOST_[:_PORT_]/_VOLUME_
	A volume on a target. The default port is 7420. *rdma://* and *ucx://* take
	the same form.

*shm:*_SOCKET_/_VOLUME_
	A volume on a target on this machine, reached through shared memory.

*vhost:*_SOCKET_
	A bridge's disk.

You may leave out /_VOLUME_ if the target has only one. Several addresses, joined
by commas, are paths to one volume: a client moves to the next when one fails.

Write a _SIZE_ as 4096, 4k or 4KiB, and _SECONDS_ as 5, 500ms, 30s, 2min or 1h.

# EXAMPLE

Offer a file as a disk, and fill it from a raw image. Wait for the
bridge's "ready" line before you go on.

```
farblock bridge --disk vm.sock=file:vm.img,size=8GiB &
farblock copy debian.raw vhost:vm.sock
```

The same kind of disk, served by a target:

```
farblock target --volume db=file:db.img,size=8GiB &
farblock bridge --disk db.sock=tcp://127.0.0.1/db &
```

# DAEMONS

Both daemons run in the foreground and log to standard error. Once they serve,
they print a line that starts with "ready". SIGHUP makes them reload their
settings, and SIGINT or SIGTERM stops them. Both take these options:

*--config* _FILE_
	Read settings from _FILE_; see *farblock.toml*(5).

*--check*
	Validate the settings, and exit. When root checks a file in /etc/farblock,
	the check runs as the user farblock, as the systemd units do.

*--socket-mode* _MODE_, *--socket-group* _GROUP_
	Set who may use the daemon's Unix sockets. By default only their owner may.

*--metrics* [_HOST_:]_PORT_
	Serve Prometheus metrics on that port.

*--cpu* _N_
	Run one worker thread, pinned to core _N_. Repeatable. By default there is an
	unpinned worker for each usable core, up to four and within the CPU quota.

*--busy-poll*
	Keep the workers from sleeping, so that each uses a whole core. Use it only
	with *--cpu*, on cores that nothing else needs.

*--log-level* debug|info|warning|error
	Log only lines of this level or above. The default is info.

## farblock target

*--listen* _ADDRESS_
	Listen on this address. Repeatable. The default is tcp://127.0.0.1:7420.

	For NVMe hosts, give *nvme+tcp://*_HOST_[:_PORT_] or
	*nvme+rdma://*_HOST_[:_PORT_]. Their default port is 4420. The log has the
	command that connects to each volume.

	Every address except loopback and shm needs a key or *--insecure*, and so
	does every rdma and nvme+rdma address. With neither, loopback admits only the
	target's own user and root.

*--volume* _NAME_=_SPEC_
	Serve a volume. Repeatable. _SPEC_ is *ram:*_SIZE_, *file:*_PATH_ or
	*rbd:*_POOL_/_IMAGE_. Options follow after commas, as in
	vm=file:vm.img,size=8GiB,direct. *farblock.toml*(5) lists them. Here, write a
	list of keys as _KEY_+_KEY_, and one of hosts as _NQN_+_NQN_.

*--pool* _SPEC_
	Serve the volumes in *dir:*_PATH_ or *rbd:*_POOL_[/_NAMESPACE_], and let
	clients create, snapshot and delete volumes there. Options follow after
	commas, as in dir:/srv/volumes,managers=admin. *farblock.toml*(5) lists them.

*--key-file* [_NAME_=]_PATH_
	Admit only the holders of these keys. Repeatable. By default a key is named
	after its file, without the extension.

*--insecure*
	If there is no key, admit everyone who can reach an address, including other
	local users.

	A ucx address that is not on an RDMA device needs this option even with a
	key, because whoever reaches UCX's TCP ports can read the target's memory or
	crash it.

## farblock bridge

It also takes the OPTIONS FOR CONNECTING.

*--storage-server* _ADDRESS_, *--vhost* _SOCKET_
	Offer the volume at _ADDRESS_ as a disk on _SOCKET_. Repeat
	*--storage-server* to give other paths to the same volume.

*--disk* _SOCKET_=_ADDRESS_
	The same in one option. Repeat it for several disks.

*--disk* _SOCKET_=_SPEC_
	Offer a local disk. _SPEC_ is as for the target's *--volume*, without
	readers, writers, nqn and hosts. *--storage-server* takes a _SPEC_ too.

*--fixed-memory*
	Let an RDMA card that has no on-demand paging pin the guests' memory, which
	saves a copy of the data. Use it only if no guest has a balloon, free page
	reporting or virtio-mem. Otherwise it corrupts that guest's data.

*--stop-timeout* _SECONDS_
	How long a guest that stops its disk, as at a pause or a reboot, waits for
	the requests under way. The default is 60.

# COMMANDS FOR DAEMONS

*farblock status* [*--json*] [*--timeout* _SECONDS_]
	Show the volumes, sessions, claims, disks, rates and errors of your daemons.
	Root also sees the system's services.

*farblock reload* [_PID_|_FILE_] [*--force*] [*--timeout* _SECONDS_]
	Make your daemons, or one of them, read their configuration files again.
	Without *--force*, it refuses to remove a RAM volume that holds data or is in
	use.

*farblock keygen* _PATH_
	Write a new key file that only you can read.

*farblock nvme-secrets* *--key-file* _PATH_ _HOST_NQN_|*--host-file* _PATH_ [*--json*]
	Print the secrets with which one NVMe host proves that key, in the
	*nvme-connect*(1) commands that use them. The host has its NQN in
	_/etc/nvme/hostnqn_.

# COMMANDS FOR DISKS

*farblock list* _ADDRESS_ [*--json*] [*--host-nqn* _NQN_]
	Show the volumes of a target that you may use, their used and free space, and
	the commands with which NVMe hosts connect to them. An nvme+tcp address gives
	only those commands, for this host or for the one that *--host-nqn* names, and
	takes no key.

*farblock info* _ADDRESS_ [*--json*]
	Show a disk's size and limits.

*farblock resize* _ADDRESS_ [+]_SIZE_
	Grow a volume to _SIZE_, or by +_SIZE_. The volume may be in use. For a local
	disk, give *vhost:*_SOCKET_, and run it as the bridge's user or as root.

## farblock copy SOURCE DESTINATION

Copy raw bytes. Each side is a file, a device, an address, or "-" for standard
input or output. Exit status 0 means that the copy is complete and flushed, and
that it is not a mix of old and new data.

An existing file stays whole until the complete copy replaces it. A new file's
permissions are no wider than the source file's. If the source is not a file, the
new file's mode is 0600.

*--raw*
	Copy a VM image or a compressed file as it is. Without this option such a
	file is refused, and the error gives the command that converts it.

*--allow-inconsistent*
	Succeed even if the source is written during the copy.

*--in-place*
	Write over an existing file. That needs no room for a second file, but a
	failure leaves a mix of both.

## farblock bench ADDRESS

Measure a disk's rate and latency, and optionally verify its data.

*--pattern* read|write|randread|randwrite|randrw
	The kind of requests. The default is randread.

*--io-size* _SIZE_
	The size of each request. The default is 4KiB.

*--queues* _N_, *--depth* _N_
	The number of queues, and of requests under way on each. The defaults are 1
	and 32.

*--batch-size* _N_
	Submit this many requests together. The default is all that are ready.

*--rate* _N_
	Start this many requests a second, over all queues. The default is as many as
	possible.

*--seconds* _SECONDS_, *--operations* _N_
	End the run after this time or this many requests. The default is 5 seconds.

*--verify*, *--seed* _N_
	Stamp each block that is written with its offset and the seed, and check
	each block that is read.

*--overwrite*
	Allow writes, which destroy the volume's content. You need this if the volume
	is not in RAM, is shared, or is taken with *--force*.

# COMMANDS FOR A POOL

These need a target with a pool, and an _ADDRESS_ that ends in /_VOLUME_. Each
takes *--json*, and is safe to repeat. If you interrupt one, the target goes on.
The manual describes them in docs/pools.md.

*farblock create* _ADDRESS_ *--size* _SIZE_|*--from* _SOURCE_
	Make a blank volume, or an independent copy of the target's volume or snapshot
	_SOURCE_. With both options, the copy is larger than its source.

*farblock snapshot* _ADDRESS_ _NAME_
	Make the read-only volume _NAME_, which holds one moment of a volume. That
	volume may be in use. If the snapshot exists, it keeps its earlier moment.

*farblock delete* _ADDRESS_ [*--force*]
	Delete a volume or a snapshot that nobody uses. With *--force*, do so even if
	a writer that is not connected may come back.

These options set up the new volume. *snapshot* lacks *--writers*,
*--block-size* and *--shared*.

*--readers* _KEY_,..., *--writers* _KEY_,...
	The names of the keys that may read it, or also write it. With no list, your
	key may write a new volume, and a snapshot may be read by your key and by
	those that may use its source.

*--hosts* _NQN_,...
	The NVMe hosts that may use it with no key.

*--block-size* _SIZE_, *--shared*, *--direct*
	Set its block size, let several clients write at once, or bypass the target's
	page cache.

*--iops* _N_, *--bandwidth* _SIZE_
	Limit the requests, or the bytes, of all its clients in each second.

# COMMANDS FOR THE FABRIC

The fabric is the transport library under the daemons.

*farblock doctor* [_TRANSPORT_] [*--json*]
	Say which transports can work on this machine, and why the others cannot.

*farblock perf server* *--listen* _ADDRESS_
	Answer the two commands below. *--memory* _SIZE_ limits the memory for all
	clients together. *--folder* _PATH_ allows persistent flushes, to files that
	it makes there.

*farblock perf client* _ADDRESS_
	Measure latency and bandwidth. Choose the tests with *--operation*, *--mode*,
	*--size* and *--window*, and their length with *--seconds* or *--iterations*.
	*--ranges*, *--span* and *--one-by-one* shape the tests of batches.

*farblock perf soak* _ADDRESS_...
	Run checked reads and writes, and keep going through failures. Shape the load
	with *--clients*, *--size*, *--read-percent*, *--window*, *--chunk-size* and
	*--messages*, and the recovery with *--timeout*, *--retries* and
	*--retry-interval*. It reports every *--report-interval* seconds.

# OPTIONS FOR CONNECTING

*--key-file* _PATH_
	The key that the target asks for.

*--control-timeout* _SECONDS_
	How long to wait for a connection, and for each control step, such as
	attaching to a volume. The default is 5.

*--io-timeout* _SECONDS_
	How long requests wait for a lost target before they fail. 0 means without
	limit. The default is 0 for the bridge, and otherwise 30.

*--force*
	Take the claim from the volume's present writer, which then gets errors.

*-d*, *--device* _DEVICE_
	Use the RDMA device with this name or PCI address.

*--traffic-class* _N_, *--service-level* _N_
	Set the traffic class on RoCE, or the service level on InfiniBand.

*--ack-timeout* _SECONDS_
	How long an RDMA device waits before it sends a lost packet again. The
	default is 67ms.

*--shared-receive-queue*
	Let a worker's RDMA connections share one pool of receive buffers.

# OPTIONS OF THE DOCA STORAGE APPLICATIONS

These let the command lines of NVIDIA's DOCA storage applications carry over.
The manual describes them in docs/doca.md.

*target*
	*--listen-port*, *--block-count*, *--block-size*, *--binary-content*

*bridge*
	*--command-channel-name*, *--representor*

*bench*
	*--execution-strategy*, *--storage-plain-content*, *--blocks-per-io*,
	*--run-limit-operation-count*, *--transaction-count*, *--task-count*

# EXIT STATUS

0 for success, 1 for a failure, 2 for wrong usage.

# FILES

/etc/farblock/target.toml, /etc/farblock/bridge.toml
	The settings of the systemd units farblock-target and farblock-bridge.

$RUNTIME_DIRECTORY, or $XDG_RUNTIME_DIR/farblock
	The sockets through which *status* and *reload* reach the daemons.

$STATE_DIRECTORY, or $XDG_STATE_HOME/farblock, or /var/tmp/farblock-UID
	What a daemon remembers of its volumes: their identities, writers and failed
	syncs. Keep this folder across restarts.

# SEE ALSO

*farblock.toml*(5), *farblock*(3), and the manual in /usr/share/doc/farblock/docs.
Start with getting-started.md there. troubleshooting.md explains the error
messages.
