"""NVMe/TCP's framing, and hosts that break it. A host's fault must cost only that host."""

import contextlib
import os
import random
import socket
import struct
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import nvme_wire as wire
import pytest
from harness import KIB, MIB, Lab, eventually
from nvme_host import OTHER_HOST_NQN, Closed, Controller, Host, Queue, nvme_address, nvme_target
from nvme_wire import Command, Pdu, Status, Transfer

NQN = "nqn.2026-01.org.example:"
# The statuses of a C2HTermReq.
BAD_FIELD, BAD_SEQUENCE, BAD_DIGEST, OUT_OF_RANGE, OVER_LIMIT, UNSUPPORTED = range(1, 7)
noise = random.Random(1).randbytes


class Rig:
    """One worker serves the volumes `ram` and `file`, and a bystander with a volume of its own."""

    def __init__(self, lab: Lab) -> None:
        self.target = nvme_target(
            lab, "--cpu", min(os.sched_getaffinity(0)), f"--volume=ram=ram:4MiB,nqn={NQN}ram",
            *(f"--volume={name}=file:{name}.img,size=4MiB,nqn={NQN}{name}"
              for name in ("file", "other")))
        self.host = Host(nvme_address(self.target))
        self.bystander = replace(self.host, nqn=OTHER_HOST_NQN).connect(NQN + "other")

    def connect(self, volume: str = "ram", **habits: object) -> Controller:
        return replace(self.host, **habits).connect(NQN + volume)

    def assert_serves_others(self) -> None:
        data = noise(64 * KIB)
        self.bystander.write(0, data)
        assert self.bystander.read(0, len(data)) == data
        self.bystander.keep_alive()


@pytest.fixture(scope="module")
def shared_rig() -> Iterator[Rig]:
    with Lab() as lab:
        yield Rig(lab)


@pytest.fixture
def rig(shared_rig: Rig) -> Iterator[Rig]:
    yield shared_rig
    shared_rig.assert_serves_others()


def start_write(disk: Controller, data: bytes) -> Transfer:
    """At offset 0. Returns its R2T, unanswered."""
    disk.io.submit(disk.write_command(0, data, in_capsule=False))
    pdu = disk.io.receive()
    assert pdu.kind == wire.R2T
    return Transfer.parse(pdu)


def flip(data: bytes, index: int) -> bytes:
    changed = bytearray(data)
    changed[index] ^= 1
    return bytes(changed)


@pytest.mark.parametrize("header_digest", [False, True])
@pytest.mark.parametrize("data_digest", [False, True])
@pytest.mark.parametrize("alignment", [4, 16, 20, 128])
def test_digests_and_alignment_are_as_the_host_asks(rig, header_digest, data_digest, alignment):
    disk = rig.connect(header_digest=header_digest, data_digest=data_digest, alignment=alignment)
    for in_capsule in (True, False):
        data = noise(1536)
        disk.write(512, data, in_capsule=in_capsule)
        assert disk.read(512, len(data)) == data


@pytest.mark.parametrize("volume", ["ram", "file"])
def test_large_transfers_have_correct_digests(rig, volume):
    disk, data = rig.connect(volume, header_digest=True, data_digest=True), noise(260 * KIB)
    disk.write(0, data)
    assert disk.read(0, len(data)) == data


@pytest.mark.parametrize("volume", ["ram", "file"])
def test_large_reads_stay_intact_while_the_host_reuses_command_ids(rig, volume):
    # The reads fill the connection's outbox, a ring of 6 MiB, more than once.
    disk, data, size = rig.connect(volume, data_digest=True), noise(MIB), 300 * KIB
    disk.write(0, data)
    offsets: dict[int, int] = {}
    for count in range(28):
        command_id = count % 4
        if command_id in offsets:
            assert disk.io.wait(command_id).data == data[offsets[command_id]:][:size]
        offsets[command_id] = count * 4096
        _, capsule = disk.io.prepare(disk.read_command(offsets[command_id], size), command_id)
        disk.io.send(capsule)
    for command_id, offset in offsets.items():
        assert disk.io.wait(command_id).data == data[offset:][:size]


