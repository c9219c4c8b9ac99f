"""What it costs the I/O path to serve metrics."""

import re
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import ours
from model import IOPS, Case, Goal, Measure, Sample
from ours import Load
from rig import Failed, Rig, Server

# Prometheus's default is a minute. This is short enough for every run to hold several scrapes.
SCRAPE_SECONDS = 0.25


def scrape_until(over: threading.Event, daemons: list[Server]) -> int:
    """How many rounds it made."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    urls = [url for daemon in daemons for url in re.findall(r"metrics on (\S+)", daemon.output())]
    rounds = 0
    while not over.wait(SCRAPE_SECONDS):
        for url in urls:
            with direct.open(url, timeout=10) as response:
                if b"_operations_total{" not in response.read():
                    raise Failed(f"{url} counts no operations")
        rounds += len(urls) == len(daemons)
    return rounds


def read_load(through_bridge: bool, metered: bool) -> Measure:
    def measure(rig: Rig) -> Sample:
        daemons: list[Server] = []

        def start(*arguments: object) -> str:
            flags = ["--metrics", "0"] if metered else []
            daemons.append(rig.start([rig.farblock, *arguments, *flags]))
            return daemons[-1].wait_for_line("ready").split()[1]

        pin = [] if through_bridge else ["--cpu", str(rig.server_cpu)]
        client_cpu = None if through_bridge else rig.client_cpu
        address = start("target", "--listen", f"shm:{rig.scratch}/target.sock",
                        "--volume", f"v=ram:{rig.size_bytes}", *pin)
        rig.run([rig.farblock, "copy", rig.data_file(), address])
        if through_bridge:
            address = start("bridge", "--disk", f"{rig.scratch}/bridge.sock={address}")
        over = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            rounds = pool.submit(scrape_until, over, daemons)
            try:
                sample = ours.bench(rig, address, Load(), client_cpu)
            finally:
                over.set()
        if metered and rig.seconds > 2 * SCRAPE_SECONDS and rounds.result() == 0:
            raise Failed("the metrics were never scraped")
        ours.verify(rig, address, Load())
        return sample

    return measure


CASES = [
    Case(name, f"{path}, RAM, 4 KiB random read, depth 32, metrics scraped 4 times a second",
         read_load(through_bridge, metered=True),
         {"metrics off": read_load(through_bridge, metered=False)},
         [Goal(IOPS, "metrics off", at_least=0.98)])
    for name, path, through_bridge in [("metrics", "shm", False),
                                       ("metrics-bridge", "bridge over shm", True)]
]
