"""An outside client through the bridge. Nothing is pinned, and one queue keeps one worker busy."""

from pathlib import Path

import ours
import peers
from model import IOPS, LATENCY, Case, Goal, Measure, Sample
from ours import Load
from rig import Rig

READ = Load()
ONE = Load(depth=1)
# 16 is nbdkit's default; on few cores, one thread is faster.
NBD_PEERS = {"qemu-storage-daemon, 1 nbdkit thread": 1,
             "qemu-storage-daemon, 16 nbdkit threads": 16}
# Which way to its file is faster depends on the machine and the depth, so both are goals.
FILE_PEERS = {"qemu-storage-daemon, threads": "threads",
              "qemu-storage-daemon, io_uring": "io_uring"}


def through_bridge(transport: str, load: Load) -> Measure:
    def measure(rig: Rig) -> Sample:
        target = ours.start_target(rig, transport, f"file:{rig.data_file()}")
        bridge = ours.start_bridge(rig, target)
        sample = peers.blkio_bench(rig, Path(bridge.address.removeprefix("vhost:")), load)
        ours.verify(rig, bridge.address, load, rig.data_file())
        return sample

    return measure


def on_file(load: Load) -> dict[str, Measure]:
    def side(aio: str) -> Measure:
        return lambda rig: peers.storage_daemon_on_file(rig, load, aio)

    return {name: side(aio) for name, aio in FILE_PEERS.items()}


def on_nbdkit(load: Load) -> dict[str, Measure]:
    def side(threads: int) -> Measure:
        return lambda rig: peers.storage_daemon_on_nbdkit(rig, load, threads)

    return {name: side(threads) for name, threads in NBD_PEERS.items()}


CASES = [
    Case("bridge-tcp", "bridge, tcp, file on tmpfs, 4 KiB random read, depth 32",
         through_bridge("tcp", READ), on_nbdkit(READ),
         [Goal(IOPS, peer, at_least=times) for peer in NBD_PEERS for times in (3, 5)]),
    Case("bridge-shm", "bridge, shm, file on tmpfs, 4 KiB random read, depth 32",
         through_bridge("shm", READ), on_file(READ),
         [Goal(IOPS, peer, at_least=3) for peer in FILE_PEERS]),
    Case("bridge-shm-latency", "bridge, shm, file on tmpfs, 4 KiB random read, depth 1",
         through_bridge("shm", ONE), on_file(ONE),
         [Goal(LATENCY, peer, at_most=0.4) for peer in FILE_PEERS]),
]
