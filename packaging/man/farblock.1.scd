farblock(1)

# NAME

farblock - remote disks at close to the speed of the link

# SYNOPSIS

*farblock* _COMMAND_ [_OPTIONS_]

*farblock* [_COMMAND_] *--help*

*farblock --version*

# DESCRIPTION

A *target* serves volumes. A *bridge* offers them to virtual machines and other
programs as vhost-user-blk disks. Both run in the foreground, log to standard
error, print a line that starts with "ready" once they serve, reload on SIGHUP
and stop on SIGINT or SIGTERM.

An _ADDRESS_ is *tcp://*_HOST_[:_PORT_]/_VOLUME_, the same with *rdma://* or
*ucx://*, *shm:*_SOCKET_/_VOLUME_, or *vhost:*_SOCKET_. The default port is
7420. /_VOLUME_ may be left out when the target has one volume. Several
addresses, joined by commas, are paths to one volume.

A _SIZE_ reads as 4096, 4k or 4KiB, and _SECONDS_ as 5, 500ms, 30s, 2min or 1h.

# DAEMONS

Both take these options.

*--config* _FILE_
	Read settings from _FILE_; see *farblock.toml*(5).

*--check*
	Validate the settings, and exit. If root checks a file in /etc/farblock, it
	does so as the user farblock, which the units run as.

*--socket-mode* _MODE_, *--socket-group* _GROUP_
	Who may use the Unix sockets. By default, only their owner.

*--metrics* [_HOST_:]_PORT_
	Serve Prometheus metrics.

*--cpu* _N_
	Run a worker pinned to this core; repeatable. By default there are up to
	four unpinned workers, and no more than the usable cores or the CPU quota.

*--busy-poll*
	Workers never sleep, and each takes a whole core. Only for cores that nothing
	else needs; give *--cpu* too.

*--log-level* debug|info|warning|error
	The least that is logged (info).

## farblock target

