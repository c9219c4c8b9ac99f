"""What a target and a bridge cost while a client is attached and asks for nothing."""

import os
import time
from pathlib import Path

import ours
import spdk
from model import Case, Goal, Measure, Metric, Sample
from rig import Failed, Rig, Server

DAEMONS = ("target", "bridge")
CPU_SHARE = {name: Metric(f"{name} % of a core") for name in DAEMONS}
MEMORY = {name: Metric(f"{name} MiB") for name in DAEMONS}
SETTLE_SECONDS = 2


def resident_mib(server: Server, aside: tuple[str, ...]) -> float:
    """Leaves out the mappings whose names hold a word of `aside`."""
    total_kib, counted = 0, True
    for line in Path(f"/proc/{server.process.pid}/smaps").read_text().splitlines():
        key, *rest = line.split()
        if not key.endswith(":"):
            counted = not any(word in line for word in aside)
        elif key == "Rss:" and counted:
            total_kib += int(rest[0])
    return total_kib / 1024


def cpu_shares(rig: Rig, servers: dict[str, Server]) -> Sample:
    time.sleep(SETTLE_SECONDS)
    start = time.monotonic()
    before = {name: server.cpu_seconds() for name, server in servers.items()}
    time.sleep(rig.seconds)
    return {CPU_SHARE[name]: 100 * (server.cpu_seconds() - before[name])
            / (time.monotonic() - start) for name, server in servers.items()}


def watch(rig: Rig, servers: dict[str, Server]) -> Sample:
    sample = dict(cpu_shares(rig, servers))
    volume_and_client = (str(rig.data_file()), "farblock-copy")
    return sample | {MEMORY[name]: resident_mib(server, volume_and_client)
                     for name, server in servers.items()}


def idle(transport: str, after_load: bool) -> Measure:
    def measure(rig: Rig) -> Sample:
        target = ours.start_target(rig, transport, f"file:{rig.data_file()}")
        bridge = ours.start_bridge(rig, target)
        if after_load:
            ours.bench(rig, bridge.address, ours.Load())
        # The client is a copy from a pipe that stays open. It writes what the volume holds already,
        # and reads more than a pipe holds only once it is attached.
        pipe = rig.scratch / "pipe"
        os.mkfifo(pipe)
        client = rig.start([rig.farblock, "copy", pipe, bridge.address])
        with pipe.open("wb") as feed, rig.data_file().open("rb") as data:
            feed.write(data.read(2**26 if after_load else 2**20))
            sample = watch(rig, {"target": target.server, "bridge": bridge.server})
            if client.process.poll() is not None:
                raise Failed(f"the client did not stay attached:\n{client.output()}")
        ours.verify_bridged(rig, transport, ours.Load())
        return sample

    return measure


def spdk_polling(rig: Rig) -> Sample:
    """Its default. It has filled its disk, and has no client any more."""
    return cpu_shares(rig, {"target": spdk.target(rig, spdk.best_settings(ours.Load())).server})


GOALS = [*(Goal(metric, at_most=1) for metric in CPU_SHARE.values()),
         *(Goal(metric, at_most=32) for metric in MEMORY.values())]

CASES = [
    Case("idle", "bridge and tcp, attached and idle", idle("tcp", False), {}, GOALS),
    Case("idle-after-tcp", "bridge and tcp, idle after load", idle("tcp", True),
         {"SPDK": spdk_polling}, GOALS, headline=True),
    Case("idle-after-shm", "bridge and shm, idle after load", idle("shm", True), {}, GOALS,
         headline=True),
]
