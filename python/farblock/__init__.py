"""Remote disks and remote memory, at close to the speed of the link. See docs/python.md."""
from . import _native, fabric
from ._disk import Disk, DiskInfo, Extent, WriteMark, Written, written_between
from ._key import Key
from ._native import Buffer
from ._rdma import RdmaOptions
from ._volumes import (
    CreatedVolume, PoolInfo, VolumeInfo, create_volume, delete_volume, list_volumes, pool_info,
    resize_volume, snapshot_volume,
)
from .errors import (
    AccessDeniedError, BusyError, CancelledError, DataLostError, DisconnectedError, Error,
    FencedError, InputOutputError, InvalidArgumentError, NoResourcesError, NoSpaceError,
    NotFoundError, OutOfRangeError, ProtocolError, QueueFullError, ReadOnlyError, RefusedError,
    TimedOutError, TruncatedError, UnsupportedError,
)

__version__: str = _native.version()

__all__ = [
    "Buffer", "CreatedVolume", "Disk", "DiskInfo", "Extent", "Key", "PoolInfo", "RdmaOptions",
    "VolumeInfo", "WriteMark", "Written", "create_volume", "delete_volume", "fabric",
    "list_volumes", "pool_info", "resize_volume", "snapshot_volume", "written_between",
    "AccessDeniedError", "BusyError", "CancelledError", "DataLostError", "DisconnectedError",
    "Error", "FencedError", "InputOutputError", "InvalidArgumentError", "NoResourcesError",
    "NoSpaceError", "NotFoundError", "OutOfRangeError", "ProtocolError", "QueueFullError",
    "ReadOnlyError", "RefusedError", "TimedOutError", "TruncatedError", "UnsupportedError",
]
