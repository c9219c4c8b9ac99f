"""`farblock copy` against `nbdcopy --flush` with nbdkit's file plugin, on TCP. Nothing is pinned.

Each run times a whole command, with its set-up, and compares the result with the source. nbdcopy
gives each connection 128 MiB at a time, so more than two help it only with a larger --size-mib.
"""

import os
import random
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from model import BANDWIDTH, Case, Goal, Measure, Metric, Sample
from rig import TMPFS, Command, Failed, Rig, Server, Unavailable, free_port, need

SECONDS = Metric("seconds")
CPU_SECONDS = Metric("CPU seconds")

SPARSE_BYTES = 2**40
SPARSE_PIECES = 16
PIECE_BYTES = 2**20

# Often the fastest on loopback, and far the slowest over a distance.
ONE_CONNECTION = " -C 1"
# By what each adds to the name of a side.
NBDCOPY_FLAGS: dict[str, Sequence[str]] = {
    "": (),
    ONE_CONNECTION: ("--connections=1",),
    " -C 4": ("--connections=4", "--threads=4"),
    " -C 8, 1 MiB": ("--connections=8", "--threads=8", "--request-size=1048576"),
}


@dataclass(frozen=True)
class Job:
    from_volume: bool
    to_volume: bool
    round_trip_ms: int = 0
    sparse: bool = False
    # The destination is in --disk-folder, and not on tmpfs.
    to_disk: bool = False


@dataclass(frozen=True)
class Network:
    """Commands with the prefix reach a server on `listen_host` at `host`."""

    prefix: Command = ()
    listen_host: str = "127.0.0.1"
    host: str = "127.0.0.1"
    # Its processor time counts for no side.
    delay_line: Server | None = None

    def cpu_seconds(self) -> float:
        return self.delay_line.cpu_seconds() if self.delay_line else 0


def start_network(rig: Rig, round_trip_ms: int) -> Network:
    """Loopback, or a new network namespace whose only link is programs/delay_line.cpp."""
    if round_trip_ms == 0:
        return Network()
    ip = need("ip", "iproute2")
    unshare = [need("unshare", "util-linux"), "--map-root-user", "--net"]
    if subprocess.run([*unshare, ip, "tuntap", "add", "mode", "tun"], capture_output=True,
                      check=False).returncode != 0:
        raise Unavailable("it needs a network namespace and /dev/net/tun; run it as root")
    line = rig.start([*unshare, rig.program("delay_line"), "far", round_trip_ms])
    line.wait_for_line("ready")
    prefix = [need("nsenter", "util-linux"), "--target", line.process.pid, "--user", "--net",
              "--preserve-credentials"]
    rig.run([*prefix, ip, "address", "add", "192.0.2.1/24", "dev", "far"])
    rig.run([*prefix, ip, "link", "set", "far", "txqueuelen", 10_000, "up"])
    return Network(prefix, "192.0.2.1", "192.0.2.2", line)


