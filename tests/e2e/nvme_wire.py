"""NVMe's commands and NVMe/TCP's PDUs as bytes, written from the specifications."""

import struct
import uuid
from dataclasses import dataclass, replace
from enum import IntEnum

DISCOVERY_NQN = "nqn.2014-08.org.nvmexpress.discovery"
ANY_CONTROLLER = 0xFFFF
ALL_NAMESPACES = 0xFFFFFFFF

# Types of PDU, and their flags.
IC_REQ, IC_RESP, H2C_TERM, C2H_TERM, CAPSULE_CMD, CAPSULE_RESP, H2C_DATA, C2H_DATA = range(8)
R2T = 9
HEADER_DIGEST, DATA_DIGEST, LAST_PDU, SUCCESS = 1, 2, 4, 8
# Types of SGL descriptor.
IN_CAPSULE, TRANSPORT = 0x01, 0x5A

# Opcodes of the NVM command set, and the bits of their dword 12.
FLUSH, WRITE, READ, WRITE_ZEROES, DATASET_MANAGEMENT = 0x00, 0x01, 0x02, 0x08, 0x09
FORCE_UNIT_ACCESS, DEALLOCATE = 1 << 30, 1 << 25
# Opcodes of admin commands.
GET_LOG_PAGE, IDENTIFY, ABORT, SET_FEATURES, GET_FEATURES = 0x02, 0x06, 0x08, 0x09, 0x0A
ASYNC_EVENT, KEEP_ALIVE, FABRICS = 0x0C, 0x18, 0x7F
# Types of fabrics command. The type takes the place of the namespace id.
PROPERTY_SET, CONNECT, PROPERTY_GET, AUTH_SEND, AUTH_RECEIVE, DISCONNECT = 0, 1, 4, 5, 6, 8
# Offsets of properties.
CAP, VS, CC, CSTS = 0x00, 0x08, 0x14, 0x1C
# Log pages.
CHANGED_NAMESPACES_LOG, ANA_LOG, DISCOVERY_LOG = 0x04, 0x0C, 0x70


class Status(IntEnum):
    """A status code, with its type in the high byte."""

    OK = 0x000
    INVALID_OPCODE = 0x001
    INVALID_FIELD = 0x002
    INTERNAL_ERROR = 0x006
    INVALID_NAMESPACE = 0x00B
    SEQUENCE_ERROR = 0x00C
    SGL_LENGTH_INVALID = 0x00F
    SGL_TYPE_INVALID = 0x011
    SGL_OFFSET_INVALID = 0x016
    WRITE_PROTECTED = 0x020
    TRANSIENT_TRANSPORT_ERROR = 0x022
    OUT_OF_RANGE = 0x080
    CAPACITY_EXCEEDED = 0x081
    EVENT_LIMIT_EXCEEDED = 0x105
    INVALID_LOG_PAGE = 0x109
    CONNECT_INCOMPATIBLE_FORMAT = 0x180
    CONNECT_BUSY = 0x181
    CONNECT_INVALID_PARAMETERS = 0x182
    CONNECT_INVALID_HOST = 0x184
    AUTHENTICATION_REQUIRED = 0x191
    WRITE_FAULT = 0x280
    READ_ERROR = 0x281


def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def digest(data: bytes) -> bytes:
    """CRC32C, as it is sent. A MiB takes a tenth of a second."""
    crc, table = 0xFFFFFFFF, _CRC_TABLE
    for byte in data:
        crc = table[crc & 0xFF ^ byte] ^ crc >> 8
    return (crc ^ 0xFFFFFFFF).to_bytes(4, "little")


def number(data: bytes, offset: int, size: int) -> int:
    return int.from_bytes(data[offset : offset + size], "little")


def text(data: bytes, offset: int, size: int) -> str:
    return data[offset : offset + size].rstrip(b"\0 ").decode()


@dataclass(frozen=True)
class Command:
    """`data` goes to the controller, and `receive_bytes` come from it.

    `in_capsule` and `sgl` (type, address, length) overrule the queue's choices.
    """

    opcode: int
    nsid: int = 0
    cdw10: int = 0
    cdw11: int = 0
    cdw12: int = 0
    cdw13: int = 0
    cdw14: int = 0
    cdw15: int = 0
    flags: int = 0x40  # The data is described by an SGL.
    data: bytes = b""
    receive_bytes: int = 0
    in_capsule: bool | None = None
    sgl: tuple[int, int, int] | None = None

    def entry(self, command_id: int, in_capsule: bool = False) -> bytes:
        """The submission queue entry."""
        kind, address, length = self.sgl or (
            IN_CAPSULE if in_capsule else TRANSPORT, 0, len(self.data) or self.receive_bytes)
        return struct.pack("<BBHI16xQI3xB6I", self.opcode, self.flags, command_id, self.nsid,
                           address, length, kind, self.cdw10, self.cdw11, self.cdw12, self.cdw13,
                           self.cdw14, self.cdw15)


