"""farblock's side of the cases for disks.

A transport is "shm" or "tcp", or with a key "keyed-shm" or "tls". A route is how a bridge reaches
its volume: a transport, or "local" for no target.
"""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from model import DAEMON_CPU, LATENCY, P99, Sample, throughput
from rig import SPARE_BYTES, TMPFS, Failed, Rig, Service

VERIFY_SECONDS = 0.1
LOCAL = "local"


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


@dataclass(frozen=True)
class Image:
    """The file that both sides of a case serve."""

    # In --disk-folder, and not on tmpfs.
    on_disk: bool = False
    # Past the page cache.
    direct: bool = False
    # The size of the writes that make the file, and so of its folios in the page cache.
    written_by_bytes: int = 2**20

    def folder(self, rig: Rig) -> Path:
        return Path(rig.options.disk_folder) if self.on_disk else TMPFS

    def prepare(self, rig: Rig, load: Load) -> Path:
        """Call it for each run: no side may pay for the pages that another dirtied or evicted."""
        name = "written.img" if load.writes else "data.img"
        if self.written_by_bytes != Image.written_by_bytes:
            name = f"{self.written_by_bytes}-{name}"
        path = rig.random_file(name, rig.size_bytes, self.folder(rig), self.written_by_bytes)
        if self.on_disk:
            with path.open("rb", buffering=0) as file:
                os.fsync(file.fileno())
                if self.direct:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                while not self.direct and file.read(2**20):
                    pass
        return path

    def spec(self, path: Path) -> str:
        return f"file:{path}{',direct' if self.direct else ''}"


# Puts a load on the disk at an address: bench(), or peers.blkio_client().
Client = Callable[[Rig, str, Load, int | None], Sample]


def key_flags(rig: Rig, transport: str) -> list[object]:
    """For both ends of the transport."""
    if transport not in ("tls", "keyed-shm"):
        return []
    path = rig.lasting_path("bench.key")
    if not path.exists():
        rig.run([rig.farblock, "keygen", path])
    return ["--key-file", path]


def start_daemon(rig: Rig, *arguments: object, cpu: int | None = None) -> Service:
    pin = [] if cpu is None else ["--cpu", str(cpu)]
    server = rig.start([rig.farblock, *arguments, *pin])
    return Service(server, server.wait_for_line("ready").split()[1])


def start_target(rig: Rig, transport: str, volume: str, cpu: int | None = None,
                 name: str = "target", flags: Sequence[object] = ()) -> Service:
    listen = f"shm:{rig.scratch}/{name}.sock" if transport.endswith("shm") else "tcp://127.0.0.1:0"
    return start_daemon(rig, "target", "--listen", listen, "--volume", f"v={volume}",
                        *key_flags(rig, transport), *flags, cpu=cpu)


def start_bridge(rig: Rig, target: Service, name: str = "bridge",
                 flags: Sequence[object] = ()) -> Service:
    return start_daemon(rig, "bridge", "--storage-server", target.address,
                        "--vhost", rig.scratch / f"{name}.sock", *flags)


def start_disk(rig: Rig, route: str, volume: str, name: str = "disk",
               flags: Sequence[object] = ()) -> Service:
    """A bridge, and a target unless the route is local. Each of them gets the `flags`."""
    if route == LOCAL:
        return start_daemon(rig, "bridge", "--disk", f"{rig.scratch}/{name}.sock={volume}", *flags)
    target = start_target(rig, route, volume, name=f"{name}-target", flags=flags)
    return start_bridge(rig, target, name, [*key_flags(rig, route), *flags])


def bench_command(rig: Rig, address: str, load: Load, cpu: int | None = None) -> list[object]:
    return [rig.farblock, "bench", address, "--pattern", load.pattern, "--io-size", load.io_bytes,
            "--depth", load.depth, "--queues", load.queues, "--json",
            *(["--overwrite"] if load.writes else []),
            *([] if cpu is None else ["--cpu", cpu]),
            *([] if load.rate is None else ["--rate", load.rate])]


