"""An NVMe/TCP host that tests steer step by step. It checks all that a controller sends.

    target = nvme_target(lab, "--volume", "v=ram:1MiB")
    host = Host(nvme_address(target), data_digest=True)
    disk = host.connect()                      # To the only subsystem that discovery shows.
    disk.write(0, bytes(512))                  # A failure raises Failed.
    assert disk.io.execute(Command(0x7E, 1)).status == Status.INVALID_OPCODE

It has no thread, so it sends and receives only during a call. A queue's connection closes when
the last reference to the queue goes.
"""

from __future__ import annotations

import contextlib
import socket
import struct
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import nvme_wire as wire
import pytest
from harness import PATIENCE, Argument, Lab, Process, eventually
from nvme_wire import Command, Completion, Pdu, Status, Transfer, number, text

HOST_NQN = "nqn.2026-01.org.example:host"
OTHER_HOST_NQN = "nqn.2026-01.org.example:other-host"
ANA_CHANGED = 0x0C0302


def nvme_target(lab: Lab, *arguments: Argument, port: int = 0, **options: Any) -> Process:
    """A ready target with a native listener, which is its `address`, and one for NVMe/TCP."""
    return lab.target("--listen", "tcp://127.0.0.1:0", "--listen", f"nvme+tcp://127.0.0.1:{port}",
                      *arguments, **options)


def nvme_address(target: Process, index: int = 0) -> str:
    return [each for each in target.addresses if each.startswith("nvme+tcp://")][index]


class Closed(Exception):
    """The controller has ended the connection. `fatal_error` is its C2HTermReq's status."""

    def __init__(self, fatal_error: int | None = None, information: int = 0) -> None:
        super().__init__(f"the connection has ended; fatal error {fatal_error}, {information}")
        self.fatal_error, self.information = fatal_error, information


class Failed(Exception):
    def __init__(self, completion: Completion) -> None:
        super().__init__(f"status {completion.status:#x}, result {completion.result:#x}")
        self.completion = completion


@contextlib.contextmanager
def fails_with(status: int) -> Iterator[None]:
    with pytest.raises(Failed) as caught:
        yield
    assert caught.value.completion.status == status, f"{caught.value}, and not {status!r}"


@dataclass(frozen=True)
class Host:
    """A host's names and habits, and the listener that it uses. Vary it with replace()."""

    address: str
    nqn: str = HOST_NQN
    id: uuid.UUID | None = None  # By default it is made from the NQN.
    header_digest: bool = False
    data_digest: bool = False
    alignment: int = 4  # In bytes, of the data in the controller's PDUs.
    source: str | None = None  # The IP address to connect from.
    # Gets each new socket and the subsystem's NQN. Returns what has sendall, recv and close.
    secure: Callable[[socket.socket, str], Any] | None = None
    # Gets each queue whose Connect is answered with a demand for authentication.
    authenticate: Callable[[Queue], None] | None = None

    def open(self, subsystem: str = wire.DISCOVERY_NQN) -> Queue:
        """A connection that is ready for its Connect command."""
        queue = Queue(self, subsystem)
        queue.initialize()
        return queue

    def connect(self, subsystem: str | None = None, io_queues: int = 1,
                keep_alive_ms: int = 0) -> Controller:
        """A controller that is enabled and identified, with its I/O queues."""
        if subsystem is None:
            (subsystem,) = {entry.nqn for entry in self.discover()}
        controller = Controller(self, subsystem, keep_alive_ms)
        controller.enable()
        controller.identify_all()
        if subsystem != wire.DISCOVERY_NQN and io_queues:
            controller.set_feature(0x07, (io_queues - 1) * 0x10001)
            for _ in range(io_queues):
                controller.add_queue()
        return controller

    def discover(self) -> list[DiscoveryEntry]:
        """The entries of NVM subsystems."""
        with self.connect(wire.DISCOVERY_NQN) as controller:
            return [entry for entry in controller.discovery_log() if entry.subsystem_type == 2]


