"""The fabric against ucx_perftest, and its sessions against its bare API.

Both tools run as two pinned processes that send from one buffer into one buffer. A latency is the
mean: half of a ping-pong, or the whole of a read. A rate includes the wait for the last operation.
"""

import json
from dataclasses import dataclass
from itertools import product

from model import BANDWIDTH, IOPS, LATENCY, Case, Goal, Sample
from rig import Failed, Rig, free_port, need

ADDRESSES = {"shm": "shm:perf.sock", "tcp": "tcp://127.0.0.1:0"}
SIZES = {"8": 8, "4k": 4096, "1m": 2**20}
# Our operation, and ucx_perftest's tests of its latency and its rate.
UCX_TESTS = {
    "tagged": {"latency": "tag_lat", "rate": "tag_bw"},
    "active": {"latency": "ucp_am_lat", "rate": "ucp_am_bw"},
    "write": {"latency": "ucp_put_lat", "rate": "ucp_put_bw"},
    "read": {"latency": "ucp_get", "rate": "ucp_get"},
}
# Each case tries all of these briefly, and measures ucx_perftest with the fastest.
LARGE_SEGMENTS = {"UCX_TCP_TX_SEG_SIZE": "256k", "UCX_TCP_RX_SEG_SIZE": "256k"}
UCX_SETTINGS: dict[str, list[dict[str, str]]] = {
    "shm": [{}, {"UCX_RNDV_THRESH": "inf"}, {"UCX_RNDV_SCHEME": "put_zcopy"}],
    "tcp": [{}, LARGE_SEGMENTS, LARGE_SEGMENTS | {"UCX_RNDV_THRESH": "inf"}],
}
UCX_WINDOWS = {"latency": [1], "rate": [32, 256]}
TRIAL_SECONDS = 0.3


def sample(mode: str, size_bytes: int, microseconds: float) -> Sample:
    if mode == "latency":
        return {LATENCY: microseconds}
    return {IOPS: 1e6 / microseconds, BANDWIDTH: 1e6 / microseconds * size_bytes / 2**20}


def level_with(peer: str, mode: str, slack: float = 0) -> list[Goal]:
    if mode == "latency":
        return [Goal(LATENCY, peer, at_most=1 + slack)]
    return [Goal(IOPS, peer, at_least=1 / (1 + slack))]


@dataclass
class Contest:
    provider: str
    operation: str
    mode: str
    size_bytes: int
    # Once found: the microseconds of an iteration, the window and the variables.
    best: tuple[float, int, dict[str, str]] | None = None

    @property
    def trips(self) -> int:
        return 2 if self.mode == "latency" and self.operation != "read" else 1

    @property
    def ucx_test(self) -> str:
        return UCX_TESTS[self.operation][self.mode]

    def ours(self, rig: Rig) -> Sample:
        listen = ["--listen", ADDRESSES[self.provider]]
        server = rig.start([rig.farblock, "perf", "server", *listen], rig.server_cpu)
        address = server.wait_for_line("ready").split()[1]
        flags = ["--operation", self.operation, "--size", self.size_bytes, "--seconds", rig.seconds,
                 "--mode", "latency" if self.mode == "latency" else "bandwidth", "--json"]
        done = rig.run([rig.farblock, "perf", "client", address, *flags], rig.client_cpu)
        result = json.loads(done.output)["results"][0]
        time = 1e6 / result["operations_per_second"] / self.trips
        return sample(self.mode, self.size_bytes, time)

    def ucx(self, rig: Rig) -> Sample:
        if not self.best:
            choices = product(UCX_WINDOWS[self.mode], UCX_SETTINGS[self.provider])
            tried = [(self._trial(rig, window, env), window, env) for window, env in choices]
            self.best = min(tried, key=lambda trial: trial[0])
        time, window, env = self.best
        time = self._perftest(rig, self._count(rig.seconds, time), window, env)
        return sample(self.mode, self.size_bytes, time)

    def _trial(self, rig: Rig, window: int, env: dict[str, str]) -> float:
        """ucx_perftest runs for a count, so that grows until the run is long enough."""
        count = 100
        while True:
            time = self._perftest(rig, count, window, env)
            wanted = self._count(min(TRIAL_SECONDS, rig.seconds), time)
            if wanted <= 2 * count:
                return time
            count = wanted

    def _count(self, seconds: float, microseconds: float) -> int:
        return max(100, int(seconds * 1e6 / microseconds / self.trips))

    def _perftest(self, rig: Rig, count: int, window: int, env: dict[str, str]) -> float:
        """The microseconds of an iteration."""
        port = free_port()
        command = [need("ucx_perftest", "ucx-utils"), "-p", port]
        env = env | {"UCX_TLS": "sm,self" if self.provider == "shm" else "tcp"}
        server = rig.start(command, rig.server_cpu, env)
        server.wait_for_port(port)
        flags = ["-t", self.ucx_test, "-s", self.size_bytes, "-n", count,
                 "-w", count // 10, "-O", window, "-f", "-v"]
        output = rig.run([*command, "127.0.0.1", *flags], rig.client_cpu, env).output
        server.stop()
        rows = [line.split(",") for line in output.splitlines() if line.count(",") >= 4]
        try:
            # The rate has more digits than the latency, and counts each half of a ping-pong.
            return 1e6 / float(rows[-1][-1])
        except (IndexError, ValueError, ZeroDivisionError) as error:
            raise Failed(f"ucx_perftest printed no result:\n{output}") from error


def against_ucx(operation: str, provider: str, mode: str, size: str) -> Case:
    contest = Contest(provider, operation, mode, SIZES[size])
    return Case(f"fabric-{provider}-{operation}-{mode}-{size}",
                f"{provider}, {operation} of {SIZES[size]} bytes, {mode}",
                contest.ours, {"ucx_perftest": contest.ucx}, level_with("ucx_perftest", mode),
                on_request=operation != "tagged")


def against_bare(provider: str, mode: str, size: str) -> Case:
    def through(rig: Rig, api: str) -> Sample:
        done = rig.run([rig.program("session_cost"), ADDRESSES[provider], api, mode, SIZES[size],
                        rig.seconds, rig.server_cpu, rig.client_cpu])
        trips = 2 if mode == "latency" else 1
        return sample(mode, SIZES[size], 1e6 / float(done.output) / trips)

    # A session's cost is the same for every message, so the smallest shows it most.
    return Case(f"session-{provider}-{mode}-{size}",
                f"{provider}, sessions at both ends, sends of {SIZES[size]} bytes, {mode}",
                lambda rig: through(rig, "sessions"),
                {"bare API": lambda rig: through(rig, "bare")},
                level_with("bare API", mode, slack=0.05), on_request=size != "8")


MODES = ("latency", "rate")
# ucx_perftest takes a millisecond for one read over TCP, which is no measure of UCX.
CASES = [against_ucx(*case) for case in product(UCX_TESTS, ADDRESSES, MODES, SIZES)
         if case[:2] != ("read", "tcp")]
CASES += [against_bare(*case) for case in product(ADDRESSES, MODES, SIZES)]
