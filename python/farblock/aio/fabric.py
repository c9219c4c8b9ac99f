"""farblock.fabric for asyncio. Its classes document each call; here they are awaited.

A cancelled receive or accept loses nothing. A task's cancel() returns only once the buffer of its
read or write is free: that gets a second to finish, and then the connection is ended to stop it.
"""
from __future__ import annotations

import operator
from typing import Mapping

from .. import _native, _runtime
from .._buffers import BufferLike, Numbers
from .._key import Key
from .._rdma import RdmaOptions
from ..fabric._common import (
    ACTIVE, ALL_BITS, PLAIN, TAGGED, ActiveMessage, DomainBase, EndpointBase, EndpointOptions,
    ListenerBase, TaggedMessage, checked_timeout, is_interruption, new_buffer,
)
from ..fabric._loop import Runner
from ..fabric._memory import Access, Region, Regions, RemoteRegion, descriptor_of, descriptors_of

__all__ = ["Access", "ActiveMessage", "Domain", "Endpoint", "EndpointOptions", "Listener",
           "Region", "RemoteRegion", "TaggedMessage"]


class Endpoint(EndpointBase):
    """See farblock.fabric.Endpoint."""

    def __init__(self, native: _native.FabricEndpoint, runner: Runner) -> None:
        super().__init__(native)
        self._run = runner.run

    async def send(self, data: BufferLike) -> None:
        await self._run(self._native.send(data, None, None))

    async def receive(self, *, timeout: float | None = None) -> bytes:
        call = self._native.receive(PLAIN, 0, 0, None)
        data: bytes = (await self._run(call, checked_timeout(timeout)))[2]
        return data

    async def receive_into(self, buffer: BufferLike, *, timeout: float | None = None) -> int:
        call = self._native.receive(PLAIN, 0, 0, b"" if buffer is None else buffer)
        size: int = (await self._run(call, checked_timeout(timeout)))[2]
        return size

    async def send_tagged(self, tag: int, data: BufferLike) -> None:
        await self._run(self._native.send(data, operator.index(tag), None))

    async def receive_tagged(self, tag: int, *, mask: int = ALL_BITS,
                             timeout: float | None = None) -> TaggedMessage:
        call = self._native.receive(TAGGED, tag, mask, None)
        found, _, data = await self._run(call, checked_timeout(timeout))
        return TaggedMessage(found, data)

    async def send_active(self, header: BufferLike, data: BufferLike = b"") -> None:
        await self._run(self._native.send(data, None, memoryview(header)))

    async def receive_active(self, *, timeout: float | None = None) -> ActiveMessage:
        call = self._native.receive(ACTIVE, 0, 0, None)
        _, header, data = await self._run(call, checked_timeout(timeout))
        return ActiveMessage(header, data)

    async def read(self, region: RemoteRegion, offset: int, size: int) -> bytes:
        buffer = new_buffer(region, size)
        await self.read_into(region, offset, buffer)
        return bytes(buffer)

    async def read_into(self, region: RemoteRegion, offset: int, buffer: BufferLike) -> None:
        await self._run(self._native.move(False, descriptor_of(region), offset, buffer, False))

    async def write(self, region: RemoteRegion, offset: int, data: BufferLike, *,
                    flush: bool = True) -> None:
        await self._run(self._native.move(True, descriptor_of(region), offset, data, bool(flush)))

    async def read_batch(self, region: Regions, offsets: Numbers, buffer: BufferLike, *,
                         sizes: int | Numbers | None = None,
                         buffer_offsets: Numbers | None = None) -> None:
        await self._run(self._native.move(False, descriptors_of(region), offsets, buffer, False,
                                          sizes, buffer_offsets))

    async def write_batch(self, region: Regions, offsets: Numbers, buffer: BufferLike, *,
                          sizes: int | Numbers | None = None, buffer_offsets: Numbers | None = None,
                          flush: bool = True) -> None:
        await self._run(self._native.move(True, descriptors_of(region), offsets, buffer,
                                          bool(flush), sizes, buffer_offsets))

    async def flush(self) -> None:
        await self._run(self._native.flush())

    async def flush_persistent(self, region: RemoteRegion, offset: int, size: int) -> None:
        await self._run(self._native.flush_persistent(descriptor_of(region), offset, size, None))

    async def atomic_write(self, region: RemoteRegion, offset: int, value: int) -> None:
        await self._run(self._native.atomic_write(descriptor_of(region), offset, value, None))

    async def compare_swap(self, region: RemoteRegion, offset: int, expected: int,
                           desired: int) -> int:
        return await self._run(
            self._native.compare_swap(descriptor_of(region), offset, expected, desired))

    async def fetch_add(self, region: RemoteRegion, offset: int, addend: int) -> int:
        return await self._run(self._native.fetch_add(descriptor_of(region), offset,
                                                      operator.index(addend) & ALL_BITS, None))

    async def close(self) -> None:
        if call := self._native.close():
            await self._run(call)

    async def __aenter__(self) -> Endpoint:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if is_interruption(kind):
            self.abort()
        else:
            await self.close()


class Listener(ListenerBase):
    """See farblock.fabric.Listener."""

    def __init__(self, native: _native.FabricListener, runner: Runner) -> None:
        super().__init__(native)
        self._runner = runner

    async def accept(self, *, timeout: float | None = None) -> Endpoint:
        native = await self._runner.run(self._native.accept(), checked_timeout(timeout))
        return Endpoint(native, self._runner)

    async def close(self) -> None:
        self._native.close()

    async def __aenter__(self) -> Listener:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Domain(DomainBase):
    """See farblock.fabric.Domain. allocate(), register() and map_file() are not awaited."""

    def __init__(self, native: _native.FabricDomain) -> None:
        super().__init__(native)
        self._runner = Runner(native)

    @classmethod
    async def open(cls, address: str, *, rdma: RdmaOptions | None = None) -> Domain:
        return cls(await _runtime.call_async(_native.open_domain, _runtime.encode(address), rdma))

    async def listen(self, address: str | None = None, *, private_data: BufferLike = b"",
                     keys: Mapping[str, Key] | None = None, options: EndpointOptions | None = None,
                     backlog: int = 1024, socket_mode: int = 0o600,
                     socket_group: str = "") -> Listener:
        native = await _runtime.call_async(self._listen, address, private_data, keys, options,
                                           backlog, socket_mode, socket_group)
        return Listener(native, self._runner)

    async def connect(self, address: str, *, private_data: BufferLike = b"", key: Key | None = None,
                      options: EndpointOptions | None = None, timeout: float | None = 5.0,
                      source: str = "", client_id: int = 0) -> Endpoint:
        call = self._connect(address, private_data, key, options, timeout, source, client_id)
        return Endpoint(await self._runner.run(call), self._runner)

    async def close(self) -> None:
        if call := self._native.close():
            await self._runner.run(call)

    async def __aenter__(self) -> Domain:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not GeneratorExit:  # A coroutine that is being destroyed may not await.
            await self.close()
