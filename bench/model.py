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
    more_is_better: bool = False


IOPS = Metric("operations/s", more_is_better=True)
BANDWIDTH = Metric("MiB/s", more_is_better=True)
LATENCY = Metric("latency, us")
CPU = Metric("CPU us/operation")
P99 = Metric("p99, us")
DAEMON_CPU = Metric("daemons, % of a core")

Sample = Mapping[Metric, float]

# One run of one side. The processes that it starts through the rig are ended afterwards. It raises
# rig.Unavailable if it cannot run on this machine.
Measure = Callable[[Rig], Sample]


@dataclass(frozen=True)
class Goal:
    """A bound on our figure divided by that of the peer `against`, or without one on our figure.

    Of several peers, the one with the best median counts. With no bound, the ratio is only shown.
    """

    metric: Metric
    against: str | tuple[str, ...] | None = None
    at_least: float | None = None
    at_most: float | None = None

    def peers(self) -> tuple[str, ...]:
        return (self.against,) if isinstance(self.against, str) else self.against or ()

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
    # Is a row of the main table, which the name `headline` selects.
    headline: bool = False
    # The title of the panel in which --plot draws a point for each side.
    panel: str | None = None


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