def block_command(opcode: int, first_block: int, blocks: int, bits: int = 0) -> Command:
    return Command(opcode, 1, first_block & 0xFFFFFFFF, first_block >> 32, bits | blocks - 1)


def deallocate_command(*ranges: tuple[int, int]) -> Command:
    """Each range is a first block and a count."""
    listed = b"".join(struct.pack("<4xIQ", blocks, first) for first, blocks in ranges)
    return Command(DATASET_MANAGEMENT, 1, len(ranges) - 1, 4, data=listed)


def log_command(page: int, size_bytes: int, offset_bytes: int = 0, nsid: int = 0,
                retain_event: bool = False) -> Command:
    dwords = size_bytes // 4 - 1
    return Command(GET_LOG_PAGE, nsid, page | retain_event << 15 | (dwords & 0xFFFF) << 16,
                   dwords >> 16, offset_bytes & 0xFFFFFFFF, offset_bytes >> 32,
                   receive_bytes=size_bytes)


def connect_command(subsystem: str, host_nqn: str, host_id: uuid.UUID, queue_id: int = 0,
                    controller_id: int = ANY_CONTROLLER, entries: int = 32,
                    keep_alive_ms: int = 0) -> Command:
    names = (name.encode(errors="surrogateescape") for name in (subsystem, host_nqn))
    data = struct.pack("<16sH238x256s256s256x", host_id.bytes, controller_id, *names)
    return Command(FABRICS, CONNECT, queue_id << 16, entries - 1, keep_alive_ms, data=data)


@dataclass(frozen=True)
class Completion:
    command_id: int
    status: int = Status.OK
    do_not_retry: bool = False
    result: int = 0
    queue_head: int = 0
    queue_id: int = 0
    data: bytes = b""

    @staticmethod
    def parse(entry: bytes, data: bytes = b"") -> "Completion":
        result, head, queue_id, command_id, status = struct.unpack("<Q4H", entry)
        return Completion(command_id, status >> 1 & 0x7FF, bool(status >> 15), result, head,
                          queue_id, data)


@dataclass(frozen=True)
class Pdu:
    """`fields` is what follows the 8 bytes of the common header."""

    kind: int
    fields: bytes = b""
    data: bytes = b""
    flags: int = 0

    def pack(self, header_digest: bool = False, data_digest: bool = False, alignment: int = 4,
             **wrong: int) -> bytes:
        """`wrong` replaces the header's flags, hlen, pdo or plen, under a correct digest."""
        data_digest = data_digest and bool(self.data)
        size = 8 + len(self.fields)
        start = size + 4 * header_digest
        if self.data:
            start += -start % alignment
        tail = self.data + (digest(self.data) if data_digest else b"")
        right = {"flags": self.flags | header_digest | data_digest << 1, "hlen": size,
                 "pdo": start if self.data else 0, "plen": start + len(tail)}
        header = struct.pack("<4BI", self.kind, *(right | wrong).values()) + self.fields
        return (header + (digest(header) if header_digest else b"")).ljust(start, b"\0") + tail


def ic_request(digests: int = 0, alignment: int = 4, version: int = 0) -> Pdu:
    return Pdu(IC_REQ, struct.pack("<HBBI112x", version, alignment // 4 - 1, digests, 0))


def capsule(command: Command, command_id: int, in_capsule: bool = False) -> Pdu:
    return Pdu(CAPSULE_CMD, command.entry(command_id, in_capsule), command.data * in_capsule)


@dataclass(frozen=True)
class Transfer:
    """The fields of an R2T or of a data PDU."""

    command_id: int
    tag: int
    offset_bytes: int
    length_bytes: int

    @staticmethod
    def parse(pdu: Pdu) -> "Transfer":
        return Transfer(*struct.unpack("<HHII4x", pdu.fields))

    def pdu(self, data: bytes, last: bool = True) -> Pdu:
        fields = struct.pack("<HHII4x", self.command_id, self.tag, self.offset_bytes,
                             self.length_bytes)
        return Pdu(H2C_DATA, fields, data, LAST_PDU * last)

    def pdus(self, data: bytes, most_bytes: int) -> list[Pdu]:
        """The answer to this R2T. `data` is all of the command's."""
        end = self.offset_bytes + self.length_bytes
        pieces = [(at, min(at + most_bytes, end))
                  for at in range(self.offset_bytes, end, most_bytes)]
        return [replace(self, offset_bytes=at, length_bytes=to - at).pdu(data[at:to], to == end)
                for at, to in pieces]
