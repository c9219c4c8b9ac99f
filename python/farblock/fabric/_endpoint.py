"""One connection, whose calls block."""
from __future__ import annotations

import operator

from .._buffers import BufferLike, Numbers
from ._common import (
    ACTIVE, ALL_BITS, PLAIN, TAGGED, ActiveMessage, EndpointBase, TaggedMessage, checked_timeout,
    is_interruption, new_buffer,
)
from ._memory import Regions, RemoteRegion, descriptor_of, descriptors_of


class Endpoint(EndpointBase):
    """One end of a connection, from Domain.connect() or Listener.accept().

    When a call returns or raises, its buffer is yours again. So after Ctrl-C a read or write gets a
    second to finish, and then the connection is ended to stop it.
    """

    def send(self, data: BufferLike) -> None:
        """Sends a message to the peer's oldest receive(). A large one waits for that receive."""
        self._native.send(data, None, None).run(None)

    def receive(self, *, timeout: float | None = None) -> bytes:
        """Returns the next message. If it times out or is interrupted, no message is lost.

        Raises DisconnectedError when the peer has closed and its messages have been received.
        """
        data: bytes = self._native.receive(PLAIN, 0, 0, None).run(checked_timeout(timeout))[2]
        return data

    def receive_into(self, buffer: BufferLike, *, timeout: float | None = None) -> int:
        """Like receive(), and returns the message's size.

        If the buffer is too small, it raises TruncatedError and leaves the message for the next.
        """
        call = self._native.receive(PLAIN, 0, 0, b"" if buffer is None else buffer)
        size: int = call.run(checked_timeout(timeout))[2]
        return size

    def send_tagged(self, tag: int, data: BufferLike) -> None:
        """Sends a message to the peer's oldest receive_tagged() that matches the 64-bit `tag`."""
        self._native.send(data, operator.index(tag), None).run(None)

    def receive_tagged(self, tag: int, *, mask: int = ALL_BITS,
                       timeout: float | None = None) -> TaggedMessage:
        """Returns the next message whose tag equals `tag` in the bits that are set in `mask`."""
        found, _, data = self._native.receive(TAGGED, tag, mask, None).run(checked_timeout(timeout))
        return TaggedMessage(found, data)

    def send_active(self, header: BufferLike, data: BufferLike = b"") -> None:
        """Sends a header of up to 256 bytes and a payload to a C++ handler or receive_active()."""
        self._native.send(data, None, memoryview(header)).run(None)

    def receive_active(self, *, timeout: float | None = None) -> ActiveMessage:
        """Returns the next active message."""
        _, header, data = self._native.receive(ACTIVE, 0, 0, None).run(checked_timeout(timeout))
        return ActiveMessage(header, data)

    def read(self, region: RemoteRegion, offset: int, size: int) -> bytes:
        """Returns bytes of the peer's region. read_into() saves a copy."""
        buffer = new_buffer(region, size)
        self.read_into(region, offset, buffer)
        return bytes(buffer)

    def read_into(self, region: RemoteRegion, offset: int, buffer: BufferLike) -> None:
        """Fills `buffer` from the peer's region."""
        self._native.move_now(False, descriptor_of(region), offset, buffer, False)

    def write(self, region: RemoteRegion, offset: int, data: BufferLike, *,
              flush: bool = True) -> None:
        """Writes to the peer's region, and returns once its owner can see the bytes.

        With flush=False it returns once `data` is free, and only a later flush() proves more.
        """
        self._native.move_now(True, descriptor_of(region), offset, data, bool(flush))

    def read_batch(self, region: Regions, offsets: Numbers, buffer: BufferLike, *,
                   sizes: int | Numbers | None = None,
                   buffer_offsets: Numbers | None = None) -> None:
        """Reads up to 65536 ranges with one call. If one is wrong, none is read.

        Range i is sizes[i] bytes at offsets[i] of the region, and goes to buffer_offsets[i] of the
        buffer. `sizes` may be one number, or None to divide the buffer equally. With no
        `buffer_offsets` the ranges follow each other. `region` may be a list, one for each range.
        """
        self._native.move_now(False, descriptors_of(region), offsets, buffer, False, sizes,
                              buffer_offsets)

    def write_batch(self, region: Regions, offsets: Numbers, buffer: BufferLike, *,
                    sizes: int | Numbers | None = None, buffer_offsets: Numbers | None = None,
                    flush: bool = True) -> None:
        """Writes ranges as read_batch() reads them, in any order. `flush` is as for write()."""
        self._native.move_now(True, descriptors_of(region), offsets, buffer, bool(flush), sizes,
                              buffer_offsets)

    def flush(self) -> None:
        """Returns once the owner can see all earlier writes."""
        self._native.flush().run(None)

    def flush_persistent(self, region: RemoteRegion, offset: int, size: int) -> None:
        """Like flush(), and also waits until the owner has synced this range to stable storage."""
        self._native.flush_persistent(descriptor_of(region), offset, size, None).run(None)

    def atomic_write(self, region: RemoteRegion, offset: int, value: int) -> None:
        """Stores an unsigned, little-endian word of 8 bytes all at once, after earlier writes.

        On rdma it can be lost if others use compare_swap() or fetch_add() on the word meanwhile.
        """
        self._native.atomic_write(descriptor_of(region), offset, value, None).run(None)

    def compare_swap(self, region: RemoteRegion, offset: int, expected: int, desired: int) -> int:
        """Stores `desired` if the word holds `expected`. Returns what it held, either way."""
        return self._native.compare_swap(descriptor_of(region), offset, expected, desired).run(None)

    def fetch_add(self, region: RemoteRegion, offset: int, addend: int) -> int:
        """Adds to the word, modulo 2**64, so `addend` may be negative. Returns what it held."""
        return self._native.fetch_add(descriptor_of(region), offset,
                                      operator.index(addend) & ALL_BITS, None).run(None)

    def close(self) -> None:
        """Lets sends, reads and writes finish, and closes. Receives raise CancelledError."""
        if call := self._native.close():
            call.run(None)

    def __enter__(self) -> Endpoint:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if is_interruption(kind):
            self.abort()
        else:
            self.close()
