"""What a front end may say to a bridge, and what it may not."""

import ctypes
import mmap
import os
import select
import socket
import struct
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
from bridge_rig import IMAGE_BYTES, Rig, SyncTrace
from harness import KIB, MIB, PATIENCE, Lab, Process, eventually
from vhost_guest import (
    F_CONFIG_WCE,
    F_FLUSH,
    F_LOG_ALL,
    IOERR,
    OK,
    PROTOCOL,
    READ,
    USER_OFFSET,
    WRITE,
    WRITEBACK_OFFSET,
    Guest,
    Message,
    Region,
    Ring,
    eventfd,
)


def guest_mappings(process: Process) -> int:
    return Path(f"/proc/{process.pid}/maps").read_text().count("memfd:guest")


def cpu_seconds(process: Process) -> float:
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def test_the_configuration_can_be_read_at_any_range_within_it(lab: Lab) -> None:
    guest = Guest(Rig(lab, options=",block-size=4096").socket)
    whole = guest.config(0, 96)
    assert struct.unpack_from("<Q12xI", whole) == (IMAGE_BYTES // 512, 4096)
    for offset, size in ((0, 1), (0, 57), (0, 60), (20, 4), (33, 30), (95, 1)):
        assert guest.config(offset, size) == whole[offset : offset + size]
    for offset, size in ((0, 97), (96, 1), (2**32 - 1, 2)):
        assert guest.config(offset, size) == b""
    assert not guest.set_config(0, bytes(8))
    assert guest.config(0, 96) == whole


def test_it_offers_what_it_implements_and_describes_its_blocks(lab: Lab) -> None:
    guest = Guest(Rig(lab).socket)
    # SEG_MAX, BLK_SIZE, FLUSH, TOPOLOGY, CONFIG_WCE, MQ, DISCARD, WRITE_ZEROES; then the rings'.
    bits = (2, 6, 9, 10, 11, 12, 13, 14, 26, 27, 28, 29, 30, 32)
    assert guest.offered == sum(1 << bit for bit in bits)
    assert guest.ask(Message.GET_PROTOCOL_FEATURES) == struct.pack("Q", PROTOCOL)
    block, exponent, alignment, min_io = struct.unpack("<IBBH", guest.config(20, 8))
    assert (block, exponent, alignment, block * min_io) == (512, 0, 0, 4096)


def test_a_front_end_that_reconnects_is_told_of_growth_that_it_has_missed(lab: Lab) -> None:
    rig = Rig(lab)
    guest = Guest(rig.socket, tracks=True)
    guest.config(0, 60)
    ring = guest.ring()
    rig.bridge.kill()
    rig.target.kill()
    os.truncate(rig.image, IMAGE_BYTES + MIB)
    rig.start_target()
    rig.start_bridge()
    guest.connect()
    notices, theirs = socket.socketpair()
    notices.settimeout(PATIENCE)
    guest.must(Message.SET_BACKEND_REQ_FD, b"", [theirs.fileno()])
    guest.start(ring, 0)
    assert notices.recv(12) == struct.pack("III", 2, 1, 0)


def test_the_guest_is_told_of_a_volume_that_has_grown_and_can_use_the_new_end(lab: Lab) -> None:
    rig = Rig(lab)
    guest = Guest(rig.socket, tracks=True)
    notices, theirs = socket.socketpair()
    notices.settimeout(PATIENCE)
    guest.must(Message.SET_BACKEND_REQ_FD, b"", [theirs.fileno()])
    ring = guest.ring()
    assert ring.write(IMAGE_BYTES, b"x" * 512) == IOERR
    rig.target.kill()
    os.truncate(rig.image, IMAGE_BYTES + MIB)
    rig.start_target()
    assert notices.recv(12) == struct.pack("III", 2, 1, 0)
    assert guest.config(0, 8) == struct.pack("<Q", (IMAGE_BYTES + MIB) // 512)
    assert ring.write(IMAGE_BYTES, b"x" * 512) == OK
    assert rig.stored(IMAGE_BYTES, 1) == b"x"


def test_firmware_uses_one_ring_and_after_a_reset_the_system_uses_many(lab: Lab) -> None:
    rig = Rig(lab)
    guest = Guest(rig.socket, features=0)
    assert guest.ring().read(0, 512) == rig.content[:512]
    guest.must(Message.RESET_DEVICE)
    guest.set_features(guest.features | F_FLUSH)
    for ring in [guest.ring(index, 1024) for index in (*range(16), 255)]:
        data = os.urandom(512)
        assert ring.write(ring.index * 512, data) == OK
        assert ring.read(ring.index * 512, 512) == data


def test_a_stopped_ring_is_left_alone_and_resumes_where_it_was(lab: Lab) -> None:
    rig = Rig(lab)
    guest = Guest(rig.socket, tracks=True)
    ring = guest.ring(start=65534)
    for _ in range(3):
        assert ring.write(0, b"a" * 512) == OK
    assert guest.stop(ring) == 1
    status = ring.begin(WRITE, 0, guest.ram.put(b"b" * 512))
    time.sleep(0.2)
    assert (ring.used_index(), rig.stored(0, 1)) == (1, b"a")
    guest.start(ring, 1)
    ring.wait()
    assert (guest.ram.read(status), rig.stored(0, 1)) == (b"\0", b"b")


def test_memory_comes_and_goes_while_requests_run(lab: Lab) -> None:
    rig = Rig(lab)
    guest = Guest(rig.socket)
    ring, busy = guest.ring(0), guest.ring(1)
    regions = [Region((64 + 2 * n) * MIB, MIB) for n in range(32)]

    def under_load(change: Callable[[Region], None], region: Region) -> None:
        rooms = [guest.ram.room(4 * KIB) for _ in range(8)]
        for room in rooms:
            busy.begin(READ, 0, room)
        change(region)
        for _ in rooms:
            busy.wait()
        assert {guest.ram.read(room) for room in rooms} == {rig.content[: 4 * KIB]}

    for n, region in enumerate(regions):
        under_load(guest.add, region)
        room = region.room(512)
        assert ring.request(READ, n * 512, room) == OK
        assert region.read(room) == rig.content[n * 512 :][:512]
    for region in regions[::2]:
        under_load(guest.remove, region)
    assert [ring.request(READ, 0, region.room(512)) for region in regions] == [IOERR, OK] * 16
    assert guest_mappings(rig.bridge) == 17
    assert eventually(lambda: guest_mappings(rig.target) <= 17)


def test_a_request_waits_while_its_region_is_being_replaced(lab: Lab) -> None:
    rig = Rig(lab)
    guest = Guest(rig.socket)
    waiting, other = guest.ring(0), guest.ring(1)
    old, new = Region(64 * MIB, MIB), Region(64 * MIB, 2 * MIB)
    guest.add(old)
    guest.remove(old)
    room = new.room(512)
    status = waiting.begin(READ, 0, room)
    assert other.read(0, 512) == rig.content[:512]
    guest.add(new)
    waiting.wait()
    assert (guest.ram.read(status), new.read(room)) == (b"\0", rig.content[:512])


def test_a_memory_table_replaces_the_regions_that_changed(lab: Lab) -> None:
    rig = Rig(lab)
    guest = Guest(rig.socket)
    ring = guest.ring()
    for _ in range(2):
        other = Region(64 * MIB, MIB)
        table = struct.pack("II", 2, 0) + other.description() + guest.ram.description()
        guest.must(Message.SET_MEM_TABLE, table, [other.fd, guest.ram.fd])
        room = other.room(512)
        assert ring.request(READ, 0, room) == OK
        assert other.read(room) == rig.content[:512]
    assert guest_mappings(rig.bridge) == 2


def test_write_through_syncs_each_write_also_after_a_restart(lab: Lab) -> None:
    rig = Rig(lab)
    trace = SyncTrace(rig)
    guest = Guest(rig.socket, F_FLUSH | F_CONFIG_WCE, tracks=True)
    guest.config(0, 60)
    ring = guest.ring()

    def write_is_synced() -> bool:
        return trace.write_is_synced(ring)

    assert (guest.config(WRITEBACK_OFFSET, 1), write_is_synced()) == (b"\1", False)
    assert guest.set_config(WRITEBACK_OFFSET, b"\0")
    assert write_is_synced()
    rig.bridge.kill()
    rig.start_bridge()
    guest.connect()
    guest.start(ring, ring.used_index())
    assert (guest.config(WRITEBACK_OFFSET, 1), write_is_synced()) == (b"\0", True)
    assert guest.set_config(WRITEBACK_OFFSET, b"\1")
    assert not write_is_synced()
    guest.set_features(guest.features & ~F_FLUSH & ~F_CONFIG_WCE)
    assert write_is_synced()


def test_the_dirty_log_has_the_pages_that_the_target_and_the_bridge_wrote(lab: Lab) -> None:
    rig = Rig(lab)
    guest = Guest(rig.socket)
    ram, ring = guest.ram, guest.ring()
    log = Region(0, 4 * KIB)
    guest.ask(Message.SET_LOG_BASE, struct.pack("QQ", log.size, 0), [log.fd])
    ram.put(bytes(64 * KIB))
    room, source = ram.room(8 * KIB), ram.put(bytes(64 * KIB))
    assert ring.request(READ, 0, room) == OK
    assert not any(log.bytes[:])

    guest.set_features(guest.features | F_LOG_ALL)
    guest.set_addresses(ring, logged=True)
    statuses = [ring.begin(READ, 0, room), ring.begin(WRITE, 0, source)]
    for _ in statuses:
        ring.wait()
    guest.stop(ring)
    bits = int.from_bytes(log.bytes[:], "little")
    written = [ring.used, room.address, room.address + 4096, room.address + room.size - 1]
    written += [status.address for status in statuses]
    assert bits == sum({1 << address // 4096 for address in written})


def test_a_ring_in_memory_that_is_not_shared_names_the_remedy(lab: Lab) -> None:
    rig = Rig(lab)
    Guest(rig.socket).start(Ring(Region(64 * MIB, MIB), 0, 8, 0), 0)
    rig.bridge.wait_for_log("share=on")


def test_a_ring_in_a_file_that_the_client_has_mapped_privately_names_it_too(lab: Lab) -> None:
    rig = Rig(lab)
    guest, region = Guest(rig.socket), Region(64 * MIB, MIB)
    private = mmap.mmap(region.fd, MIB, mmap.MAP_PRIVATE)
    region.address = ctypes.addressof(ctypes.c_char.from_buffer(private)) - USER_OFFSET
    guest.add(region)
    guest.start(Ring(region, 0, 8, 0), 0)
    rig.bridge.wait_for_log("share=on")


def test_a_step_that_fails_is_refused_and_the_client_goes_on(lab: Lab) -> None:
    rig = Rig(lab)
    guest = Guest(rig.socket)
    ring = guest.ring()
    small, overlapping = Region(64 * MIB, mmap.PAGESIZE), Region(2 * MIB, MIB)
    small.size = MIB
    steps: dict[str, tuple[Any, ...]] = {
        "were not offered": (Message.SET_FEATURES, struct.pack("Q", 1 << 34)),
        "power of two": (Message.SET_VRING_NUM, struct.pack("II", 1, 100)),
        "no ring 256": (Message.SET_VRING_NUM, struct.pack("II", 256, 8)),
        "outside a shared file": (Message.ADD_MEM_REG, bytes(8) + small.description(), [small.fd]),
        "overlap": (Message.ADD_MEM_REG, bytes(8) + overlapping.description(), [overlapping.fd]),
        "no region of": (Message.REM_MEM_REG, bytes(8) + small.description()),
        "must be an eventfd": (Message.SET_VRING_CALL, bytes(8), [os.pipe()[1]]),
        "keep a core busy": (Message.SET_VRING_KICK, struct.pack("Q", 256)),
        "expected GET_VRING_BASE": (Message.SET_INFLIGHT_FD, bytes(24), [small.fd]),
    }
    for cause, step in steps.items():
        assert not guest.tell(*step), cause
        rig.bridge.wait_for_log(cause)
    assert ring.read(0, 512) == rig.content[:512]


def test_a_malformed_message_ends_only_that_connection(lab: Lab) -> None:
    rig = Rig(lab)
    messages = {
        "not vhost-user version 1": b"GET / HTTP/1.1\r\n\r\n",
        "claims 4294967295 bytes": struct.pack("III", Message.SET_FEATURES, 1, 2**32 - 1),
        "it has 3 bytes, and needs 8": struct.pack("III3x", Message.SET_FEATURES, 1, 3),
        "carries 0 descriptors": struct.pack("III40x", Message.ADD_MEM_REG, 1, 40),
        "request 999": struct.pack("III", 999, 1, 0),
    }
    for cause, message in messages.items():
        guest = Guest(rig.socket)
        guest.ring()
        guest.socket.sendall(message)
        assert guest.hung_up()
        rig.bridge.wait_for_log(cause)
    assert Guest(rig.socket).ring().read(0, 512) == rig.content[:512]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_client_that_shrinks_its_memory_loses_only_its_connection(
    lab: Lab, transport: str
) -> None:
    rig = Rig(lab, transport=transport)
    for shrinks_ring in (True, False):
        guest = Guest(rig.socket)
        ring, data = guest.ring(), Region(64 * MIB, MIB)
        guest.add(data)
        room = data.room(512 * KIB)
        assert ring.request(READ, 0, room) == OK
        rig.bridge.pause()
        ring.begin(READ, 0, room)
        os.ftruncate(guest.ram.fd if shrinks_ring else data.fd, 0)
        rig.bridge.resume()
        if shrinks_ring:
            assert guest.hung_up()
        else:  # The request fails, or the connection if the bridge itself has touched the data.
            assert eventually(
                lambda: ring.used_index() == 2 or select.select([guest.socket], [], [], 0)[0]
            )
        guest.close()
    rig.bridge.wait_for_log("has shrunk")
    assert Guest(rig.socket).ring().read(0, 512) == rig.content[:512]


def test_hostile_eventfds_neither_block_nor_spin_a_worker(lab: Lab) -> None:
    rig = Rig(lab, "--cpu", min(os.sched_getaffinity(0)))
    guest = Guest(rig.socket)
    hostile = Ring(guest.ram, 1, 8, 0)
    hostile.kick = eventfd(2**32, semaphore=True)
    hostile.call = eventfd(2**64 - 2)
    guest.start(hostile, 0)
    hostile.begin(READ, 0, guest.ram.room(512))
    assert eventually(lambda: hostile.used_index() == 1)
    assert guest.ring().read(0, 512) == rig.content[:512]
    before = cpu_seconds(rig.bridge)
    time.sleep(1)
    assert cpu_seconds(rig.bridge) - before < 0.1
