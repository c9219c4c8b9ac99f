"""A bridge on a host as it usually is: with busy cores, under a light load, or with a CPU quota.

Our side is neither pinned nor set. `farblock bench` drives both sides, since blkio-bench gives
no percentiles and cannot be paced; the cases named `-blkio` repeat two rows with that client.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import ours
import peers
from model import DAEMON_CPU, IOPS, P99, Case, Goal, Measure, Sample
from ours import Load
from rig import Core, Placement, Rig, Unavailable

CORES = len(os.sched_getaffinity(0))
BUSY_TASKS = {"one": 1, "all": CORES, "twice": 2 * CORES}
RATES = (100, 1000, 5000, 20_000, 50_000, 100_000)
QUOTA_PERIOD_US = 100_000

# Starts the daemons of one side, and gives the address of its disk.
Serve = Callable[[Rig], str]


@dataclass(frozen=True)
class Host:
    busy_tasks: int = 0
    # For all of a side's daemons together, in cores.
    quota: float | None = None


@contextmanager
def starting_under(rig: Rig, quota: float | None) -> Iterator[None]:
    """What starts meanwhile is in a new cgroup with this quota."""
    if quota is None:
        yield
        return
    quota_us = round(quota * QUOTA_PERIOD_US)
    top = Path("/sys/fs/cgroup")
    version_1 = (top / "cpu/cpu.cfs_quota_us").exists()
    group = (top / "cpu" if version_1 else top) / f"farblock-bench-{os.getpid()}"
    try:
        group.mkdir()
        rig.after_run(group.rmdir)
        if version_1:
            (group / "cpu.cfs_period_us").write_text(str(QUOTA_PERIOD_US))
            (group / "cpu.cfs_quota_us").write_text(str(quota_us))
        else:
            (group / "cpu.max").write_text(f"{quota_us} {QUOTA_PERIOD_US}")
    except OSError as error:
        raise Unavailable(f"it needs root and cgroups' cpu controller: {error}") from error
    with rig.starting_in(group):
        yield


@contextmanager
def disk_on(rig: Rig, host: Host, serve: Serve) -> Iterator[str]:
    with starting_under(rig, host.quota):
        address = serve(rig)
    with rig.busy_tasks(host.busy_tasks):
        yield address


def bridge(route: str, *flags: object) -> Serve:
    return lambda rig: ours.start_disk(rig, route, f"file:{rig.data_file()}", flags=flags).address


def drive(rig: Rig, address: str, load: Load, outside_client: bool, cpu: int | None) -> Sample:
    if outside_client:
        return peers.blkio_bench(rig, Path(address.removeprefix("vhost:")), load, cpu)
    return ours.bench(rig, address, load, cpu)


def our_side(route: str, host: Host, load: Load, outside_client: bool = False,
             flags: tuple[object, ...] = (), one_core: bool = False) -> Measure:
    """With `one_core`, the daemons and the client share a core, as the peer does at its best."""
    def measure(rig: Rig) -> Sample:
        cpu = rig.client_cpu if one_core else None
        pin = ("--cpu", cpu) if one_core else ()
        with disk_on(rig, host, bridge(route, *flags, *pin)) as address:
            sample = drive(rig, address, load, outside_client, cpu)
        ours.compare(rig, address, Load(depth=load.depth), rig.data_file())
        return sample

    return measure


def their_sides(route: str, host: Host, load: Load,
                outside_client: bool = False) -> dict[str, Measure]:
    def side(placement: Placement) -> Measure:
        def serve(rig: Rig) -> str:
            source = (peers.nbdkit_blockdev(rig, 1, placement) if route == "tcp"
                      else peers.file_blockdev(rig, "native"))
            return f"vhost:{peers.start_storage_daemon(rig, source, placement)}"

        def measure(rig: Rig) -> Sample:
            with disk_on(rig, host, serve) as address:
                return drive(rig, address, load, outside_client, rig.cpu(placement.client))

        return measure

    name = "qemu-storage-daemon" + (" on nbdkit" if route == "tcp" else "")
    return {name: side(Placement()),
            f"{name}, one core": side(Placement(Core.CLIENT, Core.CLIENT, Core.CLIENT))}


def relay_floors(route: str, host: Host, rate: int | None = None) -> dict[str, Measure]:
    def side(mode: str) -> Measure:
        def measure(rig: Rig) -> Sample:
            with rig.busy_tasks(host.busy_tasks):
                return peers.floor(rig, "relay_floor", mode, Load(depth=1, rate=rate))

        return measure

    if route == ours.LOCAL:  # Nothing is relayed.
        return {}
    modes = ["tcp"] if route == "tcp" else ["sleep"] if rate else ["sleep", "poll", "pinned"]
    return {f"bare relay, {mode}": side(mode) for mode in modes}


def busy(route: str, how_many: str, depth: int, outside_client: bool = False) -> Case:
    host, load = Host(BUSY_TASKS[how_many]), Load(depth=depth)
    rivals = their_sides(route, host, load, outside_client)
    floors: dict[str, Measure] = {}
    if depth == 1 and not outside_client:
        floors = relay_floors(route, host) | {
            "farblock, one core": our_side(route, host, load, one_core=True)}
    goals = [Goal(IOPS, tuple(rivals), at_least=1 if how_many == "all" else None)]
    goals += [Goal(IOPS, other) for other in (next(iter(rivals)), *floors)]
    return Case(f"busy-{how_many}-{route}-{depth}{'-blkio' if outside_client else ''}",
                f"bridge, {route}, 4 KiB random read, depth {depth}, beside "
                f"{host.busy_tasks} of `sha1sum /dev/zero`",
                our_side(route, host, load, outside_client), rivals | floors, goals)


def paced(route: str, rate: int) -> Case:
    load = Load(rate=rate)
    rivals = their_sides(route, Host(), load)
    light = rate in (1000, 5000)
    floors: dict[str, Measure] = {}
    if light:
        floors = (relay_floors(route, Host(), rate)
                  | {"farblock, one core": our_side(route, Host(), load, one_core=True)})
    # At a rate that a side cannot keep up, its processor time is not that of the same work.
    goals = [Goal(DAEMON_CPU, tuple(rivals), at_most=3 if light else None),
             *(Goal(DAEMON_CPU, other) for other in (next(iter(rivals)), *floors)),
             Goal(P99, tuple(rivals)), Goal(IOPS, tuple(rivals))]
    return Case(f"paced-{route}-{rate}",
                f"bridge, {route}, {rate:,} random reads of 4 KiB a second",
                our_side(route, Host(), load), rivals | floors, goals)


def under_quota(name: str, load: Load) -> Case:
    host = Host(quota=0.5)
    rivals = their_sides("shm", host, load)
    return Case(f"quota-{name}",
                f"bridge, shm, 4 KiB random read, {load.rate or load.depth:,} "
                f"{'a second' if load.rate else 'in flight'}, the daemons held to half a core",
                our_side("shm", host, load), rivals,
                [Goal(IOPS, tuple(rivals)), Goal(P99, tuple(rivals))])


def crowded(depth: int) -> Case:
    """Each queue has a worker of its own in both daemons, and a thread in the client."""
    load = Load(depth=depth, queues=4 * CORES)
    pins = [word for cpu in sorted(os.sched_getaffinity(0)) * 4 for word in ("--cpu", cpu)]
    return Case(f"crowded-{depth}",
                f"bridge, shm, {load.queues} queues of depth {depth}, four workers for each core",
                our_side("shm", Host(), load, flags=tuple(pins)),
                {"default workers": our_side("shm", Host(), load)},
                [Goal(IOPS, "default workers"), Goal(P99, "default workers")])


TRANSPORTS = ("shm", "tcp")
CASES = [
    *(busy(route, how_many, depth) for how_many in BUSY_TASKS
      for route in (*TRANSPORTS, ours.LOCAL) for depth in (1, 32)),
    *(busy("shm", "all", depth, outside_client=True) for depth in (1, 32)),
    *(paced(route, rate) for route in TRANSPORTS for rate in RATES),
    under_quota("1", Load(depth=1)), under_quota("32", Load()),
    under_quota("paced", Load(rate=5000)),
    crowded(1), crowded(32),
]
