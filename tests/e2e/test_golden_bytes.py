"""The bytes that other versions of farblock read: on the wire, and where they are stored.

test_upgrade.py runs the last release against this build, and test_tls.py pins the keys of TLS.
"""

import ctypes
import hmac
import socket
import struct
import zlib
from pathlib import Path

import pytest
from ceph_rig import Cluster, cluster_fixture  # noqa: F401
from fabric_lab import example, require_provider
from golden import assert_golden
from harness import BUILD, MIB, PATIENCE, Lab
from raw_initiator import ATTACH, DETACH, DRAIN, LIST, MARK, QUERY, RESIZE, Connection
from test_tls import derive
from vhost_guest import FLUSH, OK, Guest


class Dump:
    """Lists bytes as hexadecimal words of 8 bytes. A value that varies appears as its name."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[bytes, str] = {}

    def name(self, name: str, value: int) -> None:
        self.names[struct.pack("<Q", value)] = name

    def add(self, label: str, data: bytes, **first_seen_at: int) -> None:
        """Each keyword names the value at that offset, here and wherever it comes again."""
        for name, offset in first_seen_at.items():
            if any(data[offset:offset + 8]):
                self.names.setdefault(data[offset:offset + 8], name)
        self.lines.append(f"{label}, {len(data)} bytes")
        for offset in range(0, len(data), 8):
            if any(word := data[offset:offset + 8]):
                self.lines.append(f"{offset:6} {self.names.get(word, word.hex())}")


def fnv1a(data: bytes) -> int:
    value = 0xcbf29ce484222325
    for byte in data:
        value = (value ^ byte) * 0x100000001b3 % 2**64
    return value


def xxh64(data: bytes) -> int:
    function = ctypes.CDLL("libxxhash.so.0").XXH64
    function.restype = ctypes.c_uint64
    return function(data, ctypes.c_size_t(len(data)), ctypes.c_uint64(0))


@pytest.fixture
def dump() -> Dump:
    made = Dump()
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_bytes().strip()
    made.name("FNV-1a of the boot id", fnv1a(boot_id))
    made.name("XXH64 of the boot id", xxh64(boot_id) | 1)
    return made


def state_file(lab: Lab) -> bytes:
    (found,) = (content for path in lab.state_folder.rglob("*")
                if path.is_file() and (content := path.read_bytes()).startswith(b"FBKSTATE"))
    return found


def test_structs_and_numbers(lab: Lab) -> None:
    assert_golden("layouts", lab.run_program(BUILD / "wire_layouts").stdout.splitlines())


def test_a_session_and_what_the_target_stores_of_it(lab: Lab, dump: Dump) -> None:
    image = lab.random_file("v.img", MIB)
    target = lab.target("--volume", "v=file:v.img")
    control = Connection(target, role=1)
    dump.add("welcome", control.welcome, instance=32)
    dump.add("query reply", control.step(QUERY, text=b"v"), identity=40)
    dump.add("list reply", control.step(LIST))
    dump.add("reply to a step out of order", control.step(DRAIN))
    note = struct.pack("<4QI4x", 0x33, 0, 0, 0, 0)
    conditions = note + bytes(64) + b"host".ljust(64, b"\0")
    # With a name of 6 bytes, the fields after it in the state file fall on whole words.
    attached = control.step(ATTACH, struct.pack("<QQI4x", 0x44, 0, 1) + conditions, b"writer")
    dump.add("attach reply", attached, session=32, record=64)
    dump.add("state file, claimed", state_file(lab))

    queue = Connection(target, role=2, session=attached[32:40])
    dump.add("queue's welcome", queue.welcome)
    dump.add("write-zeroes response", queue.request(4, 4096, 4096))
    dump.add("response to a discard past the end", queue.request(3, MIB, 4096))
    dump.add("flush response", queue.request(2))
    dump.add("mark reply", control.step(MARK, bytes(8)), counter=40)
    dump.add("resize reply", control.step(RESIZE, struct.pack("<Q", 2 * MIB)))
    lab.run("resize", target.address, "3MiB")
    dump.add("notice of growth", control.receive())
    dump.add("drain reply", control.step(DRAIN))
    dump.add("detach reply", control.step(DETACH, note + bytes(8)))
    assert target.stop() == 0
    dump.add("state file, free", state_file(lab))

    (path,) = lab.state_folder.rglob("storage-*")
    record = path.read_bytes()
    end = 152 + len(bytes(image))
    assert record[148:].rstrip(b"\0") == struct.pack("<I", end - 152) + bytes(image)
    dump.name("checksum", xxh64(record[:16] + bytes(8) + record[24:end]) | 1)
    dump.name("modified", image.stat().st_mtime_ns)
    dump.add("storage record, before its path", record[:148], name_hash=40, mount=56, saved_at=72)
    assert_golden("session", dump.lines)


def test_the_in_flight_region(lab: Lab, dump: Dump) -> None:
    target = lab.target("--volume", "v=file:v.img,size=1MiB")
    bridge = lab.bridge("--disk", f"v.sock={target.address}")
    guest = Guest(lab.path("v.sock"), tracks=True)
    ring = guest.ring()
    assert ring.write(0, bytes(512)) == ring.request(FLUSH) == ring.write(0, bytes(512)) == OK
    bridge.pause()
    assert guest.in_flight
    region = Path(f"/proc/self/fd/{guest.in_flight[1][0]}").read_bytes()
    dump.add("in-flight region", region, identity=136, record=176, name_hash=216)
    assert_golden("in-flight", dump.lines)


def test_the_proof_of_a_key(lab: Lab) -> None:
    lab.target("--listen", "shm:t.sock", "--volume", "v=ram:1MiB", *lab.key("a"))
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
        link.settimeout(PATIENCE)
        link.connect(str(lab.path("t.sock")))

        def exchange(message: bytes) -> bytes:
            link.send(b"\3\0\0\0\0\0\0\0" + message)
            answer = link.recv(4096)
            assert answer[:8] == b"\3\0\0\0\0\0\0\0"
            return answer[8:]

        ours = b"fbky\1\0\1\0" + bytes(range(32))
        theirs = exchange(ours)
        assert (theirs[:8], len(theirs)) == (ours[:8], 40)
        client, listener = (
            b"fbky\1\0\2\0" + hmac.digest(derive(lab.path("a.key"), "proof"),
                                          side + b" shm " + ours + theirs, "sha256")
            for side in (b"client", b"listener"))
        assert exchange(client) == listener


def test_a_ucx_worker_address(lab: Lab) -> None:
    lab.run_program(example("05_mesh"), require_provider("ucx"), ".", 1, 0)
    blob = bytes.fromhex(lab.path("0").read_text().removeprefix("ucx://@"))
    assert struct.unpack_from("<II8s", blob) == (zlib.crc32(blob[4:]), len(blob) - 24, b"1daxcubf")


@pytest.mark.slow
def test_the_claim_on_an_rbd_image(ceph: Cluster, lab: Lab) -> None:
    image = ceph.image(size="1M")
    target = image.target(lab)
    control = Connection(target, role=1)
    identity = int.from_bytes(control.step(QUERY)[40:48], "little")
    control.step(ATTACH, struct.pack("<QQI4x", 0x44, 0, 1), b"a writer")
    record = image.rbd("image-meta get", "farblock.claim").strip()
    (owner,) = image.lock_owners()
    peer = f"from%20127.0.0.1:{control.port}"
    # The note is that of the state file: 76 zeros here, and the length of the peer's address.
    note = "%00" * 76 + f"%{len(peer) - 2:02X}%00%00%00{peer}"
    assert record == f"1 1 held {owner} {0x44} a%20writer {identity} {note} locked 0 0"