@pytest.mark.parametrize("volume", ["ram", "file"])
def test_data_may_be_padded_and_come_in_small_interleaved_pdus(rig, volume):
    disk, first, second = rig.connect(volume, header_digest=True), noise(2048), noise(2048)
    disk.io.alignment = 64
    asked = [start_write(disk, first)]
    disk.io.submit(disk.write_command(2048, second, in_capsule=False))
    asked.append(Transfer.parse(disk.io.receive()))
    for pair in zip(asked[0].pdus(first, 100), asked[1].pdus(second, 100)):
        disk.io.send(b"".join(map(disk.io.pack, pair)))
    assert [disk.io.wait(each.command_id).status for each in asked] == [Status.OK] * 2
    disk.write(4096, first)
    assert disk.read(0, 6144) == first + second + first


@pytest.mark.parametrize("digests", [False, True])
def test_pdus_may_be_split_at_any_byte(rig, digests):
    disk = rig.connect(header_digest=digests, data_digest=digests)

    def send_split(queue: Queue, pdu: Pdu, at: int) -> None:
        whole = queue.pack(pdu)
        queue.send(whole[:at])
        # The only worker reads the first part no later than it answers this.
        rig.bystander.read(0, 512)
        queue.send(whole[at:])

    for at in (*range(1, 84), *range(530, 546), *range(580, 592)):
        first, second = noise(512), noise(512)
        command_id, capsule = disk.io.prepare(disk.write_command(512, second))
        send_split(disk.io, capsule, at)
        assert disk.io.wait(command_id).status == Status.OK
        asked = start_write(disk, first)
        send_split(disk.io, asked.pdu(first), at)
        assert disk.io.wait(asked.command_id).status == Status.OK
        assert disk.read(0, 1024) == first + second
    for at in (1, 7, 8, 127):
        queue = Queue(rig.host)
        send_split(queue, wire.ic_request(), at)
        assert queue.receive().kind == wire.IC_RESP


def test_connect_and_admin_data_may_come_by_r2t(rig):
    queue = rig.host.open()
    assert queue.execute(replace(queue.connect_command(), in_capsule=False)).status == Status.OK


@pytest.mark.parametrize("first, error", [
    pytest.param(wire.ic_request().pack(hlen=64), BAD_FIELD, id="hlen"),
    pytest.param(wire.ic_request().pack(plen=2**32 - 1), BAD_FIELD, id="plen"),
    pytest.param(wire.ic_request(alignment=132).pack(), BAD_FIELD, id="alignment"),
    pytest.param(wire.ic_request(version=1).pack(), UNSUPPORTED, id="version"),
    pytest.param(wire.capsule(Command(wire.KEEP_ALIVE), 1).pack(), BAD_SEQUENCE, id="capsule"),
    pytest.param(b"GET / HTTP/1.1\r\n".ljust(128), BAD_FIELD, id="http"),
])
def test_a_bad_first_pdu_ends_its_connection(rig, first, error):
    queue = Queue(rig.host)
    queue.send(first)
    assert queue.wait_until_closed().fatal_error == error


WRITE = wire.capsule(replace(wire.block_command(wire.WRITE, 0, 1), data=bytes(512)), 7, True)
FLUSH = wire.capsule(Command(wire.FLUSH, 1), 7)
BAD_PDUS = {
    "unknown type": (Pdu(0x55, bytes(16)).pack(), {BAD_FIELD}),
    "a controller's type": (Pdu(wire.CAPSULE_RESP, bytes(16)).pack(), {BAD_FIELD}),
    "second ICReq": (wire.ic_request().pack(), {BAD_SEQUENCE}),
    "short header": (WRITE.pack(hlen=24), {BAD_FIELD}),
    "long header": (WRITE.pack(hlen=255), {BAD_FIELD}),
    "no length": (FLUSH.pack(plen=0), {BAD_FIELD}),
    "length inside the header": (FLUSH.pack(plen=71), {BAD_FIELD}),
    "huge length": (WRITE.pack(plen=2**32 - 1), {BAD_FIELD, OVER_LIMIT}),
    "data inside the header": (WRITE.pack(pdo=8), {BAD_FIELD}),
    "data past the end": (WRITE.pack(pdo=252, plen=100), {BAD_FIELD}),
    "too much in the capsule": (replace(WRITE, data=bytes(16 * KIB)).pack(),
                                {BAD_FIELD, OVER_LIMIT}),
    "header digest not agreed": (WRITE.pack(header_digest=True), {BAD_FIELD}),
    "data digest not agreed": (WRITE.pack(data_digest=True), {BAD_FIELD}),
    "data without an R2T": (Transfer(7, 0, 0, 512).pdu(bytes(512)).pack(),
                            {BAD_FIELD, BAD_SEQUENCE}),
    "the host's own fatal error": (Pdu(wire.H2C_TERM, struct.pack("<H14x", 1)).pack(), {None}),
}


