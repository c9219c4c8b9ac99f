"""A program that links the library and goes straight to a target."""

import argparse
from pathlib import Path

import ours
import peers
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--disk-folder", type=Path, default=Path("/var/tmp"), metavar="FOLDER",
                        help="on the real disk, for the file-* cases (/var/tmp)")


def ram(transport: str, load: Load) -> Measure:
    return lambda rig: ours.direct(rig, transport, f"ram:{rig.size_bytes}", load, rig.data_file())


def small_ram(rig: Rig) -> Sample:
    content = rig.scratch / "small.img"
    with rig.data_file().open("rb") as data:
        content.write_bytes(data.read(SMALL_VOLUME_BYTES))
    return ours.direct(rig, "tcp", f"ram:{SMALL_VOLUME_BYTES}", LARGE, content)


def floor(program: str, mode: str, load: Load) -> Measure:
    return lambda rig: peers.floor(rig, program, mode, load)


def on_real_disk(name: str, title: str, load: Load) -> Case:
    def through_target(rig: Rig) -> Sample:
        path = rig.data_file(rig.options.disk_folder)
        return ours.direct(rig, "shm", f"file:{path},direct", load, path)

    return Case(name, title, through_target,
                {"fio": lambda rig: peers.fio(rig, rig.data_file(rig.options.disk_folder), load)},
                [Goal(IOPS, "fio", at_least=0.9)])


CASES = [
    Case("tcp-read", "tcp, RAM, 4 KiB random read, depth 32", ram("tcp", READ),
         {"io_demo": lambda rig: peers.io_demo(rig, READ),
          "plain TCP": floor("tcp_floor", "read", READ)},
         [Goal(IOPS, "io_demo", at_least=2.5), Goal(IOPS, "plain TCP")]),
    Case("tcp-write", "tcp, RAM, 4 KiB random write, depth 32", ram("tcp", WRITE),
         {"plain TCP": floor("tcp_floor", "write", WRITE)},
         [Goal(IOPS, "plain TCP")]),
    Case("tcp-latency", "tcp, RAM, 4 KiB random read, depth 1", ram("tcp", ONE),
         {"io_demo": lambda rig: peers.io_demo(rig, ONE),
          "plain TCP": floor("tcp_floor", "read", ONE)},
         [Goal(LATENCY, "io_demo", at_most=1), Goal(LATENCY, "plain TCP")]),
    Case("tcp-large", "tcp, RAM, 1 MiB random read, depth 4", ram("tcp", LARGE),
         {"plain TCP": floor("tcp_floor", "read", LARGE)},
         [Goal(BANDWIDTH, "plain TCP")]),
    Case("tcp-large-cached", "tcp, 4 MiB of RAM, 1 MiB random read, depth 4", small_ram,
         {"iperf3": lambda rig: peers.iperf3(rig, LARGE),
          "io_demo": lambda rig: peers.io_demo(rig, LARGE)},
         [Goal(BANDWIDTH, "iperf3", at_least=1), Goal(BANDWIDTH, "io_demo", at_least=1)]),
    Case("shm-read", "shm, RAM, 4 KiB random read, depth 32", ram("shm", READ),
         {"memcpy": floor("memory_floor", "copy", READ)},
         [Goal(IOPS, "memcpy", at_least=0.6), Goal(IOPS, "memcpy", at_least=0.85)]),
    Case("shm-latency", "shm, RAM, 4 KiB random read, depth 1", ram("shm", ONE),
         {"copy and round trip": floor("memory_floor", "round-trip", ONE)},
         [Goal(LATENCY, "copy and round trip", at_most=1.5)]),
    on_real_disk("file-read", "shm, direct file on disk, 4 KiB random read, depth 32", READ),
    on_real_disk("file-large", "shm, direct file on disk, 1 MiB random read, depth 4", LARGE),
]
