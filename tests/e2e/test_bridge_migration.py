"""cloud-hypervisor's messages, as its vu_common_ctrl.rs and rust-vmm's frontend.rs send and check
them, and a guest that moves from one bridge to another."""

from __future__ import annotations

import signal
import socket
import struct
from collections.abc import Sequence
from pathlib import Path

import pytest
from bridge_rig import Rig, SyncTrace
from harness import KIB, MIB, PATIENCE, Lab, eventually
from vhost_guest import (
    F_BASIC,
    F_CONFIG_WCE,
    F_FLUSH,
    F_LOG_ALL,
    FLUSH,
    OK,
    READ,
    UNANSWERED,
    WRITE,
    WRITEBACK_OFFSET,
    Guest,
    Message,
    Region,
    Ring,
)

BLOCK = b"x" * 512
# Queues, log, acknowledgements, configuration, in-flight tracking, memory slots, device state.
WANTED_PROTOCOL = sum(1 << bit for bit in (0, 1, 3, 9, 12, 15, 19))
NEED_REPLY, WRITABLE = 8, 1


class CloudHypervisor(Guest):
    """It asks for an answer to all, and reads as many bytes as it expects, whatever their header
    says. It never sends GET_VRING_BASE before a migration, and starts a ring at its available
    index."""

    def __init__(self, path: Path, source: CloudHypervisor | None = None) -> None:
        self.path, self.in_flight = path, None
        self.features = F_BASIC | F_FLUSH | F_CONFIG_WCE
        self.protocol: int = source.protocol if source else 0
        self.ram = source.ram if source else Region(MIB, 16 * MIB)
        self.regions: list[Region] = source.regions if source else [self.ram]
        self.rings: list[Ring] = (
            source.rings if source else [Ring(self.ram, index, 128, 0) for index in range(2)]
        )
        self.connect()

    def exchange(
        self, kind: int, payload: bytes = b"", fds: Sequence[int] = (), answer_bytes: int = 8
    ) -> tuple[bytes, list[int]]:
        self.send(kind, payload, fds, self.flags)
        answer = self.receive()
        assert len(answer[0]) == answer_bytes, kind
        return answer

    def number(self, kind: int) -> int:
        return int.from_bytes(self.exchange(kind)[0], "little")

    def connect(self) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(PATIENCE)
        self.socket.connect(str(self.path))
        self.flags = 1
        self.send(Message.SET_OWNER)
        self.offered = self.number(Message.GET_FEATURES)
        first = not self.protocol
        if first:
            self.protocol = WANTED_PROTOCOL & self.number(Message.GET_PROTOCOL_FEATURES)
        self.send(Message.SET_PROTOCOL_FEATURES, struct.pack("Q", self.protocol))
        self.flags |= NEED_REPLY
        if first:
            assert self.number(Message.GET_QUEUE_NUM) >= len(self.rings)
            head = struct.pack("III", 0, 60, WRITABLE)
            assert self.exchange(Message.GET_CONFIG, head + bytes(60), (), 72)[0][:12] == head

    def activate(self) -> None:
        self.set_features(self.features)
        table = struct.pack("II", len(self.regions), 0)
        table += b"".join(region.description() for region in self.regions)
        self.must(Message.SET_MEM_TABLE, table, [region.fd for region in self.regions])
        for ring in self.rings:
            self.must(Message.SET_VRING_NUM, struct.pack("II", ring.index, ring.size))
        if not self.in_flight:
            wanted = struct.pack("QQHH4x", 0, 0, len(self.rings), self.rings[0].size)
            self.in_flight = self.exchange(Message.GET_INFLIGHT_FD, wanted, (), 24)
        self.must(Message.SET_INFLIGHT_FD, *self.in_flight)
        for ring in self.rings:
            self.set_addresses(ring)
            self.must(Message.SET_VRING_BASE, struct.pack("II", ring.index, ring.offered))
            self.must(Message.SET_VRING_CALL, struct.pack("Q", ring.index), [ring.call])
            self.must(Message.SET_VRING_KICK, struct.pack("Q", ring.index), [ring.kick])
        self.enable(True)

    def enable(self, on: bool) -> None:
        for ring in self.rings:
            self.must(Message.SET_VRING_ENABLE, struct.pack("II", ring.index, on))

    def reset(self) -> None:
        for ring in self.rings:
            self.must(Message.SET_VRING_ENABLE, struct.pack("II", ring.index, 0))
            self.exchange(Message.GET_VRING_BASE, struct.pack("II", ring.index, 0))
        self.rings = [Ring(self.ram, ring.index, ring.size, 0) for ring in self.rings]
        self.in_flight = None

    def start_dirty_log(self, log: Region) -> None:
        area = struct.pack("QQ", log.size, 0)
        assert self.exchange(Message.SET_LOG_BASE, area, [log.fd], 16)[0] == area
        self.set_features(self.features | F_LOG_ALL)
        for ring in self.rings:
            self.set_addresses(ring, logged=True)


def test_cloud_hypervisor_boots_adds_memory_and_reboots(lab: Lab) -> None:
    rig = Rig(lab)
    machine = CloudHypervisor(rig.socket)
    machine.activate()
    assert machine.rings[1].write(0, BLOCK) == OK
    head = struct.pack("III", WRITEBACK_OFFSET, 1, WRITABLE)
    machine.must(Message.SET_CONFIG, head + b"\0")
    for n in range(31):  # They all come in one table after the reset.
        machine.regions.append(Region((64 + n) * MIB, MIB))
        machine.add(machine.regions[-1])
    machine.reset()
    machine.activate()
    room = machine.regions[-1].room(512)
    assert machine.rings[0].request(READ, 0, room) == OK
    assert machine.regions[-1].read(room) == BLOCK
    assert "failed" not in rig.bridge.log()