class Queue:
    """One connection. A new one has sent nothing."""

    def __init__(self, host: Host, subsystem: str = wire.DISCOVERY_NQN) -> None:
        name, _, port = host.address.split("/")[2].rpartition(":")
        self.host, self.subsystem = host, subsystem
        self.socket = socket.create_connection((name.strip("[]"), int(port)), PATIENCE,
                                               (host.source, 0) if host.source else None)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.stream = host.secure(self.socket, subsystem) if host.secure else self.socket
        self.id = 0
        self.digests = (False, False)
        self.alignment = 4
        self.max_data_bytes = 0  # Of an H2CData PDU.
        self.in_capsule_bytes = 8192
        self._last_command_id = 0
        self._in_flight: dict[int, tuple[Command, bytearray]] = {}
        self._completed: dict[int, Completion] = {}

    def initialize(self) -> None:
        asked = self.host.header_digest | self.host.data_digest << 1
        self.send(wire.ic_request(asked, self.host.alignment))
        answer = self.receive()
        assert answer.kind == wire.IC_RESP
        version, alignment, digests, most = struct.unpack("<HBBI112x", answer.fields)
        assert (version, digests) == (0, asked) and most >= 4096 and most % 4 == 0
        self.digests = (self.host.header_digest, self.host.data_digest)
        self.alignment, self.max_data_bytes = 4 * (alignment + 1), most

    def connect_command(self, *arguments: Any, **options: Any) -> Command:
        """Takes what nvme_wire.connect_command() takes after the names."""
        host_id = self.host.id or uuid.uuid5(uuid.NAMESPACE_URL, ascii(self.host.nqn))
        return wire.connect_command(self.subsystem, self.host.nqn, host_id, *arguments, **options)

    def connect(self, queue_id: int = 0, *arguments: Any, **options: Any) -> Completion:
        self.id = queue_id
        done = self.run(self.connect_command(queue_id, *arguments, **options))
        if done.result >> 17 & 1 and self.host.authenticate:
            self.host.authenticate(self)
        return done

    def pack(self, pdu: Pdu, **wrong: int) -> bytes:
        return pdu.pack(self.digests[0], self.digests[1], self.alignment, **wrong)

    def send(self, what: Pdu | bytes) -> None:
        try:
            self.stream.sendall(self.pack(what) if isinstance(what, Pdu) else what)
        except ConnectionError:
            raise self.wait_until_closed() from None

    def _read(self, size_bytes: int) -> bytes:
        data = bytearray()
        while len(data) < size_bytes:
            try:
                more = self.stream.recv(size_bytes - len(data))
            except ConnectionError:
                more = b""
            if not more:
                raise Closed()
            data += more
        return bytes(data)

    def receive(self) -> Pdu:
        """The next PDU. Raises Closed in place of a C2HTermReq."""
        common = self._read(8)
        kind, flags, size, start, total = struct.unpack("<4BI", common)
        assert size == (128 if kind == wire.IC_RESP else 24), f"a bad header: {common.hex()}"
        whole = common + self._read(total - 8)
        if kind == wire.C2H_TERM:
            assert total <= 152 and flags == 0
            raise Closed(*struct.unpack_from("<HI", whole, 8))
        data = whole[start : total - 4 * self.digests[1]] if kind == wire.C2H_DATA else b""
        pdu = Pdu(kind, whole[8:size], data, flags & ~3)
        as_it_should_be = whole == pdu.pack(*self.digests, self.host.alignment)
        assert as_it_should_be, f"wrong flags, padding or digests: {whole[:32].hex()}"
        return pdu

    def prepare(self, command: Command, command_id: int | None = None) -> tuple[int, Pdu]:
        """Counts the command as in flight. Returns its id, and the capsule to send."""
        if command_id is None:
            command_id = self._last_command_id = (self._last_command_id + 1) & 0xFFFF
        self._in_flight[command_id] = (command, bytearray())
        fits = 0 < len(command.data) <= self.in_capsule_bytes
        inside = fits if command.in_capsule is None else command.in_capsule
        return command_id, wire.capsule(command, command_id, inside)

    def submit(self, command: Command) -> int:
        """Returns the id for wait()."""
        command_id, capsule = self.prepare(command)
        self.send(capsule)
        return command_id

    def handle(self, pdu: Pdu) -> None:
        """Answers an R2T, or takes note of data or a completion."""
        command_id = number(pdu.fields, 12 if pdu.kind == wire.CAPSULE_RESP else 0, 2)
        command, received = self._in_flight[command_id]
        if pdu.kind == wire.R2T:
            asked = Transfer.parse(pdu)
            assert 0 < asked.length_bytes <= len(command.data) - asked.offset_bytes
            for piece in asked.pdus(command.data, self.max_data_bytes):
                self.send(piece)
            return
        if pdu.kind == wire.C2H_DATA:
            assert Transfer.parse(pdu) == Transfer(command_id, 0, len(received), len(pdu.data))
            received += pdu.data
            assert bool(pdu.flags & wire.LAST_PDU) == (len(received) == command.receive_bytes)
            if not pdu.flags & wire.SUCCESS:
                return
            done = Completion(command_id, queue_id=self.id, data=bytes(received))
        else:
            assert pdu.kind == wire.CAPSULE_RESP
            done = Completion.parse(pdu.fields, bytes(received))
        assert done.status != Status.OK or len(received) == command.receive_bytes
        del self._in_flight[command_id]
        self._completed[command_id] = done

    def has_completed(self, command_id: int) -> bool:
        """Whether an earlier call has received its completion."""
        return command_id in self._completed

    def wait(self, command_id: int) -> Completion:
        while command_id not in self._completed:
            self.handle(self.receive())
        return self._completed.pop(command_id)

    def execute(self, command: Command) -> Completion:
        """Its completion, whatever the status."""
        return self.wait(self.submit(command))

    def run(self, command: Command) -> Completion:
        """Raises Failed unless it succeeds."""
        done = self.execute(command)
        if done.status != Status.OK:
            raise Failed(done)
        return done

    def wait_until_closed(self) -> Closed:
        """Drops all that arrives until the controller ends the connection."""
        try:
            while True:
                self.receive()
        except Closed as closed:
            return closed

    def close(self, reset: bool = False) -> None:
        if reset:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.stream.close()
        self.socket.close()


