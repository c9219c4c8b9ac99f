"""A guest's memory lacks a page, because its tmpfs is full or its file was cut short."""

from __future__ import annotations

import mmap
import os
import random
import resource
import select
from pathlib import Path

import pytest
from harness import KIB, MIB, Lab, Process, eventually, require_program, skip_required
from vhost_guest import DEVICE_WRITES, IOERR, OK, READ, UNANSWERED, WRITE, Guest, Region, Ring, Span

SECTOR = 512
VOLUME_BYTES = 10 * MIB
VOLUMES = {
    "file": "file:image",
    "direct": "file:image,direct",
    "ram": "ram:10MiB",
}
ROUTES = [("shm", kind) for kind in VOLUMES]
ROUTES += [("tcp", "file"), ("tcp", "ram"), ("tls", "file"), ("ucx", "ram")]


class SmallTmpfs:
    """Mounted in a namespace of its own, and reached through its holder's /proc/PID/root."""

    def __init__(self, lab: Lab) -> None:
        unshare = (require_program("unshare"), "--map-root-user", "--mount")
        if lab.run_program(*unshare, "true", status=None).returncode != 0:
            skip_required("a mount namespace cannot be made")
        lab.path("tmpfs").mkdir()
        script = "mount -t tmpfs -o size=12m none tmpfs && echo ready && exec sleep infinity"
        holder = lab.spawn_program(*unshare, "sh", "-c", script)
        holder.wait_until_ready()
        self.folder = Path(f"/proc/{holder.pid}/root{lab.path('tmpfs')}")

    def memory(self) -> Region:
        region = Region(MIB, 16 * MIB)
        region.fd = os.open(self.folder / "ram", os.O_RDWR | os.O_CREAT)
        os.ftruncate(region.fd, region.size)
        region.bytes = mmap.mmap(region.fd, region.size)
        return region

    def fill(self) -> None:
        with pytest.raises(OSError, match="No space"):
            (self.folder / "filler").write_bytes(bytes(12 * MIB))


class Setup:
    """A guest on a small tmpfs, and a volume that holds `old`."""

    def __init__(self, lab: Lab, route: str, kind: str) -> None:
        self.lab, self.tmpfs = lab, SmallTmpfs(lab)
        self.old = lab.random_file("image", VOLUME_BYTES).read_bytes()
        self.new = random.Random(2).randbytes(VOLUME_BYTES)
        self.key = lab.key("k") if route == "tls" else ()
        listen = {"shm": "shm:t.sock", "ucx": "ucx://127.0.0.1:0"}.get(route, "tcp://127.0.0.1:0")
        content = ("--binary-content", "image") if kind == "ram" else ()
        volume = f"v={VOLUMES[kind]},block-size=512"
        self.target = lab.target("--listen", listen, "--volume", volume, *content, *self.key)
        self.address = f"{self.target.address}/v"
        self.bridge = lab.bridge("--disk", f"v.sock={self.address}", *self.key)
        self.guest = Guest(lab.path("v.sock"), tracks=True, ram=self.tmpfs.memory())
        self.ram = self.guest.ram
        self.ring = self.guest.ring()
        assert self.ring.write(0, self.old[:SECTOR]) == OK

    def queue_writes(self) -> list[Span]:
        """Eight of 1 MiB; where their statuses will be."""
        return [
            self.ring.begin(WRITE, at, self.ram.put(self.new[at : at + MIB]))
            for at in range(0, 8 * MIB, MIB)
        ]

    def half_missing(self) -> Span:
        """The last MiB of `new`. Its pages end near the middle, inside a sector."""
        edge, present = self.ram.address + 14 * MIB, 512 * KIB - 100
        self.ram.write(edge - present, self.new[9 * MIB : 9 * MIB + present])
        return Span(edge - present, MIB)

    def settle(self, count: int) -> bool:
        """Waits for so many more answers, or for the bridge to hang up; whether they all came."""

        def answered() -> bool:
            return self.ring.used_index() == self.ring.taken + count

        assert eventually(lambda: answered() or select.select([self.guest.socket], [], [], 0)[0])
        return answered()

    def check_volume(self, written: list[Span]) -> None:
        answers = answered_heads(self.ring)
        self.guest.close()
        self.bridge.wait_for_log("has detached")
        self.lab.run("copy", self.address, "out", *self.key)
        stored = self.lab.path("out").read_bytes()
        for at in range(0, VOLUME_BYTES, SECTOR):
            sector = slice(at, at + SECTOR)
            assert stored[sector] in (self.old[sector], self.new[sector]), f"offset {at}"
        for n, status in enumerate(written):
            if 3 * (n + 1) in answers and self.ram.read(status)[0] == OK:
                assert stored[n * MIB : (n + 1) * MIB] == self.new[n * MIB : (n + 1) * MIB]

    def shows(self, words: str) -> bool:
        return eventually(lambda: words in self.bridge.log() + self.target.log())


