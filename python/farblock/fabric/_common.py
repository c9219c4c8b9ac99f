"""What the blocking classes share with those for asyncio: all that does not wait for a peer."""
from __future__ import annotations

import dataclasses
import operator
import os
from typing import Any, Mapping, NamedTuple

from .. import _native, _runtime
from .._buffers import BufferLike
from .._key import Key
from ..errors import InvalidArgumentError, OutOfRangeError
from ._memory import Access, Region, RemoteRegion, descriptor_of

# The values of MessageKind in native/fabric/inbox.h.
PLAIN, TAGGED, ACTIVE = range(3)
ALL_BITS = 2**64 - 1
_MAX_DEPTH = 32768
_MAX_TRANSFER = 2**40


class TaggedMessage(NamedTuple):
    tag: int
    data: bytes


class ActiveMessage(NamedTuple):
    header: bytes
    data: bytes


@dataclasses.dataclass(frozen=True)
class EndpointOptions:
    """Settings for one end of a connection. Times are in seconds."""

    timeout: float | None = 30.0
    """The connection fails when its oldest operation has made no progress for this long."""
    keep_alive: float | None = None
    """If set, a quiet peer is probed, and the connection fails when it is silent for this long."""
    max_message_size: int = 16 * 2**20
    """A longer message is dropped, and its receive raises TruncatedError."""
    depth: int = 256
    """How many operations run at once, and as many receives."""

    def __post_init__(self) -> None:
        if not 1 <= operator.index(self.depth) <= _MAX_DEPTH:
            raise InvalidArgumentError(f"depth is 1 to {_MAX_DEPTH}, not {self.depth}")
        if not 0 <= operator.index(self.max_message_size) <= _MAX_TRANSFER:
            raise InvalidArgumentError("max_message_size is 0 to 1 TiB")
        for name in ("timeout", "keep_alive"):
            if getattr(self, name) is not None and not getattr(self, name) > 0:
                raise InvalidArgumentError(f"{name} must be above zero, or None")


def _unpack(options: EndpointOptions | None) -> tuple[object, ...]:
    if options is None:
        options = EndpointOptions()
    if not isinstance(options, EndpointOptions):
        raise TypeError(f"options takes an EndpointOptions, not {type(options).__name__}")
    return (options.depth, _or_for_ever(options.timeout), float(options.keep_alive or 0),
            options.max_message_size)


def _or_for_ever(seconds: float | None) -> float:
    return float("inf") if seconds is None else float(seconds)


def _pairs(keys: Mapping[str, Key]) -> list[tuple[bytes, Any]]:
    if not isinstance(keys, Mapping):
        raise TypeError(f"keys takes a mapping from names to keys, not {type(keys).__name__}")
    return [(_runtime.encode(name), key) for name, key in keys.items()]


def checked_timeout(timeout: float | None) -> float | None:
    if timeout is None:
        return None
    if not timeout >= 0:
        raise InvalidArgumentError("timeout must be zero or more seconds, or None")
    return float(timeout)


def new_buffer(region: RemoteRegion, size: int) -> bytearray:
    """Makes room for a read, unless the region is too small for it."""
    descriptor_of(region)
    if operator.index(size) < 0:
        raise InvalidArgumentError("size must not be negative")
    if size > region.size:
        raise OutOfRangeError(f"a range goes past the end of the peer's region of {region.size} "
                              "bytes")
    return bytearray(size)


def is_interruption(kind: type[BaseException] | None) -> bool:
    """Whether a `with` block ends by Ctrl-C or a cancellation, and so must not wait for a peer."""
    return kind is not None and not issubclass(kind, (Exception, SystemExit))


