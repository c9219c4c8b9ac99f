"""The block protocol, spoken byte by byte."""

import socket
import struct

from harness import MIB, PATIENCE, Process

HELLO, PING, ACTIVE = 1, 5, 18
QUERY, ATTACH, DRAIN, DETACH, LIST, RESIZE, MARK = 1, 2, 3, 4, 5, 6, 8


class Connection:
    """An initiator's connection over tcp, written from docs/protocol.md."""

    def __init__(self, target: Process, role: int, session: bytes = bytes(8)) -> None:
        host, port = target.address.split("/")[2].split(":")
        link = socket.create_connection((host, int(port)), PATIENCE)
        self.stream, self.port = link.makefile("rwb"), link.getsockname()[1]
        self.sequence = 0
        self.stream.write(b"farblock/1\r\n")
        self.send(HELLO, struct.pack("<4sIQQQI4x", b"ffab", 1, 3, 0x11, 0x22, MIB),
                  struct.pack("<4sHHQ8sI4x", b"FBLK", 1, role, 1, session, 4))
        assert self.stream.readline() == b"farblock/1\r\n"
        self.welcome = self.receive()

    def send(self, kind: int, head: bytes, payload: bytes = b"") -> None:
        self.stream.write(struct.pack("<IIB7x", 8 + len(head), len(payload), kind) + head + payload)
        self.stream.flush()

    def receive(self) -> bytes:
        """The next frame, with its tcp prefix."""
        prefix = self.stream.read(8)
        frame = prefix + self.stream.read(sum(struct.unpack("<II", prefix)))
        return self.receive() if frame[8] == PING else frame

    def step(self, step: int, body: bytes = b"", text: bytes = b"") -> bytes:
        self.sequence += 1
        self.send(ACTIVE, struct.pack("<H2xII4x", step, self.sequence, len(body)), body + text)
        return self.receive()

    def request(self, kind: int, offset: int = 0, length: int = 0) -> bytes:
        self.send(ACTIVE, struct.pack("<B3xIQQ", kind, 0x77, offset, length))
        return self.receive()
