"""A remote disk, through blocking calls, and what it has in common with farblock.aio.Disk."""
from __future__ import annotations

import dataclasses
import enum
import math
from typing import Callable, NamedTuple, NewType, SupportsIndex, TypeVar

from . import _connection, _native, _runtime
from ._buffers import BufferLike, Numbers
from ._connection import CONTROL_TIMEOUT, IO_TIMEOUT, Strings
from ._key import Key
from ._native import Buffer
from ._rdma import RdmaOptions
from .errors import CancelledError, Error

T = TypeVar("T")

# The kinds of call and their flags, as native/disk/bind_disks.cpp takes them.
READ, WRITE, FLUSH, DISCARD, WRITE_ZEROES = range(5)
BATCH, FORCE_UNIT_ACCESS, UNMAP = 8, 16, 32

# How long a `with` block waits for the target, if Ctrl-C or a cancellation has ended the block.
HURRIED_CLOSE_SECONDS = 0.5


@dataclasses.dataclass(frozen=True)
class DiskInfo:
    """Describes an open disk."""

    size: int
    """In bytes. It rises when the volume grows, and never falls."""
    block_size: int
    """Every offset and size on the volume is a multiple of this."""
    read_only: bool
    """The volume is read-only for everyone or for this key, however the disk was opened."""
    in_ram: bool
    """The volume is known to live only in its target's memory."""
    shared: bool
    """The volume is known to let several clients write at once."""
    transport: str
    """One of shm, tcp, rdma, ucx and vhost."""


class Extent(NamedTuple):
    """A range of a disk that may hold data."""

    offset: int
    size: int


WriteMark = NewType("WriteMark", bytes)


class Written(enum.Enum):
    """The answer of written_between()."""

    NO = 0
    YES = 1
    UNKNOWN = 2


def written_between(earlier: WriteMark, later: WriteMark) -> Written:
    """Says whether any client changed the volume between two results of Disk.write_mark()."""
    return Written(_native.written_between(earlier, later))


def change_kind(kind: int, force_unit_access: bool, unmap: bool = False) -> int:
    return kind | (FORCE_UNIT_ACCESS if force_unit_access else 0) | (UNMAP if unmap else 0)


def close_seconds(error_type: type[BaseException] | None) -> float:
    """How long to wait for the target at the end of a `with` block."""
    hurried = error_type is not None and not issubclass(error_type, Exception)
    return HURRIED_CLOSE_SECONDS if hurried else math.inf


class DiskBase(_runtime.Unpicklable):
    """The calls that never wait."""

    __slots__ = ("_handle", "_control_timeout", "_questions", "__weakref__")
    _handle: _native.Disk
    _control_timeout: float
    _questions: set[object]

    def __init__(self, *args: object, **keywords: object) -> None:
        raise TypeError("use Disk.open() to open a disk")

    def _adopt(self, handle: _native.Disk, control_timeout: float) -> None:
        self._handle, self._control_timeout, self._questions = handle, control_timeout, set()

    @property
    def closed(self) -> bool:
        """Whether close() has been called, or this is a child of the process that opened it."""
        return self._handle.closed()

    def info(self) -> DiskInfo:
        """Describes the disk as it is now."""
        return DiskInfo(*self._handle.info())

    def failure(self) -> Error | None:
        """The error with which every call fails from now on, if any. Then open the disk again."""
        try:
            self._handle.raise_failure()
        except Error as error:
            return error.with_traceback(None)
        return None

    def _question(self, function: Callable[..., T], *args: object) -> Callable[[], T]:
        """Prepares a call that nothing can end, for a thread of its own.

        Its caller waits with _check_open(), and so leaves it behind when the disk is closed.
        """
        self._handle.info()  # Raises if the disk is closed already.
        questions = self._questions

        def ask() -> T:
            questions.add(token := object())
            try:
                return function(*args)
            finally:
                questions.remove(token)

        return ask

    def _check_open(self) -> None:
        if self._handle.closed():
            raise CancelledError("the disk was closed during the call")

    def _begin_close(self, seconds: float) -> float:
        """Returns how long to wait. A question keeps the volume attached for its io_timeout."""
        self._handle.begin_close()
        return min(seconds, self._control_timeout) if self._questions else seconds

    def _extents(self, offset: int, size: int | None) -> list[Extent]:
        end = max(offset, self.info().size) if size is None else offset + size
        extents: list[Extent] = []
        while True:
            found, offset = self._handle.extents(offset, end - offset)
            extents += map(Extent._make, found)
            if offset >= end:
                return extents