def bench(rig: Rig, address: str, load: Load, cpu: int | None = None,
          flags: Sequence[object] = ()) -> Sample:
    done = rig.run([*bench_command(rig, address, load, cpu), "--seconds", rig.seconds, *flags])
    report = json.loads(done.output)
    sample = dict(throughput(report["iops"], load.io_bytes, load.depth * load.queues,
                             done.cpu_seconds, report["operations"]))
    if load.rate is not None:  # The queue is not kept full, so the rate does not give the latency.
        sample[LATENCY] = report["latency_us"]["mean"]
    return sample | {P99: report["latency_us"]["p99"],
                     DAEMON_CPU: 100 * done.server_cpu_seconds / report["seconds"]}


def _check(rig: Rig, address: str, load: Load, cpu: int | None, *how: object) -> None:
    """A mismatch shows in the exit status, which fails the run."""
    done = rig.run([*bench_command(rig, address, load, cpu), "--seconds", VERIFY_SECONDS, *how])
    if json.loads(done.output)["verify"]["checked_bytes"] == 0:
        raise Failed(f"no data of {address} was verified:\n{done.output}")


def verify(rig: Rig, address: str, load: Load, *flags: object, cpu: int | None = None) -> None:
    """Writes stamps and reads them, at the size and depth of `load`. It spoils the volume."""
    _check(rig, address, replace(load, pattern="randrw", rate=None), cpu, "--verify", *flags)


def compare(rig: Rig, address: str, load: Load, content: Path, cpu: int | None = None,
            flags: Sequence[object] = ()) -> None:
    """Fails the run unless reads at the size and depth of `load` get what `content` holds."""
    _check(rig, address, replace(load, pattern="randread", rate=None), cpu,
           "--storage-plain-content", content, *flags)


def _verify_direct(rig: Rig, transport: str, spare_volume: str, load: Load) -> None:
    target = start_target(rig, transport, spare_volume, rig.server_cpu, name="spare")
    verify(rig, target.address, load, *key_flags(rig, transport), cpu=rig.client_cpu)


def verify_bridged(rig: Rig, route: str, load: Load, image: Image = Image()) -> None:
    """With daemons of its own, to leave the data file as it is."""
    volume = image.spec(rig.spare_file(image.folder(rig)))
    verify(rig, start_disk(rig, route, volume, "spare").address, load)


def bridged(rig: Rig, route: str, load: Load, image: Image = Image(),
            client: Client = bench) -> Sample:
    """A verified run through a bridge, with default settings and nothing pinned."""
    path = image.prepare(rig, load)
    address = start_disk(rig, route, image.spec(path)).address
    sample = client(rig, address, load, None)
    compare(rig, address, load, path)
    if load.writes:
        verify(rig, address, load)
    else:
        verify_bridged(rig, route, load, image)
    return sample


def on_ram(rig: Rig, transport: str, load: Load, content: Path) -> Sample:
    """A client and a target, each pinned to a core, with a volume filled from `content`."""
    key = key_flags(rig, transport)

    def start() -> Service:
        target = start_target(rig, transport, f"ram:{content.stat().st_size}", rig.server_cpu)
        rig.run([rig.farblock, "copy", content, target.address, *key])
        return target

    libraries = os.environ.get("LD_LIBRARY_PATH")
    address = rig.keep((transport, content, load.writes, libraries), start).address
    sample = bench(rig, address, load, rig.client_cpu, key)
    if load.writes:
        verify(rig, address, load, *key, cpu=rig.client_cpu)
    else:
        compare(rig, address, load, content, rig.client_cpu, key)
        _verify_direct(rig, transport, f"ram:{SPARE_BYTES}", load)
    return sample


def on_disk(rig: Rig, transport: str, load: Load, folder: Path, target_cpu: int) -> Sample:
    """The same for reads of a file in `folder`, past the page cache."""
    path, key = rig.data_file(folder), key_flags(rig, transport)
    address = start_target(rig, transport, f"file:{path},direct", target_cpu).address
    sample = bench(rig, address, load, rig.client_cpu, key)
    compare(rig, address, load, path, rig.client_cpu, key)
    _verify_direct(rig, transport, f"file:{rig.spare_file(folder)},direct", load)
    return sample
