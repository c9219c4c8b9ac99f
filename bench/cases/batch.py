"""Batches of 64 scattered pages, against UCX and the fabric itself posting them one by one.

Every side picks its pages at random from the same amount of memory at each end: more than the
processor's caches hold ("cold"), or less ("warm"). A latency is that of one batch at a time, from
its post until its data has arrived.
"""

import json
from dataclasses import dataclass
from itertools import product

from cases.fabric import ADDRESSES, LARGE_SEGMENTS, MODES, TRIAL_SECONDS, level_with, sample
from model import IOPS, LATENCY, Case, Goal, Sample
from rig import Rig

RANGES = 64
RANGE_BYTES = 4096
SPANS = {"cold": 64 * 2**20, "warm": 2**20}
WINDOW = 8
# Each case tries all of these briefly, and measures UCX with the fastest.
UCX_SETTINGS: dict[str, list[dict[str, str]]] = {
    "shm": [{}, {"UCX_PROTO_ENABLE": "y"}],
    "tcp": [{}, LARGE_SEGMENTS, {"UCX_TCP_PUT_ENABLE": "n"}, {"UCX_ZCOPY_THRESH": "1"},
            {"UCX_PROTO_ENABLE": "y"}],
}
UCX_WINDOWS = {"latency": [1], "rate": [1, WINDOW]}


@dataclass
class Contest:
    provider: str
    operation: str
    mode: str
    span_bytes: int
    best: tuple[int, dict[str, str]] | None = None  # UCX's window and variables.

    def ours(self, rig: Rig, *more_flags: str) -> Sample:
        listen = ["--listen", ADDRESSES[self.provider]]
        server = rig.start([rig.farblock, "perf", "server", *listen], rig.server_cpu)
        address = server.wait_for_line("ready").split()[1]
        flags = ["--operation", f"{self.operation}-batch", "--size", RANGE_BYTES,
                 "--ranges", RANGES, "--span", self.span_bytes, "--window", WINDOW,
                 "--mode", "latency" if self.mode == "latency" else "bandwidth",
                 "--seconds", rig.seconds, "--json", *more_flags]
        done = rig.run([rig.farblock, "perf", "client", address, *flags], rig.client_cpu)
        return self._sample(json.loads(done.output)["results"][0]["operations_per_second"])

    def one_by_one(self, rig: Rig) -> Sample:
        return self.ours(rig, "--one-by-one")

    def ucx(self, rig: Rig) -> Sample:
        if not self.best:
            seconds = min(TRIAL_SECONDS, rig.seconds)
            self.best = max(product(UCX_WINDOWS[self.mode], UCX_SETTINGS[self.provider]),
                            key=lambda choice: self._ucx_rate(rig, seconds, *choice))
        return self._sample(self._ucx_rate(rig, rig.seconds, *self.best))

    def _ucx_rate(self, rig: Rig, seconds: float, window: int, env: dict[str, str]) -> float:
        env = env | {"UCX_TLS": "sm,self" if self.provider == "shm" else "tcp"}
        done = rig.run([rig.program("ucx_scatter"), self.operation, self.mode, RANGE_BYTES, RANGES,
                        self.span_bytes, window, seconds, rig.server_cpu, rig.client_cpu], env=env)
        return float(done.output.splitlines()[-1])

    def _sample(self, batches_per_second: float) -> Sample:
        return sample(self.mode, RANGES * RANGE_BYTES, 1e6 / batches_per_second)


def case(provider: str, operation: str, mode: str, memory: str) -> Case:
    contest = Contest(provider, operation, mode, SPANS[memory])
    metric = LATENCY if mode == "latency" else IOPS
    # On shm our flush asks the owner, which may have gone to sleep, and UCX's asks nobody. The rate
    # compares the same work, because there each batch ends before the next starts.
    unequal = (provider, operation, mode) == ("shm", "write", "latency")
    goals = [Goal(metric, "UCX")] if unequal else level_with("UCX", mode)
    return Case(f"batch-{provider}-{operation}-{mode}-{memory}",
                f"{provider}, {operation}s of {RANGES} scattered pages, {memory} memory, {mode}",
                contest.ours, {"UCX": contest.ucx, "one by one": contest.one_by_one},
                [*goals, Goal(metric, "one by one")],
                on_request=(mode, memory) != ("rate", "cold"))


CASES = [case(*each) for each in product(ADDRESSES, ("read", "write"), MODES, SPANS)]
