"""Inside scripts/guest-run: nvme_host.py's host, over RDMA by way of tests/verbs/raw_host.cpp."""

from __future__ import annotations

import ctypes
import mmap
import socket
import struct
from ctypes import c_bool, c_char_p, c_int64, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass, replace
from functools import cache

import nvme_wire as wire
from harness import BUILD, KIB
from nvme_host import Closed, Controller, Host, Queue
from nvme_wire import Command, Completion

# Types of SGL descriptor.
KEYED, KEYED_INVALIDATE = 0x40, 0x4F


@cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(BUILD / "libverbs_raw_host.so"))
    loaded.raw_open.restype, loaded.raw_connect.restype = c_void_p, c_bool
    loaded.raw_key.restype = loaded.raw_bind.restype = c_uint32
    loaded.raw_receive.restype = c_int64
    return loaded


def private_data(queue_id: int = 0, entries: int = 32, receives: int | None = None,
                 version: int = 0) -> bytes:
    return struct.pack("<4H24x", version, queue_id, entries if receives is None else receives,
                       entries - 1)


class Rejected(Exception):
    def __init__(self, answer: bytes) -> None:
        super().__init__(answer.hex())
        self.version, self.status = struct.unpack_from("<HH", answer)


@dataclass(frozen=True)
class RdmaHost(Host):
    read_depth: int = 8  # How many of the target's RDMA reads it takes at once.
    memory_bytes: int = 128 * KIB  # Of each queue, for its capsules and data in flight.

    def open(self, subsystem: str = wire.DISCOVERY_NQN) -> RdmaQueue:
        return RdmaQueue(self, subsystem, private_data())

    def attach(self, subsystem: str, entries: int = 32) -> tuple[Controller, RdmaQueue]:
        """A controller, and its one I/O queue."""
        controller = self.connect(subsystem, io_queues=0)
        return controller, self.add_queue(controller, entries)

    def add_queue(self, controller: Controller, entries: int = 32,
                  receives: int | None = None) -> RdmaQueue:
        number = len(controller.queues) + 1
        queue = RdmaQueue(self, controller.subsystem, private_data(number, entries),
                          entries if receives is None else receives)
        queue.connect(number, controller.id, entries)
        controller.queues.append(queue)
        return queue


class RdmaQueue(Queue):
    """Data goes in the capsule only if a command says so. It posts `receives` buffers."""

    def __init__(self, host: RdmaHost, subsystem: str, request: bytes, receives: int = 32) -> None:
        self.host, self.subsystem, self.id = host, subsystem, 0
        self._last_command_id, self._completed = 0, {}
        self._places: dict[int, slice] = {}
        self.invalidated: list[int] = []
        self._memory, self._used = mmap.mmap(-1, host.memory_bytes), 0
        self._base = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        name, _, port = host.address.split("/")[2].rpartition(":")
        address = struct.pack("=H", socket.AF_INET) + struct.pack(
            "!H4s8x", int(port), socket.inet_aton(name))
        self._raw = c_void_p(library().raw_open(c_char_p(address), c_void_p(self._base),
                                                c_size_t(host.memory_bytes), receives))
        self.key: int = library().raw_key(self._raw)
        answer = ctypes.create_string_buffer(32)
        if not library().raw_connect(self._raw, request, c_uint8(len(request)),
                                     c_uint8(host.read_depth), answer):
            self.close()
            raise Rejected(answer.raw)
        self.accept_data = answer.raw

    def _place(self, data: bytes) -> int:
        """Returns its offset. The memory is used in a circle."""
        start = self._used if self._used + len(data) <= len(self._memory) else 0
        self._used = start + len(data)
        self._memory[start : self._used] = data
        return start

    def send_message(self, message: bytes) -> None:
        library().raw_send(self._raw, c_uint64(self._base + self._place(message)), len(message))

    def write_immediate(self) -> None:
        library().raw_write_immediate(self._raw)

    def submit(self, command: Command, key: int | None = None, invalidate: bool = False,
               padding: int = 0) -> int:
        """`padding` goes before in-capsule data. `invalidate` makes a key for this command."""
        self._last_command_id += 1
        size = len(command.data) or command.receive_bytes
        self._places[self._last_command_id] = slice(0)
        if command.in_capsule or command.sgl:
            placed = replace(command, sgl=command.sgl or (wire.IN_CAPSULE, padding, size))
            self.send_message(placed.entry(self._last_command_id) + bytes(padding) + command.data)
            return self._last_command_id
        start = self._place(command.data or bytes(size))
        self._places[self._last_command_id] = slice(start, start + command.receive_bytes)
        if invalidate:
            key = library().raw_bind(self._raw, c_uint64(self._base + start), c_uint64(size))
        self.last_key = self.key if key is None else key
        entry = bytearray(command.entry(self._last_command_id))
        entry[24:40] = struct.pack("<Q3sIB", self._base + start, size.to_bytes(3, "little"),
                                   self.last_key, KEYED_INVALIDATE if invalidate else KEYED)
        self.send_message(bytes(entry))
        return self._last_command_id

    def _receive(self) -> Completion:
        response = ctypes.create_string_buffer(16)
        outcome = library().raw_receive(self._raw, response)
        assert outcome != -2, "the target is silent"
        if outcome == -1:
            raise Closed()
        if outcome:
            self.invalidated.append(outcome)
        return Completion.parse(response.raw)

    def wait(self, command_id: int) -> Completion:
        while command_id not in self._completed:
            done = self._receive()
            data = self._memory[self._places.pop(done.command_id)]
            self._completed[done.command_id] = replace(done, data=data)
        return self._completed.pop(command_id)

    def wait_until_closed(self) -> Closed:
        try:
            while True:
                self._receive()
        except Closed as closed:
            return closed

    def close(self, reset: bool = False) -> None:
        if self._raw:
            library().raw_close(self._raw)
            self._raw = c_void_p()

    def __del__(self) -> None:
        self.close()
