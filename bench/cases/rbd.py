"""An RBD volume against Ceph's own `rbd bench`: the same cluster and image, and no cache."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

import ours
from model import IOPS, Case, Goal, Sample, throughput
from ours import Load
from rig import ROOT, Failed, Rig, Unavailable, free_port, need

# The cluster holds it in RAM.
IMAGE_BYTES = 128 * 2**20


@contextmanager
def cluster(rig: Rig) -> Iterator[str]:
    """A new cluster with the image rbd/v, all written; the path of its ceph.conf."""
    if not (rig.build / "libfarblock-rbd.so").exists():
        raise Unavailable("this build has no Ceph plug-in; install librbd-dev")
    for program in ("ceph-mon", "ceph-osd"):
        need(program, program)
    rbd, script = need("rbd", "ceph-common"), ROOT / "scripts/ceph-lab"
    folder = rig.scratch / "ceph"
    try:
        conf = rig.run([script, "up", folder, free_port()]).output.strip()
        rig.run([rbd, "-c", conf, "create", "v", "--size", f"{IMAGE_BYTES}B", "--thick-provision"])
        yield conf
    finally:
        rig.run([script, "down", folder])


def through_target(rig: Rig, load: Load) -> Sample:
    with cluster(rig) as conf:
        target = ours.start_target(rig, "shm", f"rbd:rbd/v,conf={conf}")
        command = [rig.farblock, "bench", target.address, "--overwrite", "--json",
                   "--io-size", load.io_bytes, "--depth", load.depth]
        done = rig.run([*command, "--pattern", load.pattern, "--seconds", rig.seconds])
        rig.run([*command, "--pattern", "randrw", "--seconds", 0.2, "--verify"])
        target.server.stop()
    report = json.loads(done.output)
    return throughput(report["iops"], load.io_bytes, load.depth, done.cpu_seconds,
                      report["operations"])


def rbd_bench(rig: Rig, load: Load) -> Sample:
    with cluster(rig) as conf:
        def run(operations: int) -> tuple[float, float]:
            done = rig.run(["rbd", "-c", conf, "bench", "v", "--rbd_cache=false",
                            "--io-type", load.pattern.removeprefix("rand"), "--io-pattern", "rand",
                            "--io-size", load.io_bytes, "--io-threads", load.depth,
                            "--io-total", operations * load.io_bytes])
            found = re.search(r"elapsed:.*ops/sec: *([\d.e+]+)", done.output)
            if not found:
                raise Failed(f"rbd bench printed no rate:\n{done.output}")
            return float(found[1]), done.cpu_seconds

        # It takes an amount, not a time.
        operations = int(run(16 * load.depth)[0] * rig.seconds) + 1
        iops, cpu_seconds = run(operations)
    return throughput(iops, load.io_bytes, load.depth, cpu_seconds, operations)


def case(name: str, title: str, load: Load) -> Case:
    return Case(name, f"shm, RBD, {title}", lambda rig: through_target(rig, load),
                {"rbd bench": lambda rig: rbd_bench(rig, load)},
                [Goal(IOPS, "rbd bench", at_least=0.9)])


CASES = [
    case("rbd-read", "4 KiB random read, depth 32", Load()),
    case("rbd-write", "4 KiB random write, depth 32", Load("randwrite")),
    case("rbd-large", "1 MiB random read, depth 4", Load(io_bytes=2**20, depth=4)),
]
