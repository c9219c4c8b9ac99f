"""How closely a volume keeps to iops= and bandwidth=, how evenly, and what the waiting costs.

The rates leave out the burst, which is the same for a run of any length.
"""

import json
import time
from collections.abc import Sequence

import ours
from model import DAEMON_CPU, Case, Goal, Metric, Sample
from ours import Load
from rig import Failed, Rig

OF_LIMIT = Metric("% of the limit")
OF_SHARE = Metric("slowest queue, % of an equal share", more_is_better=True)
BURST_SECONDS = 0.1
MIB = 2**20
GOALS = [Goal(OF_LIMIT, at_least=95, at_most=105), Goal(OF_SHARE, at_least=80)]


def limited(name: str, title: str, clients: Sequence[tuple[str, Load]], iops: int = 0,
            bandwidth: int = 0) -> Case:
    """Each client is a route, "tcp", "shm" or "local", and a load. They all run at once."""
    def measure(rig: Rig) -> Sample:
        volume = "ram:64MiB,shared," + (f"iops={iops}" if iops else f"bandwidth={bandwidth}")
        addresses = {"shm": f"shm:{rig.scratch}/second.sock"}
        if clients[0][0] == ours.LOCAL:
            daemon = ours.start_disk(rig, ours.LOCAL, volume)
        else:
            daemon = ours.start_target(rig, "tcp", volume, flags=["--listen", addresses["shm"]])
        before, start = daemon.server.cpu_seconds(), time.monotonic()
        running = [rig.start([*ours.bench_command(rig, addresses.get(route, daemon.address), load),
                              "--seconds", rig.seconds]) for route, load in clients]
        if any([client.process.wait() for client in running]):
            raise Failed("\n".join(client.output() for client in running))
        cpu = (daemon.server.cpu_seconds() - before) / (time.monotonic() - start)
        reports = [json.loads(client.output()) for client in running]
        amounts = [queue["operations"] * (1 if iops else report["io_size_bytes"])
                   for report in reports for queue in report["queues"]]
        seconds = max(report["seconds"] for report in reports) + BURST_SECONDS
        return {OF_LIMIT: 100 * sum(amounts) / seconds / (iops or bandwidth),
                OF_SHARE: 100 * min(amounts) * len(amounts) / sum(amounts),
                DAEMON_CPU: 100 * cpu}

    return Case(f"limit-{name}", title, measure, {}, GOALS)


CASES = [
    limited("iops", "iops=5000, tcp at depth 128 and shm on 2 queues at depth 4",
            [("tcp", Load("randwrite", depth=128)), ("shm", Load(depth=4, queues=2))], iops=5000),
    limited("iops-depth-1", "iops=500, tcp, depth 1", [("tcp", Load(depth=1))], iops=500),
    limited("iops-high", "iops=200000, shm, 2 queues at depth 128",
            [("shm", Load(depth=128, queues=2))], iops=200000),
    limited("bandwidth", "bandwidth=200MiB, tcp with 4 MiB and shm with 64 KiB",
            [("tcp", Load("read", 4 * MIB, 2)), ("shm", Load("write", 65536))],
            bandwidth=200 * MIB),
    limited("local", "iops=5000, a bridge's local disk", [(ours.LOCAL, Load())], iops=5000),
]
