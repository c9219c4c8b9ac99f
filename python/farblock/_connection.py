"""Checks the arguments that say how to reach a target."""
from __future__ import annotations

import numbers
import os
from typing import Iterable, Union, cast

from . import _native, _runtime
from ._key import Key
from ._rdma import RdmaOptions
from .errors import InvalidArgumentError

# One string, or several.
Strings = Union[str, Iterable[str]]

CONTROL_TIMEOUT = 5.0
IO_TIMEOUT = 30.0


def encode_all(strings: Strings) -> list[bytes]:
    is_one = isinstance(strings, (str, bytes, os.PathLike))
    return [_runtime.encode(one) for one in cast(Iterable[str], [strings] if is_one else strings)]


def flag(name: str, value: bool) -> bool:
    """Refuses what only looks like a truth value, as "no" from the environment does."""
    if isinstance(value, (str, bytes)):
        raise TypeError(f"{name} takes True or False, not {type(value).__name__}")
    return bool(value)


def _seconds(name: str, value: float) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} takes a number of seconds, not {type(value).__name__}")
    if not float(value) > 0:
        raise InvalidArgumentError(f"{name} must be above zero, not {value}")
    return float(value)


def options(key: Key | None, control_timeout: float, rdma: RdmaOptions | None,
            io_timeout: float | None = IO_TIMEOUT, *, writable: bool = False, force: bool = False,
            snapshot: bool = False, name: str = "") -> _native.DiskOptions:
    return _native.disk_options(
        flag("writable", writable), flag("force", force), flag("snapshot", snapshot),
        _runtime.encode(name), key, _seconds("control_timeout", control_timeout),
        0.0 if io_timeout is None else _seconds("io_timeout", io_timeout), rdma)
