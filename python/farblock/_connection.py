"""Checks the arguments that say how to reach a target."""
from __future__ import annotations

from typing import Iterable, Union

from . import _native, _runtime
from ._key import Key
from ._rdma import RdmaOptions
from .errors import InvalidArgumentError

# One string, or several.
Strings = Union[str, Iterable[str]]

CONTROL_TIMEOUT = 5.0
IO_TIMEOUT = 30.0


def encode_all(strings: Strings) -> list[bytes]:
    return [_runtime.encode(one) for one in ([strings] if isinstance(strings, str) else strings)]


def _seconds(name: str, value: float) -> float:
    if not isinstance(value, (int, float)):
        raise TypeError(f"{name} takes a number of seconds, not {type(value).__name__}")
    if not value > 0:
        raise InvalidArgumentError(f"{name} must be above zero, not {value}")
    return float(value)


def options(key: Key | None, control_timeout: float, rdma: RdmaOptions | None,
            io_timeout: float | None = IO_TIMEOUT, *, writable: bool = False, force: bool = False,
            snapshot: bool = False, name: str = "") -> _native.DiskOptions:
    return _native.disk_options(
        bool(writable), bool(force), bool(snapshot), _runtime.encode(name), key,
        _seconds("control_timeout", control_timeout),
        0.0 if io_timeout is None else _seconds("io_timeout", io_timeout), rdma)
