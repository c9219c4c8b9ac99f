"""Remote disks and remote memory, at close to the speed of the link. See docs/python.md."""
from . import _native, fabric
from ._key import Key
from ._rdma import RdmaOptions
from .errors import (
    AccessDeniedError, BusyError, CancelledError, DataLostError, DisconnectedError, Error,
    FencedError, InputOutputError, InvalidArgumentError, NoResourcesError, NoSpaceError,
    NotFoundError, OutOfRangeError, ProtocolError, QueueFullError, ReadOnlyError, RefusedError,
    TimedOutError, TruncatedError, UnsupportedError,
)

__version__: str = _native.version()

__all__ = [
    "fabric", "Key", "RdmaOptions",
    "AccessDeniedError", "BusyError", "CancelledError", "DataLostError", "DisconnectedError",
    "Error", "FencedError", "InputOutputError", "InvalidArgumentError", "NoResourcesError",
    "NoSpaceError", "NotFoundError", "OutOfRangeError", "ProtocolError", "QueueFullError",
    "ReadOnlyError", "RefusedError", "TimedOutError", "TruncatedError", "UnsupportedError",
]