*--listen* _ADDRESS_
	Where to listen; repeatable (tcp://127.0.0.1:7420). Anywhere but on loopback
	and shm, it needs a key or *--insecure*. No rdma address counts as loopback.
	With neither, loopback admits only the target's own user and root.

*--volume* _NAME_=_SPEC_
	A volume to serve; repeatable. _SPEC_ is *ram:*_SIZE_, *file:*_PATH_ or
	*rbd:*_POOL_/_IMAGE_, then options after commas, as in
	vm=file:vm.img,size=8GiB,direct. *farblock.toml*(5) lists the options; a
	list of keys is written _KEY_+_KEY_.

*--key-file* [_NAME_=]_PATH_
	Let in only the holders of these keys; repeatable. The name is by default
	the file's, without its ending.

*--insecure*
	With no key, let in everyone who can reach an address, other local users too.
	A ucx address that is not on an RDMA device needs it even with a key, because
	whoever reaches UCX's TCP ports can read the target's memory or crash it.

## farblock bridge

*--storage-server* _ADDRESS_, *--vhost* _SOCKET_
	Offer that volume on this socket. Repeat the first for other paths.

*--disk* _SOCKET_=_ADDRESS_
	The same; repeatable, for many disks.

*--fixed-memory*
	No guest has a balloon, free page reporting or virtio-mem, so an RDMA device
	that cannot page on demand may pin its memory. Otherwise the bridge copies
	the data. If a guest does have one, this option corrupts its data.

*--stop-timeout* _SECONDS_
	How long a client that stops a ring waits for its requests (60).

# COMMANDS FOR DAEMONS

*farblock status* [*--json*] [*--timeout* _SECONDS_]
	Show the volumes, sessions, claims, disks, rates and errors of your daemons.
	Root also sees the system's.

*farblock reload* [_PID_|_FILE_] [*--force*] [*--timeout* _SECONDS_]
	Make your daemons, or one of them, read their files again. Only with *--force*
	does that remove a RAM volume that holds data or is in use.

*farblock keygen* _PATH_
	Write a new key file that only you can read.

# COMMANDS FOR DISKS

*farblock list* _ADDRESS_ [*--json*]
	Show the volumes of a target that you may use.

*farblock info* _ADDRESS_ [*--json*]
	Show a disk's size and limits.

*farblock resize* _ADDRESS_ [+]_SIZE_
	Grow a volume, even one in use, to _SIZE_ or by +_SIZE_.

## farblock copy SOURCE DESTINATION

Copies raw bytes. Each side is a file, a device, an address or "-". Exit status
0 means that the copy is whole, flushed, and a state that the source was in. An
existing file stays whole until the complete copy replaces it. A new file allows
no more than the source file does; from any other source its mode is 0600.

*--raw*
	Copy a VM image or a compressed file as it is. Otherwise it is refused, with
	the command that converts it.

*--allow-inconsistent*
	Succeed even if the source is written during the copy.

*--in-place*
	Write over an existing file. That needs no room for a second one, but a
	failure leaves a mix of both.

## farblock bench ADDRESS

Measures a disk, and verifies its data.

*--pattern* read|write|randread|randwrite|randrw
	What to do (randread).

*--io-size* _SIZE_, *--depth* _N_, *--queues* _N_, *--batch-size* _N_
	The size of a request (4KiB), requests in flight on each queue (32), queues
	(1), and requests for each submit (all that are ready).

*--rate* _N_
	Start this many requests a second, over all queues (as many as possible).

*--seconds* _SECONDS_, *--operations* _N_
	When to end (after 5 s).

*--verify*, *--seed* _N_
	Stamp what is written and check what is read.

*--overwrite*
	Allow writes to a volume that is not in RAM, is shared, or is taken by
	*--force*. They destroy its content.

# COMMANDS FOR THE FABRIC

*farblock doctor* [_TRANSPORT_] [*--json*]
	Say which transports can work here, or why not.

*farblock perf server* *--listen* _ADDRESS_
	Answer perf clients, with up to *--memory* _SIZE_ for all of them.
	*--folder* _PATH_ allows persistent flushes, to files made there.

*farblock perf client* _ADDRESS_
	Measure latency and bandwidth. Choose with *--operation*, *--mode*, *--size*
	and *--window*, and end each test by *--seconds* or *--iterations*.

*farblock perf soak* _ADDRESS_...
	Run checked reads and writes, through failures. Shape the load with
	*--clients*, *--size*, *--read-percent*, *--window*, *--chunk-size* and
	*--messages*, and the recovery with *--timeout*, *--retries* and
	*--retry-interval*. It reports every *--report-interval* seconds.

# OPTIONS FOR CONNECTING

*--key-file* _PATH_
	The key that the target asks for.

*--control-timeout* _SECONDS_
	For connecting, and for each control step (5).

*--io-timeout* _SECONDS_
	How long requests wait for a lost target; 0 means without limit (30; for the
	bridge, 0).

*--force*
	Take the volume from its present writer.

*-d*, *--device* _DEVICE_
	An RDMA device's name or PCI address.

*--traffic-class* _N_, *--service-level* _N_
	For RoCE and for InfiniBand.

*--ack-timeout* _SECONDS_
	How long an RDMA device waits before it resends a lost packet (67ms).

*--shared-receive-queue*
	Let a worker's RDMA connections share one pool of receive buffers.

# OPTIONS OF THE DOCA STORAGE APPLICATIONS

These are described in docs/doca.md.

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
	The settings of the units farblock-target and farblock-bridge.

$RUNTIME_DIRECTORY, or $XDG_RUNTIME_DIR/farblock
	The daemons' admin sockets.

$STATE_DIRECTORY, or $XDG_STATE_HOME/farblock, or /var/tmp/farblock-UID
	What a target remembers of its volumes: their identities, writers and failed
	syncs. Keep it across restarts.

# EXAMPLE

```
farblock target --volume vm=file:vm.img,size=8GiB &
farblock bridge --storage-server tcp://127.0.0.1/vm --vhost vm.sock &
farblock copy debian.raw vhost:vm.sock
```

# SEE ALSO

*farblock.toml*(5), and the manual in /usr/share/doc/farblock.
