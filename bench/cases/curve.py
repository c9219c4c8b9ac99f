"""Random 4 KiB reads at each depth, for a plot of latency against throughput:

    bench/run --rounds 3 --seconds 0.5 --plot latency.svg 'curve-*'

blkio-bench runs only for whole seconds, so the bridge's runs are rounded up.
"""

from dataclasses import replace

from cases.bridge import APART, ONE_CORE, against_spdk, on_file, on_nbdkit, through_bridge
from cases.direct import over_tcp, ram
from model import IOPS, Case
from ours import Load

DEPTHS = (1, 2, 4, 8, 16, 32, 64, 128)


def direct(load: Load) -> Case:
    return Case(f"curve-tcp-{load.depth}", f"tcp, RAM, 4 KiB random read, depth {load.depth}",
                ram("tcp", load), over_tcp(load, with_io_demo=True),
                [], on_request=True, panel="Direct over TCP, RAM")


def bridged(load: Load) -> Case:
    return Case(f"curve-bridge-{load.depth}",
                f"bridge, shm, file on tmpfs, 4 KiB random read, depth {load.depth}",
                through_bridge("shm", load),
                {"qemu-storage-daemon": on_file(load, "native", APART),
                 "qemu-storage-daemon, one core": on_file(load, "native", ONE_CORE),
                 "qemu-storage-daemon to nbdkit": on_nbdkit(load, 1, APART),
                 "farblock over tcp": through_bridge("tcp", load)},
                [], on_request=True, panel="Bridge, file on tmpfs, blkio-bench")


def beside_spdk(load: Load) -> Case:
    return replace(against_spdk(f"curve-vhost-{load.depth}", load, IOPS), goals=[], headline=False,
                   on_request=True, panel="Bridge, file on tmpfs, farblock bench")


CASES = [panel(Load(depth=depth)) for panel in (direct, bridged, beside_spdk) for depth in DEPTHS]