@pytest.mark.parametrize("name", BAD_PDUS)
def test_a_bad_pdu_ends_its_connection_and_writes_nothing(rig, name):
    pdu, errors = BAD_PDUS[name]
    disk, data = rig.connect(), noise(512)
    disk.write(0, data)
    for queue in (disk.io, rig.host.open()):
        queue.send(pdu)
        assert queue.wait_until_closed().fatal_error in errors
    assert rig.connect().read(0, 512) == data


@pytest.mark.parametrize("volume", ["ram", "file"])
@pytest.mark.parametrize("wrong, sent_bytes", [
    ({"tag": 0xFFFF}, 1024),
    ({"command_id": 0x7777}, 1024),
    ({"offset_bytes": 512, "length_bytes": 512}, 512),
    ({"offset_bytes": 2**32 - 512}, 1024),
    ({"length_bytes": 1536}, 1536),
    ({"length_bytes": 512}, 1024),
    ({}, 512),
    ({"length_bytes": 0}, 0),
], ids=str)
def test_data_that_its_r2t_did_not_ask_for_is_not_written(rig, volume, wrong, sent_bytes):
    disk, data = rig.connect(volume), noise(2048)
    disk.write(0, data)
    disk.io.send(replace(start_write(disk, bytes(1024)), **wrong).pdu(bytes(sent_bytes)))
    assert disk.io.wait_until_closed().fatal_error in (BAD_FIELD, BAD_SEQUENCE, OUT_OF_RANGE)
    assert rig.connect(volume).read(0, 2048) == data


def test_data_for_a_write_that_has_ended_is_not_written(rig):
    disk, data = rig.connect(), noise(512)
    asked = start_write(disk, data)
    disk.io.send(asked.pdu(data))
    disk.io.wait(asked.command_id)
    disk.io.send(asked.pdu(bytes(512)))
    assert disk.io.wait_until_closed().fatal_error in (BAD_FIELD, BAD_SEQUENCE)
    assert rig.connect().read(0, 512) == data


def test_a_bad_data_descriptor_fails_only_its_command(rig):
    disk, data = rig.connect(), noise(512)
    disk.write(0, data)
    read, write = disk.read_command(0, 512), disk.write_command(0, bytes(512))
    for command, statuses in (
        (replace(write, sgl=(0x00, 0, 512)), {Status.SGL_TYPE_INVALID}),
        (replace(read, sgl=(0x40, 0, 512)), {Status.SGL_TYPE_INVALID}),
        (replace(read, sgl=(wire.IN_CAPSULE, 0, 512)),
         {Status.SGL_TYPE_INVALID, Status.INVALID_FIELD}),
        (replace(write, sgl=(wire.IN_CAPSULE, 2**64 - 4, 512)), {Status.SGL_OFFSET_INVALID}),
        (replace(write, cdw12=1, sgl=(wire.IN_CAPSULE, 0, 1024)),
         {Status.SGL_LENGTH_INVALID, Status.SGL_OFFSET_INVALID}),
        (replace(wire.deallocate_command((0, 1)), in_capsule=False,
                 sgl=(wire.TRANSPORT, 0, 2**32 - 4)), {Status.SGL_LENGTH_INVALID}),
    ):
        assert disk.io.execute(command).status in statuses, command.sgl
    assert disk.read(0, 512) == data


@pytest.mark.parametrize("index", [8, 71, 72], ids=["first field", "last field", "digest"])
def test_a_wrong_header_digest_ends_the_connection(rig, index):
    disk = rig.connect(header_digest=True)
    disk.io.send(flip(disk.io.pack(FLUSH), index))
    assert disk.io.wait_until_closed().fatal_error == BAD_DIGEST


