"""Batches of scattered pages of a volume from Python, against the same batches from C++."""

import sys

import ours
from model import IOPS, Case, Goal, Measure, Sample, throughput
from rig import ROOT, Rig, Service, Unavailable

PAGES = 64


def batches(transport: str, direction: str, page_bytes: int, at_least: float) -> Case:
    """Client and target have a core each. Only Python with allocated memory has a goal."""
    def measure(rig: Rig, program: list[object], *style: str) -> Sample:
        def start() -> Service:
            target = ours.start_target(rig, transport, f"ram:{rig.size_bytes}", rig.server_cpu)
            rig.run([rig.farblock, "copy", rig.data_file(), target.address])
            return target

        address = rig.keep(("python-disk", transport), start).address
        done = rig.run([*program, address, direction, page_bytes, PAGES, rig.seconds, *style],
                       rig.client_cpu, {"PYTHONPATH": str(rig.build / "python")})
        pages, seconds = map(float, done.output.split())
        return throughput(pages / seconds, page_bytes, PAGES, done.cpu_seconds, pages)

    def python(style: str) -> Measure:
        def run(rig: Rig) -> Sample:
            if not any(rig.build.glob("python/farblock/_native*.so")):
                raise Unavailable("the Python package is missing; build the target farblock_python")
            return measure(rig, [sys.executable, ROOT / "bench/programs/disk_batches.py"], style)

        return run

    return Case(f"python-disk-{transport}-{direction}-{page_bytes // 1024}k",
                f"Python, {transport}, a disk {direction}s batches of {PAGES} pages of "
                f"{page_bytes // 1024} KiB", python("allocated"),
                {"C++": lambda rig: measure(rig, [rig.program("disk_batches")]),
                 "Python, a bytearray": python("bytearray"), "Python, asyncio": python("asyncio")},
                [Goal(IOPS, "C++", at_least=at_least)])


CASES = [batches(transport, direction, page_bytes, at_least)
         for transport in ("shm", "tcp")
         for direction, page_bytes, at_least in (("read", 65536, 0.9), ("write", 65536, 0.9),
                                                 ("read", 4096, 0.7))]
