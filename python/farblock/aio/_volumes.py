"""The functions for volumes, for asyncio. The blocking ones explain the arguments.

A `progress` function runs on the event loop. A cancellation ends the waiting, not the command.
"""
from __future__ import annotations

from .. import _connection, _native, _runtime
from .._connection import CONTROL_TIMEOUT, IO_TIMEOUT, Strings, encode_all, flag
from .._key import Key
from .._rdma import RdmaOptions
from .._volumes import (
    CreatedVolume, PoolInfo, ProgressCallback, VolumeInfo, created, snapshot_settings,
    volume_settings, watching,
)


async def list_volumes(address: Strings, *, key: Key | None = None,
                       control_timeout: float = CONTROL_TIMEOUT,
                       rdma: RdmaOptions | None = None) -> list[VolumeInfo]:
    """Lists the volumes that the key may use, by name, or only the one that the address names."""
    options = _connection.options(key, control_timeout, rdma)
    listed = await _runtime.call_async(_native.list_volumes, encode_all(address), options)
    return [VolumeInfo(*volume) for volume in listed]


async def resize_volume(address: Strings, size: int, *, key: Key | None = None,
                        control_timeout: float = CONTROL_TIMEOUT,
                        io_timeout: float | None = IO_TIMEOUT,
                        rdma: RdmaOptions | None = None) -> VolumeInfo:
    """Grows a volume, even while another client writes to it."""
    options = _connection.options(key, control_timeout, rdma, io_timeout)
    return VolumeInfo(
        *await _runtime.call_async(_native.resize_volume, encode_all(address), options, size))


async def pool_info(address: Strings, *, key: Key | None = None,
                    control_timeout: float = CONTROL_TIMEOUT,
                    rdma: RdmaOptions | None = None) -> PoolInfo:
    """Describes the pool of the target."""
    options = _connection.options(key, control_timeout, rdma)
    return PoolInfo(*await _runtime.call_async(_native.pool_info, encode_all(address), options))


async def create_volume(address: Strings, size: int = 0, *, source: str = "", block_size: int = 0,
                        shared: bool = False, direct: bool = False, readers: Strings = (),
                        writers: Strings = (), hosts: Strings = (), iops: int = 0,
                        bytes_per_second: int = 0, progress: ProgressCallback | None = None,
                        key: Key | None = None, control_timeout: float = CONTROL_TIMEOUT,
                        rdma: RdmaOptions | None = None) -> CreatedVolume:
    """Makes the volume that the address names, blank or as a clone of `source`."""
    options = _connection.options(key, control_timeout, rdma)
    settings = (volume_settings(size, source, block_size, shared, writers)
                | snapshot_settings(direct, readers, hosts, iops, bytes_per_second))
    with watching(progress) as (watch, report):
        return created(await _runtime.call_async(
            _native.create_volume, encode_all(address), options, watch, settings, meanwhile=report))


async def snapshot_volume(address: Strings, name: str, *, direct: bool = False,
                          readers: Strings = (), hosts: Strings = (), iops: int = 0,
                          bytes_per_second: int = 0, progress: ProgressCallback | None = None,
                          key: Key | None = None, control_timeout: float = CONTROL_TIMEOUT,
                          rdma: RdmaOptions | None = None) -> CreatedVolume:
    """Makes the read-only volume `name` from the one at the address, which may be in use."""
    options = _connection.options(key, control_timeout, rdma)
    settings = snapshot_settings(direct, readers, hosts, iops, bytes_per_second)
    with watching(progress) as (watch, report):
        return created(await _runtime.call_async(
            _native.snapshot_volume, encode_all(address), options, watch, _runtime.encode(name),
            settings, meanwhile=report))


async def delete_volume(address: Strings, *, force: bool = False,
                        progress: ProgressCallback | None = None, key: Key | None = None,
                        control_timeout: float = CONTROL_TIMEOUT,
                        rdma: RdmaOptions | None = None) -> bool:
    """Deletes a volume, but not its snapshots and clones. Returns False if there was none."""
    options = _connection.options(key, control_timeout, rdma)
    with watching(progress) as (watch, report):
        return await _runtime.call_async(_native.delete_volume, encode_all(address), options,
                                         watch, flag("force", force), meanwhile=report)
