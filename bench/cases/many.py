"""Several disks on one bridge, in files on tmpfs, with default settings unless a case pins."""

import json
import math
import signal
import time
from collections.abc import Sequence
from pathlib import Path

import ours
import peers
from model import DAEMON_CPU, IOPS, LATENCY, P99, Case, Goal, Measure, Metric, Sample, throughput
from ours import LOCAL, Load
from rig import STOP_SECONDS, Core, Failed, Placement, Rig, Server

MIB = 2**20
DISKS = 64
IN_FLIGHT = 128
LIGHT = Load(rate=2000)
HEAVY = Load(io_bytes=MIB, depth=8)
HEAVY_RATE = Metric("heavy disk, MiB/s", more_is_better=True)


def start_disks(rig: Rig, route: str, files: Sequence[Path],
                cpu: int | None = None) -> tuple[list[Server], list[str]]:
    """Gives the daemons, and each disk's address. With a `cpu`, the bridge has one worker."""
    volumes = [f"file:{path}" for path in files]
    daemons = []
    if route != LOCAL:
        more = [word for n in range(1, len(files)) for word in ("--volume", f"v{n}={volumes[n]}")]
        target = ours.start_target(rig, route, volumes[0], flags=more)
        daemons.append(target.server)
        volumes = [f"{target.address}/v{n or ''}" for n in range(len(files))]
    sockets = [rig.scratch / f"disk{n}.sock" for n in range(len(files))]
    disks = [word for pair in zip(sockets, volumes) for word in ("--disk", "{}={}".format(*pair))]
    daemons.append(ours.start_daemon(rig, "bridge", *disks, cpu=cpu).server)
    return daemons, [f"vhost:{socket}" for socket in sockets]


