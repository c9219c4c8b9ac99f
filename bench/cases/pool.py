"""What a target costs, and how fast it answers, with very many volumes in a folder."""

import os
import re
import time
import urllib.request

import ours
from cases.idle import resident_mib
from model import Case, Goal, Measure, Metric, Sample
from rig import Failed, Rig

COUNT = 10_000
# `status` includes the half second over which it measures rates.
TIMES = {step: Metric(f"{step}, ms")
         for step in ("start", "list", "status", "metrics", "reload", "create", "first use")}
DESCRIPTORS, THREADS, MEMORY = Metric("descriptors"), Metric("threads"), Metric("target MiB")
# The target's helper threads end within this time.
SETTLE_SECONDS = 1


def pool_of(count: int) -> Measure:
    def measure(rig: Rig) -> Sample:
        folder = rig.scratch / "pool"
        (folder / ".farblock").mkdir(parents=True)
        for index in range(1, count + 1):
            with (folder / f"v{index}").open("wb") as file:
                file.truncate(2**30)
            (folder / f".farblock/v{index}").write_text(f'id = "{index:016x}"\n')
        config = rig.scratch / "target.toml"
        config.write_text('listen = ["tcp://127.0.0.1:0", "nvme+tcp://127.0.0.1:0"]\n'
                          f'metrics = "127.0.0.1:0"\n[pool]\ndir = "{folder}"\n')
        flags = ("--config", config)
        # The first start ties these settings to their files, as `create` does.
        first = ours.start_daemon(rig, "target", *flags)
        rig.run([rig.farblock, "list", first.address])
        first.server.stop()

        sample: dict[Metric, float] = {}
        started = time.monotonic()

        def note(step: str) -> None:
            nonlocal started
            sample[TIMES[step]] = 1000 * (time.monotonic() - started)
            started = time.monotonic()

        target = ours.start_daemon(rig, "target", *flags)
        note("start")
        listed = rig.run([rig.farblock, "list", target.address]).output
        note("list")
        if f"v{count}" not in listed:
            raise Failed(f"the list lacks a volume:\n{listed[-500:]}")
        time.sleep(SETTLE_SECONDS)
        process = f"/proc/{target.server.process.pid}"
        sample[DESCRIPTORS] = len(os.listdir(f"{process}/fd"))
        sample[THREADS] = len(os.listdir(f"{process}/task"))
        sample[MEMORY] = resident_mib(target.server, ())

        (url,) = re.findall(r"metrics on (\S+)", target.server.output())
        started = time.monotonic()
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
            response.read()
        note("metrics")
        for step, *command in (("status", "status"), ("reload", "reload"),
                               ("create", "create", f"{target.address}/new", "--size", "1GiB"),
                               ("first use", "info", f"{target.address}/v1")):
            rig.run([rig.farblock, *command])
            note(step)
        return sample

    return measure


CASES = [
    Case("pool-many", f"a folder with {COUNT:,} volumes that nobody uses", pool_of(COUNT),
         {"one volume": pool_of(1)},
         [Goal(TIMES["list"], at_most=1000), Goal(DESCRIPTORS, "one volume", at_most=1),
          Goal(THREADS, "one volume", at_most=1)]),
]
