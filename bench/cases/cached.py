"""The default volume: a file on the real disk that is in the page cache, with default settings.

All sides of a case use the same file. The cache keeps a file in pieces (folios) as large as the
writes that made it, and ext4 walks the whole folio at each write. So a write of 4 KiB costs more in
a file that was copied in than in one that a guest has filled, and each has a case.
"""

import json
import math

import ours
import peers
from cases.tls import with_other_openssl
from model import BANDWIDTH, CPU, IOPS, P99, Case, Goal, Measure, Sample, throughput
from ours import Image, Load
from rig import Rig

READ = Load()
WRITE = Load("randwrite")
LARGE_WRITE = Load("randwrite", io_bytes=512 * 1024, depth=8)

COPIED = Image(on_disk=True)
FILLED = Image(on_disk=True, written_by_bytes=4096)


def bridged(route: str, load: Load, image: Image) -> Measure:
    return lambda rig: ours.bridged(rig, route, load, image)


def system_calls(load: Load, image: Image) -> Measure:
    def measure(rig: Rig) -> Sample:
        report = json.loads(rig.run([
            rig.program("cached_floor"), "pwrite" if load.writes else "pread",
            image.prepare(rig, load), load.io_bytes, load.depth,
            math.ceil(rig.seconds * 1000)]).output)
        return throughput(report["operations"] / report["seconds"], load.io_bytes, 1,
                          report["cpu_seconds"], report["operations"])

    return measure


def against(rivals: dict[str, Measure]) -> list[Goal]:
    return [Goal(metric, tuple(rivals)) for metric in (IOPS, CPU, P99)]


def small_requests(name: str, what: str, load: Load, image: Image, route: str = "shm") -> Case:
    rivals = peers.storage_daemons(load, image)
    floor = f"one thread's {'pwrite' if load.writes else 'pread'}"
    return Case(name, f"bridge, {route}, cached file on disk, 4 KiB random {what}, depth 32",
                bridged(route, load, image), {floor: system_calls(load, image)} | rivals,
                [Goal(IOPS, floor, at_least=0.9 if route == "shm" else None), *against(rivals)])


def keyed_small_requests(what: str, load: Load) -> Case:
    rivals = peers.storage_daemons_on_nbdkit(load, COPIED)
    return Case(f"cached-tls-{what}",
                f"bridge, tcp with TLS, cached file on disk, 4 KiB random {what}, depth 32",
                bridged("tls", load, COPIED), rivals, against(rivals))


def keyed_large_writes(other_openssl: bool) -> Case:
    def side(measure: Measure) -> Measure:
        return with_other_openssl(measure) if other_openssl else measure

    rivals = peers.storage_daemons_on_nbdkit(LARGE_WRITE, COPIED)
    floors: dict[str, Measure] = {
        "no key": bridged("tcp", LARGE_WRITE, COPIED),
        "bare libssl, into RAM":
            side(lambda rig: peers.floor(rig, "tls_floor", "write", LARGE_WRITE))}
    return Case(f"cached-tls-large{'-openssl' if other_openssl else ''}",
                f"bridge, tcp with TLS{' from --openssl' if other_openssl else ''}, "
                "cached file on disk, 512 KiB random write, depth 8",
                side(bridged("tls", LARGE_WRITE, COPIED)),
                floors | rivals,
                [Goal(BANDWIDTH, tuple(rivals), at_least=0.7),
                 *(Goal(metric, tuple(rivals)) for metric in (CPU, P99)),
                 *(Goal(BANDWIDTH, floor) for floor in floors)])


CASES = [
    small_requests("cached-read", "read", READ, COPIED),
    small_requests("cached-write", "write", WRITE, COPIED),
    small_requests("cached-write-filled", "write in small folios", WRITE, FILLED),
    small_requests("cached-local-read", "read", READ, COPIED, ours.LOCAL),
    small_requests("cached-local-write", "write", WRITE, COPIED, ours.LOCAL),
    keyed_small_requests("read", READ),
    keyed_small_requests("write", WRITE),
    keyed_large_writes(other_openssl=False),
    keyed_large_writes(other_openssl=True),
]
