"""Calls that cannot be interrupted, the log, and the interpreter's exit."""
from __future__ import annotations

import atexit
import contextlib
import logging
import os
import threading
import time
from typing import Any, Callable, NoReturn, TypeVar

from . import _native
from .errors import InvalidArgumentError

T = TypeVar("T")

# How long the exit waits for connections to close. After that the kernel closes them.
_EXIT_SECONDS = 2.0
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


def call(function: Callable[..., T], *args: Any) -> T:
    """Makes a native call that blocks and cannot be interrupted, so that Ctrl-C still works.

    After Ctrl-C the call goes on in the background, and its result is dropped.
    """
    if threading.current_thread() is not threading.main_thread():
        return function(*args)  # Only the main thread runs signal handlers.
    results: list[T] = []
    errors: list[BaseException] = []
    ended = threading.Lock()
    ended.acquire()

    def run() -> None:
        try:
            results.append(function(*args))
        except BaseException as error:
            errors.append(error)
        ended.release()

    if not _start_thread(run, "farblock call"):
        return function(*args)
    try:
        while not ended.acquire(timeout=0.05):  # The kernel may give a signal to another thread.
            pass
        if errors:
            raise errors.pop()
        return results.pop()
    finally:
        del run


async def call_async(function: Callable[..., T], *args: Any) -> T:
    """The same for asyncio. After a cancellation the call goes on, and its result is dropped.

    It has a thread of its own, because the loop waits for those of its executor when it ends.
    """
    import asyncio  # It is slow to import, and blocking programs do not need it.

    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def settle(method: Callable[[Any], None], outcome: object) -> None:
        if not future.done():
            method(outcome)

    def run() -> None:
        outcome: tuple[Callable[[Any], None], object]
        try:
            outcome = future.set_result, function(*args)
        except Exception as error:
            outcome = future.set_exception, error
        with contextlib.suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(settle, *outcome)

    if not _start_thread(run, "farblock call"):
        return function(*args)
    return await future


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
    while not _native.await_background(0.05) and time.monotonic() < deadline:
        pass
    # A daemon thread that is stopped while it writes to stderr makes the interpreter abort.
    if _process.housekeeper and _process.pipe:
        os.set_blocking(_process.pipe[1], True)
        os.write(_process.pipe[1], _STOP + b"\n")
        os.set_blocking(_process.pipe[1], False)
        _process.housekeeper.join(_EXIT_SECONDS)


os.register_at_fork(after_in_child=_after_fork)
atexit.register(_exit)
