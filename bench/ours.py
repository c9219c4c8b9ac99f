"""farblock's side of the cases for disks."""

import json
from dataclasses import dataclass
from pathlib import Path

from model import Sample, throughput
from rig import Rig, Server


@dataclass(frozen=True)
class Load:
    """What both sides of a case are asked to do."""

    pattern: str = "randread"
    io_bytes: int = 4096
    depth: int = 32


@dataclass(frozen=True)
class Daemon:
    server: Server
    address: str


def _start_daemon(rig: Rig, *arguments: object, cpu: int | None = None) -> Daemon:
    pin = [] if cpu is None else ["--cpu", str(cpu)]
    server = rig.start([rig.farblock, *arguments, *pin])
    return Daemon(server, server.wait_for_line("ready").split()[1])


def start_target(rig: Rig, transport: str, volume: str, cpu: int | None = None) -> Daemon:
    listen = f"shm:{rig.scratch}/target.sock" if transport == "shm" else "tcp://127.0.0.1:0"
    return _start_daemon(rig, "target", "--listen", listen, "--volume", f"v={volume}", cpu=cpu)


def start_bridge(rig: Rig, target: Daemon) -> Daemon:
    return _start_daemon(rig, "bridge", "--storage-server", target.address,
                         "--vhost", rig.scratch / "bridge.sock")


def _bench_command(rig: Rig, address: str, load: Load) -> list[object]:
    return [rig.farblock, "bench", address, "--pattern", load.pattern, "--io-size", load.io_bytes,
            "--depth", load.depth, "--json"]


def bench(rig: Rig, address: str, load: Load, cpu: int | None = None) -> Sample:
    pin = [] if cpu is None else ["--cpu", str(cpu)]
    done = rig.run([*_bench_command(rig, address, load), "--seconds", rig.seconds, *pin])
    report = json.loads(done.output)
    return throughput(report["iops"], load.io_bytes, load.depth, done.cpu_seconds,
                      report["operations"])


def verify(rig: Rig, address: str, load: Load, content: Path) -> None:
    """Fails the run unless the same load also gets the right data."""
    how = ["--verify"] if "write" in load.pattern else ["--storage-plain-content", str(content)]
    rig.run([*_bench_command(rig, address, load), "--seconds", 0.2, *how])


def direct(rig: Rig, transport: str, volume: str, load: Load, content: Path) -> Sample:
    """A client and a target, each pinned to a core. A ram volume is filled from `content`."""
    target = start_target(rig, transport, volume, rig.server_cpu)
    if volume.startswith("ram:"):
        rig.run([rig.farblock, "copy", content, target.address])
    sample = bench(rig, target.address, load, rig.client_cpu)
    verify(rig, target.address, load, content)
    return sample
