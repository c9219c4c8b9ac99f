"""What a driver may put on a ring, and what it may not."""

import os
import struct
from typing import Any

import pytest
from bridge_rig import IMAGE_BYTES, Rig
from harness import KIB, MIB, Lab
from vhost_guest import (
    DEVICE_WRITES,
    DISCARD,
    F_RO,
    FLUSH,
    GET_ID,
    INDIRECT,
    IOERR,
    NEXT,
    OK,
    READ,
    UNSUPP,
    WRITE,
    WRITE_ZEROES,
    Guest,
    Region,
    Span,
    descriptors,
    header,
)

NOWHERE = 1 << 40


def cut(span: Span, *sizes: int) -> list[Span]:
    """Pieces of these sizes, and the rest."""
    starts = [sum(sizes[:n]) for n in range(len(sizes) + 1)]
    return [
        Span(span.address + start, size, span.flags)
        for start, size in zip(starts, [*sizes, span.size - sum(sizes)])
    ]


def extent(offset: int, size: int, flags: int = 0) -> bytes:
    return struct.pack("<QII", offset // 512, size // 512, flags)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_any_layout_of_descriptors_gives_the_right_data(lab: Lab, transport: str) -> None:
    rig = Rig(lab, transport=transport)
    guest = Guest(rig.socket)
    ram, ring = guest.ram, guest.ring()
    for indirect in (False, True):
        for sizes in ((), (16,), (1, 7, 0, 9, 500), (16, 1023)):
            data = os.urandom(KIB)
            status = ram.room(1)
            head = ring.submit([*cut(ram.put(header(WRITE, 512) + data), *sizes), status], indirect)
            assert (ring.wait(), ram.read(status)) == ((head, 1), b"\0")
            assert rig.stored(512, KIB) == data

            room = ram.room(KIB + 1)
            chain = [*cut(ram.put(header(READ, 512)), 5), *cut(room, *sizes[:-1])]
            head = ring.submit(chain, indirect)
            assert (ring.wait(), ram.read(room)) == ((head, KIB + 1), data + b"\0")

    room = ram.room(513)
    ring.submit([ram.put(header(READ, 4096)), ram.put(descriptors([room]), INDIRECT)])
    ring.wait()
    assert ram.read(room) == rig.content[4096:4608] + b"\0"


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_requests_beyond_the_volumes_own_limits_are_split(lab: Lab, transport: str) -> None:
    rig = Rig(lab, transport=transport)
    guest = Guest(rig.socket)
    ram, ring = guest.ram, guest.ring(size=1024)
    seg_max = struct.unpack("<I", guest.config(12, 4))[0]
    for count in (seg_max, seg_max + 3, 1000):
        data = os.urandom(count * 512)
        pieces = cut(ram.put(data), *[511] * (count - 1))
        assert ring.request(WRITE, 0, *pieces, indirect=True) == OK
        assert rig.stored(0, len(data)) == data
    assert ring.read(MIB, 9 * MIB) == rig.content[MIB : 10 * MIB]

    neighbour = Region(ram.address + ram.size, MIB)
    guest.add(neighbour)
    assert ring.request(READ, MIB, Span(neighbour.address - 100, 512, DEVICE_WRITES)) == OK
    assert ram.bytes[-100:] + neighbour.bytes[:412] == rig.content[MIB : MIB + 512]


def test_zeroing_and_discarding_keep_to_their_range_and_their_limits(lab: Lab) -> None:
    rig = Rig(lab)
    guest = Guest(rig.socket)
    ram, ring = guest.ram, guest.ring()
    for unmap, offset in enumerate((512, MIB + 512)):
        assert ring.request(WRITE_ZEROES, 0, ram.put(extent(offset, 64 * KIB, unmap))) == OK
        around = rig.content[offset - 512 : offset + 64 * KIB + 512]
        expected = around[:512] + bytes(64 * KIB) + around[-512:]
        assert ring.read(offset - 512, len(around)) == expected
    assert ring.request(DISCARD, 0, ram.put(extent(2 * MIB, MIB))) == OK
    assert ring.request(DISCARD, 0, ram.put(extent(4 * MIB, 512, 1))) == UNSUPP
    assert ring.request(WRITE_ZEROES, 0, ram.put(extent(4 * MIB, 512, 2))) == UNSUPP
    assert ring.request(WRITE_ZEROES, 0, ram.put(extent(4 * MIB, 512) * 2)) == UNSUPP
    assert ring.request(WRITE_ZEROES, 0, ram.put(extent(4 * MIB, IMAGE_BYTES))) == IOERR
    assert ring.request(FLUSH) == OK
    assert rig.stored(3 * MIB, IMAGE_BYTES) == rig.content[3 * MIB :]


@pytest.mark.parametrize("kind", ["ram", "direct", "no_holes"])
def test_zeroing_works_on_each_kind_of_volume(lab: Lab, kind: str) -> None:
    rig = Rig(lab, options=",direct" if kind == "direct" else "")
    if kind == "ram":
        rig.target.stop()
        lab.target("--listen", rig.listen, "--volume", "v=ram:16MiB")
    elif kind == "no_holes":
        trace = rig.trace_target("fallocate", "-e", "inject=fallocate:error=EOPNOTSUPP")
    guest = Guest(rig.socket)
    ring = guest.ring()
    for unmap in (0, 1):
        assert ring.write(0, b"x" * 128 * KIB) == OK
        assert ring.request(WRITE_ZEROES, 0, guest.ram.put(extent(512, 127 * KIB, unmap))) == OK
        assert ring.read(0, 128 * KIB) == b"x" * 512 + bytes(127 * KIB) + b"x" * 512
    assert kind != "no_holes" or "EOPNOTSUPP" in trace.read_text()


def test_the_longest_range_that_is_announced_works_and_a_longer_one_fails(lab: Lab) -> None:
    target = lab.target("--volume", "v=file:sparse,size=4GiB")
    lab.bridge("--storage-server", target.address, "--vhost", "v.sock")
    guest = Guest(lab.path("v.sock"))
    ring = guest.ring()
    for kind, place, flags in ((DISCARD, 36, 0), (WRITE_ZEROES, 48, 1)):
        sectors, ranges = struct.unpack("<II", guest.config(place, 8))
        assert ranges == 1
        for size, status in ((sectors * 512, OK), (sectors * 512 + 512, IOERR)):
            assert ring.request(kind, 0, guest.ram.put(extent(0, size, flags))) == status


def test_the_serial_number_is_stable_and_tells_ram_from_a_file(lab: Lab) -> None:
    target = lab.target("--volume", "r=ram:1MiB", "--volume", "f=file:f,size=1MiB")
    disks = {"r1": "r", "r2": "r", "f1": "f"}
    lab.bridge(*[f"--disk={name}={target.address}/{volume}" for name, volume in disks.items()])
    serials = {}
    for name in disks:
        guest = Guest(lab.path(name))
        room = guest.ram.room(20)
        assert guest.ring().request(GET_ID, 0, room) == OK
        serials[name] = guest.ram.read(room)
    assert serials["r1"] == serials["r2"]
    assert serials["r1"].startswith(b"fb-ram-")
    assert serials["f1"].startswith(b"fb-vol-")


def test_a_read_only_volume_says_so_and_takes_no_write(lab: Lab) -> None:
    rig = Rig(lab, options=",read-only")
    guest = Guest(rig.socket, tracks=True)
    ring = guest.ring()
    assert guest.offered & F_RO
    assert ring.write(0, bytes(512)) == IOERR
    assert ring.request(FLUSH) == OK
    assert ring.read(0, 512) == rig.content[:512]
    assert "the volume is read-only" in rig.bridge.log()


def test_a_bad_request_fails_alone_with_its_cause_logged(lab: Lab) -> None:
    rig = Rig(lab, options=",block-size=4096")
    guest = Guest(rig.socket)
    ram, ring = guest.ram, guest.ring()
    block = ram.put(bytes(4096))
    last = ram.address + ram.size - 1
    cases: list[tuple[tuple[Any, ...], int, str]] = [
        ((WRITE, IMAGE_BYTES, block), IOERR, "past the end"),
        ((WRITE, 2**73 - 4096, block), IOERR, "past the end"),
        ((WRITE, 512, block), IOERR, "whole blocks"),
        ((WRITE, 0, Span(NOWHERE, 4096)), IOERR, "outside guest memory"),
        ((WRITE, 0, Span(last, 4096)), IOERR, "outside guest memory"),
        ((READ, 0, Span(2**64 - 1, 4096, DEVICE_WRITES)), IOERR, "outside guest memory"),
        ((READ, 0, block), IOERR, "the wrong way"),
        ((DISCARD, 0, ram.put(bytes(8))), IOERR, "cut short"),
        ((99, 0), UNSUPP, "type is unknown"),
    ]
    for request, status, cause in cases:
        seen = rig.bridge.log().count(cause)
        assert ring.request(*request) == status, request
        rig.bridge.wait_for_log(cause, seen + 1)

    write = ram.put(header(WRITE))
    chains = {
        "no room for a status": [write, block],
        "indirect table lies outside": [Span(NOWHERE, 48, INDIRECT)],
        "leads to another": [ram.put(descriptors([Span(NOWHERE, 16, INDIRECT)]), INDIRECT)],
        "form a loop": [ram.put(struct.pack("<QIHH", *write[:2], NEXT, 0), INDIRECT)],
        "end of its table": [ram.put(struct.pack("<QIHH", *write[:2], NEXT, 1), INDIRECT)],
    }
    for cause, chain in chains.items():
        assert (ring.submit(chain), 0) == ring.wait()
        rig.bridge.wait_for_log(cause)
    assert ring.read(0, 4096) == rig.content[:4096]
    assert rig.image.read_bytes() == rig.content


def test_a_broken_ring_stops_alone_and_works_after_a_reset(lab: Lab) -> None:
    rig = Rig(lab)
    guest = Guest(rig.socket)
    good, bad_head, bad_index = (guest.ring(index, 8) for index in range(3))
    bad_head.offer(8)
    rig.bridge.wait_for_log("ring 1 is broken")
    bad_index.offered += 100
    bad_index.offer(0)
    rig.bridge.wait_for_log("ring 2 is broken")
    assert good.read(0, 512) == rig.content[:512]
    guest.stop(bad_head)
    assert guest.ring(1).read(0, 512) == rig.content[:512]
