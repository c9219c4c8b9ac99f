farblock.toml(5)

# NAME

farblock.toml - settings of farblock's target and bridge

# DESCRIPTION

*farblock target* and *farblock bridge* read the TOML file that you give them
with *--config*. Add *--check* to validate the file without starting the daemon.

After an edit, run *farblock reload*. The running daemon then adds and removes
volumes, disks and keys. If the file is wrong, nothing changes.

# EXAMPLES

A target that serves one file to the holder of one key:

```
listen = ["tcp://0.0.0.0:7420"]
key-file = ["host1.key"]

[[volume]]
name = "vm"
file = "/var/lib/farblock/vm.img"
size = "20GiB"
writers = ["host1"]
```

A bridge that offers that volume as a disk:

```
key-file = "host1.key"

[[disk]]
socket = "/run/farblock/bridge/vm.sock"
address = "tcp://storage1/vm"
```

A bridge that opens the file itself:

```
[[disk]]
socket = "/run/farblock/bridge/vm.sock"
file = "/var/lib/farblock/vm.img"
size = "20GiB"
```

# SETTINGS OF THE DAEMON

Every option in *farblock*(1) that the daemon takes is a setting with the same
name. Write these above the first table. An option with no value becomes true or
false. A repeatable option takes one value or a list, as in cpu = [2, 3]. An
option on the command line replaces the setting of the same name.

A time is a number of seconds, or text with a unit, such as "30s".

A relative path is relative to the file's folder. A path may start with
$CREDENTIALS_DIRECTORY, $RUNTIME_DIRECTORY or $STATE_DIRECTORY.

# A TARGET'S VOLUMES

Write one *[[volume]]* table for each volume.

*name*
	The name that clients ask for.

*ram*, *file* or *rbd*
	The storage: a size, the path of a file or block device, or a Ceph image as
	_POOL_/_IMAGE_. Give exactly one.

*size*
	Create the file with this size if it is missing, unless its filesystem is not
	mounted. An existing file keeps its size; *farblock resize* grows it.

*format*
	Set it to "raw" to serve a raw disk that looks like an image of another
	format.

*id*
	Set the identity by which running clients recognise a file or device, in
	place of what the target detects. Change the text whenever you restore the
	volume.

*block-size*
	The unit of requests, from 512 to 65536 bytes. The default is 512.

*direct*
	Bypass the host's page cache.

*read-only*
	Refuse writes.

*shared*
	Allow several writers at once.

*iops*, *bandwidth*
	The most requests and bytes a second, for all clients together. Requests
	beyond that wait. A reload changes both at once.

*readers*, *writers*
	The names of the keys that may read the volume, and of those that may also
	write it. With neither list, every key may do both. But that is an error if
	another volume has a list and the keys have several names.

*nqn*
	The name by which NVMe hosts ask for the volume, such as
	"nqn.2026-01.com.example:db". By default it is made from the volume's
	identity. The target needs an nvme+tcp or nvme+rdma listener.

*hosts*
	The NQNs of NVMe hosts that may write the volume with no proof. Other hosts
	need a key, or are refused if the target has none. Any host can claim any NQN,
	so with keys this needs *insecure*.

*conf*, *user*, *keyring*, *open-timeout*
	For Ceph: its configuration file, the user, that user's keyring, and how long
	to wait for the cluster.

# A TARGET'S POOL

A target may have one *[pool]* table. It serves every volume in the pool, and
clients can create, snapshot and delete volumes there.

*dir* or *rbd*
	The storage: an existing folder, or a Ceph pool as _POOL_[/_NAMESPACE_]. Give
	exactly one.

*managers*
	The names of the keys that may create, snapshot and delete. On a target with
	no keys, every client may.

*readers*, *writers*, *block-size*, *direct*, *iops*, *bandwidth*
	The defaults for new volumes, and for those that another program puts into
	the pool.

*conf*, *user*, *keyring*, *open-timeout*
	For Ceph, as for a volume.

In a folder, the volume _NAME_ is the raw file of that name, and its settings
are in *.farblock/*_NAME_. You may edit *readers*, *writers*, *hosts*, *iops*,
*bandwidth*, *block-size*, *read-only*, *shared* and *direct* there, and then
reload. If that file has a mistake, the volume takes no new client.

# A BRIDGE'S DISKS

Write one *[[disk]]* table for each disk.

*socket*
	The Unix socket on which the disk is offered.

*address*
	The volume's address, or a list of paths to it.

*ram*, *file* or *rbd*
	In place of *address*: the storage of a local disk, which the bridge opens
	itself. It takes a volume's settings, except *name*, *readers*, *writers*,
	*nqn* and *hosts*.

*key-file*, *io-timeout*, *force*, *fixed-memory*
	Override the bridge's settings for this disk.

*read-only*
	Offer a read-only disk. It can read while another client writes the volume.

*serial*
	The serial number that the guest sees, of up to 20 ASCII characters. By
	default it is made from the first address.

If a reload changes *io-timeout*, *force*, *fixed-memory*, *read-only* or
*serial*, the change applies to the disk's next client.

# SEE ALSO

*farblock*(1)
