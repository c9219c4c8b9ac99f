"""A vhost-user front end and virtio-blk driver that sends exactly what a test tells it to."""

from __future__ import annotations

import mmap
import os
import select
import socket
import struct
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from harness import MIB, PATIENCE


class Message(IntEnum):
    GET_FEATURES = 1
    SET_FEATURES = 2
    SET_OWNER = 3
    SET_MEM_TABLE = 5
    SET_LOG_BASE = 6
    SET_VRING_NUM = 8
    SET_VRING_ADDR = 9
    SET_VRING_BASE = 10
    GET_VRING_BASE = 11
    SET_VRING_KICK = 12
    SET_VRING_CALL = 13
    GET_PROTOCOL_FEATURES = 15
    SET_PROTOCOL_FEATURES = 16
    GET_QUEUE_NUM = 17
    SET_VRING_ENABLE = 18
    SET_BACKEND_REQ_FD = 21
    GET_CONFIG = 24
    SET_CONFIG = 25
    GET_INFLIGHT_FD = 31
    SET_INFLIGHT_FD = 32
    RESET_DEVICE = 34
    ADD_MEM_REG = 37
    REM_MEM_REG = 38


F_RO, F_FLUSH, F_CONFIG_WCE, F_LOG_ALL = 1 << 5, 1 << 9, 1 << 11, 1 << 26
F_BASIC = 1 << 28 | 1 << 30 | 1 << 32  # Indirect descriptors, protocol features, version 1.
# Queues, log, acknowledgements, notices, configuration, in-flight tracking, reset, memory slots.
PROTOCOL = sum(1 << bit for bit in (0, 1, 3, 5, 9, 12, 13, 15))

READ, WRITE, FLUSH, GET_ID, DISCARD, WRITE_ZEROES = 0, 1, 4, 8, 11, 13
OK, IOERR, UNSUPP, UNANSWERED = 0, 1, 2, 0xFF
NEXT, DEVICE_WRITES, INDIRECT = 1, 2, 4
WRITEBACK_OFFSET = 32
USER_OFFSET = 1 << 44  # From a guest address to the front end's own.

# Descriptors that guests hand to each other, so that none of them can close them.
_open_fds: list[int] = []


def close(fd: int) -> None:
    _open_fds.remove(fd)
    os.close(fd)


def close_all() -> None:
    """Once no guest is in use."""
    while _open_fds:
        os.close(_open_fds.pop())


def eventfd(count: int = 0, semaphore: bool = False) -> int:
    """One that blocks."""
    fd = os.eventfd(0, os.EFD_SEMAPHORE if semaphore else 0)
    _open_fds.append(fd)
    os.eventfd_write(fd, count)
    return fd


class Span(NamedTuple):
    address: int
    size: int
    flags: int = 0


