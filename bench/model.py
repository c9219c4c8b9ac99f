"""What a benchmark case is made of.

Each module in cases/ has a list CASES. It may also have add_arguments(parser), whose values are
then in Rig.options.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from rig import Rig


@dataclass(frozen=True)
class Metric:
    """Something measured, named with its unit."""

    name: str


IOPS = Metric("operations/s")
BANDWIDTH = Metric("MiB/s")
LATENCY = Metric("latency, us")
CPU = Metric("CPU us/operation")

Sample = Mapping[Metric, float]

# One run of one side. The processes that it starts through the rig are ended afterwards. It raises
# rig.Unavailable if it cannot run on this machine.
Measure = Callable[[Rig], Sample]


@dataclass(frozen=True)
class Goal:
    """A bound on our figure divided by that of the peer `against`, or without one on our figure.

    With no bound, the ratio is only shown.
    """

    metric: Metric
    against: str | None = None
    at_least: float | None = None
    at_most: float | None = None

    def met_by(self, value: float) -> bool:
        return ((self.at_least is None or value >= self.at_least)
                and (self.at_most is None or value <= self.at_most))


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    ours: Measure
    peers: Mapping[str, Measure]
    goals: Sequence[Goal]
    # Runs only when it is asked for by name, such as one that needs a second host.
    on_request: bool = False


def throughput(iops: float, io_bytes: int, depth: int, cpu_seconds: float,
               operations: float) -> Sample:
    """The sample of a run that kept `depth` requests in flight.

    The latency follows from the rate, so that every tool's is taken the same way: it includes the
    client's own time between a completion and the next request.
    """
    return {
        IOPS: iops,
        BANDWIDTH: iops * io_bytes / 2**20,
        LATENCY: depth / iops * 1e6,
        CPU: cpu_seconds / operations * 1e6,
    }
