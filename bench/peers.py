"""The floors and the other products that the cases for disks compare with."""

import json
import math
import os
import re
import signal
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from statistics import mean

import ours
from model import CPU, DAEMON_CPU, IOPS, P99, Measure, Sample, throughput
from ours import Client, Image, Load
from rig import ROOT, Core, Failed, Placement, Rig, Unavailable, free_port, need

# By what each adds to the name of a side.
PLACEMENTS = {"": Placement(),
              ", apart": Placement(client=Core.CLIENT, daemon=Core.SERVER, server=Core.CLIENT),
              ", one core": Placement(client=Core.CLIENT, daemon=Core.CLIENT, server=Core.CLIENT)}


def floor(rig: Rig, program: str, mode: str, load: Load, one_core: bool = False) -> Sample:
    """One of the floors in programs/."""
    if not one_core and mode != "copy" and rig.server_cpu == rig.client_cpu:
        raise Unavailable("it needs two cores")
    report = json.loads(rig.run([
        rig.program(program), mode, rig.size_bytes, load.io_bytes, load.depth,
        math.ceil(rig.seconds * 1000), rig.server_cpu,
        rig.server_cpu if one_core else rig.client_cpu, load.rate or 0]).output)
    sample = throughput(report["operations"] / report["seconds"], load.io_bytes, load.depth,
                        report["cpu_seconds"], report["operations"])
    if load.rate is None:
        return {**sample, P99: report["p99_us"]} if "p99_us" in report else sample
    return {IOPS: sample[IOPS], CPU: sample[CPU],
            DAEMON_CPU: 100 * report["server_cpu_seconds"] / report["seconds"]}


def io_demo(rig: Rig, load: Load) -> Sample:
    """UCX's storage demonstration, on active messages. Its data never leaves the cache."""
    port = free_port()
    # Of the thresholds, segment sizes and chunk sizes that were tried, these were the fastest.
    # Registering the buffers beforehand (-z) changed nothing.
    env = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo", "UCX_ZCOPY_THRESH": "1k"}
    if load.io_bytes >= 2**18:
        env |= {"UCX_TCP_TX_SEG_SIZE": "256k", "UCX_TCP_RX_SEG_SIZE": "256k"}
    common = [need("io_demo", "ucx-utils"), "-A", "-p", port, "-k", load.io_bytes,
              "-d", f"{load.io_bytes}:{load.io_bytes}"]
    rig.start(common, rig.server_cpu, env).wait_for_port(port)
    # It reports whole intervals only, and the first, in which it warms up, is left out.
    done = rig.watch([*common, "-o", "read", "-w", load.depth, "-a", load.depth, "-i", 0,
                      "-P", rig.seconds / 8, "127.0.0.1"],
                     lambda client: " MBs " in client.output(), rig.client_cpu, env, status=255)
    rates = [float(rate) for rate in re.findall(r"\| read ([\d.e+]+) MBs", done.output)[1:]]
    if not rates:
        raise Failed(f"io_demo printed no result:\n{done.output}")
    iops = mean(rates) * 2**20 / load.io_bytes
    return throughput(iops, load.io_bytes, load.depth, done.cores, iops)


def iperf3(rig: Rig, load: Load, zero_copy: bool) -> Sample:
    """One stream from server to client, sent from and received into one buffer.

    `zero_copy` sends with sendfile(2). Fixed socket buffers and shorter writes were no faster.
    """
    port = free_port()
    program = need("iperf3", "iperf3")
    rig.start([program, "--server", "--bind", "127.0.0.1", "--port", port],
              rig.server_cpu).wait_for_port(port)
    done = rig.run([program, "--client", "127.0.0.1", "--port", port, "--reverse", "--json",
                    "--length", load.io_bytes, "--time", math.ceil(rig.seconds),
                    *(["--zerocopy"] if zero_copy else [])], rig.client_cpu)
    received = json.loads(done.output)["end"]["sum_received"]
    operations = received["bytes"] / load.io_bytes
    return throughput(operations / received["seconds"], load.io_bytes, load.depth,
                      done.cpu_seconds, operations)