def spread_over(route: str, count: int) -> Measure:
    """The same data and the same number of reads in flight, on `count` disks."""
    def measure(rig: Rig) -> Sample:
        size_bytes = max(rig.size_bytes // count, MIB)
        files = [rig.random_file(f"part-{n}-of-{count}.img", size_bytes) for n in range(count)]
        daemons, addresses = start_disks(rig, route, files)
        client = rig.start([rig.program("disks"), math.ceil(rig.seconds * 1000), IN_FLIGHT // count,
                            *(word for pair in zip(addresses, files) for word in pair)])

        def cpu_seconds() -> float:
            return sum(each.cpu_seconds() for each in (client, *daemons))

        client.wait_for_line("running")
        start, before = time.monotonic(), cpu_seconds()
        time.sleep(0.9 * rig.seconds)
        cores = (cpu_seconds() - before) / (time.monotonic() - start)
        report = json.loads(client.wait_for_line("{"))
        if client.process.wait(STOP_SECONDS) != 0:
            raise Failed(f"bench_disks failed:\n{client.output()}")
        iops = report["operations"] / report["seconds"]
        return {**throughput(iops, 4096, IN_FLIGHT, cores, iops), P99: report["p99_us"]}

    return measure


def plain_relay(route: str, count: int) -> Measure:
    """The floor: the same three processes and `count` queues, with the copy but no protocol."""
    return lambda rig: peers.floor(rig, "queues_floor", f"{route}-{count}", Load(depth=IN_FLIGHT))


def many(route: str) -> Case:
    one = f"one disk, depth {IN_FLIGHT}"
    floors: dict[str, Measure] = {}
    if route != LOCAL:
        floors[f"{DISKS} local disks"] = spread_over(LOCAL, DISKS)
        floors[f"plain relay, {DISKS} queues"] = plain_relay(route, DISKS)
    if route == "tcp":
        floors[f"{DISKS} plain connections"] = lambda rig: peers.floor(
            rig, "connections_floor", "read", Load(depth=IN_FLIGHT))
    # The ratio of the two relays is what spreading the load costs with no protocol at all.
    one_queue = {} if route == LOCAL else {"plain relay, one queue": plain_relay(route, 1)}
    return Case(f"many-{route}",
                f"bridge, {route}, {DISKS} disks, 4 KiB random read, depth {IN_FLIGHT // DISKS}",
                spread_over(route, DISKS), {one: spread_over(route, 1), **floors, **one_queue},
                [Goal(IOPS, one, at_least=0.7), *(Goal(IOPS, floor) for floor in floors)])


def two_files(rig: Rig) -> list[Path]:
    """The heavy disk's and the light one's."""
    return [rig.data_file(), rig.random_file("light.img", rig.size_bytes // 4 + MIB)]


def warm_up(rig: Rig, light_address: str) -> None:
    """The light load alone would spend its whole run on the first uses of the file's pages."""
    ours.compare(rig, light_address, LIGHT, two_files(rig)[1])


def light_beside_heavy(rig: Rig, heavy_address: str, light_address: str) -> Sample:
    """The latencies are the light disk's."""
    warm_up(rig, light_address)
    heavy = rig.start([*ours.bench_command(rig, heavy_address, HEAVY), "--seconds", 3600])
    threads = Path(f"/proc/{heavy.process.pid}/task")
    heavy.wait_until(lambda: any(name.read_text().startswith("bench-")
                                 for name in threads.glob("*/comm")))
    before = heavy.cpu_seconds()
    light = ours.bench(rig, light_address, LIGHT)
    heavy_client = 100 * (heavy.cpu_seconds() - before) / rig.seconds
    heavy.process.send_signal(signal.SIGINT)
    heavy.process.wait(STOP_SECONDS)
    output = heavy.output()
    report, _ = json.JSONDecoder().raw_decode(output, output.index("{"))
    if report["errors"] != 0:
        raise Failed(f"the heavy load failed:\n{output}")
    return {P99: light[P99], LATENCY: light[LATENCY], HEAVY_RATE: report["bytes_per_second"] / MIB,
            DAEMON_CPU: light[DAEMON_CPU] - heavy_client}


def light_beside_busy_task(rig: Rig, route: str) -> Sample:
    """The floor: a neighbour that takes a core, as the heavy disk does, and shares nothing else."""
    _, (address,) = start_disks(rig, route, two_files(rig)[1:])
    warm_up(rig, address)
    with rig.busy_tasks(1):
        light = ours.bench(rig, address, LIGHT)
    return {metric: light[metric] for metric in (P99, LATENCY, DAEMON_CPU)}


def neighbour(route: str, one_thread: bool = False) -> Case:
    """With `one_thread` the disks share a pinned thread, as they must if they outnumber threads."""
    core = Core.SERVER if one_thread else Core.ANY

    def measure(rig: Rig) -> Sample:
        files = two_files(rig)
        _, addresses = start_disks(rig, route, files, rig.cpu(core))
        sample = light_beside_heavy(rig, *addresses)
        for address, load, path in zip(addresses, (HEAVY, LIGHT), files):
            ours.compare(rig, address, load, path)
        return sample

    def peer(aio: str) -> Measure:
        def measure_peer(rig: Rig) -> Sample:
            blockdevs = [peers.file_blockdev(rig, aio, path) for path in two_files(rig)]
            sockets = peers.start_storage_daemon_of(rig, blockdevs, 1 if one_thread else 2,
                                                    Placement(daemon=core))
            return light_beside_heavy(rig, *(f"vhost:{socket}" for socket in sockets))

        return measure_peer

    # On one iothread, Linux AIO leaves the light disk unserved for a second at a time.
    aios = ("threads" if one_thread else "native", "io_uring")
    rivals = {f"qemu-storage-daemon, {aio}": peer(aio) for aio in aios}
    floors: dict[str, Measure] = {}
    if not one_thread:
        floors["alone, beside a busy task"] = lambda rig: light_beside_busy_task(rig, route)
    return Case(f"neighbour-{route}{'-one-thread' if one_thread else ''}",
                f"bridge, {route}, {LIGHT.rate:,} reads of 4 KiB a second, beside a disk with "
                f"{HEAVY.depth} reads of 1 MiB in flight{', on one thread' if one_thread else ''}",
                measure, rivals | floors,
                [Goal(P99, tuple(rivals), at_most=0.5), *(Goal(P99, floor) for floor in floors),
                 Goal(HEAVY_RATE, tuple(rivals))])


CASES = [*(many(route) for route in (LOCAL, "shm", "tcp")),
         neighbour(LOCAL), neighbour("shm"), neighbour(LOCAL, one_thread=True)]
