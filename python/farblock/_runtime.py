"""Calls that cannot be interrupted, the log, and the interpreter's exit."""
from __future__ import annotations

import atexit
import contextlib
import logging
import os
import threading
import time
from typing import Any, Callable, Generic, NoReturn, TypeVar

from . import _native
from .errors import DisconnectedError, InvalidArgumentError

T = TypeVar("T")

# How long the exit waits for connections to close. After that the kernel closes them.
_EXIT_SECONDS = 1.0
_TICK_SECONDS = 0.05
_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR)
_STOP = b"stop"

_logger = logging.getLogger("farblock")


class Unpicklable:
    """The base of objects that stand for a connection or for memory of this process."""

    __slots__ = ()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"cannot pickle or copy a {type(self).__name__}, which belongs to this "
                        "process; pass the address, and open it in the other process")


def encode(text: str | os.PathLike[str]) -> bytes:
    """Encodes a path, an address or a name for the library."""
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise InvalidArgumentError(f"{text!r} has a null character")
    return encoded


class _Process:
    """This process's threads. A child of fork() has none of them, and starts afresh."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # A signal handler or a finalizer may enter it again.
        self.housekeeper: threading.Thread | None = None
        self.pipe: tuple[int, int] | None = None


_process = _Process()
_exit_steps: list[Callable[[], object]] = []


def _after_fork() -> None:
    global _process
    _process = _Process()


def _start_thread(function: Callable[[], object], name: str) -> threading.Thread | None:
    """Returns None at the limit of threads, and during the exit of Python 3.12 or later."""
    thread = threading.Thread(target=function, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


class _Call(Generic[T]):
    """A call on a thread of its own.

    A caller that gives up deletes its reference, because a traceback would keep the result alive.
    """

    result: T

    def __init__(self, function: Callable[..., T], args: tuple[Any, ...],
                 on_end: Callable[[], object]) -> None:
        self.errors: list[BaseException] = []

        def run() -> None:
            try:
                self.result = function(*args)
            except BaseException as error:
                self.errors.append(error.with_traceback(None))
            with contextlib.suppress(RuntimeError):  # The event loop has been closed.
                on_end()

        if not _start_thread(run, "farblock call"):
            run()

    def outcome(self) -> T:
        if self.errors:
            raise self.errors.pop()
        return self.result


def call(function: Callable[..., T], *args: Any,
         meanwhile: Callable[[], object] | None = None) -> T:
    """Makes a native call that blocks and cannot be interrupted, so that Ctrl-C still works.

    After Ctrl-C the call goes on in the background, and its result is dropped. `meanwhile` runs
    on this thread every so often, and once at the end.
    """
    if not meanwhile and threading.current_thread() is not threading.main_thread():
        return function(*args)  # Only the main thread runs signal handlers.
    process = _process
    ended = threading.Lock()
    ended.acquire()
    running = _Call(function, args, ended.release)
    try:
        while True:
            # With a timeout, because the kernel may give a signal to another thread.
            has_ended = ended.acquire(timeout=_TICK_SECONDS)
            if process is not _process:
                raise DisconnectedError("this call belongs to the parent process")
            if meanwhile:
                meanwhile()
            if has_ended:
                return running.outcome()
    finally:
        del running


async def call_async(function: Callable[..., T], *args: Any,
                     meanwhile: Callable[[], object] | None = None) -> T:
    """The same for asyncio. After a cancellation the call goes on, and its result is dropped.

    It has a thread of its own, because the loop waits for those of its executor when it ends.
    """
    import asyncio  # It is slow to import, and blocking programs do not need it.

    loop = asyncio.get_running_loop()
    ended = loop.create_future()
    running = _Call(function, args, lambda: loop.call_soon_threadsafe(ended.set_result, None))
    try:
        while not ended.done():
            await asyncio.wait([ended], timeout=_TICK_SECONDS if meanwhile else None)
            if meanwhile:
                meanwhile()
        return running.outcome()
    finally:
        del running


def _keep_house(pipe: int) -> None:
    with open(pipe, "rb", buffering=0, closefd=False) as lines:
        rest = b""
        while chunk := lines.read(65536):
            *whole, rest = (rest + chunk).split(b"\n")
            _native.destroy_pending()
            for line in whole:
                if line == _STOP:
                    return
                if line:
                    _logger.log(_LEVELS[int(line[:1])], "%s",
                                line[1:].decode(errors="backslashreplace"))


def start_housekeeping() -> None:
    """Starts the thread that logs the library's lines and drops objects for native threads."""
    process = _process
    with process.lock:
        if process.pipe is None:
            pipe = process.pipe = _native.open_housekeeping_pipe()
            process.housekeeper = _start_thread(lambda: _keep_house(pipe[0]), "farblock log")


def at_exit(step: Callable[[], object]) -> None:
    """Runs `step` when the interpreter exits, in a child of fork() too. It must not block."""
    _exit_steps.append(step)


def _exit() -> None:
    deadline = time.monotonic() + _EXIT_SECONDS
    for step in _exit_steps:
        step()
    while not _native.await_background(_TICK_SECONDS) and time.monotonic() < deadline:
        pass
    # A daemon thread that is stopped while it writes to stderr makes the interpreter abort.
    if _process.housekeeper and _process.pipe:
        with contextlib.suppress(BlockingIOError):  # The thread is stuck, or has ended.
            os.write(_process.pipe[1], _STOP + b"\n")
        _process.housekeeper.join(_EXIT_SECONDS)


os.register_at_fork(after_in_child=_after_fork)
atexit.register(_exit)
