"""DH-HMAC-CHAP and TLS for the host of nvme_host.py, written from the specifications.

    secrets = Secrets.of(lab, "a")             # For a.key, which the target has.
    Host(address, authenticate=Chap(secrets))
    Host(address, secure=Tls(secrets))
"""

from __future__ import annotations

import base64
import functools
import hashlib
import hmac
import os
import socket
import struct
import subprocess
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import nvme_wire as wire
from harness import PATIENCE, Lab, require_program
from nvme_host import HOST_NQN, Queue
from nvme_wire import Command

HASHES = {1: "sha256", 2: "sha384", 3: "sha512"}
# The bits of each group's prime, and the number that RFC 7919 adds to make it a safe prime.
GROUPS = {1: (2048, 560316), 2: (3072, 2625351), 3: (4096, 5736041), 4: (6144, 15705020),
          5: (8192, 10965728)}
NULL_GROUP = 0
# Why a controller gives up.
FAILED, INCORRECT_PAYLOAD = 1, 6


def decode(text: str) -> bytes:
    """The secret in nvme-cli's form of it."""
    data = base64.b64decode(text.split(":")[2])
    assert data[-4:] == struct.pack("<I", zlib.crc32(data[:-4]))
    return data[:-4]


@dataclass(frozen=True)
class Secrets:
    """What `farblock nvme-secrets --json` prints."""

    host_nqn: str
    tls_key: str
    dhchap_secret: str
    dhchap_ctrl_secret: str

    @staticmethod
    def of(lab: Lab, key: str, host_nqn: str = HOST_NQN) -> Secrets:
        return Secrets(**lab.json("nvme-secrets", host_nqn, *lab.key(key)))


@functools.cache
def prime_of(group: int) -> int:
    bits, addend = GROUPS[group]
    # Euler's number, with 64 more bits than are needed.
    euler, term, count = 0, 1 << bits - 130 + 64, 0
    while term:
        euler, term, count = euler + term, term // (count + 1), count + 1
    return (1 << bits) - (1 << bits - 64) + ((euler >> 64) + addend << 64) - 1


class Refused(Exception):
    """The controller has sent a failure message."""

    def __init__(self, reason: int) -> None:
        super().__init__(f"authentication failed with reason {reason}")
        self.reason = reason


@dataclass(frozen=True)
class Chap:
    """Called with a queue, it makes one transaction."""

    secrets: Secrets
    both_ways: bool = True
    hashes: tuple[int, ...] = tuple(HASHES)
    groups: tuple[int, ...] = (NULL_GROUP, *GROUPS)
    # Gets the prime, and returns what to send in place of a true public value.
    public_value: Callable[[int], int] | None = None

    def __call__(self, queue: Queue) -> None:
        transaction = os.urandom(2)

        def send(kind: bytes, rest: bytes) -> None:
            data = kind + bytes(2) + transaction + rest
            queue.run(Command(wire.FABRICS, wire.AUTH_SEND, 0xE9010100, len(data), data=data))

        def receive(kind: bytes) -> bytes:
            data = queue.run(Command(wire.FABRICS, wire.AUTH_RECEIVE, 0xE9010100, 4096,
                                     receive_bytes=4096)).data
            if data[:7] == b"\0\xf1\0\0" + transaction + b"\1":
                raise Refused(data[7])
            assert data[:6] == kind + bytes(2) + transaction
            return data

        send(b"\0\0", struct.pack("<6B30s30s", 0, 1, 1, 0, len(self.hashes), len(self.groups),
                                  bytes(self.hashes), bytes(self.groups)))
        data = receive(b"\1\1")
        size, hash_id, group, value_bytes, sequence = struct.unpack_from("<BxBBHI", data, 6)
        assert hash_id in self.hashes and group in self.groups and sequence
        assert group != NULL_GROUP or self.groups == (NULL_GROUP,)
        hash_name, ours, session_key = HASHES[hash_id], b"", b""
        if group != NULL_GROUP:
            prime, exponent = prime_of(group), int.from_bytes(os.urandom(8), "big")
            assert value_bytes * 8 == prime.bit_length()
            theirs = int.from_bytes(data[16 + size :][:value_bytes], "big")
            public = self.public_value(prime) if self.public_value else pow(2, exponent, prime)
            ours = public.to_bytes(value_bytes, "big")
            shared = pow(theirs, exponent, prime).to_bytes(value_bytes, "big")
            session_key = hashlib.new(hash_name, shared).digest()

        def response(secret: str, challenge: bytes, number: int, text: str) -> bytes:
            if session_key:
                challenge = hmac.digest(session_key, challenge, hash_name)
            message = challenge + struct.pack("<I2sx", number, transaction) + text.encode()
            return hmac.digest(decode(secret), message, hash_name)

        host, challenge = queue.host.nqn, os.urandom(size)
        send(b"\1\2", struct.pack("<BxBxHI", size, self.both_ways, len(ours), 77)
             + response(self.secrets.dhchap_secret, data[16:][:size], sequence,
                        f"HostHost{host}\0{queue.subsystem}") + challenge + ours)
        data = receive(b"\1\3")
        assert (data[6], data[8]) == (size, self.both_ways)
        if self.both_ways:
            assert data[16:][:size] == response(self.secrets.dhchap_ctrl_secret, challenge, 77,
                                                f"Controller{queue.subsystem}\0{host}")
            send(b"\1\4", bytes(10))


def derive(secret: bytes, label: str, context: str) -> bytes:
    """HKDF-Extract, and then TLS 1.3's HKDF-Expand-Label."""
    texts = [bytes([len(text)]) + text.encode() for text in (f"tls13 {label}", context)]
    return hmac.digest(hmac.digest(bytes(32), secret, "sha256"),
                       b"\0\x20" + b"".join(texts) + b"\1", "sha256")


def end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


@dataclass(frozen=True)
class Tls:
    """Python's ssl has no pre-shared keys, so `openssl s_client` relays each connection."""

    secrets: Secrets
    version: int = 1  # Of the identity.
    subsystem: str | None = None  # For the identity, in place of the queue's.

    def flags(self, subsystem: str) -> list[str]:
        """For s_client."""
        names = f"{self.secrets.host_nqn} {self.subsystem or subsystem}"
        retained = derive(decode(self.secrets.tls_key), "HostNQN", self.secrets.host_nqn)
        identity = context = f"NVMe{self.version}R01 {names}"
        if self.version == 1:
            mac = hmac.digest(retained, f"{names} NVMe-over-Fabrics".encode(), "sha256")
            digest = base64.b64encode(mac).decode()
            identity, context = f"{identity} {digest}", f"01 {digest}"
        return ["-psk_identity", identity, "-psk", derive(retained, "nvme-tls-psk", context).hex()]

    def __call__(self, unused: socket.socket, subsystem: str) -> socket.socket:
        place = "{}:{}".format(*unused.getpeername())
        unused.close()
        ours, theirs = socket.socketpair()
        with theirs:
            relay = subprocess.Popen(
                [require_program("openssl"), "s_client", "-connect", place, "-quiet", "-no_ign_eof",
                 "-nocommands", "-no-CAfile", *self.flags(subsystem)],
                stdin=theirs.fileno(), stdout=theirs.fileno())
        weakref.finalize(ours, end, relay)
        ours.settimeout(PATIENCE)
        return ours
