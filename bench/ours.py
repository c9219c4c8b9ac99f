"""farblock's side of the cases for disks."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from model import DAEMON_CPU, LATENCY, P99, Sample, throughput
from rig import SPARE_BYTES, Failed, Rig, Service

VERIFY_SECONDS = 0.1


@dataclass(frozen=True)
class Load:
    """What both sides of a case are asked to do."""

    pattern: str = "randread"
    io_bytes: int = 4096
    depth: int = 32
    queues: int = 1
    # Requests a second. With none, as many as the depth allows.
    rate: int | None = None

    @property
    def writes(self) -> bool:
        return "read" not in self.pattern


def _start_daemon(rig: Rig, *arguments: object, cpu: int | None = None) -> Service:
    pin = [] if cpu is None else ["--cpu", str(cpu)]
    server = rig.start([rig.farblock, *arguments, *pin])
    return Service(server, server.wait_for_line("ready").split()[1])


def start_target(rig: Rig, transport: str, volume: str, cpu: int | None = None,
                 name: str = "target", flags: Sequence[object] = ()) -> Service:
    listen = f"shm:{rig.scratch}/{name}.sock" if transport == "shm" else "tcp://127.0.0.1:0"
    return _start_daemon(rig, "target", "--listen", listen, "--volume", f"v={volume}", *flags,
                         cpu=cpu)


def start_bridge(rig: Rig, target: Service, name: str = "bridge",
                 flags: Sequence[object] = ()) -> Service:
    return _start_daemon(rig, "bridge", "--storage-server", target.address,
                         "--vhost", rig.scratch / f"{name}.sock", *flags)


def _bench_command(rig: Rig, address: str, load: Load, cpu: int | None) -> list[object]:
    return [rig.farblock, "bench", address, "--pattern", load.pattern, "--io-size", load.io_bytes,
            "--depth", load.depth, "--queues", load.queues, "--json",
            *([] if cpu is None else ["--cpu", cpu]),
            *([] if load.rate is None else ["--rate", load.rate])]


def bench(rig: Rig, address: str, load: Load, cpu: int | None = None) -> Sample:
    done = rig.run([*_bench_command(rig, address, load, cpu), "--seconds", rig.seconds])
    report = json.loads(done.output)
    sample = dict(throughput(report["iops"], load.io_bytes, load.depth * load.queues,
                             done.cpu_seconds, report["operations"]))
    if load.rate is not None:  # The queue is not kept full, so the rate does not give the latency.
        sample[LATENCY] = report["latency_us"]["mean"]
    return sample | {P99: report["latency_us"]["p99"],
                     DAEMON_CPU: 100 * done.server_cpu_seconds / report["seconds"]}


def _check(rig: Rig, address: str, load: Load, cpu: int | None, *how: object) -> None:
    """A mismatch shows in the exit status, which fails the run."""
    done = rig.run([*_bench_command(rig, address, load, cpu), "--seconds", VERIFY_SECONDS, *how])
    if json.loads(done.output)["verify"]["checked_bytes"] == 0:
        raise Failed(f"no data of {address} was verified:\n{done.output}")


def verify(rig: Rig, address: str, load: Load, *flags: object, cpu: int | None = None) -> None:
    """Writes stamps and reads them, at the size and depth of `load`. It spoils the volume."""
    _check(rig, address, replace(load, pattern="randrw"), cpu, "--verify", "--overwrite", *flags)


def compare(rig: Rig, address: str, load: Load, content: Path, cpu: int | None = None) -> None:
    """Fails the run unless the reads of `load` get what `content` holds."""
    _check(rig, address, load, cpu, "--storage-plain-content", content)


def _verify_direct(rig: Rig, transport: str, spare_volume: str, load: Load) -> None:
    target = start_target(rig, transport, spare_volume, rig.server_cpu, name="spare")
    verify(rig, target.address, load, cpu=rig.client_cpu)


def verify_bridged(rig: Rig, transport: str, load: Load) -> None:
    """With a target and a bridge of its own, to leave the data file as it is."""
    target = start_target(rig, transport, f"file:{rig.spare_file()}", name="spare")
    verify(rig, start_bridge(rig, target, name="spare-bridge").address, load)


def on_ram(rig: Rig, transport: str, load: Load, content: Path) -> Sample:
    """A client and a target, each pinned to a core, with a volume filled from `content`."""
    def start() -> Service:
        target = start_target(rig, transport, f"ram:{content.stat().st_size}", rig.server_cpu)
        rig.run([rig.farblock, "copy", content, target.address])
        return target

    address = rig.keep((transport, content, load.writes), start).address
    sample = bench(rig, address, load, rig.client_cpu)
    if load.writes:
        verify(rig, address, load, cpu=rig.client_cpu)
    else:
        compare(rig, address, load, content, rig.client_cpu)
        _verify_direct(rig, transport, f"ram:{SPARE_BYTES}", load)
    return sample


def on_disk(rig: Rig, transport: str, load: Load, folder: Path, target_cpu: int) -> Sample:
    """The same for reads of a file in `folder`, past the page cache."""
    path = rig.data_file(folder)
    address = start_target(rig, transport, f"file:{path},direct", target_cpu).address
    sample = bench(rig, address, load, rig.client_cpu)
    compare(rig, address, load, path, rig.client_cpu)
    _verify_direct(rig, transport, f"file:{rig.spare_file(folder)},direct", load)
    return sample