def fio(rig: Rig, path: Path, load: Load, batch: int) -> Sample:
    """Local direct I/O through io_uring. CPU time counts fio's start-up too.

    A submission thread on the other core (sqthread_poll) was slower, and hipri needs a driver with
    polled queues. The tunable and the alignment give large buffers huge pages, as farblock's have.
    """
    done = rig.run([
        need("fio", "fio"), "--name=local", f"--filename={path}", "--direct=1",
        *([] if load.writes else ["--readonly"]), "--lat_percentiles=1",
        "--ioengine=io_uring", "--registerfiles", "--fixedbufs", f"--rw={load.pattern}",
        f"--bs={load.io_bytes}", f"--iodepth={load.depth}", f"--iodepth_batch_submit={batch}",
        f"--iodepth_batch_complete_max={batch}", "--norandommap", "--randrepeat=0",
        "--time_based", f"--runtime={math.ceil(rig.seconds * 1000)}ms", "--output-format=json",
        *([f"--iomem_align={2**21}"] if load.io_bytes >= 2**18 else [])],
        rig.client_cpu, {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"})
    job = json.loads(done.output)["jobs"][0]["write" if load.writes else "read"]
    return {**throughput(job["iops"], load.io_bytes, load.depth, done.cpu_seconds,
                         job["total_ios"]),
            P99: job["lat_ns"]["percentile"]["99.000000"] / 1000}


@cache
def _libblkio() -> Path:
    got = subprocess.run([ROOT / "scripts/get-libblkio"], capture_output=True, text=True,
                         check=False)
    if got.returncode != 0:
        raise Unavailable(f"scripts/get-libblkio failed: {got.stderr.strip()}")
    return Path(got.stdout.strip())


def blkio_bench(rig: Rig, socket: Path, load: Load, cpu: int | None = None) -> Sample:
    """The outside client of both the bridge and qemu-storage-daemon. It sleeps when it waits."""
    seconds = math.ceil(rig.seconds)
    done = rig.run([_libblkio() / "bin/blkio-bench", f"--readwrite={load.pattern}",
                    f"--blocksize={load.io_bytes}", f"--iodepth={load.depth}",
                    f"--runtime={seconds}", "virtio-blk-vhost-user", f"path={socket}"],
                   cpu, patience_seconds=3)
    iops = json.loads(done.output)["aggregate"]["kiops"] * 1000
    return throughput(iops, load.io_bytes, load.depth, done.cpu_seconds, iops * seconds)


def blkio_client(rig: Rig, address: str, load: Load, cpu: int | None = None) -> Sample:
    """blkio-bench as a Client. It gives no percentiles, and cannot be paced."""
    return blkio_bench(rig, Path(address.removeprefix("vhost:")), load, cpu)


def start_storage_daemon_of(rig: Rig, blockdevs: Sequence[str], iothreads: int,
                            placement: Placement) -> list[Path]:
    """Gives each disk's socket. Iothreads poll for the default time: 0 and 1 ms were no faster."""
    # A new one for each run: 7.2 sometimes refuses connections after a busy client has left.
    pid_file = rig.scratch / "daemon.pid"
    sockets = [rig.scratch / f"daemon-{n}.sock" for n in range(len(blockdevs))]
    command = [need("qemu-storage-daemon", "qemu-system-common"), "--pidfile", str(pid_file)]
    for n in range(iothreads):
        command += ["--object", f"iothread,id=io{n}"]
    for n, (blockdev, socket) in enumerate(zip(blockdevs, sockets)):
        command += ["--blockdev", f"node-name=disk{n},{blockdev}", "--export",
                    f"vhost-user-blk,id=export{n},node-name=disk{n},iothread=io{n % iothreads},"
                    f"writable=on,addr.type=unix,addr.path={socket}"]
    # In that state it ignores SIGTERM too.
    daemon = rig.start(command, rig.cpu(placement.daemon), ends_on=signal.SIGKILL)
    daemon.wait_until(pid_file.exists)
    return sockets


def start_storage_daemon(rig: Rig, blockdev: str, placement: Placement) -> Path:
    return start_storage_daemon_of(rig, [blockdev], 1, placement)[0]


def file_blockdev(rig: Rig, aio: str, path: Path | None = None, direct: bool = False) -> str:
    """A file, by default the data file, for start_storage_daemon()."""
    path, direct = path or rig.data_file(), direct or aio == "native"
    if direct:
        try:
            os.close(os.open(path, os.O_RDONLY | os.O_DIRECT))
        except OSError as error:
            raise Unavailable("it needs O_DIRECT, which tmpfs has since Linux 6.6") from error
    return f"driver=file,filename={path},aio={aio}{',cache.direct=on' if direct else ''}"


def nbdkit_blockdev(rig: Rig, threads: int, placement: Placement, path: Path | None = None) -> str:
    """The same through an nbdkit, which it starts."""
    port = free_port()
    rig.start([need("nbdkit", "nbdkit"), "--foreground", "--ipaddr", "127.0.0.1", "--port", port,
               "--threads", threads, "file", path or rig.data_file()],
              rig.cpu(placement.server)).wait_for_port(port)
    return f"driver=nbd,server.type=inet,server.host=127.0.0.1,server.port={port}"


def storage_daemon_on_file(rig: Rig, load: Load, aio: str, placement: Placement,
                           image: Image = Image(), client: Client = blkio_client) -> Sample:
    blockdev = file_blockdev(rig, aio, image.prepare(rig, load), image.direct)
    socket = start_storage_daemon(rig, blockdev, placement)
    return client(rig, f"vhost:{socket}", load, rig.cpu(placement.client))


def storage_daemon_on_nbdkit(rig: Rig, load: Load, threads: int, placement: Placement,
                             image: Image = Image(), client: Client = blkio_client) -> Sample:
    blockdev = nbdkit_blockdev(rig, threads, placement, image.prepare(rig, load))
    socket = start_storage_daemon(rig, blockdev, placement)
    return client(rig, f"vhost:{socket}", load, rig.cpu(placement.client))


def storage_daemons(load: Load, image: Image = Image(), client: Client = ours.bench,
                    aios: Sequence[str] = ()) -> dict[str, Measure]:
    """A side for each place and each kind of I/O, so that a goal can name the best of them.

    Linux AIO ("native") needs O_DIRECT, so it cannot serve a disk's page cache.
    """
    def side(aio: str, placement: Placement) -> Measure:
        return lambda rig: storage_daemon_on_file(rig, load, aio, placement, image, client)

    cached = image.on_disk and not image.direct
    return {f"qemu-storage-daemon, {aio}{place}": side(aio, placement)
            for aio in aios or ("io_uring", "threads" if cached else "native")
            for place, placement in PLACEMENTS.items()}


def storage_daemons_on_nbdkit(load: Load, image: Image = Image(), client: Client = ours.bench,
                              threads: Sequence[int] = (1, 16)) -> dict[str, Measure]:
    """The same for each number of nbdkit's threads. Nothing is encrypted."""
    def side(count: int, placement: Placement) -> Measure:
        return lambda rig: storage_daemon_on_nbdkit(rig, load, count, placement, image, client)

    return {f"qemu-storage-daemon, nbdkit --threads {count}{place}": side(count, placement)
            for count in threads for place, placement in PLACEMENTS.items()}
