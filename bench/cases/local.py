"""A bridge with no target, on a file on tmpfs. Our side is neither pinned nor set.

`farblock bench` drives every side: blkio-bench cannot be paced, and cannot attach to SPDK.
cases/waiting.py has the same disk on a busy host.
"""

import ours
import peers
import spdk
from model import CPU, DAEMON_CPU, IOPS, LATENCY, P99, Case, Goal, Measure, Sample
from ours import LOCAL, Load
from rig import Rig

SPDK = "SPDK vhost"
TITLE = "local disk, file on tmpfs, 4 KiB random read"


def local(load: Load) -> Measure:
    return lambda rig: ours.bridged(rig, LOCAL, load)


def on_one_core(load: Load) -> Measure:
    """The bridge shares its client's core, as qemu-storage-daemon does at its cheapest."""
    def measure(rig: Rig) -> Sample:
        address = ours.start_disk(rig, LOCAL, f"file:{rig.data_file()}",
                                  flags=("--cpu", rig.client_cpu)).address
        sample = ours.bench(rig, address, load, rig.client_cpu)
        ours.compare(rig, address, load, rig.data_file())
        return sample

    return measure


def on_spdk(load: Load) -> Measure:
    return lambda rig: ours.bench(rig, spdk.vhost_blk(rig).address, load, rig.client_cpu)


def storage_daemons(load: Load) -> dict[str, Measure]:
    """On tmpfs, Linux AIO is by far its fastest and cheapest kind of I/O."""
    return peers.storage_daemons(load, aios=["native"])


def paced(rate: int) -> Case:
    load = Load(rate=rate)
    rivals = storage_daemons(load)
    unpinned = next(iter(rivals))
    return Case(f"local-paced-{rate}", f"{TITLE}, {rate:,} a second", local(load),
                rivals | {"farblock, one core": on_one_core(load)},
                [Goal(DAEMON_CPU, tuple(rivals), at_most=1), Goal(DAEMON_CPU, unpinned),
                 Goal(DAEMON_CPU, "farblock, one core"), Goal(P99, tuple(rivals))], headline=True)


def latency() -> Case:
    load = Load(depth=1)
    rivals = storage_daemons(load)
    return Case("local-latency", f"{TITLE}, depth 1", local(load), {SPDK: on_spdk(load)} | rivals,
                [Goal(LATENCY, SPDK, at_most=1), Goal(LATENCY, tuple(rivals), at_most=0.5),
                 Goal(P99, SPDK), Goal(CPU, SPDK)], headline=True)


def throughput() -> Case:
    load = Load()
    return Case("local-read", f"{TITLE}, depth 32", local(load), {SPDK: on_spdk(load)},
                [Goal(IOPS, SPDK, at_least=3), Goal(P99, SPDK), Goal(CPU, SPDK)], headline=True)


CASES = [paced(1000), paced(5000), latency(), throughput()]