@dataclass(frozen=True)
class DiscoveryEntry:
    nqn: str
    address: str  # As a listener's is written.
    subsystem_type: int
    port_id: int
    raw: bytes

    @staticmethod
    def parse(raw: bytes) -> DiscoveryEntry:
        transport, name = {1: "rdma", 3: "tcp"}[raw[0]], text(raw, 512, 256)
        name = f"[{name}]" if raw[1] == 2 else name
        return DiscoveryEntry(text(raw, 256, 256), f"nvme+{transport}://{name}:{text(raw, 32, 32)}",
                              raw[2], number(raw, 4, 2), raw)


class Controller:
    """A new one has only its admin queue, and is not enabled. Offsets and lengths are in bytes."""

    def __init__(self, host: Host, subsystem: str, keep_alive_ms: int = 0) -> None:
        self.host, self.subsystem = host, subsystem
        self.admin = host.open(subsystem)
        self.id = self.admin.connect(keep_alive_ms=keep_alive_ms).result & 0xFFFF
        self.queues: list[Queue] = []
        self.identity = self.namespace = b""  # The data of Identify.
        self.block_bytes, self.size_bytes, self.write_protected = 512, 0, False

    def __enter__(self) -> Controller:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def io(self) -> Queue:
        return self.queues[0]

    def get_property(self, offset: int) -> int:
        wide = offset == wire.CAP
        return self.admin.run(Command(wire.FABRICS, wire.PROPERTY_GET, wide, offset)).result

    def set_property(self, offset: int, value: int) -> None:
        self.admin.run(Command(wire.FABRICS, wire.PROPERTY_SET, 0, offset, value))

    def enable(self) -> None:
        self.set_property(wire.CC, 4 << 20 | 6 << 16 | 1)
        assert eventually(lambda: self.get_property(wire.CSTS) & 1)

    def identify(self, structure: int, nsid: int = 0) -> bytes:
        return self.admin.run(Command(wire.IDENTIFY, nsid, structure, receive_bytes=4096)).data

    def identify_all(self) -> None:
        self.identity = self.identify(1)
        if self.subsystem != wire.DISCOVERY_NQN:
            self.namespace = self.identify(0, 1)
            self.block_bytes = 1 << self.namespace[130 + 4 * (self.namespace[26] & 15)]
            self.size_bytes = number(self.namespace, 0, 8) * self.block_bytes
            self.write_protected = bool(self.namespace[99] & 1)

    def add_queue(self, entries: int = 128) -> Queue:
        queue = self.host.open(self.subsystem)
        queue.connect(len(self.queues) + 1, self.id, entries)
        queue.in_capsule_bytes = number(self.identity, 1792, 4) * 16 - 64
        self.queues.append(queue)
        return queue

    def get_feature(self, feature: int) -> int:
        return self.admin.run(Command(wire.GET_FEATURES, 0, feature)).result

    def set_feature(self, feature: int, value: int) -> int:
        return self.admin.run(Command(wire.SET_FEATURES, 0, feature, value)).result

    def log_page(self, page: int, size_bytes: int, **options: Any) -> bytes:
        return self.admin.run(wire.log_command(page, size_bytes, **options)).data

    def discovery_log(self) -> list[DiscoveryEntry]:
        count = number(self.log_page(wire.DISCOVERY_LOG, 1024), 8, 8)
        log = self.log_page(wire.DISCOVERY_LOG, 1024 * (count + 1))
        return [DiscoveryEntry.parse(log[at : at + 1024]) for at in range(1024, len(log), 1024)]

    def ana_state(self) -> int:
        """Of the first group: 1 is optimized, 2 non-optimized and 3 inaccessible."""
        return self.log_page(wire.ANA_LOG, 52)[32] & 15

    def request_event(self) -> int:
        """Turns on all notices that the controller offers. Returns the id for admin.wait()."""
        self.set_feature(0x0B, number(self.identity, 92, 4))
        return self.admin.submit(Command(wire.ASYNC_EVENT))

    def fail_over(self, offset: int, data: bytes) -> None:
        """Writes on a standby path, and answers the notice for which that write waits."""
        event = self.request_event()
        write = self.io.submit(self.write_command(offset, data))
        assert self.admin.wait(event).result == ANA_CHANGED
        self.request_event()
        assert self.io.wait(write).status == Status.OK

    def keep_alive(self) -> None:
        self.admin.run(Command(wire.KEEP_ALIVE))

    def _on_blocks(self, opcode: int, offset: int, length: int, bits: int = 0) -> Command:
        assert offset % self.block_bytes == 0 and length % self.block_bytes == 0
        return wire.block_command(opcode, offset // self.block_bytes, length // self.block_bytes,
                                  bits)

    def read_command(self, offset: int, length: int) -> Command:
        return replace(self._on_blocks(wire.READ, offset, length), receive_bytes=length)

    def write_command(self, offset: int, data: bytes, force_unit_access: bool = False,
                      in_capsule: bool | None = None) -> Command:
        bits = wire.FORCE_UNIT_ACCESS * force_unit_access
        return replace(self._on_blocks(wire.WRITE, offset, len(data), bits), data=data,
                       in_capsule=in_capsule)

    def read(self, offset: int, length: int) -> bytes:
        return self.io.run(self.read_command(offset, length)).data

    def write(self, offset: int, data: bytes, **options: Any) -> None:
        self.io.run(self.write_command(offset, data, **options))

    def flush(self) -> None:
        self.io.run(Command(wire.FLUSH, 1))

    def write_zeroes(self, offset: int, length: int, bits: int = 0) -> None:
        self.io.run(self._on_blocks(wire.WRITE_ZEROES, offset, length, bits))

    def deallocate(self, *ranges: tuple[int, int]) -> None:
        """Each range is an offset and a length."""
        self.io.run(wire.deallocate_command(
            *((offset // self.block_bytes, size // self.block_bytes) for offset, size in ranges)))

    def shut_down(self, fails: bool = False) -> None:
        """As `nvme disconnect` does: ends the I/O queues, shuts down, and ends the admin queue."""
        for queue in self.queues:
            queue.close()
        self.set_property(wire.CC, self.get_property(wire.CC) | 1 << 14)
        status = 0b0110 if fails else 0b1000  # Fatal and unfinished, or complete.
        assert eventually(lambda: self.get_property(wire.CSTS) & 0b1110 == status)
        self.admin.close()

    def wait_until_fenced(self) -> None:
        """Until its I/O queues have ended. The admin queue may answer for some seconds more."""
        for queue in self.queues or [self.admin]:
            queue.wait_until_closed()

    def wait_until_closed(self) -> None:
        for queue in (self.admin, *self.queues):
            queue.wait_until_closed()

    def close(self, reset: bool = False) -> None:
        """Ends the connections without a shutdown, as a host that has lost them."""
        for queue in (*self.queues, self.admin):
            queue.close(reset)
