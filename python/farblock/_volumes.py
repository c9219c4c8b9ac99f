"""Lists, creates, snapshots, clones, grows and deletes a target's volumes.

Each function takes one address, or several that are tried in turn, and `key`, `control_timeout`
and `rdma` as Disk.open() does. None needs an open disk, and each is safe to repeat.
"""
from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, Callable, Iterator

from . import _connection, _native, _runtime
from ._connection import CONTROL_TIMEOUT, IO_TIMEOUT, Strings, encode_all, flag
from ._key import Key
from ._rdma import RdmaOptions
from .errors import InvalidArgumentError

# Takes the bytes done and the total, which is zero until the target has begun to copy.
ProgressCallback = Callable[[int, int], object]


@dataclasses.dataclass(frozen=True)
class VolumeInfo:
    """Describes a volume. Sizes are in bytes."""

    name: str
    size: int
    block_size: int
    read_only: bool
    """For everyone, or for this key."""
    shared: bool
    in_ram: bool
    used: int | None
    """The space that it takes, with what it shares with clones, if the target knows that."""
    in_pool: bool
    is_snapshot: bool
    origin: str
    """The volume of which it is a snapshot or a clone, or empty."""


@dataclasses.dataclass(frozen=True)
class CreatedVolume:
    """The result of create_volume() and snapshot_volume()."""

    volume: VolumeInfo
    nqn: str
    """Its name for NVMe hosts. Empty if they cannot reach it."""
    changed: bool
    """False if it was there already. A snapshot then still holds its earlier moment."""


@dataclasses.dataclass(frozen=True)
class PoolInfo:
    """Describes a target's pool. The sizes are in bytes, or None if the target cannot tell."""

    used: int | None
    free: int | None
    may_manage: bool
    """Whether the key may create, snapshot and delete."""


def created(fields: Any) -> CreatedVolume:
    volume, nqn, changed = fields
    return CreatedVolume(VolumeInfo(*volume), nqn, changed)


def snapshot_settings(direct: bool, readers: Strings, hosts: Strings, iops: int,
                      bytes_per_second: int) -> dict[str, object]:
    return {"direct": flag("direct", direct), "readers": encode_all(readers),
            "hosts": encode_all(hosts),
            "iops": iops, "bytes_per_second": bytes_per_second}


def volume_settings(size: int, source: str, block_size: int, shared: bool,
                    writers: Strings) -> dict[str, object]:
    if not size and not source:
        raise InvalidArgumentError("a new volume needs a size or a source; pass size= or source=")
    return {"size": size, "source": _runtime.encode(source), "block_size": block_size,
            "shared": flag("shared", shared), "writers": encode_all(writers)}


@contextlib.contextmanager
def watching(progress: ProgressCallback | None
             ) -> Iterator[tuple[_native.Watch, Callable[[], None] | None]]:
    """Gives a command's watch, and what reports its progress. Leaving stops the command's wait."""
    if progress is not None and not callable(progress):
        raise TypeError(f"progress takes a function, not {type(progress).__name__}")
    watch = _native.make_watch()

    def report() -> None:
        if progress is not None and (news := watch.take()):
            progress(*news)

    try:
        yield watch, None if progress is None else report
    finally:
        watch.stop()


def list_volumes(address: Strings, *, key: Key | None = None,
                 control_timeout: float = CONTROL_TIMEOUT,
                 rdma: RdmaOptions | None = None) -> list[VolumeInfo]:
    """Lists the volumes that the key may use, by name, or only the one that the address names."""
    options = _connection.options(key, control_timeout, rdma)
    listed = _runtime.call(_native.list_volumes, encode_all(address), options)
    return [VolumeInfo(*volume) for volume in listed]


def resize_volume(address: Strings, size: int, *, key: Key | None = None,
                  control_timeout: float = CONTROL_TIMEOUT, io_timeout: float | None = IO_TIMEOUT,
                  rdma: RdmaOptions | None = None) -> VolumeInfo:
    """Grows a volume, even while another client writes to it. Waits for up to `io_timeout`."""
    options = _connection.options(key, control_timeout, rdma, io_timeout)
    return VolumeInfo(*_runtime.call(_native.resize_volume, encode_all(address), options, size))


def pool_info(address: Strings, *, key: Key | None = None,
              control_timeout: float = CONTROL_TIMEOUT,
              rdma: RdmaOptions | None = None) -> PoolInfo:
    """Describes the pool of the target. The address needs no volume's name."""
    options = _connection.options(key, control_timeout, rdma)
    return PoolInfo(*_runtime.call(_native.pool_info, encode_all(address), options))


def create_volume(address: Strings, size: int = 0, *, source: str = "", block_size: int = 0,
                  shared: bool = False, direct: bool = False, readers: Strings = (),
                  writers: Strings = (), hosts: Strings = (), iops: int = 0,
                  bytes_per_second: int = 0, progress: ProgressCallback | None = None,
                  key: Key | None = None, control_timeout: float = CONTROL_TIMEOUT,
                  rdma: RdmaOptions | None = None) -> CreatedVolume:
    """Makes the volume that the address names, and returns when it is durable and served.

    source: the name of a volume or snapshot to clone. A clone has its size, or a larger `size`.
    shared: several clients may write at once.
    direct: the target bypasses its page cache.
    readers, writers: names of the target's keys. If both are empty, the caller's key may write.
    hosts: the NQNs of NVMe hosts that need no key.
    iops, bytes_per_second: limits for all clients together.
    progress: called on this thread with the bytes done and the total. If it raises, the waiting
        ends, and the target goes on.

    A setting that is zero or empty gets the pool's default.
    """
    options = _connection.options(key, control_timeout, rdma)
    settings = (volume_settings(size, source, block_size, shared, writers)
                | snapshot_settings(direct, readers, hosts, iops, bytes_per_second))
    with watching(progress) as (watch, report):
        return created(_runtime.call(_native.create_volume, encode_all(address), options, watch,
                                     settings, meanwhile=report))


def snapshot_volume(address: Strings, name: str, *, direct: bool = False, readers: Strings = (),
                    hosts: Strings = (), iops: int = 0, bytes_per_second: int = 0,
                    progress: ProgressCallback | None = None, key: Key | None = None,
                    control_timeout: float = CONTROL_TIMEOUT,
                    rdma: RdmaOptions | None = None) -> CreatedVolume:
    """Makes the read-only volume `name` from the one at the address, which may be in use.

    It holds every write that was acknowledged before the call. The settings are as for
    create_volume(), but without `readers`, those who may use the source may read it.
    """
    options = _connection.options(key, control_timeout, rdma)
    settings = snapshot_settings(direct, readers, hosts, iops, bytes_per_second)
    with watching(progress) as (watch, report):
        return created(_runtime.call(_native.snapshot_volume, encode_all(address), options, watch,
                                     _runtime.encode(name), settings, meanwhile=report))


def delete_volume(address: Strings, *, force: bool = False,
                  progress: ProgressCallback | None = None, key: Key | None = None,
                  control_timeout: float = CONTROL_TIMEOUT,
                  rdma: RdmaOptions | None = None) -> bool:
    """Deletes a volume, but not its snapshots and clones. Returns False if there was none.

    force: delete it even if a writer that is not connected now may come back.
    """
    options = _connection.options(key, control_timeout, rdma)
    with watching(progress) as (watch, report):
        return _runtime.call(_native.delete_volume, encode_all(address), options, watch,
                             flag("force", force), meanwhile=report)
