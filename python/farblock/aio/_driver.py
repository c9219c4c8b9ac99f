"""Runs a disk's calls on an event loop, with no other thread."""
from __future__ import annotations

import asyncio
import contextlib
import itertools
from typing import Any

from .. import _native
from ..errors import CancelledError


class _Outcome(asyncio.Future[Any]):
    """Says when a call has ended."""

    call: _native.DiskCall
    driver: Driver

    def cancel(self, msg: object = None) -> bool:
        # Now, and not when the task next runs: gather(), for one, returns before all its tasks do.
        self.driver.abandon(self.call)
        return super().cancel(msg)


class Driver:
    """Watches the descriptor of the disk's queue, and wakes the calls that have ended."""

    def __init__(self, disk: _native.Disk) -> None:
        self._disk = disk
        self._fd = disk.fileno()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tags = itertools.count(1)
        self._running: dict[int, _Outcome] = {}
        self._scheduled = False

    async def run(self, kind: int, offsets: object, buffer: object, sizes: object,
                  buffer_offsets: object) -> Any:
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            self._move_to(loop)
        tag = next(self._tags)
        call = self._disk.start(tag, kind, offsets, buffer, sizes, buffer_offsets)
        try:
            outcome = self._running[tag] = _Outcome(loop=loop)
            outcome.call, outcome.driver = call, self
            self._schedule()  # So all calls of this turn of the loop are sent together.
            await outcome
        except BaseException:
            self._running.pop(tag, None)
            self.abandon(call)
            raise
        return call.result()

    def abandon(self, call: _native.DiskCall) -> None:
        call.abandon()
        self._schedule()  # It may have polled the queue, which must then be armed again.

    def check_loop(self) -> None:
        """Raises if the disk is in use on a loop other than the running one."""
        if (self._loop and not self._loop.is_closed() and not self._disk.inherited()
                and self._loop is not asyncio.get_running_loop()):
            raise RuntimeError("this Disk is in use on another event loop; open one for each loop")

    def _move_to(self, loop: asyncio.AbstractEventLoop) -> None:
        self.check_loop()
        if not self._disk.closed():
            self.stop()
            loop.add_reader(self._fd, self._advance)
            self._loop, self._scheduled = loop, False

    def _schedule(self) -> None:
        if self._loop and not self._scheduled and not self._loop.is_closed():
            self._scheduled = True
            self._loop.call_soon(self._advance_as_scheduled)

    def _advance_as_scheduled(self) -> None:
        self._scheduled = False
        self._advance()

    def _advance(self) -> None:
        if self._disk.closed():
            return
        ended, may_sleep = self._disk.advance()
        for tag in ended:
            outcome = self._running.pop(tag, None)
            if outcome and not outcome.done():
                outcome.set_result(None)
        if not may_sleep:
            self._schedule()

    def stop(self) -> None:
        """Ends the running calls and leaves the loop, as it must before the queue is closed."""
        loop, self._loop = self._loop, None
        running, self._running = self._running, {}
        alive = loop is not None and not loop.is_closed()
        if loop and alive:
            loop.remove_reader(self._fd)
        for outcome in running.values():
            outcome.call.abandon()
            if alive and not outcome.done():
                outcome.set_exception(CancelledError("the disk was closed during the call"))

    def stop_soon(self) -> None:
        """The same, for any thread."""
        if self._loop and not self._disk.inherited():
            with contextlib.suppress(RuntimeError):  # The loop has been closed.
                self._loop.call_soon_threadsafe(self.stop)
