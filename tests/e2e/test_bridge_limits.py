"""A bridge with very many disks, with stuck ones, with no /proc, and with Firecracker."""

from __future__ import annotations

import contextlib
import resource
import signal
import socket
import struct
import sys
from collections.abc import Sequence
from pathlib import Path

import pytest
from bridge_rig import Rig
from harness import KIB, MIB, PATIENCE, Lab, Process, eventually
from vhost_guest import F_FLUSH, OK, Guest, Message, Region, close

BLOCK = b"x" * 4096

# Passes connections on to a port, with a round trip of 10 ms from its first SIGUSR1 on.
DELAYING_PROXY = """
import asyncio, signal, sys
delay = 0.0
async def carry(reader, writer):
    try:
        while data := await reader.read(65536):
            await asyncio.sleep(delay)
            writer.write(data)
    except ConnectionError:
        pass
    writer.close()
async def serve(reader, writer):
    far_reader, far_writer = await asyncio.open_connection("127.0.0.1", int(sys.argv[1]))
    await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))
def slow_down():
    global delay
    delay = 0.005
    print("slow", file=sys.stderr, flush=True)
async def main():
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, slow_down)
    server = await asyncio.start_server(serve, "127.0.0.1", 0, backlog=4096)
    print(f"ready tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()
asyncio.run(main())
"""


def connection_that_has_written(path: Path) -> socket.socket:
    """All of that guest's other descriptors are closed."""
    guest = Guest(path, tracks=True, ram=Region(MIB, 64 * KIB))
    ring = guest.ring()
    assert ring.write(0, BLOCK) == OK and guest.in_flight
    guest.ram.bytes.close()
    for fd in (guest.ram.fd, ring.kick, ring.call, *guest.in_flight[1]):
        close(fd)
    return guest.socket


def test_sigterm_flushes_each_of_500_written_disks(lab: Lab) -> None:
    count = 500
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    target = lab.target(*(f"--volume=v{n}=ram:4KiB" for n in range(count)))
    proxy = lab.spawn_program(sys.executable, "-c", DELAYING_PROXY, target.address.split(":")[-1])
    proxy.wait_until_ready()
    bridge = lab.bridge(*(f"--disk={n}.sock={proxy.address}/v{n}" for n in range(count)))
    with contextlib.ExitStack() as guests:
        for n in range(count):
            guests.enter_context(connection_that_has_written(lab.path(f"{n}.sock")))
        proxy.send(signal.SIGUSR1)
        proxy.wait_for_log("slow")
        before = operations_of(lab, target)
        assert bridge.stop() == 0
    assert [now - then for now, then in zip(operations_of(lab, target), before)] == [1] * count


def operations_of(lab: Lab, target: Process) -> list[int]:
    (status,) = (each for each in lab.json("status")["daemons"] if each["pid"] == target.pid)
    return [volume["io"]["operations"] for volume in status["volumes"]]


def test_sigterm_during_the_removal_of_stuck_disks_flushes_the_others(lab: Lab) -> None:
    stuck = lab.target("--volume", "a=ram:4KiB", "--volume", "b=ram:4KiB")
    healthy = lab.target("--volume", "c=ram:4KiB")
    disks = {
        name: f'[[disk]]\nsocket = "{name}.sock"\naddress = "{target.address}/{name}"\n'
        for name, target in (("a", stuck), ("b", stuck), ("c", healthy))
    }
    lab.path("b.toml").write_text("".join(disks.values()))
    bridge = lab.bridge("--config", "b.toml")
    rings = [Guest(lab.path(f"{name}.sock"), tracks=True).ring() for name in disks]
    assert all(ring.write(0, BLOCK) == OK for ring in rings)
    stuck.pause()
    lab.path("b.toml").write_text(disks["c"])
    bridge.send(signal.SIGHUP)
    assert eventually(lambda: not lab.path("a.sock").exists())
    assert bridge.stop() == 1
    assert "a.sock, b.sock did not drain and flush" in bridge.log()
    stuck.resume()
    assert operations_of(lab, healthy) == [2]


@pytest.mark.no_asan(reason="it reads its options and the threads from /proc")
def test_a_bridge_works_without_proc(lab: Lab) -> None:
    hide_proc = lab.own_mounts("mount -t tmpfs none /proc")
    target = lab.target("--volume", "v=ram:1MiB")
    lab.bridge("--disk", f"v.sock={target.address}", prefix=hide_proc)
    ring = Guest(lab.path("v.sock"), tracks=True).ring()
    assert (ring.write(0, BLOCK), ring.read(0, len(BLOCK))) == (OK, BLOCK)


class Firecracker(Guest):
    """The features and messages of its block/vhost_user/device.rs. It asks for no answers."""

    def connect(self) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(PATIENCE)
        self.socket.connect(str(self.path))
        self.send(Message.SET_OWNER)
        self.ask(Message.GET_FEATURES)
        self.ask(Message.GET_PROTOCOL_FEATURES)
        self.send(Message.SET_PROTOCOL_FEATURES, struct.pack("Q", 1 << 9))  # The configuration.
        self.config(0, 60)
        self.set_features(F_FLUSH | 1 << 30 | 1 << 32)
        table = struct.pack("II", 1, 0) + self.ram.description()
        self.send(Message.SET_MEM_TABLE, table, [self.ram.fd])

    def must(self, kind: int, payload: bytes = b"", fds: Sequence[int] = ()) -> None:
        self.send(kind, payload, fds)


def test_firecracker_is_served_blocks_of_512_bytes(lab: Lab) -> None:
    rig = Rig(lab)
    assert Firecracker(rig.socket).ring().read(512, 512) == rig.content[512:1024]


def test_firecracker_is_refused_larger_blocks_and_qemu_s_firmware_is_not(lab: Lab) -> None:
    rig = Rig(lab, options=",block-size=4096")
    machine = Firecracker(rig.socket)
    machine.ring()
    assert machine.hung_up()
    rig.bridge.wait_for_log("as Firecracker does; serve the volume with block-size=512")
    # A driver that has not taken the block size, behind a front end that would pass it on.
    assert Guest(rig.socket, tracks=True).ring().read(0, 4096) == rig.content[:4096]