@pytest.mark.parametrize("volume", ["ram", "file"])
@pytest.mark.parametrize("in_capsule", [True, False])
def test_a_wrong_data_digest_fails_its_write_which_may_be_sent_again(rig, volume, in_capsule):
    disk, old, new = rig.connect(volume, data_digest=True), noise(2048), noise(2048)
    disk.write(0, old)
    if in_capsule:
        command_id, capsule = disk.io.prepare(disk.write_command(0, new))
        disk.io.send(flip(disk.io.pack(capsule), 100))
    else:
        asked = start_write(disk, new)
        command_id, (first, second) = asked.command_id, map(disk.io.pack, asked.pdus(new, 1024))
        disk.io.send(flip(first, 100) + second)
    done = disk.io.wait(command_id)
    assert (done.status, done.do_not_retry) == (Status.TRANSIENT_TRANSPORT_ERROR, False)
    assert disk.read(0, 2048) == old
    disk.write(0, new, in_capsule=in_capsule)
    assert disk.read(0, 2048) == new


def test_more_commands_than_the_queue_holds_end_the_connection(rig):
    disk = rig.host.connect(NQN + "ram", io_queues=0)
    queue = disk.add_queue(entries=16)
    # No write can end, since its data is never sent.
    write = disk.write_command(0, bytes(512), in_capsule=False)
    queue.send(b"".join(queue.pack(queue.prepare(write)[1]) for _ in range(17)))
    queue.wait_until_closed()
    rig.target.wait_for_log("more commands in flight")


@pytest.mark.parametrize("volume", ["ram", "file"])
def test_a_host_that_stops_reading_holds_up_nobody_and_loses_nothing(rig, volume):
    disk, data = rig.connect(volume), noise(MIB)
    disk.write(0, data)
    ids = [disk.io.submit(disk.read_command(0, MIB)) for _ in range(100)]
    assert disk.io.socket.recv(1, socket.MSG_PEEK)
    rig.assert_serves_others()
    disk.keep_alive()
    assert all(disk.io.wait(each).data == data for each in ids)


@pytest.mark.parametrize("volume", ["ram", "file"])
def test_a_host_s_new_controller_does_not_wait_for_its_stalled_one(rig, volume):
    stalled, data = rig.connect(volume), noise(64 * KIB)
    asked = start_write(stalled, bytes(len(data)))
    for _ in range(100):
        stalled.io.submit(stalled.read_command(0, MIB))
    assert stalled.io.socket.recv(1, socket.MSG_PEEK)
    disk = rig.connect(volume)
    disk.write(0, data)
    with contextlib.suppress(Closed):
        stalled.io.send(asked.pdu(bytes(len(data))))
    stalled.io.wait_until_closed()
    assert disk.read(0, len(data)) == data


@pytest.mark.parametrize("volume", ["ram", "file"])
@pytest.mark.parametrize("reset", [False, True])
def test_a_host_that_vanishes_during_a_write_tears_no_sector(rig, volume, reset):
    size = 256 * KIB
    disk = rig.connect(volume)
    disk.write(0, b"o" * size)
    first = start_write(disk, b"n" * size).pdus(b"n" * size, disk.io.max_data_bytes)[0]
    disk.io.send(disk.io.pack(first)[: 24 + len(first.data) // 2 + 100])
    rig.assert_serves_others()
    disk.close(reset)
    data = rig.connect(volume).read(0, size)
    assert {data[at : at + 512] for at in range(0, size, 512)} <= {b"o" * 512, b"n" * 512}


def test_hosts_that_vanish_at_any_step_leave_nothing_behind(lab):
    rig = Rig(lab)

    def sockets() -> int:
        found = lab.run_program("ls", "-l", Path(f"/proc/{rig.target.pid}/fd"), status=None)
        return found.stdout.count("socket:")

    before = sockets()
    for reset in (False, True):
        queues = [Queue(rig.host), Queue(rig.host), rig.host.open(), rig.host.open()]
        queues[1].send(wire.ic_request().pack()[:50])
        queues[3].submit(replace(queues[3].connect_command(), in_capsule=False))
        for disk in (rig.connect("ram"), rig.connect("file")):
            disk.request_event()
            start_write(disk, bytes(MIB))
            for _ in range(30):
                disk.io.submit(disk.read_command(0, MIB))
            queues += [disk.io, disk.admin]
        rig.assert_serves_others()
        for queue in queues:
            queue.close(reset)
        assert eventually(lambda: sockets() == before)
    assert rig.target.stop() == 0
