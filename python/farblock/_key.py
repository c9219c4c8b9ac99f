"""Pre-shared keys."""
from __future__ import annotations

import os
from typing import NoReturn

from . import _native, _runtime
from ._buffers import BufferLike


class Key:
    """A secret with which a client and a listener authenticate each other.

    It cannot be read back or pickled. A child of fork() may use its parent's keys.
    """

    __slots__ = ("_handle",)
    _handle: _native.Key

    def __init__(self) -> None:
        raise TypeError("use Key.load(), Key.generate() or Key.from_secret()")

    @classmethod
    def _wrap(cls, native: _native.Key) -> Key:
        key = object.__new__(cls)
        key._handle = native
        return key

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Key:
        """Reads a key's file, which only its owner may be able to read and write."""
        return cls._wrap(_runtime.call(_native.load_key, _runtime.encode(path)))

    @classmethod
    def generate(cls, path: str | os.PathLike[str]) -> Key:
        """Writes a new random key to a new file. Raises BusyError if the file exists."""
        return cls._wrap(_runtime.call(_native.generate_key, _runtime.encode(path)))

    @classmethod
    def from_secret(cls, secret: BufferLike) -> Key:
        """Makes a key of 32 bytes, which must be random, not a password."""
        return cls._wrap(_native.key_from_secret(secret))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Key):
            return NotImplemented
        return _native.same_key(self._handle, other._handle)

    def __hash__(self) -> int:
        return 0  # Any other hash would tell something about the secret.

    def __reduce__(self) -> NoReturn:
        raise TypeError("cannot pickle a Key, which is secret; load it in the other process")


def unwrap(key: Key) -> _native.Key:
    """Checks a `key` argument, for the native module."""
    if not isinstance(key, Key):
        raise TypeError(f"key takes a farblock.Key, not {type(key).__name__}; see Key.load()")
    return key._handle