class Region:
    """Guest memory, handed out from its start."""

    def __init__(self, address: int, size: int) -> None:
        self.address, self.size, self.used = address, size, 0
        self.fd = os.memfd_create("guest")
        _open_fds.append(self.fd)
        os.ftruncate(self.fd, size)
        self.bytes = mmap.mmap(self.fd, size)

    def description(self) -> bytes:
        return struct.pack("4Q", self.address, self.size, self.address + USER_OFFSET, 0)

    def put(self, data: bytes, flags: int = 0) -> Span:
        span = Span(self.address + self.used, len(data), flags)
        self.used += -(-len(data) // 16) * 16
        self.write(span.address, data)
        return span

    def room(self, size: int) -> Span:
        """For the device to write."""
        return self.put(bytes([UNANSWERED]) * size, DEVICE_WRITES)

    def write(self, address: int, data: bytes) -> None:
        self.bytes[address - self.address : address - self.address + len(data)] = data

    def read(self, span: Span) -> bytes:
        start = span.address - self.address
        return self.bytes[start : start + span.size]


def header(kind: int, offset: int = 0) -> bytes:
    return struct.pack("<IIQ", kind, 0, offset // 512)


def descriptors(spans: Sequence[Span], first: int = 0) -> bytes:
    return b"".join(
        struct.pack("<QIHH", *span[:2], span.flags | (NEXT if n < len(spans) else 0), first + n)
        for n, span in enumerate(spans, 1)
    )


class Ring:
    def __init__(self, ram: Region, index: int, size: int, start: int) -> None:
        self.ram, self.index, self.size = ram, index, size
        self.guest: Guest | None = None  # Keeps its connection open.
        self.table = ram.put(bytes(16 * size)).address
        self.available = ram.put(struct.pack("<HH", 0, start) + bytes(2 * size + 2)).address
        self.used = ram.put(struct.pack("<HH", 0, start) + bytes(8 * size + 2)).address
        self.offered = self.taken = start
        self.free = 0
        self.kick, self.call = eventfd(), eventfd()

    def used_index(self) -> int:
        return int.from_bytes(self.ram.read(Span(self.used + 2, 2)), "little")

    def offer(self, head: int) -> None:
        self.ram.write(self.available + 4 + 2 * (self.offered % self.size), struct.pack("<H", head))
        self.offered = (self.offered + 1) % 65536
        self.ram.write(self.available + 2, struct.pack("<H", self.offered))
        os.write(self.kick, struct.pack("Q", 1))

    def submit(self, spans: Sequence[Span], indirect: bool = False) -> int:
        """Offers a chain; its head."""
        if indirect:
            spans = [self.ram.put(descriptors(spans), INDIRECT)]
        head = self.free if self.free + len(spans) <= self.size else 0
        self.free = head + len(spans)
        self.ram.write(self.table + 16 * head, descriptors(spans, head))
        self.offer(head)
        return head

    def wait(self) -> tuple[int, int]:
        """The next used chain's head and length."""
        while self.used_index() == self.taken:
            notified = select.poll()
            notified.register(self.call, select.POLLIN)
            assert notified.poll(PATIENCE * 1000), "no notification came"
            os.read(self.call, 8)
        element = self.ram.read(Span(self.used + 4 + 8 * (self.taken % self.size), 8))
        self.taken = (self.taken + 1) % 65536
        head, length = struct.unpack("<II", element)
        return head, length

    def begin(self, kind: int, offset: int = 0, *data: Span, indirect: bool = False) -> Span:
        """Offers a request in the usual layout; where its status will be."""
        status = self.ram.room(1)
        self.submit([self.ram.put(header(kind, offset)), *data, status], indirect)
        return status

    def request(self, kind: int, offset: int = 0, *data: Span, indirect: bool = False) -> int:
        """The same, and waits; its status."""
        status = self.begin(kind, offset, *data, indirect=indirect)
        self.wait()
        return self.ram.read(status)[0]

    def read(self, offset: int, size: int) -> bytes:
        room = self.ram.room(size)
        assert self.request(READ, offset, room) == OK
        return self.ram.read(room)

    def write(self, offset: int, data: bytes) -> int:
        return self.request(WRITE, offset, self.ram.put(data))


class Guest:
    """With `tracks`, it keeps an in-flight region as QEMU does."""

    def __init__(
        self, path: Path, features: int = F_FLUSH, tracks: bool = False, ram: Region | None = None
    ) -> None:
        self.path, self.features, self.tracks = path, F_BASIC | features, tracks
        self.ram = ram or Region(MIB, 16 * MIB)
        self.in_flight: tuple[bytes, list[int]] | None = None
        self.connect()

    def connect(self) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(PATIENCE)
        self.socket.connect(str(self.path))
        self.offered = int.from_bytes(self.ask(Message.GET_FEATURES), "little")
        self.must(Message.SET_PROTOCOL_FEATURES, struct.pack("Q", PROTOCOL))
        self.set_features(self.features)
        if self.tracks and not self.in_flight:
            self.renew_in_flight()
        elif self.in_flight:
            self.must(Message.SET_INFLIGHT_FD, *self.in_flight)
        self.add(self.ram)

    def renew_in_flight(self) -> None:
        """As QEMU does after a reset of the device."""
        self.send(Message.GET_INFLIGHT_FD, struct.pack("QQHH4x", 0, 0, 4, 256))
        self.in_flight = self.receive()
        self.must(Message.SET_INFLIGHT_FD, *self.in_flight)

    def close(self) -> None:
        self.socket.close()

    def send(
        self, kind: int, payload: bytes = b"", fds: Sequence[int] = (), flags: int = 1
    ) -> None:
        message = struct.pack("III", kind, flags, len(payload)) + payload
        socket.send_fds(self.socket, [message], fds)

    def receive(self) -> tuple[bytes, list[int]]:
        head, fds, _, _ = socket.recv_fds(self.socket, 12, 8)
        _open_fds.extend(fds)
        if not head:
            raise ConnectionResetError("the bridge hung up")
        size = struct.unpack("III", head)[2]
        return self.socket.recv(size) if size else b"", fds

    def hung_up(self) -> bool:
        try:
            while True:
                self.receive()
        except ConnectionResetError:
            return True
        except TimeoutError:
            return False

    def ask(self, kind: int, payload: bytes = b"", fds: Sequence[int] = ()) -> bytes:
        self.send(kind, payload, fds)
        return self.receive()[0]

    def tell(self, kind: int, payload: bytes = b"", fds: Sequence[int] = ()) -> bool:
        """Whether it was accepted."""
        self.send(kind, payload, fds, flags=9)
        return self.receive()[0] == bytes(8)

    def must(self, kind: int, payload: bytes = b"", fds: Sequence[int] = ()) -> None:
        assert self.tell(kind, payload, fds), f"{kind!r} was refused"

    def set_features(self, features: int) -> None:
        self.must(Message.SET_FEATURES, struct.pack("Q", features))

    def add(self, region: Region) -> None:
        self.must(Message.ADD_MEM_REG, bytes(8) + region.description(), [region.fd])

    def remove(self, region: Region) -> None:
        self.must(Message.REM_MEM_REG, bytes(8) + region.description())

    def config(self, offset: int, size: int) -> bytes:
        return self.ask(Message.GET_CONFIG, struct.pack("III", offset, size, 0) + bytes(size))[12:]

    def set_config(self, offset: int, data: bytes) -> bool:
        return self.tell(Message.SET_CONFIG, struct.pack("III", offset, len(data), 0) + data)

    def ring(self, index: int = 0, size: int = 256, start: int = 0) -> Ring:
        ring = Ring(self.ram, index, size, start)
        self.start(ring, start)
        return ring

    def set_addresses(self, ring: Ring, logged: bool = False) -> None:
        places = [place + USER_OFFSET for place in (ring.table, ring.used, ring.available)]
        self.must(
            Message.SET_VRING_ADDR, struct.pack("II4Q", ring.index, logged, *places, ring.used)
        )

    def start(self, ring: Ring, position: int) -> None:
        ring.guest = self
        self.must(Message.SET_VRING_NUM, struct.pack("II", ring.index, ring.size))
        self.must(Message.SET_VRING_BASE, struct.pack("II", ring.index, position))
        self.set_addresses(ring)
        self.must(Message.SET_VRING_KICK, struct.pack("Q", ring.index), [ring.kick])
        self.must(Message.SET_VRING_CALL, struct.pack("Q", ring.index), [ring.call])
        self.must(Message.SET_VRING_ENABLE, struct.pack("II", ring.index, 1))

    def begin_stop(self, ring: Ring) -> None:
        self.send(Message.GET_VRING_BASE, struct.pack("II", ring.index, 0))

    def stop(self, ring: Ring) -> int:
        """The position to start it from again."""
        self.begin_stop(ring)
        return int(struct.unpack("II", self.receive()[0])[1])
