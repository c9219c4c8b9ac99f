"""Awaits a domain's native calls. The event loop polls the domain on its own thread."""
from __future__ import annotations

import asyncio
import time
import weakref
from typing import Any, TypeVar

from .. import _native
from ..errors import TimedOutError

T = TypeVar("T")

# How long a cancelled read or write may go on; Call::kGrace in native/fabric/call.h.
_GRACE_SECONDS = 1.0
# The least that it gets once other calls have used that up.
_MIN_GRACE_SECONDS = 0.1
# How long the loop goes on watching a domain that it has no call for.
_LINGER_SECONDS = 0.1
# Calls that end at once do not suspend their task, which would starve the others.
_CALLS_PER_TURN = 64


class _Outcome(asyncio.Future[bool]):
    """Says whether a call has ended in time."""

    call: _native.FabricCall[Any]
    watch: _Watch

    def cancel(self, msg: object = None) -> bool:
        # Now, and not when the task next runs: gather(), for one, returns before all its tasks do.
        cancelled = super().cancel(msg)
        self.watch.stop(self.call)
        return cancelled


class _Watch:
    """One loop's calls on one domain. It holds no reference to an idle loop."""

    def __init__(self, link: _native.FabricLoopLink) -> None:
        self.link = link
        self.calls = 0
        self._waiting: dict[int, asyncio.Future[bool]] = {}
        self._watching = False
        self._parked = False  # It is watching for a long call, with no timer running.
        self._stall_end = 0.0  # When stop() last gave up on a peer.

    async def wait(self, call: _native.FabricCall[Any], timeout: float | None) -> bool:
        """Returns whether the call has ended in time."""
        loop = asyncio.get_running_loop()
        if not self._watching:
            self._watching = True
            for fd in self.link.fds():
                loop.add_reader(fd, self._poll)
            loop.call_later(_LINGER_SECONDS, self._check_idle, loop)
        number = call.id()
        future = self._waiting[number] = _Outcome(loop=loop)
        future.call, future.watch = call, self
        timer = None if timeout is None else loop.call_later(timeout, self._wake, number, False)
        try:
            return await future
        finally:
            del self._waiting[number]
            if timer:
                timer.cancel()
            if self._parked and not self._waiting and not loop.is_closed():
                self._parked = False
                loop.call_later(_LINGER_SECONDS, self._check_idle, loop)

    def stop(self, call: _native.FabricCall[Any]) -> None:
        """Blocks until the buffer is free. Calls that are cancelled together share one grace."""
        start = time.monotonic()
        follows_stall = start - self._stall_end < _MIN_GRACE_SECONDS
        grace = _MIN_GRACE_SECONDS if follows_stall else _GRACE_SECONDS
        call.stop(grace)
        if (end := time.monotonic()) - start >= grace:
            self._stall_end = end

    def _wake(self, number: int, ended: bool) -> None:
        future = self._waiting.get(number)
        if future and not future.done():
            future.set_result(ended)

    def _poll(self) -> None:
        for number in self.link.poll():
            self._wake(number, True)

    def _check_idle(self, loop: asyncio.AbstractEventLoop) -> None:
        if self._waiting:
            self._parked = True
            return
        self._watching = False
        for fd in self.link.fds():
            loop.remove_reader(fd)


class Runner:
    """Runs one domain's calls, on any number of loops."""

    def __init__(self, domain: _native.FabricDomain) -> None:
        self._domain = domain
        self._watches: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Watch]
        self._watches = weakref.WeakKeyDictionary()

    async def run(self, call: _native.FabricCall[T], timeout: float | None = None) -> T:
        """However it ends, the library has let go of the call's buffer by then."""
        loop = asyncio.get_running_loop()
        watch = self._watches.get(loop)
        if watch is None:
            watch = self._watches[loop] = _Watch(self._domain.link_loop())
        try:
            # Nothing is awaited before this, so calls start in the order of their tasks.
            if call.start(watch.link):
                watch.calls += 1
                if watch.calls % _CALLS_PER_TURN == 0:
                    await asyncio.sleep(0)
            elif not await watch.wait(call, timeout):
                raise TimedOutError("nothing came within the timeout")
        except BaseException:
            watch.stop(call)
            raise
        return call.result()