class EndpointBase(_runtime.Unpicklable):
    peer_data: bytes
    """The peer's private data."""
    peer_address: str
    local_address: str
    """Empty where a connection has no IP address."""
    key_name: str
    """On a server: the listener's name for the client's key. Otherwise empty."""
    peer_instance: int
    """Differs for each domain of the peer's, so it changes when the peer restarts."""
    client_id: int

    def __init__(self, native: _native.FabricEndpoint) -> None:
        """Private: use Domain.connect() or Listener.accept()."""
        self._native = native
        self.peer_data, peer, local, key_name, self.peer_instance, self.client_id = native.peer()
        self.peer_address, self.local_address = os.fsdecode(peer), os.fsdecode(local)
        self.key_name = os.fsdecode(key_name)

    def abort(self) -> None:
        """Ends the connection at once. Calls that are under way raise CancelledError."""
        self._native.abort()

    def __repr__(self) -> str:
        return f"<Endpoint to {self.peer_address}>"


class ListenerBase(_runtime.Unpicklable):
    address: str
    """What clients pass to connect(), with the port that was chosen if 0 was asked for."""

    def __init__(self, native: _native.FabricListener) -> None:
        """Private: use Domain.listen()."""
        self._native = native
        self.address = os.fsdecode(native.address())

    def replace_keys(self, keys: Mapping[str, Key]) -> None:
        """From now on only holders of these keys can connect. Existing connections stay."""
        self._native.replace_keys(_pairs(keys))

    def __repr__(self) -> str:
        return f"<Listener on {self.address}>"


class DomainBase(_runtime.Unpicklable):
    scheme: str
    """One of "shm", "tcp", "rdma" and "ucx"."""
    exposes_memory: bool
    """Whether anyone who reaches its TCP ports can read this process's memory; see docs/ucx.md."""

    def __init__(self, native: _native.FabricDomain) -> None:
        """Private: use Domain.open()."""
        if not isinstance(native, _native.FabricDomain):
            raise TypeError("use Domain.open()")
        self._native = native
        self.scheme, self.exposes_memory = native.facts()

    def allocate(self, size: int, access: Access = Access.LOCAL) -> Region:
        """Allocates zeroed memory, of the kind that is fastest on this transport."""
        return Region._make(self._native, size, Access(access).value, b"")

    def register(self, buffer: BufferLike, access: Access = Access.LOCAL) -> Region:
        """Registers the memory of any contiguous buffer or tensor, with no copy.

        The region keeps the object alive, and from being resized, until no peer can touch it.
        A tensor must be in shared memory, because PyTorch can move any other.
        """
        return Region._make(self._native, buffer, Access(access).value)

    def map_file(self, path: str | os.PathLike[str], size: int,
                 access: Access = Access.LOCAL) -> Region:
        """Maps the first `size` bytes of a file, which is created or extended if need be.

        As with mmap, SIGBUS ends the process if the file shrinks and the rest is then touched,
        also by a peer. So replace such a file by renaming, and never open it with "w".
        """
        encoded = _runtime.encode(path)
        if not encoded:
            raise InvalidArgumentError("the path is empty")
        return Region._make(self._native, size, Access(access).value, encoded)

    def _listen(self, address: str | None, private_data: BufferLike, keys: Mapping[str, Key] | None,
                options: EndpointOptions | None, backlog: int, socket_mode: int,
                socket_group: str) -> _native.FabricListener:
        if operator.index(backlog) < 1:
            raise InvalidArgumentError("backlog must be at least 1")
        return self._native.listen(
            _runtime.encode(address or ""), _unpack(options), private_data,
            None if keys is None else _pairs(keys), backlog, socket_mode,
            _runtime.encode(socket_group))

    def _connect(self, address: str, private_data: BufferLike, key: Key | None,
                 options: EndpointOptions | None, timeout: float | None, source: str,
                 client_id: int) -> _native.FabricCall[_native.FabricEndpoint]:
        return self._native.connect(_runtime.encode(address), _unpack(options), private_data, key,
                                    _or_for_ever(timeout), _runtime.encode(source), client_id)

    def __repr__(self) -> str:
        return f"<Domain for {self.scheme}>"
