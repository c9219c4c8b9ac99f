farblock.toml(5)

# NAME

farblock.toml - settings of farblock's target and bridge

# DESCRIPTION

*farblock target* and *farblock bridge* read a TOML file that is given with
*--config*. *--check* validates it. After an edit, *farblock reload* adds and
removes volumes, disks and keys; a bad file changes nothing.

Every flag of the daemon is a key of the same name, above the first table; see
*farblock*(1). A switch is true or false, and a repeatable flag takes one value
or a list. A flag on the command line replaces the key of its name.

*cpu* lists the cores of pinned workers, and with *busy-poll* they never sleep.
By default there is a worker for each usable core, up to four and within the
cgroup's CPU quota.

A duration is a number of seconds, or text with a unit, such as "30s".

A relative path is relative to the file. A path may start with
$CREDENTIALS_DIRECTORY, $RUNTIME_DIRECTORY or $STATE_DIRECTORY.

# A TARGET'S VOLUMES

Each is a table *[[volume]]*.

*name*
	What clients ask for.

*ram*, *file* or *rbd*
	Exactly one: a size, the path of a file or block device, or _POOL_/_IMAGE_.

*size*
	Creates a missing file, unless its filesystem is not mounted. An existing file
	keeps its size; *farblock resize* grows it.

*format*
	"raw": the file is a raw disk, even if it looks like an image of another
	format.

*id*
	Says which volume a file or device is, in place of what the target detects.
	Change it after a restore.

*block-size*
	512 to 65536 bytes (512).

*direct*
	Bypass the page cache.

*read-only*
	Refuse writes.

*shared*
	Allow several writers at once.

*readers*, *writers*
	The names of the keys that may read, and of those that may also write. With
	neither, every key may do both; but that is an error if another volume has a
	list and the keys have several names.

*conf*, *user*, *keyring*, *open-timeout*
	For Ceph: its configuration file, user and keyring, and the seconds to wait
	for the cluster.

# A BRIDGE'S DISKS

Each is a table *[[disk]]*.

*socket*
	Where the disk is offered.

*address*
	The volume. A list gives several paths to it.

*key-file*, *io-timeout*, *force*, *fixed-memory*
	In place of the bridge's.

*read-only*
	Offer a read-only disk, which never takes the volume's claim.

*serial*
	The serial number that the guest sees: up to 20 ASCII characters. By default
	it is made from the first address.

A reload changes the last five for the disk's next client.

# EXAMPLE

```
listen = ["tcp://0.0.0.0:7420"]
key-file = ["host1.key"]

[[volume]]
name = "vm"
file = "/var/lib/farblock/vm.img"
size = "20GiB"
writers = ["host1"]
```

# SEE ALSO

*farblock*(1)
