"""A `direct` volume works straight on a client's memory, where that is safe."""

import os
import select
import time
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import DISK_FOLDER, FARBLOCK, MIB, Lab, eventually, skip_required
from scenario_rig import Freezer
from test_upgrade import OLD
from vhost_guest import IOERR, OK, READ, UNANSWERED, WRITE, Guest, Region, Ring, Span
from volume_rig import Host, Mounts, loop_device, start_guest

BLOCK = 4096


def align(ram: Region, offset: int = 0) -> Region:
    """The next buffer starts that far into a page."""
    ram.used += -ram.used % BLOCK + offset
    return ram


def requests_in(device: str) -> int:
    return sum(map(int, Path(f"/sys/block/{Path(device).name}/inflight").read_text().split()))


def kept_sockets(pid: int) -> int:
    """In the tables of registered files of its io_urings."""
    found = 0
    for path in Path(f"/proc/{pid}/fdinfo").iterdir():
        try:
            text = path.read_text()
        except FileNotFoundError:
            continue
        table = text.partition("UserFiles:")[2].partition("UserBufs:")[0]
        found += table.count("socket:") + table.count("UNIX")
    return found


@pytest.fixture(name="freezer")
def freezer_fixture(lab: Lab) -> Iterator[Freezer]:
    made = Freezer(lab)
    yield made
    made.thaw()


def stall_a_read(ring: Ring, freezer: Freezer, device: str) -> tuple[Span, Span]:
    """Of block 8, behind a write of block 0. Where its data and its status will be."""
    assert ring.write(0, bytes(BLOCK)) == OK
    written, room = align(ring.ram).put(b"w" * BLOCK), align(ring.ram).room(BLOCK)
    # The loop device takes its requests in turn, so the read waits behind the frozen write.
    freezer.freeze()
    ring.begin(WRITE, 0, written)
    assert eventually(lambda: requests_in(device) == 1)
    status = ring.begin(READ, 8 * BLOCK, room)
    assert eventually(lambda: requests_in(device) == 2)
    return room, status


@pytest.mark.parametrize("bridge", [FARBLOCK, OLD], ids=["ours", "released"])
def test_a_request_ends_only_when_a_killed_target_s_read_has_left_the_kernel(
    lab: Lab, freezer: Freezer, bridge: Path
) -> None:
    if not bridge.exists():
        skip_required("the last release is not built; run scripts/build-released")
    content = os.urandom(MIB)
    (freezer.folder / "image").write_bytes(content)
    with loop_device(lab, freezer.folder / "image") as device:
        host = Host(lab, v=f"file:{device},direct")
        lab.spawn_program(bridge, "bridge", "--disk", "v.sock=shm:t.sock/v",
                          "--io-timeout", "1").wait_until_ready()
        ring = Guest(lab.path("v.sock")).ring()
        room, status = stall_a_read(ring, freezer, device)
        host.target.popen.kill()
        time.sleep(1.5)
        assert ring.ram.read(status)[0] == UNANSWERED

        freezer.thaw()
        ring.wait()
        ring.wait()
        assert ring.ram.read(status)[0] == IOERR
        # The kernel did write the guest's memory after the target had died.
        assert ring.ram.read(room) == content[8 * BLOCK:9 * BLOCK]
        host.target.wait()


def test_a_killed_bridge_hangs_up_only_when_its_local_disk_s_read_has_left_the_kernel(
    lab: Lab, freezer: Freezer
) -> None:
    content = os.urandom(MIB)
    (freezer.folder / "image").write_bytes(content)
    with loop_device(lab, freezer.folder / "image") as device:
        flags = ("--disk", f"v.sock=file:{device},direct,id=v")
        bridge = lab.bridge(*flags)
        guest = Guest(lab.path("v.sock"), tracks=True)
        ring = guest.ring()
        room, status = stall_a_read(ring, freezer, device)
        bridge.popen.kill()
        assert not select.select([guest.socket], [], [], 0.5)[0]
        assert ring.ram.read(room) == bytes([UNANSWERED]) * BLOCK

        freezer.thaw()
        assert guest.hung_up()
        assert ring.ram.read(room) == content[8 * BLOCK:9 * BLOCK]
        bridge.wait()
        bridge = lab.bridge(*flags)
        guest.connect()
        guest.start(ring, ring.used_index())
        ring.wait()
        ring.wait()
        assert ring.ram.read(status)[0] == OK
        assert ring.read(0, BLOCK) == b"w" * BLOCK
        assert bridge.stop() == 0


@pytest.mark.parametrize("filesystem, options, in_place",
                         [("ext4", "", True), ("ext4", ",read-only", False), ("btrfs", "", False)])
def test_only_suitable_storage_works_in_place_and_any_segments_are_served(
    lab: Lab, filesystem: str, options: str, in_place: bool
) -> None:
    mounts = Mounts(lab)
    mounts.make(filesystem)
    content = lab.random_file("content", MIB).read_bytes()
    mounts.shell("cp content mnt/v.img")
    host = Host(lab, mounts, v=f"file:mnt/v.img,direct,block-size=4k{options}")
    ring = start_guest(lab)

    for offset, sizes in [(0, [BLOCK, BLOCK]), (16, [2 * BLOCK]), (0, [100, 2 * BLOCK - 100])]:
        rooms: list[Span] = [align(ring.ram, offset).room(size) for size in sizes]
        assert ring.request(READ, 0, *rooms) == OK
        assert b"".join(map(ring.ram.read, rooms)) == content[:2 * BLOCK]
        if not options:
            parts = [os.urandom(size) for size in sizes]
            assert ring.request(WRITE, 0, *(align(ring.ram, offset).put(p) for p in parts)) == OK
            content = b"".join(parts)
    assert eventually(lambda: kept_sockets(host.target.pid) == in_place)

    assert ring.guest
    ring.guest.close()
    assert eventually(lambda: kept_sockets(host.target.pid) == 0)


def test_large_requests_keep_their_data_while_both_paths_are_tried() -> None:
    with Lab(DISK_FOLDER) as lab:
        Host(lab, v="file:v.img,size=16MiB,direct,block-size=4k")
        report = lab.json("bench", "shm:t.sock/v", "--pattern", "randrw", "--io-size", "512KiB",
                          "--depth", "4", "--operations", "600", "--overwrite", "--verify")
        assert report["verify"]["checked_bytes"] > 0
