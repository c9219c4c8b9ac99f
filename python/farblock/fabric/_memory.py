"""Registered memory, and the descriptors by which peers name it."""
from __future__ import annotations

import enum
import time
from typing import Any, ClassVar, Iterator, Sequence, Union, cast

from .. import _native, _runtime
from .._buffers import BufferLike
from ..errors import InvalidArgumentError, TimedOutError


class Access(enum.IntEnum):
    """What peers may do with a region. Its owner may always use it in operations."""

    LOCAL = 0
    READ = 1
    WRITE = 2
    READ_WRITE = 3


class RemoteRegion:
    """Names a peer's region. It is a plain value, which can be compared, hashed and pickled.

    Anyone who has it and is connected to the region's domain has its rights.
    """

    DESCRIPTOR_SIZE: ClassVar[int] = 32
    __slots__ = ("_descriptor", "_facts")

    def __init__(self, descriptor: BufferLike) -> None:
        """Takes what bytes() has made of a RemoteRegion, or serialize() in C++."""
        self._descriptor = memoryview(descriptor).tobytes()
        if len(self._descriptor) != self.DESCRIPTOR_SIZE:
            raise InvalidArgumentError(f"a region's descriptor has {self.DESCRIPTOR_SIZE} bytes, "
                                       f"not {len(self._descriptor)}")
        self._facts = _native.parse_remote_region(self._descriptor)

    @property
    def size(self) -> int:
        return self._facts[0]

    @property
    def access(self) -> Access:
        return Access(self._facts[1])

    @property
    def persistent(self) -> bool:
        """Whether it takes Endpoint.flush_persistent()."""
        return self._facts[2]

    def __bytes__(self) -> bytes:
        """Returns the descriptor, to send in private data or a message."""
        return self._descriptor

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RemoteRegion):
            return NotImplemented
        return self._descriptor == other._descriptor

    def __hash__(self) -> int:
        return hash(self._descriptor)

    def __reduce__(self) -> tuple[type[RemoteRegion], tuple[bytes]]:
        return RemoteRegion, (self._descriptor,)

    def __repr__(self) -> str:
        return f"<RemoteRegion of {self.size} bytes, {self.access.name}>"


Regions = Union[RemoteRegion, Sequence[RemoteRegion]]


def descriptor_of(region: RemoteRegion) -> bytes:
    if not isinstance(region, RemoteRegion):
        raise TypeError(f"region takes a RemoteRegion, not {type(region).__name__}; see "
                        "Region.remote() and RemoteRegion(descriptor)")
    return region._descriptor


def descriptors_of(regions: Regions) -> bytes:
    if isinstance(regions, RemoteRegion):
        return regions._descriptor
    if isinstance(regions, (bytes, Region)):
        return descriptor_of(cast(RemoteRegion, regions))
    return b"".join(map(descriptor_of, regions))


class Region(_runtime.Unpicklable, _native.FabricRegion):
    """Registered memory, from Domain.allocate(), register() or map_file().

    It is a buffer of bytes, so memoryview(), numpy.frombuffer() and torch.frombuffer() see it with
    no copy. Peers can reach it until it is closed, or until it and all its views are dropped.
    """

    _remote: RemoteRegion

    def __new__(cls) -> Region:
        raise TypeError("use Domain.allocate(), Domain.register() or Domain.map_file()")

    @classmethod
    def _make(cls, *args: object) -> Region:
        region = _native.make_region(cls, *args)
        region._remote = RemoteRegion(region._descriptor())
        return region

    def remote(self) -> RemoteRegion:
        """Returns what a peer needs to reach this region."""
        return self._remote

    def view(self) -> memoryview:
        """The same as memoryview(region), which type checkers before Python 3.12 refuse."""
        return memoryview(cast(Any, self))

    def __len__(self) -> int:
        return self._remote.size

    def close(self, *, timeout: float | None = 30.0) -> None:
        """Takes every peer's access away, and waits until nothing can touch the memory.

        A peer's later operations on it raise AccessDeniedError. If a view of this region was ever
        made, the memory stays until the region and its views have been dropped.

        Raises TimedOutError if a peer stays in mid-access. Abort its endpoint, and call again.
        """
        for pause in self._pauses(timeout):
            time.sleep(pause)

    async def aclose(self, *, timeout: float | None = 30.0) -> None:
        """The same for asyncio."""
        import asyncio  # It is slow to import, and blocking programs do not need it.

        for pause in self._pauses(timeout):
            await asyncio.sleep(pause)

    def _pauses(self, timeout: float | None) -> Iterator[float]:
        start = time.monotonic()
        while not self._withdraw():
            waited = time.monotonic() - start
            if timeout is not None and waited >= timeout:
                raise TimedOutError("an operation still uses the region; abort the endpoint of the "
                                    "peer that has stopped, and close the region again")
            yield min(max(waited / 4, 1e-4), 0.05)

    def __enter__(self) -> Region:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Region:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<Region of {len(self)} bytes, {self._remote.access.name}>"