class Disk(DiskBase):
    """An open volume. Any thread may call it, and the GIL is released while a call waits.

    Offsets and sizes are in bytes, and those on the volume must be whole blocks. A buffer is any
    contiguous object with the buffer protocol, or a PyTorch tensor in main memory. Once a call has
    returned or raised, nothing touches its buffer any more.
    """

    __slots__ = ()

    @classmethod
    def open(cls, address: Strings, *, writable: bool = False, force: bool = False,
             snapshot: bool = False, name: str = "", key: Key | None = None,
             control_timeout: float = CONTROL_TIMEOUT, io_timeout: float | None = IO_TIMEOUT,
             rdma: RdmaOptions | None = None) -> Disk:
        """Opens the volume at an address such as tcp://HOST/VOLUME or shm:SOCKET/VOLUME.

        address: one address, or several of one volume, between which the disk fails over.
        writable: open for writing. Unless the volume is shared, only one client at a time can.
        force: take the volume from its present writer.
        snapshot: read the volume as it is now, while others go on writing it.
        name: this client's name, which the target shows to others. The default is random.
        control_timeout: how many seconds connecting and each control step may take.
        io_timeout: how many seconds a request waits, through reconnects. None means no limit.
        """
        options = _connection.options(key, control_timeout, rdma, io_timeout, writable=writable,
                                      force=force, snapshot=snapshot, name=name)
        disk = object.__new__(cls)
        disk._adopt(_runtime.call(_native.open_disk, _connection.encode_all(address), options),
                    control_timeout)
        return disk

    def close(self) -> None:
        """Ends the calls of other threads with CancelledError, and detaches. It does not flush."""
        self._close(math.inf)

    def _close(self, seconds: float) -> None:
        if not self._handle.inherited():
            self._handle.await_closed(self._begin_close(seconds))

    def _ask(self, function: Callable[..., T], *args: object) -> T:
        return _runtime.call(self._question(function, *args), meanwhile=self._check_open)

    def __enter__(self) -> Disk:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._close(close_seconds(error_type))

    def allocate(self, size: int) -> Buffer:
        """Returns zeroed memory that this disk reads and writes with no copy, through any view."""
        return self._ask(self._handle.allocate, size)

    def read(self, offset: int, size: int) -> bytes:
        """Returns `size` bytes from `offset`."""
        data: bytes = self._handle.run(READ, offset, None, size, None)
        return data

    def read_into(self, offset: int, buffer: BufferLike) -> None:
        """Fills all of `buffer` from `offset`."""
        self._handle.run(READ, offset, buffer, None, None)

    def write(self, offset: int, data: BufferLike, *, force_unit_access: bool = False) -> None:
        """Writes all of `data`. It is durable after flush(), or at once with force_unit_access."""
        self._handle.run(change_kind(WRITE, force_unit_access), offset, data, None, None)

    def read_batch(self, offsets: Numbers, buffer: BufferLike, *,
                   sizes: SupportsIndex | Numbers | None = None,
                   buffer_offsets: Numbers | None = None) -> None:
        """Reads a range from each of `offsets` into `buffer`.

        sizes: one size for all ranges, or one for each. By default they share the buffer equally.
        buffer_offsets: where each range lies in the buffer. By default they follow each other.

        All ranges are checked before any starts. They then run together, in no fixed order.
        """
        self._handle.run(READ | BATCH, offsets, buffer, sizes, buffer_offsets)

    def write_batch(self, offsets: Numbers, buffer: BufferLike, *,
                    sizes: SupportsIndex | Numbers | None = None,
                    buffer_offsets: Numbers | None = None,
                    force_unit_access: bool = False) -> None:
        """Writes ranges of `buffer` to `offsets`. The arguments are those of read_batch()."""
        self._handle.run(change_kind(WRITE | BATCH, force_unit_access), offsets, buffer, sizes,
                         buffer_offsets)

    def flush(self) -> None:
        """Makes every write durable that has returned, on any thread."""
        self._handle.run(FLUSH, 0, None, 0, None)

    def discard(self, offset: int, size: int) -> None:
        """Lets the volume free the range, whose content is then undefined."""
        self._handle.run(DISCARD, offset, None, size, None)

    def write_zeroes(self, offset: int, size: int, *, unmap: bool = False,
                     force_unit_access: bool = False) -> None:
        """Makes the range read as zeros. With `unmap`, the volume may free its space."""
        self._handle.run(change_kind(WRITE_ZEROES, force_unit_access, unmap), offset, None, size,
                         None)

    def extents(self, offset: int = 0, size: int | None = None) -> list[Extent]:
        """Lists the parts of a range that may hold data. The rest of it reads as zeros.

        The default size reaches to the end of the volume.
        """
        return self._ask(self._extents, offset, size)

    def write_mark(self) -> WriteMark:
        """Returns how far the volume has been written, for written_between()."""
        return WriteMark(self._ask(self._handle.write_mark))
