"""A volume or a client that is stuck or hostile, beside others that must not notice.

FARBLOCK_STALL_SECONDS is the least time for which a volume is stalled.
"""

import contextlib
import os
import random
import re
import select
import signal
import time
from collections.abc import Iterator
from pathlib import Path

import pytest
from fault_rig import Client, Volume
from harness import KIB, MIB, Lab, Process, eventually
from scenario_rig import TRANSPORTS, Freezer, Target, listen_address, memory_bytes
from vhost_guest import OK, READ, UNANSWERED, WRITE, Guest, Region

STALL_SECONDS = float(os.environ.get("FARBLOCK_STALL_SECONDS", "1"))
# A daemon ends within 5 s of its signal; the rest is for a loaded machine.
STOP_SECONDS = 15
# The others then share their worker with the one that is stuck.
ONE_WORKER = ("--cpu", min(os.sched_getaffinity(0)))
UNKNOWN = 99  # A request that the bridge answers itself, once it has taken all before it.
BLOCK = b"x" * 4096

pytestmark = pytest.mark.slow
each_transport = pytest.mark.parametrize("transport", TRANSPORTS)


@pytest.fixture
def freezer(lab: Lab) -> Iterator[Freezer]:
    made = Freezer(lab)
    yield made
    made.thaw()


def test_a_stalled_volume_whose_ring_is_stopped_loses_no_request_and_delays_no_other(
    lab: Lab, freezer: Freezer
) -> None:
    volumes = [f"slow-{name}=file:{freezer.folder}/{name},size=1MiB" for name in TRANSPORTS]
    volumes += [f"fast-{name}=file:{name}.img,size=1MiB" for name in TRANSPORTS]
    target = Target(lab, [listen_address(name) for name in TRANSPORTS], *ONE_WORKER,
                    *(f"--volume={volume}" for volume in volumes))
    lab.bridge(*ONE_WORKER, *(f"--disk={speed}-{name}.sock={address}/{speed}-{name}"
                              for name, address in zip(TRANSPORTS, target.addresses)
                              for speed in ("slow", "fast")))
    guests = [Guest(lab.path(f"slow-{name}.sock"), tracks=True) for name in TRANSPORTS]
    rings = [guest.ring() for guest in guests]
    count = 16

    freezer.freeze()
    end = time.monotonic() + STALL_SECONDS
    statuses = []
    for guest, ring in zip(guests, rings):
        statuses += [(guest, ring.begin(WRITE, index * len(BLOCK), guest.ram.put(BLOCK)))
                     for index in range(count)]
        assert ring.request(UNKNOWN) != OK
        guest.begin_stop(ring)
    for name in TRANSPORTS:
        fast = Guest(lab.path(f"fast-{name}.sock")).ring()
        assert (fast.write(0, BLOCK), fast.read(0, len(BLOCK))) == (OK, BLOCK)
    sockets = [guest.socket for guest in guests]
    assert not select.select(sockets, [], [], max(0, end - time.monotonic()))[0]
    assert {guest.ram.read(status)[0] for guest, status in statuses} == {UNANSWERED}

    images = [(freezer.folder / name).open("rb") for name in TRANSPORTS]
    freezer.thaw()
    for guest, ring, image in zip(guests, rings, images):
        guest.receive()
        with image:
            assert (ring.used_index(), image.read(count * len(BLOCK))) == (count + 1, count * BLOCK)
    assert {guest.ram.read(status)[0] for guest, status in statuses} == {OK}


@each_transport
def test_a_client_that_queues_large_reads_and_stops_receiving_costs_bounded_memory(
    lab: Lab, transport: str
) -> None:
    volume = Volume(lab, "v", 4 * KIB)
    target = lab.target("--listen", listen_address(transport), *ONE_WORKER, *volume.flags,
                        "--volume", "large=file:large.img,size=4MiB")
    bridge = lab.bridge("--disk", f"large.sock={target.address}/large")
    guest = Guest(lab.path("large.sock"))
    ring, room = guest.ring(size=1024), guest.ram.room(4 * MIB)
    assert ring.request(READ, 0, room) == OK
    before_bytes = memory_bytes(target, "VmHWM")

    target.pause()
    # 1 GiB: with the one that follows, as many as a queue of the bridge holds.
    statuses = [ring.begin(READ, 0, room, indirect=True) for _ in range(255)]
    assert ring.request(UNKNOWN) != OK
    bridge.pause()
    target.resume()
    other = Client(lab, volume, f"{target.address}/v")
    for _ in range(3):
        other.await_progress()
    other.finish()

    bridge.resume()
    for _ in statuses:
        ring.wait()
    assert {guest.ram.read(status)[0] for status in statuses} == {OK}
    # All of the staging memory is 64 MiB, and one session gets a quarter.
    assert memory_bytes(target, "VmHWM") - before_bytes < 64 * MIB