@pytest.mark.parametrize("end", [signal.SIGTERM, signal.SIGKILL])
def test_cloud_hypervisor_loses_no_request_made_while_the_bridge_was_away(
    lab: Lab, end: int
) -> None:
    rig = Rig(lab)
    machine = CloudHypervisor(rig.socket)
    machine.activate()
    ring = machine.rings[0]
    assert ring.write(0, BLOCK) == OK
    rig.bridge.stop(end)
    statuses = [ring.begin(WRITE, 512 * n, machine.ram.put(BLOCK)) for n in (1, 2)]
    rig.start_bridge()
    machine.connect()
    machine.activate()
    for _ in statuses:
        ring.wait()
    assert [machine.ram.read(status) for status in statuses] == [b"\0"] * 2
    assert (ring.request(FLUSH), ring.used_index(), rig.stored(0, 1536)) == (OK, 4, BLOCK * 3)


def test_cloud_hypervisor_migrates_while_its_source_is_only_paused(lab: Lab) -> None:
    rig = Rig(lab)
    other = rig.other_bridge("other.sock")
    source = CloudHypervisor(rig.socket)
    source.activate()
    ring, log = source.rings[1], Region(0, 4 * KIB)
    source.start_dirty_log(log)
    room = source.ram.room(512)
    assert ring.request(READ, 0, room) == OK
    assert int.from_bytes(log.bytes[:], "little") >> room.address // 4096 & 1
    source.enable(False)  # A migration that is cancelled.
    source.enable(True)
    assert ring.write(0, BLOCK) == OK

    source.enable(False)
    status = ring.begin(WRITE, 512, source.ram.put(BLOCK))
    destination = CloudHypervisor(lab.path("other.sock"), source)
    destination.activate()
    ring.wait()
    assert (source.ram.read(status), rig.stored(0, 1024)) == (b"\0", BLOCK * 2)
    assert "being written by" not in other.log()


def test_a_new_dirty_log_for_each_pass_holds_only_what_was_written_in_it(lab: Lab) -> None:
    machine = CloudHypervisor(Rig(lab).socket)
    machine.activate()
    machine.start_dirty_log(Region(0, 4 * KIB))
    for reads in (False, True, False):
        log, area = Region(0, 4 * KIB), struct.pack("QQ", 4 * KIB, 0)
        machine.exchange(Message.SET_LOG_BASE, area, [log.fd], 16)
        used_pages = {(ring.used + end) // 4096 for ring in machine.rings for end in (0, 1029)}
        room = machine.ram.room(64 * KIB)
        if reads:
            assert machine.rings[0].request(READ, 0, room) == OK
        bits = int.from_bytes(log.bytes[:], "little")
        dirty = {page for page in range(bits.bit_length()) if bits >> page & 1} - used_pages
        written = set(range(room.address // 4096, (room.address + room.size) // 4096 + 1))
        assert dirty == (written - used_pages if reads else set())


def test_a_destination_waits_for_a_source_that_is_slow_to_let_go(lab: Lab) -> None:
    rig = Rig(lab)
    rig.other_bridge("other.sock")
    rig.other_bridge("third.sock")
    source = Guest(rig.socket, tracks=True)
    kept, moved = source.ring(0), source.ring(1)
    assert moved.write(0, bytes(512)) == OK
    position = source.stop(moved)  # The claim goes only with the last ring.
    destination = Guest(lab.path("other.sock"), tracks=True, ram=source.ram)
    destination.start(moved, position)
    status = moved.begin(WRITE, 0, source.ram.put(BLOCK))
    # A newcomer that asks later is refused before.
    assert Guest(lab.path("third.sock")).ring().write(0, bytes(512)) != OK
    assert source.ram.read(status) == bytes([UNANSWERED])
    source.stop(kept)
    moved.wait()
    assert (source.ram.read(status), rig.stored(0, 512)) == (b"\0", BLOCK)


@pytest.mark.parametrize("how", ["migration", "restart_between_boots"])
def test_writes_go_through_where_the_guests_choice_is_unknown_until_it_flushes(
    lab: Lab, how: str
) -> None:
    rig = Rig(lab)
    trace = SyncTrace(rig)
    guest = Guest(rig.socket, F_FLUSH | F_CONFIG_WCE, tracks=True)
    assert guest.set_config(WRITEBACK_OFFSET, b"\0")
    ring = guest.ring(1)
    assert trace.write_is_synced(ring)
    position = guest.stop(ring)
    if how == "migration":
        rig.other_bridge("other.sock")
        guest = Guest(lab.path("other.sock"), guest.features, tracks=True, ram=guest.ram)
        guest.config(0, 60)
        guest.ring(0)
        guest.start(ring, position)
    else:
        rig.bridge.kill()
        rig.start_bridge()
        guest = Guest(rig.socket, guest.features, tracks=True)
        ring = guest.ring()
    assert trace.write_is_synced(ring)
    assert ring.request(FLUSH) == OK
    assert eventually(lambda: not trace.write_is_synced(ring))
