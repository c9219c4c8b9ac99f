"""Real daemons are killed, stopped, paused and cut off under verifying clients.

FARBLOCK_FAULTS is the number of faults in each test; each kind comes at least once.
FARBLOCK_FAULT_SEED chooses their order and lengths.
FARBLOCK_VISITS is the number of clients that leave, and that are killed, in the test of leaks.
"""

import os
import random
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import pytest
from fault_rig import Client, Network, Volume
from harness import KIB, Argument, Lab, Process, eventually
from scenario_rig import TRANSPORTS, listen_address, memory_bytes

FAULTS = int(os.environ.get("FARBLOCK_FAULTS", "12"))
VISITS = int(os.environ.get("FARBLOCK_VISITS", "10"))
SEED = int(os.environ.get("FARBLOCK_FAULT_SEED", "1"))

PORT = 7420
CONTROL_TIMEOUT = ("--control-timeout", 2)
# An outage that outlasts the control timeout is slow, so it is drawn this many times less often.
LONG_RARITY = 30

ROUTES = {f"{transport}-{route}": (transport, route == "bridged")
          for transport in TRANSPORTS for route in ("direct", "bridged")}
# UCX is slow to start, and a bridge drives it with the same code as a direct client does.
if not {"FARBLOCK_FAULTS", "FARBLOCK_VISITS"} & os.environ.keys():
    del ROUTES["ucx-direct"]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize(("transport", "bridged"), list(ROUTES.values()), ids=list(ROUTES)),
]


class Soak:
    """A target, perhaps a bridge, and two busy clients. Each fault is over when it returns."""

    def __init__(self, lab: Lab, transport: str, bridged: bool) -> None:
        self.lab = lab
        self.random = random.Random(f"{SEED} {transport} {bridged}")
        # There the port also stays free while the target is down.
        self.network = None if transport == "shm" else Network(lab)
        self.prefix = self.network.prefix if self.network else ()
        self.cuts = ["ip protocol tcp"]
        if transport == "tcp":  # UCX moves its data between ports of its own choosing.
            self.cuts += [f"tcp dport {PORT}", f"tcp sport {PORT}"]
        # On tcp, small writes travel with their requests and large ones are fetched.
        self.volumes = [Volume(lab, "small", 4 * KIB), Volume(lab, "large", 128 * KIB)]
        listen = listen_address(transport, PORT)
        addresses = [f"{listen}/{volume.name}" for volume in self.volumes]

        self.flags: dict[str, list[Argument]] = {"target": ["--listen", listen]}
        for volume in self.volumes:
            self.flags["target"] += volume.flags
        if bridged:
            self.flags["bridge"] = [*CONTROL_TIMEOUT]
            for volume, address in zip(self.volumes, addresses):
                self.flags["bridge"] += ["--disk", f"{volume.name}.sock={address}"]
        self.daemons: dict[str, Process] = {}
        for name in self.flags:
            self.start(name)

        if bridged:
            addresses = self.daemons["bridge"].addresses
        flags: list[Argument] = ["--io-timeout", 0]
        if not bridged:
            flags += CONTROL_TIMEOUT
        self.clients = []
        for volume, address in zip(self.volumes, addresses):
            self.clients.append(Client(lab, volume, address, *flags, prefix=self.prefix))
            self.clients[-1].await_progress()

    def start(self, name: str) -> None:
        start = self.lab.target if name == "target" else self.lab.bridge
        self.daemons[name] = start(*self.flags[name], prefix=self.prefix)

    def faults(self) -> dict[str, Callable[[], None]]:
        found: dict[str, Callable[[], None]] = {}
        for name in self.daemons:
            found[f"kill {name}"] = partial(self.restart, name, signal.SIGKILL, -signal.SIGKILL)
            found[f"terminate {name}"] = partial(self.restart, name, signal.SIGTERM, 0)
            found[f"pause {name}"] = partial(self.pause, name, long=False)
        found["long pause of target"] = partial(self.pause, "target", long=True)
        if self.network:
            found["partition"] = partial(self.partition, self.network, long=False)
            found["long partition"] = partial(self.partition, self.network, long=True)
        return found

    def restart(self, name: str, number: int, status: int) -> None:
        assert self.daemons[name].stop(number) == status
        assert self.daemons[name].output() == ""
        self.outage(long=False)
        self.start(name)

    def pause(self, name: str, long: bool) -> None:
        self.daemons[name].pause()
        self.outage(long)
        self.daemons[name].resume()

    def partition(self, network: Network, long: bool) -> None:
        """Both directions, or only one."""
        network.drop(self.random.choice(self.cuts))
        self.outage(long)
        network.heal()

    def outage(self, long: bool) -> None:
        """Lets a fault last, and sees that it bites. A long one lasts until a session is lost."""
        before = [volume.stamps() for volume in self.volumes]
        if long:
            initiator = self.daemons.get("bridge", self.clients[0].process)
            initiator.wait_for_log("trying again", initiator.log().count("trying again") + 1)
        time.sleep(self.random.uniform(0, 0.05))
        assert not any(map(Volume.progressed_since, self.volumes, before))