@pytest.mark.parametrize(("name", "transport"),
                         [("target", "ucx"), ("bridge", "ucx"), ("bridge", "shm")])
def test_a_daemon_with_a_busy_and_a_paused_peer_exits_and_its_successor_serves_both(
    lab: Lab, name: str, transport: str
) -> None:
    volumes = [Volume(lab, each, 4 * KIB) for each in ("busy", "paused")]
    target = Target(lab, [listen_address(transport)], *volumes[0].flags, *volumes[1].flags)
    daemon = target.process
    addresses = [f"{target.address}/{volume.name}" for volume in volumes]
    disks = [f"--disk={volume.name}.sock={address}" for volume, address in zip(volumes, addresses)]
    if name == "bridge":
        daemon = lab.bridge(*disks)
        addresses = daemon.addresses
    clients = [Client(lab, volume, address, "--io-timeout", 0)
               for volume, address in zip(volumes, addresses)]
    for client in clients:
        client.await_progress()

    clients[1].process.pause()
    daemon.send(signal.SIGINT)
    # A target says so if a peer kept it from answering.
    assert daemon.wait(STOP_SECONDS) in ((0,) if name == "bridge" else (0, 1))
    if name == "bridge":
        lab.bridge(*disks)
    else:
        target.start()
    clients[1].process.resume()
    for client in clients:
        client.await_progress()
        client.finish()


def start_with_witness(lab: Lab, transport: str) -> tuple[Process, Client]:
    """A target with the volume `prey`, and a verifying client of another one."""
    volume = Volume(lab, "v", 4 * KIB)
    target = lab.target("--listen", listen_address(transport), *ONE_WORKER, *volume.flags,
                        "--volume", "prey=file:prey.img,size=1MiB")
    witness = Client(lab, volume, f"{target.address}/v")
    witness.await_progress()
    return target, witness


@each_transport
def test_a_guest_that_rewrites_its_ring_and_shrinks_its_memory_crashes_no_daemon(
    lab: Lab, transport: str
) -> None:
    target, witness = start_with_witness(lab, transport)
    bridge = lab.bridge("--disk", f"prey.sock={target.address}/prey")
    chance = random.Random(1)
    for visit in range(1, 5):
        guest, data = Guest(lab.path("prey.sock")), Region(64 * MIB, MIB)
        ring = guest.ring()
        guest.add(data)
        buffers = {READ: data.room(256 * KIB), WRITE: data.put(bytes(256 * KIB))}
        assert ring.request(READ, 0, buffers[READ]) == OK
        for _ in range(64):
            kind = chance.choice([READ, WRITE])
            ring.begin(kind, 0, buffers[kind])
            for _ in range(2):
                place = ring.table + 16 * ring.free - chance.randint(1, 48)
                guest.ram.write(place, chance.randbytes(1))
        os.ftruncate(data.fd if visit % 2 else guest.ram.fd, 0)
        os.write(ring.kick, (1).to_bytes(8, "little"))
        witness.await_progress()
        guest.close()
        bridge.wait_for_log("has detached", visit)
    ring = Guest(lab.path("prey.sock")).ring()
    assert (ring.write(0, BLOCK), ring.read(0, len(BLOCK))) == (OK, BLOCK)
    witness.finish()


def test_a_client_that_rewrites_its_shared_memory_rings_loses_only_its_own_session(
    lab: Lab,
) -> None:
    target, witness = start_with_witness(lab, "shm")
    client = lab.spawn("bench", f"{target.address}/prey", "--seconds", 10**6)
    folder, chance = Path(f"/proc/{client.pid}"), random.Random(1)

    def links() -> list[range]:
        found = re.findall(r"(\w+)-(\w+) .*farblock-link", (folder / "maps").read_text())
        return [range(int(start, 16), int(end, 16)) for start, end in found]

    def scribble_is_noticed() -> bool:
        target.pause()  # So that requests pile up in the ring.
        with (folder / "mem").open("r+b", buffering=0) as memory:
            # The client's half of each link, sparing the word that marks a cell as a record.
            cells = [cell + 8 for link in links() for cell in link[: len(link) // 2 : 64]]
            for resumes in (True, False):
                for cell in cells:
                    with contextlib.suppress(OSError):  # It has left that link.
                        os.pwrite(memory.fileno(), chance.randbytes(8), cell)
                if resumes:
                    target.resume()
        return "the peer broke the fabric's protocol" in target.log()

    assert eventually(lambda: len(links()) == 2)  # Its control connection and its queue.
    assert eventually(scribble_is_noticed)
    client.kill()
    witness.await_progress()
    witness.finish()
    assert lab.json("bench", f"{target.address}/prey", "--operations", 100)["errors"] == 0
