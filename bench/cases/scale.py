"""One target with 1,000 or 4,000 clients on hundreds of volumes, and with a tenth of each.

The cases scale-disks-* measure the other end: one process with 200 disks.
"""

import json
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import ours
from model import IOPS, Case, Goal, Measure, Metric, Sample
from rig import Failed, Rig, Server

SESSION = Metric("KiB/session")
DESCRIPTORS = Metric("descriptors/session")
IDLE_CPU = Metric("target % of a core")
OPEN = Metric("ms until attached")
RECONNECT_CPU = Metric("target CPU ms")
THREADS = Metric("threads")
ALL_DESCRIPTORS = Metric("descriptors")
MEMORY = Metric("MiB")
CLIENT_IDLE_CPU = Metric("idle, % of a core")
OPEN_ALL = Metric("ms to open all")
RECONNECT_ALL = Metric("ms to reconnect all")
VOLUMES = 100
CLIENTS_PER_VOLUME = 10
SETTLE_SECONDS = 3
# On shm the target maps its clients' buffers, which are their memory.
CLIENT_BUFFERS = "farblock-region"


@dataclass(frozen=True)
class Target:
    server: Server
    address: str
    volumes: int
    key: list[Path]


def start_target(rig: Rig, transport: str, volumes: int, address: str | None = None) -> Target:
    """With `address`, it replaces the target that listened there."""
    fresh = f"shm:{rig.scratch}/target.sock" if transport == "shm" else "tcp://127.0.0.1:0"
    listen = address or fresh
    command: list[object] = [rig.farblock, "target", "--listen", listen, "--cpu", rig.server_cpu,
                             "--volume", f"busy=file:{rig.data_file()}"]
    for number in range(volumes):
        command += ["--volume", f"v{number}=file:{rig.scratch}/v{number}.img,size=1MiB"]
    key = [rig.scratch / "key"] if transport == "tls" else []
    if key:
        if address is None:
            rig.run([rig.farblock, "keygen", *key])
        command += ["--key-file", *key]
    server = rig.start(command)
    return Target(server, server.wait_for_line("ready").split()[1], volumes, key)


def start_crowd(rig: Rig, target: Target, writes: bool, depth: int) -> Server:
    """A client for each volume, which goes idle after a load."""
    crowd = rig.start([rig.program("crowd"), target.address, target.volumes,
                       "write" if writes else "read", depth, *target.key], rig.client_cpu)
    crowd.wait_for_line("idle")
    return crowd


def attach_crowd(rig: Rig, target: Target) -> list[Server]:
    """Each volume gets a writer and nine readers."""
    crowds = [start_crowd(rig, target, number == 0, 128) for number in range(CLIENTS_PER_VOLUME)]
    time.sleep(SETTLE_SECONDS)
    return crowds


def check_crowd(target: Target) -> None:
    log = target.server.output()
    if "ended the session" in log:
        raise Failed(f"a client did not stay attached:\n{log[-2000:]}")


def resident_kib(server: Server) -> int:
    """With the page tables."""
    process = Path(f"/proc/{server.process.pid}")
    total, counted = 0, True
    for line in (process / "smaps").read_text().splitlines():
        key, *rest = line.split()
        if not key.endswith(":"):
            counted = CLIENT_BUFFERS not in line
        elif key == "Rss:" and counted:
            total += int(rest[0])
    return total + int((process / "status").read_text().split("VmPTE:")[1].split()[0])


def descriptors(server: Server) -> int:
    return len(list(Path(f"/proc/{server.process.pid}/fd").iterdir()))


def cost(transport: str, volumes: int) -> Measure:
    def measure(rig: Rig) -> Sample:
        target = start_target(rig, transport, volumes)
        server, sessions = target.server, volumes * CLIENTS_PER_VOLUME
        kib, files = resident_kib(server), descriptors(server)
        attach_crowd(rig, target)
        cpu_seconds = server.cpu_seconds()
        time.sleep(rig.seconds)
        sample = {IDLE_CPU: 100 * (server.cpu_seconds() - cpu_seconds) / rig.seconds,
                  SESSION: (resident_kib(server) - kib) / sessions,
                  DESCRIPTORS: (descriptors(server) - files) / sessions}
        check_crowd(target)
        return sample

    return measure


def busy(transport: str, crowded: bool) -> Measure:
    def measure(rig: Rig) -> Sample:
        target = start_target(rig, transport, VOLUMES)
        # The timers of 1,000 clients would take much of the busy client's core, which those of
        # other machines do not. So they are paused, for less than the target's 30 s of patience.
        # That leaves out their keep-alives, whose cost the cases for memory show.
        crowds = attach_crowd(rig, target) if crowded else []
        try:
            for crowd in crowds:
                crowd.process.send_signal(signal.SIGSTOP)
            sample = ours.bench(rig, f"{target.address}/busy", ours.Load(), rig.client_cpu)
            check_crowd(target)
        finally:
            for crowd in crowds:
                crowd.process.kill()
        return sample

    return measure