def answered_heads(ring: Ring) -> set[int]:
    elements = (Span(ring.used + 4 + 8 * n, 4) for n in range(ring.used_index()))
    return {int.from_bytes(ring.ram.read(element), "little") for element in elements}


@pytest.mark.parametrize("request_kind", [READ, WRITE], ids=["read", "write"])
@pytest.mark.parametrize("route, kind", ROUTES)
def test_a_request_into_a_page_that_cannot_be_had_harms_no_sector(
    lab: Lab, route: str, kind: str, request_kind: int
) -> None:
    setup = Setup(lab, route, kind)
    setup.bridge.pause()
    written = setup.queue_writes()
    flags = DEVICE_WRITES if request_kind == READ else 0
    status = setup.ring.begin(request_kind, 9 * MIB, setup.half_missing()._replace(flags=flags))
    setup.tmpfs.fill()
    setup.bridge.resume()
    if setup.settle(9):
        assert setup.ram.read(status)[0] == IOERR
    else:
        assert 3 * 9 not in answered_heads(setup.ring)
    assert setup.shows("the tmpfs that holds it is full")
    assert "shrunk" not in setup.bridge.log() + setup.target.log()
    setup.check_volume(written)


def forbid_more_private_memory(process: Process) -> None:
    resource.prlimit(process.pid, resource.RLIMIT_DATA, (4096, resource.RLIM_INFINITY))


@pytest.mark.parametrize("route", ["shm", "tcp"])
def test_a_request_whose_header_cannot_be_had_is_served_once_there_is_room(
    lab: Lab, route: str
) -> None:
    setup = Setup(lab, route, "file")
    setup.bridge.pause()
    written = setup.queue_writes()
    # An untouched page holds zeros, which are the header of a read of the first sector.
    room, status = setup.ram.room(SECTOR), setup.ram.room(1)
    setup.ring.submit([Span(setup.ram.address + 15 * MIB, 16), room, status])
    setup.tmpfs.fill()
    setup.bridge.resume()
    assert not setup.settle(9)
    assert setup.ram.read(status)[0] == UNANSWERED
    assert setup.shows("the tmpfs that holds it is full")

    (setup.tmpfs.folder / "filler").unlink()
    setup.guest.connect()
    setup.guest.start(setup.ring, setup.ring.used_index())
    assert setup.settle(9)
    assert {setup.ram.read(each)[0] for each in (*written, status)} == {OK}
    setup.check_volume(written)


@pytest.mark.parametrize("route, kind", [("shm", "ram"), ("shm", "file"), ("tls", "file")])
def test_memory_that_is_cut_short_under_queued_writes_never_becomes_data(
    lab: Lab, route: str, kind: str
) -> None:
    setup = Setup(lab, route, kind)
    setup.target.pause()
    data = Region(64 * MIB, 8 * MIB)
    setup.guest.add(data)
    for at in range(0, 8 * MIB, MIB):
        setup.ring.begin(WRITE, at, data.put(setup.new[at : at + MIB]))
    os.ftruncate(data.fd, 3 * MIB + 64 * KIB)
    setup.target.resume()
    setup.settle(8)
    assert setup.shows("the file behind it has shrunk")
    setup.check_volume([])


@pytest.mark.no_asan(reason="it needs private memory itself")
def test_the_guard_needs_no_private_memory(lab: Lab) -> None:
    """The same call refuses private memory under a data limit and under vm.overcommit_memory=2."""
    setup = Setup(lab, "shm", "ram")
    setup.bridge.pause()
    setup.ring.submit([Span(setup.ram.address + 15 * MIB, 16), setup.ram.room(1)])
    setup.tmpfs.fill()
    forbid_more_private_memory(setup.bridge)
    setup.bridge.resume()
    assert setup.shows("the tmpfs that holds it is full")
    assert setup.guest.hung_up() and setup.bridge.running()
