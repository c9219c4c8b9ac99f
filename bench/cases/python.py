"""Batches of 64 scattered pages from Python, against a bare C++ Endpoint.

Both sides make one batch at a time, and a write ends when its owner can see it. Each has a client
and an owner in its own language, pinned to one core each. Pages lie at random in more memory than
the processor's caches hold, or with "-warm" in 1 MiB, where a call's own cost shows most.
"""

import json
import sys
from dataclasses import dataclass
from itertools import product

from cases.fabric import ADDRESSES
from model import BANDWIDTH, LATENCY, Case, Goal, Sample
from rig import ROOT, Rig, Unavailable

PROGRAM = ROOT / "bench/programs/python_batches.py"
RANGES = 64
SIZES = {"4k": 4096, "64k": 65536}
GOALS = {"4k": 0.7, "64k": 0.9}


@dataclass(frozen=True)
class Contest:
    provider: str
    operation: str
    range_bytes: int
    span_bytes: int
    api: str

    def python(self, rig: Rig) -> Sample:
        if not list(rig.build.glob("python/farblock/_native*.so")):
            raise Unavailable("the Python package is missing; build the target farblock_python")
        env = {"PYTHONPATH": str(rig.build / "python")}
        owner = rig.start([sys.executable, PROGRAM, "own", ADDRESSES[self.provider],
                           self.span_bytes], rig.server_cpu, env)
        address = owner.wait_for_line("ready").split()[1]
        done = rig.run([sys.executable, PROGRAM, self.operation, address, self.span_bytes, RANGES,
                        self.range_bytes, rig.seconds, self.api], rig.client_cpu, env)
        return self._sample(float(done.output))

    def cpp(self, rig: Rig) -> Sample:
        listen = ["--listen", ADDRESSES[self.provider]]
        server = rig.start([rig.farblock, "perf", "server", *listen], rig.server_cpu)
        address = server.wait_for_line("ready").split()[1]
        flags = ["--operation", f"{self.operation}-batch", "--size", self.range_bytes,
                 "--ranges", RANGES, "--span", self.span_bytes, "--mode", "latency",
                 "--seconds", rig.seconds, "--json"]
        done = rig.run([rig.farblock, "perf", "client", address, *flags], rig.client_cpu)
        return self._sample(json.loads(done.output)["results"][0]["operations_per_second"])

    def _sample(self, batches_per_second: float) -> Sample:
        return {BANDWIDTH: batches_per_second * RANGES * self.range_bytes / 2**20,
                LATENCY: 1e6 / batches_per_second}


def case(provider: str, operation: str, size: str, variant: str) -> Case:
    api = "asyncio" if variant == "-asyncio" else "blocking"
    span_bytes = 2**20 if variant == "-warm" else 64 * 2**20
    contest = Contest(provider, operation, SIZES[size], span_bytes, api)
    goal = None if api == "asyncio" else GOALS[size]
    return Case(f"python-{provider}-{operation}-{size}{variant}",
                f"{provider}, {api} {operation}s of {RANGES} pages of {SIZES[size] // 1024} KiB "
                f"among {span_bytes // 2**20} MiB, from Python",
                contest.python, {"C++": contest.cpp}, [Goal(BANDWIDTH, "C++", at_least=goal)],
                on_request=variant != "")


CASES = [case(*each)
         for each in product(ADDRESSES, ("read", "write"), SIZES, ("", "-warm", "-asyncio"))]