def sparse_file(rig: Rig) -> Path:
    path = rig.lasting_path("sparse.img")
    if not path.exists():
        with path.open("wb") as file:
            file.truncate(SPARSE_BYTES)
            for piece in random.Random(1).sample(range(SPARSE_BYTES // PIECE_BYTES), SPARSE_PIECES):
                file.seek(piece * PIECE_BYTES)
                file.write(os.urandom(PIECE_BYTES))
    return path


def pieces_with_data(path: Path) -> Iterator[tuple[int, bytes]]:
    zeros = bytes(PIECE_BYTES)
    with path.open("rb", buffering=0) as file:
        offset = 0
        while True:
            try:
                offset = file.seek(offset, os.SEEK_DATA) // PIECE_BYTES * PIECE_BYTES
            except OSError:  # No data follows.
                break
            if (piece := os.pread(file.fileno(), PIECE_BYTES, offset)) != zeros:
                yield offset, piece
            offset += PIECE_BYTES
        yield file.seek(0, os.SEEK_END), b""


def serve_with_farblock(rig: Rig, network: Network, path: Path) -> str:
    target = rig.start([*network.prefix, rig.farblock, "target", "--insecure", "--listen",
                        f"tcp://{network.listen_host}:0", "--volume", f"v=file:{path}"])
    return target.wait_for_line("ready").split()[1].replace(network.listen_host, network.host)


def serve_with_nbdkit(rig: Rig, network: Network, path: Path) -> str:
    port = free_port()
    pid_file = rig.scratch / f"nbdkit-{port}.pid"
    rig.start([*network.prefix, need("nbdkit", "nbdkit"), "--foreground", "--pidfile", pid_file,
               "--ipaddr", network.listen_host, "--port", port, "file", path]
              ).wait_until(pid_file.exists)
    return f"nbd://{network.host}:{port}"


def side(job: Job, nbdcopy_flags: Sequence[str] | None = None) -> Measure:
    def measure(rig: Rig) -> Sample:
        command: Command = [rig.farblock, "copy"]
        serve = serve_with_farblock
        if nbdcopy_flags is not None:
            command = [need("nbdcopy", "libnbd-bin"), "--flush", *nbdcopy_flags]
            serve = serve_with_nbdkit
        source = sparse_file(rig) if job.sparse else rig.data_file()
        copy = rig.lasting_path("copy.img", Path(rig.options.disk_folder) if job.to_disk else TMPFS)
        rig.after_run(lambda: copy.unlink(missing_ok=True))
        if job.to_volume:
            with copy.open("wb") as file:
                file.truncate(source.stat().st_size)
        network = start_network(rig, job.round_trip_ms)
        ends = [serve(rig, network, source) if job.from_volume else source,
                serve(rig, network, copy) if job.to_volume else copy]

        start, network_before = time.monotonic(), network.cpu_seconds()
        done = rig.run([*network.prefix, *command, *ends])
        seconds = time.monotonic() - start
        sample = {SECONDS: seconds,
                  CPU_SECONDS: done.cpu_seconds - (network.cpu_seconds() - network_before)}
        # Only the last pair has no data, so neither file can have more pieces than the other.
        if not copy.exists() or any(
                a != b for a, b in zip(pieces_with_data(source), pieces_with_data(copy))):
            raise Failed(f"{command[0]} made a copy that differs from its source")
        return sample if job.sparse else {BANDWIDTH: rig.size_bytes / 2**20 / seconds, **sample}

    return measure


def case(name: str, title: str, job: Job) -> Case:
    peers = {f"nbdcopy{words}": side(job, flags) for words, flags in NBDCOPY_FLAGS.items()
             if not (job.sparse and flags) and not (job.round_trip_ms and words == ONE_CONNECTION)}
    goals = ([Goal(SECONDS, at_most=1), Goal(SECONDS, tuple(peers))] if job.sparse
             else [Goal(BANDWIDTH, tuple(peers), at_least=1)])
    return Case(name, title, side(job), peers, [*goals, Goal(CPU_SECONDS, tuple(peers))])


def cases(way: str, title: str, from_volume: bool, to_volume: bool) -> Iterator[Case]:
    yield case(f"copy-{way}", f"{title}, tmpfs, loopback", Job(from_volume, to_volume))
    for ms in (10, 40):
        yield case(f"copy-{way}-{ms}ms", f"{title}, tmpfs, round trip of {ms} ms",
                   Job(from_volume, to_volume, round_trip_ms=ms))
    yield case(f"copy-{way}-disk", f"{title}, from tmpfs to a disk, loopback",
               Job(from_volume, to_volume, to_disk=True))
    yield case(f"copy-{way}-sparse", f"{title}, 1 TiB that holds 16 MiB, tmpfs, loopback",
               Job(from_volume, to_volume, sparse=True))


CASES = [
    *cases("in", "Copy a file to a volume", False, True),
    *cases("out", "Copy a volume to a file", True, False),
    *cases("between", "Copy a volume to a volume", True, True),
]
