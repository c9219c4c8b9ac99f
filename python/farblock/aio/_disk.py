"""A remote disk, for asyncio."""
from __future__ import annotations

import math
from typing import Callable, SupportsIndex, TypeVar

from .. import _connection, _native, _runtime
from .._buffers import BufferLike, Numbers
from .._connection import CONTROL_TIMEOUT, IO_TIMEOUT, Strings
from .._disk import (
    BATCH, DISCARD, FLUSH, READ, WRITE, WRITE_ZEROES, DiskBase, Extent, WriteMark, change_kind,
    close_seconds,
)
from .._key import Key
from .._native import Buffer
from .._rdma import RdmaOptions
from ._driver import Driver

T = TypeVar("T")


class Disk(DiskBase):
    """farblock.Disk for asyncio. Any number of tasks of one event loop may call it at once.

    Once a call's task has been cancelled, nothing touches the call's buffer any more.
    """

    __slots__ = ("_driver",)
    _driver: Driver

    @classmethod
    async def open(cls, address: Strings, *, writable: bool = False, force: bool = False,
                   snapshot: bool = False, name: str = "", key: Key | None = None,
                   control_timeout: float = CONTROL_TIMEOUT, io_timeout: float | None = IO_TIMEOUT,
                   rdma: RdmaOptions | None = None) -> Disk:
        """Opens a volume. farblock.Disk.open() explains the arguments."""
        options = _connection.options(key, control_timeout, rdma, io_timeout, writable=writable,
                                      force=force, snapshot=snapshot, name=name)
        disk = object.__new__(cls)
        disk._adopt(await _runtime.call_async(_native.open_disk, _connection.encode_all(address),
                                              options), control_timeout)
        disk._driver = Driver(disk._handle)
        return disk

    def __del__(self) -> None:
        if hasattr(self, "_driver"):
            self._driver.stop_soon()  # The loop refers to the driver, which keeps the disk open.

    async def close(self) -> None:
        """Ends the running calls with farblock.CancelledError, and detaches. It does not flush."""
        await self._close(math.inf)

    async def _close(self, seconds: float) -> None:
        if not self._handle.inherited():
            self._driver.check_loop()
            self._driver.stop()
            await _runtime.call_async(self._handle.await_closed, self._begin_close(seconds))

    async def _ask(self, function: Callable[..., T], *args: object) -> T:
        return await _runtime.call_async(self._question(function, *args),
                                         meanwhile=self._check_open)

    async def __aenter__(self) -> Disk:
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not GeneratorExit:  # A coroutine that is being destroyed may not wait.
            await self._close(close_seconds(error_type))

    async def allocate(self, size: int) -> Buffer:
        """Returns zeroed memory that this disk reads and writes with no copy, through any view."""
        return await self._ask(self._handle.allocate, size)

    async def read(self, offset: int, size: int) -> bytes:
        """Returns `size` bytes from `offset`."""
        data: bytes = await self._driver.run(READ, offset, None, size, None)
        return data

    async def read_into(self, offset: int, buffer: BufferLike) -> None:
        """Fills all of `buffer` from `offset`."""
        await self._driver.run(READ, offset, buffer, None, None)

    async def write(self, offset: int, data: BufferLike, *,
                    force_unit_access: bool = False) -> None:
        """Writes all of `data`. It is durable after flush(), or at once with force_unit_access."""
        await self._driver.run(change_kind(WRITE, force_unit_access), offset, data, None, None)

    async def read_batch(self, offsets: Numbers, buffer: BufferLike, *,
                         sizes: SupportsIndex | Numbers | None = None,
                         buffer_offsets: Numbers | None = None) -> None:
        """Reads a range from each of `offsets`. See farblock.Disk.read_batch()."""
        await self._driver.run(READ | BATCH, offsets, buffer, sizes, buffer_offsets)

    async def write_batch(self, offsets: Numbers, buffer: BufferLike, *,
                          sizes: SupportsIndex | Numbers | None = None,
                          buffer_offsets: Numbers | None = None,
                          force_unit_access: bool = False) -> None:
        """Writes ranges of `buffer` to `offsets`. See farblock.Disk.read_batch()."""
        await self._driver.run(change_kind(WRITE | BATCH, force_unit_access), offsets, buffer,
                               sizes, buffer_offsets)

    async def flush(self) -> None:
        """Makes every write durable that has returned."""
        await self._driver.run(FLUSH, 0, None, 0, None)

    async def discard(self, offset: int, size: int) -> None:
        """Lets the volume free the range, whose content is then undefined."""
        await self._driver.run(DISCARD, offset, None, size, None)

    async def write_zeroes(self, offset: int, size: int, *, unmap: bool = False,
                           force_unit_access: bool = False) -> None:
        """Makes the range read as zeros. With `unmap`, the volume may free its space."""
        await self._driver.run(change_kind(WRITE_ZEROES, force_unit_access, unmap), offset, None,
                               size, None)

    async def extents(self, offset: int = 0, size: int | None = None) -> list[Extent]:
        """Lists the parts of a range that may hold data. The rest of it reads as zeros."""
        return await self._ask(self._extents, offset, size)

    async def write_mark(self) -> WriteMark:
        """Returns how far the volume has been written, for farblock.written_between()."""
        return WriteMark(await self._ask(self._handle.write_mark))
