"""A program that links the library and goes straight to a target."""

import ours
import peers
import spdk
from model import BANDWIDTH, IOPS, LATENCY, Case, Goal, Measure, Sample
from ours import Load
from rig import Rig

MIB = 2**20
READ = Load()
WRITE = Load("randwrite")
ONE = Load(depth=1)
LARGE = Load(io_bytes=MIB, depth=4)
# About what iperf3 and io_demo touch.
SMALL_VOLUME_BYTES = 4 * MIB


def ram(transport: str, load: Load) -> Measure:
    return lambda rig: ours.on_ram(rig, transport, load, rig.data_file())


def small_ram(rig: Rig) -> Sample:
    return ours.on_ram(rig, "tcp", LARGE, rig.random_file("small.img", SMALL_VOLUME_BYTES))


def floor(program: str, mode: str, load: Load) -> Measure:
    return lambda rig: peers.floor(rig, program, mode, load)


def over_tcp(load: Load, with_io_demo: bool) -> dict[str, Measure]:
    sides: dict[str, Measure] = {"SPDK": lambda rig: spdk.nvme_tcp(rig, load)}
    if with_io_demo:
        sides["io_demo"] = lambda rig: peers.io_demo(rig, load)
    return sides | {"plain TCP": floor("tcp_floor", "write" if load.writes else "read", load)}


def spliced(load: Load) -> dict[str, Measure]:
    return {"plain TCP, spliced": floor("tcp_floor", "spliced-read", load)}


READ_FLOORS = ("plain TCP", "plain TCP, spliced")

CACHED_PEERS: dict[str, Measure] = {
    "iperf3": lambda rig: peers.iperf3(rig, LARGE, zero_copy=False),
    "iperf3 --zerocopy": lambda rig: peers.iperf3(rig, LARGE, zero_copy=True),
    "io_demo": lambda rig: peers.io_demo(rig, LARGE),
}

# Cases that can share their kept servers follow each other.
CASES = [
    Case("tcp-write", "tcp, RAM, 4 KiB random write, depth 32", ram("tcp", WRITE),
         over_tcp(WRITE, with_io_demo=False),
         [Goal(IOPS, "SPDK", at_least=1.8), Goal(IOPS, "plain TCP")], headline=True),
    Case("tcp-read", "tcp, RAM, 4 KiB random read, depth 32", ram("tcp", READ),
         over_tcp(READ, with_io_demo=True) | spliced(READ),
         [Goal(IOPS, "SPDK", at_least=1.8), Goal(IOPS, "io_demo"), Goal(IOPS, READ_FLOORS)],
         headline=True),
    Case("tcp-latency", "tcp, RAM, 4 KiB random read, depth 1", ram("tcp", ONE),
         over_tcp(ONE, with_io_demo=True),
         [Goal(LATENCY, "SPDK"), Goal(LATENCY, "io_demo", at_most=1),
          Goal(LATENCY, "plain TCP", at_most=1.1)], headline=True),
    Case("tcp-large", "tcp, RAM, 1 MiB random read, depth 4", ram("tcp", LARGE),
         over_tcp(LARGE, with_io_demo=False) | spliced(LARGE),
         [Goal(BANDWIDTH, "SPDK", at_least=1.5), Goal(BANDWIDTH, READ_FLOORS)], headline=True),
    Case("tcp-large-cached", "tcp, 4 MiB of RAM, 1 MiB random read, depth 4", small_ram,
         CACHED_PEERS, [Goal(BANDWIDTH, tuple(CACHED_PEERS), at_least=1)], headline=True),
    Case("shm-read", "shm, RAM, 4 KiB random read, depth 32", ram("shm", READ),
         {"memcpy": floor("memory_floor", "copy", READ)},
         [Goal(IOPS, "memcpy", at_least=0.85)], headline=True),
    Case("shm-latency", "shm, RAM, 4 KiB random read, depth 1", ram("shm", ONE),
         {"copy and round trip": floor("memory_floor", "round-trip", ONE)},
         [Goal(LATENCY, "copy and round trip", at_most=1.5)], headline=True),
]
