"""An outside client through the bridge, with one queue.

Nothing of farblock's is pinned. Its peers are also tried in the places that suit them best.
"""

from pathlib import Path

import ours
import peers
import spdk
from model import IOPS, LATENCY, Case, Goal, Measure, Metric, Sample
from ours import Load
from rig import Core, Placement, Rig

READ = Load()
ONE = Load(depth=1)

UNPINNED = Placement()
APART = Placement(client=Core.CLIENT, daemon=Core.SERVER, server=Core.CLIENT)
ONE_CORE = Placement(client=Core.CLIENT, daemon=Core.CLIENT, server=Core.CLIENT)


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


def on_file(load: Load, aio: str, placement: Placement) -> Measure:
    return lambda rig: peers.storage_daemon_on_file(rig, load, aio, placement)


def on_nbdkit(load: Load, threads: int, placement: Placement) -> Measure:
    return lambda rig: peers.storage_daemon_on_nbdkit(rig, load, threads, placement)


def file_peers(load: Load) -> dict[str, Measure]:
    """Linux AIO is by far the fastest, but on older kernels it cannot read from tmpfs."""
    return {
        "qemu-storage-daemon, native": on_file(load, "native", UNPINNED),
        "qemu-storage-daemon, native, apart": on_file(load, "native", APART),
        "qemu-storage-daemon, native, one core": on_file(load, "native", ONE_CORE),
        "qemu-storage-daemon, io_uring, apart": on_file(load, "io_uring", APART),
        "qemu-storage-daemon, threads": on_file(load, "threads", UNPINNED),
    }


def against_spdk(name: str, load: Load, metric: Metric) -> Case:
    """blkio-bench cannot attach to SPDK, so farblock's own client drives both sides."""
    def on_spdk(rig: Rig) -> Sample:
        return ours.bench(rig, spdk.vhost_blk(rig).address, load, rig.client_cpu)

    title = f"bridge, shm, file on tmpfs, 4 KiB random read by `farblock bench`, depth {load.depth}"
    return Case(name, title, through_bridge("shm", load, outside_client=False),
                {"SPDK vhost": on_spdk}, [Goal(metric, "SPDK vhost")], headline=True)


# 16 is nbdkit's default; on few cores, one thread is faster.
NBD_PEERS = {"qemu-storage-daemon, 1 nbdkit thread": on_nbdkit(READ, 1, UNPINNED),
             "qemu-storage-daemon, 1 nbdkit thread, apart": on_nbdkit(READ, 1, APART),
             "qemu-storage-daemon, 16 nbdkit threads": on_nbdkit(READ, 16, UNPINNED)}

WAKE_UPS: dict[str, Measure] = {
    "copy and wake-up": lambda rig: peers.floor(rig, "memory_floor", "wake-up", ONE),
    "copy and wake-up, one core":
        lambda rig: peers.floor(rig, "memory_floor", "wake-up", ONE, one_core=True),
}

CASES = [
    Case("bridge-tcp", "bridge, tcp, file on tmpfs, 4 KiB random read, depth 32",
         through_bridge("tcp", READ), NBD_PEERS,
         [Goal(IOPS, tuple(NBD_PEERS), at_least=5)], headline=True),
    Case("bridge-shm", "bridge, shm, file on tmpfs, 4 KiB random read, depth 32",
         through_bridge("shm", READ), file_peers(READ),
         [Goal(IOPS, tuple(file_peers(READ)), at_least=3)], headline=True),
    Case("bridge-shm-latency", "bridge, shm, file on tmpfs, 4 KiB random read, depth 1",
         through_bridge("shm", ONE), file_peers(ONE) | WAKE_UPS,
         [Goal(LATENCY, tuple(file_peers(ONE)), at_most=0.4), Goal(LATENCY, tuple(WAKE_UPS))],
         headline=True),
    against_spdk("bridge-spdk", READ, IOPS),
    against_spdk("bridge-spdk-latency", ONE, LATENCY),
]