def reconnect(transport: str, sessions: int) -> Measure:
    """A new target's processor time until each client of a killed one has read from it."""
    def measure(rig: Rig) -> Sample:
        target = start_target(rig, transport, sessions // CLIENTS_PER_VOLUME)
        crowds = []
        try:
            # Idle clients are paused. Their timers would take the others' core, and they would
            # reconnect before the count begins.
            for number in range(CLIENTS_PER_VOLUME):
                crowds.append(start_crowd(rig, target, number == 0, 1))
                crowds[-1].process.send_signal(signal.SIGSTOP)
            target.server.kill()
            target = start_target(rig, transport, target.volumes, target.address)
            cpu_seconds = target.server.cpu_seconds()
            # A tenth at a time, since one core cannot run all clients within their timeouts.
            for crowd in crowds:
                crowd.process.send_signal(signal.SIGUSR1)
                crowd.process.send_signal(signal.SIGCONT)
                crowd.wait_for_line("served")
                crowd.process.send_signal(signal.SIGSTOP)
            sample = {RECONNECT_CPU: 1000 * (target.server.cpu_seconds() - cpu_seconds)}
            check_crowd(target)
            return sample
        finally:
            for crowd in crowds:
                crowd.process.kill()

    return measure


def disks(transport: str, count: int) -> Measure:
    """A process whose disks each have a queue and a buffer."""
    def measure(rig: Rig) -> Sample:
        target = start_target(rig, transport, count)
        crowd = start_crowd(rig, target, True, 1)
        try:
            cpu_seconds = crowd.cpu_seconds()
            time.sleep(rig.seconds)
            sample = {CLIENT_IDLE_CPU: 100 * (crowd.cpu_seconds() - cpu_seconds) / rig.seconds,
                      THREADS: len(list(Path(f"/proc/{crowd.process.pid}/task").iterdir())),
                      ALL_DESCRIPTORS: descriptors(crowd),
                      MEMORY: resident_kib(crowd) / 1024,
                      OPEN_ALL: float(crowd.wait_for_line("opened").split()[1])}
            # It is paused, so that all disks find the new target at the same moment.
            crowd.process.send_signal(signal.SIGSTOP)
            target.server.kill()
            target = start_target(rig, transport, count, target.address)
            crowd.process.send_signal(signal.SIGUSR1)
            start = time.monotonic()
            crowd.process.send_signal(signal.SIGCONT)
            crowd.wait_for_line("served")
            sample[RECONNECT_ALL] = 1000 * (time.monotonic() - start)
            check_crowd(target)
            return sample
        finally:
            crowd.process.kill()

    return measure


def sparse(size_bytes: int) -> Measure:
    def measure(rig: Rig) -> Sample:
        start = time.monotonic()
        target = ours.start_target(rig, "tcp", f"file:{rig.scratch}/v.img,size={size_bytes}")
        info = json.loads(rig.run([rig.farblock, "info", target.address, "--json"]).output)
        if info["size_bytes"] != size_bytes:
            raise Failed(f"the volume has {info['size_bytes']} bytes, not {size_bytes}")
        return {OPEN: 1000 * (time.monotonic() - start)}

    return measure


CASES = [
    *(Case(f"scale-memory-{transport}", f"{transport}, 1,000 idle sessions after load",
           cost(transport, VOLUMES), {"a tenth": cost(transport, VOLUMES // 10)},
           [Goal(SESSION, at_most=256), Goal(SESSION, "a tenth", at_most=1.05),
            Goal(DESCRIPTORS, "a tenth", at_most=1.05), Goal(IDLE_CPU)])
      for transport in ("tcp", "tls", "shm")),
    *(Case(f"scale-busy-{transport}", f"{transport}, one busy session among 1,000 paused ones",
           busy(transport, True), {"alone": busy(transport, False)},
           [Goal(IOPS, "alone", at_least=0.9)])
      for transport in ("tcp", "shm")),
    # Linear growth gives 10, and a scan of all sessions at each event gives up to 100.
    *(Case(f"scale-reconnect-{transport}", f"{transport}, 4,000 sessions reconnect",
           reconnect(transport, 4000), {"400": reconnect(transport, 400)},
           [Goal(RECONNECT_CPU, "400", at_most=15)])
      for transport in ("tcp", "tls")),
    *(Case(f"scale-disks-{transport}", f"{transport}, 200 disks in one process",
           disks(transport, 200), {},
           [Goal(THREADS, at_most=3), Goal(ALL_DESCRIPTORS, at_most=1024), Goal(MEMORY),
            Goal(CLIENT_IDLE_CPU), Goal(OPEN_ALL), Goal(RECONNECT_ALL)])
      for transport in ("tcp", "shm")),
    Case("scale-sparse", "a target starts on a sparse volume of 16 TiB", sparse(2**44),
         {"1 MiB": sparse(2**20)}, [Goal(OPEN, at_most=200), Goal(OPEN, "1 MiB")]),
]
