"""The package's exceptions: one class for each of the library's error codes."""
from __future__ import annotations

import errno as _errno
from typing import ClassVar

__all__ = [
    "AccessDeniedError", "BusyError", "CancelledError", "DataLostError", "DisconnectedError",
    "Error", "FencedError", "InputOutputError", "InvalidArgumentError", "NoResourcesError",
    "NoSpaceError", "NotFoundError", "OutOfRangeError", "ProtocolError", "QueueFullError",
    "ReadOnlyError", "RefusedError", "TimedOutError", "TruncatedError", "UnsupportedError",
]

_CLASSES: dict[int, type[Error]] = {}


class Error(OSError):
    """The base of them all. `strerror` says what failed, the cause and the remedy."""

    _errno: ClassVar[int] = _errno.EIO

    def __init_subclass__(cls, code: int = 0, errno: int = 0) -> None:
        if code:
            cls._errno = errno
            _CLASSES[code] = cls

    def __init__(self, *args: object) -> None:
        """Takes an errno and a message, as OSError does, or only the message."""
        super().__init__(*((self._errno, *args) if len(args) == 1 else args))


class InvalidArgumentError(Error, ValueError, code=1, errno=_errno.EINVAL):
    """The caller's input is wrong, or the object has been closed."""


class QueueFullError(Error, BlockingIOError, code=2, errno=_errno.EAGAIN):
    """Nothing was started, because too many operations are running."""


class TimedOutError(Error, TimeoutError, code=3, errno=_errno.ETIMEDOUT):
    """No answer came in time."""


class DisconnectedError(Error, ConnectionError, code=4, errno=_errno.ENOTCONN):
    """The connection is gone, or belongs to the parent of this process."""


class CancelledError(Error, code=5, errno=_errno.ECANCELED):
    """The operation was ended early, for example by close(). It is not asyncio's exception."""


class RefusedError(Error, ConnectionRefusedError, code=6, errno=_errno.ECONNREFUSED):
    """Nothing listens there, or the peer said no."""


class NotFoundError(Error, FileNotFoundError, code=7, errno=_errno.ENOENT):
    """There is no such host, file, device or volume."""


class AccessDeniedError(Error, PermissionError, code=8, errno=_errno.EACCES):
    """A key or a right is missing."""


class OutOfRangeError(Error, ValueError, code=9, errno=_errno.ERANGE):
    """The range goes past the end of a volume or a region."""


class ReadOnlyError(Error, PermissionError, code=10, errno=_errno.EROFS):
    """The volume is read-only, or the disk was not opened for writing."""


class NoSpaceError(Error, code=11, errno=_errno.ENOSPC):
    """The storage is full."""


class InputOutputError(Error, code=12, errno=_errno.EIO):
    """The storage failed."""


class UnsupportedError(Error, code=13, errno=_errno.EOPNOTSUPP):
    """The peer, the transport or the storage cannot do that."""


class ProtocolError(Error, code=14, errno=_errno.EPROTO):
    """The peer broke the protocol."""


class BusyError(Error, code=15, errno=_errno.EBUSY):
    """Someone else holds it."""


class NoResourcesError(Error, code=16, errno=_errno.ENOMEM):
    """Memory, descriptors or a stated limit ran out."""


class FencedError(Error, code=17, errno=_errno.ESTALE):
    """Another writer has taken the volume over."""


class DataLostError(Error, code=18, errno=_errno.EIO):
    """Writes that were not yet flushed may be gone."""


class TruncatedError(Error, code=19, errno=_errno.EMSGSIZE):
    """A message was longer than its buffer."""


# The library names its remedies as the command line and C++ have them.
_REMEDIES = {
    "take over with --force": "take over with force=True",
    "add --force": "add force=True",
    "regardless with --force": "regardless with force=True",
    "give one with --key-file": "give one with key=farblock.Key.load(path)",
    "pass all 32 of serialize()": "pass bytes(region.remote())",
}


def _from_code(code: int, message: str) -> Error:
    """Makes the exception for a value of the library's Errc."""
    for theirs, ours in _REMEDIES.items():
        message = message.replace(theirs, ours)
    return _CLASSES.get(code, Error)(message)