def test_every_fault_is_only_a_pause(lab: Lab, transport: str, bridged: bool) -> None:
    soak = Soak(lab, transport, bridged)
    faults = soak.faults()
    plan = list(faults)
    weights = [1 if name.startswith("long") else LONG_RARITY for name in plan]
    plan += soak.random.choices(plan, weights, k=max(0, FAULTS - len(plan)))
    soak.random.shuffle(plan)

    for index, name in enumerate(plan, 1):
        print(f"seed {SEED}, fault {index}: {name}")
        faults[name]()
        for client in soak.clients:
            client.await_progress()

    for client in soak.clients:
        client.finish()
    for daemon in reversed(soak.daemons.values()):
        assert daemon.stop() == 0
    print(f"survived {len(plan)} faults: {dict(Counter(plan))}")


@pytest.fixture
def tmpfs_lab() -> Iterator[Lab]:
    """A volume on other storage gets a pool of threads, which grows with the load."""
    with Lab("/dev/shm") as made:
        yield made


def holdings(daemon: Process) -> Counter[str]:
    folder = Path(f"/proc/{daemon.pid}")
    return Counter(descriptors=len(os.listdir(folder / "fd")),
                   threads=len(os.listdir(folder / "task")),
                   mappings=len((folder / "maps").read_text().splitlines()))


def resident_bytes(daemon: Process) -> int:
    return memory_bytes(daemon, "RssAnon") + memory_bytes(daemon, "RssShmem")


def test_clients_that_leave_or_are_killed_leave_nothing_behind(
    tmpfs_lab: Lab, transport: str, bridged: bool
) -> None:
    lab = tmpfs_lab
    # For the allocator's own. Fewer than one for each visit, so that a leak shows.
    allowance = Counter(mappings=8)
    volume = Volume(lab, "v", 4 * KIB)
    # Or the C library would keep the arenas and stacks of threads that have ended.
    env = {"GLIBC_TUNABLES": "glibc.malloc.arena_max=1:glibc.pthread.stack_cache_size=0"}
    daemons = [lab.target("--listen", listen_address(transport), *volume.flags, env=env)]
    if bridged:
        daemons.append(lab.bridge("--disk", f"v.sock={daemons[0].address}/v", env=env))
    front = daemons[-1]

    def all_have_left() -> bool:
        status = lab.json("status")["daemons"]
        return not any([*(each["sessions"] for one in status for each in one.get("volumes", [])),
                        *(each["client"] for one in status for each in one.get("disks", []))])

    def visit(times: int) -> None:
        for _ in range(times):
            for end in (Client.finish, lambda client: client.process.kill()):
                # Forcing spares it the wait for a killed writer's claim to lapse.
                client = Client(lab, volume, front.address, *(() if bridged else ["--force"]))
                client.await_progress()
                end(client)
        assert eventually(all_have_left)

    visit(2)  # For what a worker sets up when it is first used.
    limits = [holdings(daemon) + allowance for daemon in daemons]

    def memory_stays_level() -> bool:
        before = [resident_bytes(daemon) for daemon in daemons]
        visit(VISITS)
        grown = [resident_bytes(daemon) - was for daemon, was in zip(daemons, before)]
        print(f"resident memory grew by {grown} bytes in {2 * VISITS} sessions")
        return max(grown) < 256 * KIB

    # A pool that meets a new peak of load grows once, and a leak every time.
    assert any(memory_stays_level() for _ in range(4))
    for daemon, limit in zip(daemons, limits):
        assert eventually(lambda: holdings(daemon) <= limit), f"{holdings(daemon)}, over {limit}"
