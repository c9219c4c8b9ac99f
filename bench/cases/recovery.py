"""How soon I/O resumes once a daemon that was killed is ready again."""

import random
import time
from collections.abc import Callable
from statistics import median

import ours
from model import Case, Goal, Measure, Metric, Sample
from rig import START_SECONDS, Failed, Rig

TYPICAL = Metric("median ms")
WORST = Metric("worst ms")
RESTARTS = 5
# Long enough for the client's back-off to reach its cap, and ending anywhere in one of its pauses.
DOWN_SECONDS = (0.3, 0.5)


def moment_of(happened: Callable[[], bool], what: str) -> float:
    """Looks far more often than Server.wait_until does."""
    deadline = time.monotonic() + START_SECONDS
    while not happened():
        if time.monotonic() > deadline:
            raise Failed(f"no {what} within {START_SECONDS} s")
        time.sleep(0.0005)
    return time.monotonic()


def await_writes(rig: Rig) -> float:
    """The first change may be a replay. The second shows that the client has had an answer."""
    volume = rig.scratch / "v.img"
    for _ in range(2):
        before = volume.read_bytes()[:32]
        moment = moment_of(lambda: volume.read_bytes()[:32] != before, "write")
    return moment


def recovery(transport: str, victim: str, bridged: bool) -> Measure:
    def measure(rig: Rig) -> Sample:
        # Of one block, so that each write changes the stamp at its start.
        volume = f"file:{rig.scratch}/v.img,size=4KiB"
        front = target = ours.start_target(rig, transport, volume)
        if bridged:
            front = ours.start_bridge(rig, target)
        client = rig.start([rig.farblock, "bench", front.address, "--pattern", "randrw", "--verify",
                            "--overwrite", "--depth", 1, "--seconds", 3600])
        server = target.server if victim == "target" else front.server
        flags: dict[str, list[object]] = {
            "target": ["--listen", target.address, "--volume", f"v={volume}"],
            "bridge": ["--storage-server", target.address, "--vhost", rig.scratch / "bridge.sock"],
        }
        await_writes(rig)
        times_ms = []
        for _ in range(RESTARTS):
            server.process.kill()
            server.process.wait()
            time.sleep(random.uniform(*DOWN_SECONDS))
            server = rig.start([rig.farblock, victim, *flags[victim]])
            ready = moment_of(lambda: "\nready " in "\n" + server.output(), "ready line")
            times_ms.append(1000 * (await_writes(rig) - ready))
        client.stop()  # It says that it was interrupted only if it has found nothing wrong.
        if "interrupted" not in client.output():
            raise Failed(f"the client failed:\n{client.output()}")
        return {TYPICAL: median(times_ms), WORST: max(times_ms)}

    return measure


GOALS = [Goal(WORST, at_most=200)]

CASES = [
    Case("recovery-tcp", "tcp, the target restarts", recovery("tcp", "target", False), {}, GOALS),
    Case("recovery-shm", "shm, the target restarts", recovery("shm", "target", False), {}, GOALS),
    Case("recovery-bridged", "bridge and tcp, the target restarts",
         recovery("tcp", "target", True), {}, GOALS),
    Case("recovery-bridge", "bridge and tcp, the bridge restarts",
         recovery("tcp", "bridge", True), {}, GOALS),
]
