"""An outside client through the bridge. Nothing is pinned, and one queue keeps one worker busy."""

from pathlib import Path

import ours
import peers
import spdk
from model import IOPS, LATENCY, Case, Goal, Measure, Metric, Sample
from ours import Load
from rig import Rig

READ = Load()
ONE = Load(depth=1)


def through_bridge(transport: str, load: Load, outside_client: bool = True) -> Measure:
    def measure(rig: Rig) -> Sample:
        target = ours.start_target(rig, transport, f"file:{rig.data_file()}")
        address = ours.start_bridge(rig, target).address
        if outside_client:
            sample = peers.blkio_bench(rig, Path(address.removeprefix("vhost:")), load)
        else:
            sample = ours.bench(rig, address, load)
        ours.compare(rig, address, load, rig.data_file())
        ours.verify_bridged(rig, transport, load)
        return sample

    return measure


def on_file(load: Load, aio: str) -> Measure:
    return lambda rig: peers.storage_daemon_on_file(rig, load, aio)


def on_nbdkit(load: Load, threads: int) -> Measure:
    return lambda rig: peers.storage_daemon_on_nbdkit(rig, load, threads)


def file_peers(load: Load) -> dict[str, Measure]:
    """Linux AIO is by far the fastest, but on older kernels it cannot read from tmpfs."""
    return {f"qemu-storage-daemon, {aio}": on_file(load, aio)
            for aio in ("native", "io_uring", "threads")}


def against_spdk(name: str, load: Load, metric: Metric) -> Case:
    """blkio-bench cannot attach to SPDK, so farblock's own client drives both sides."""
    def on_spdk(rig: Rig) -> Sample:
        return ours.bench(rig, spdk.vhost_blk(rig).address, load, rig.client_cpu)

    title = f"bridge, shm, file on tmpfs, 4 KiB random read by `farblock bench`, depth {load.depth}"
    return Case(name, title, through_bridge("shm", load, outside_client=False),
                {"SPDK vhost": on_spdk}, [Goal(metric, "SPDK vhost")], headline=True)


# 16 is nbdkit's default; on few cores, one thread is faster.
NBD_PEERS = {"qemu-storage-daemon, 1 nbdkit thread": on_nbdkit(READ, 1),
             "qemu-storage-daemon, 16 nbdkit threads": on_nbdkit(READ, 16)}

CASES = [
    Case("bridge-tcp", "bridge, tcp, file on tmpfs, 4 KiB random read, depth 32",
         through_bridge("tcp", READ), NBD_PEERS,
         [Goal(IOPS, tuple(NBD_PEERS), at_least=5)], headline=True),
    Case("bridge-shm", "bridge, shm, file on tmpfs, 4 KiB random read, depth 32",
         through_bridge("shm", READ), file_peers(READ),
         [Goal(IOPS, tuple(file_peers(READ)), at_least=3)], headline=True),
    Case("bridge-shm-latency", "bridge, shm, file on tmpfs, 4 KiB random read, depth 1",
         through_bridge("shm", ONE), file_peers(ONE),
         [Goal(LATENCY, tuple(file_peers(ONE)), at_most=0.4)], headline=True),
    against_spdk("bridge-spdk", READ, IOPS),
    against_spdk("bridge-spdk-latency", ONE, LATENCY),
]
