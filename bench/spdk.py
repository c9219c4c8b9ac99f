"""SPDK as a peer: its NVMe/TCP target with spdk_nvme_perf, and its vhost-blk target.

It runs from the built tree that SPDK_DIR names. It needs no reserved huge pages, touches no PCI
device, has no RPC socket, listens only on 127.0.0.1, and keeps its files in the rig's scratch.
"""

import ctypes
import json
import math
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from model import P99, Sample, throughput
from ours import Load
from rig import Failed, Rig, Server, Service, Unavailable, free_port

MIB = 2**20
NQN = "nqn.2016-06.io.spdk:bench"
BLOCK_BYTES = 512
# Beside the disk, for SPDK's pools.
POOLS_MIB = 512
# Only for SPDK's own target. To farblock, a host that leaves without a shutdown has lost its claim.
NO_SHUTDOWN = "--no-shst-notification"
DIGESTS = ("--enable-tcp-hdgst", "--enable-tcp-ddgst")

# For each of SPDK's subsystems, the RPC methods that set it up, and their parameters.
Calls = dict[str, dict[str, dict[str, object]]]


@dataclass(frozen=True)
class Settings:
    """What is fastest for one load and not for another."""

    zero_copy_send: bool
    in_capsule_bytes: int = 4096


def best_settings(load: Load) -> Settings:
    """Found with SPDK 24.09 over loopback, by letting the candidates take turns.

    Faster for every load, and so always on: the transport's `zcopy`, which sends from and receives
    into the disk's own memory; `c2h_success`; the receive pipe; huge pages; perhaps quick ACKs.
    No faster: uring sockets at either end, zero-copy sends by the client, a second queue pair,
    socket buffers of 256 KiB or 4 MiB, a `max_io_size` of 64 KiB or 1 MiB, and I/O units of 1 MiB.
    The shared buffers are not used with `zcopy`.
    """
    if load.writes:
        # Fewer completions for each poll help less than the larger capsule, and not on top of it.
        return Settings(zero_copy_send=False, in_capsule_bytes=8192)
    return Settings(zero_copy_send=load.io_bytes < MIB)


def _program(name: str) -> tuple[Path, dict[str, str]]:
    """Its path, and the environment that it needs."""
    if not os.environ.get("SPDK_DIR"):
        raise Unavailable("SPDK_DIR is not set; set it to a built SPDK tree")
    tree = Path(os.environ["SPDK_DIR"]).resolve()
    path = tree / "build/bin" / name
    if not path.exists():
        raise Unavailable(f"{path} is missing; set SPDK_DIR to a built SPDK tree")
    return path, {"LD_LIBRARY_PATH": f"{tree}/build/lib:{tree}/dpdk/build/lib"}


def require() -> None:
    """Raises Unavailable if there is no spdk_nvme_perf."""
    _program("spdk_nvme_perf")


def _start(rig: Rig, name: str, calls: Calls, memory_mib: int, *flags: object) -> Server:
    program, env = _program(name)
    if rig.server_cpu == rig.client_cpu:
        raise Unavailable("it needs two cores")
    path = rig.scratch / "spdk.json"
    path.write_text(json.dumps({"subsystems": [
        {"subsystem": subsystem,
         "config": [{"method": method, "params": values} for method, values in methods.items()]}
        for subsystem, methods in calls.items()]}))
    return rig.start([
        program, "--json", path, "--no-pci", "--no-huge", "--no-rpc-server",
        "--disable-cpumask-locks", "--num-trace-entries", 0, "--limit-coredump",
        "--mem-size", memory_mib, "--cpumask", f"[{rig.server_cpu}]", *flags], rig.server_cpu, env)


def _aio_disk(path: Path) -> dict[str, dict[str, object]]:
    """SPDK opens the file with O_DIRECT."""
    return {"bdev_aio_create": {"name": "disk", "filename": str(path), "block_size": BLOCK_BYTES}}


def _target_calls(settings: Settings, size_bytes: int, port: int, file: Path | None) -> Calls:
    return {
        "sock": {
            "sock_set_default_impl": {"impl_name": "posix"},
            "sock_impl_set_options": {
                "impl_name": "posix", "enable_recv_pipe": True, "enable_quickack": True,
                "enable_zerocopy_send_server": settings.zero_copy_send}},
        "bdev": _aio_disk(file) if file else {"bdev_malloc_create": {
            "name": "disk", "block_size": BLOCK_BYTES, "num_blocks": size_bytes // BLOCK_BYTES}},
        "nvmf": {
            "nvmf_create_transport": {
                "trtype": "TCP", "max_queue_depth": 256, "zcopy": True, "c2h_success": True,
                "in_capsule_data_size": settings.in_capsule_bytes},
            "nvmf_create_subsystem": {"nqn": NQN, "allow_any_host": True},
            "nvmf_subsystem_add_ns": {"nqn": NQN, "namespace": {"bdev_name": "disk"}},
            "nvmf_subsystem_add_listener": {"nqn": NQN, "listen_address": {
                "trtype": "TCP", "adrfam": "IPv4", "traddr": "127.0.0.1", "trsvcid": str(port)}}},
    }


def _aligning_mib(least_mib: int) -> int:
    """A size of memory that DPDK maps at the start of a huge page, or else none can back it.

    DPDK 22.11 puts it after 46 pages, and after a table with 48 bytes and a bit for each page.
    """
    def pages_before(mib: int) -> int:
        return 46 + (mib * 256 * 48 + mib * 32) // 4096 + 1

    return next(mib for mib in count(least_mib) if pages_before(mib) % 512 == 0)


def _give_huge_pages(server: Server) -> None:
    """farblock's ram volumes get transparent huge pages, so SPDK's memory does too.

    With --no-huge that memory is a memfd, which no setting of glibc or of DPDK reaches.
    """
    process_madvise, madv_collapse = 440, 25
    maps = Path(f"/proc/{server.process.pid}/maps").read_text()
    syscall = ctypes.CDLL(None, use_errno=True).syscall
    process = os.pidfd_open(server.process.pid)
    try:
        for first, last in re.findall(r"^(\w+)-(\w+) .*memfd:nohuge", maps, re.MULTILINE):
            # The kernel gives up at the first range that has no page yet.
            for start in range(int(first, 16), int(last, 16), 2 * MIB):
                span = (ctypes.c_size_t * 2)(start, 2 * MIB)
                syscall(*map(ctypes.c_long, (process_madvise, process, ctypes.addressof(span), 1,
                                             madv_collapse, 0)))
    finally:
        os.close(process)
    totals = Path(f"/proc/{server.process.pid}/smaps_rollup").read_text()
    if not re.search(r"^ShmemPmdMapped: +[1-9]", totals, re.MULTILINE):
        print("bench/run: SPDK got no huge pages, and may be slower than it can be; that takes "
              "Linux 6.1, CAP_SYS_NICE and DPDK 22.11", file=sys.stderr)


def _perf_command(rig: Rig, port: str, load: Load, *flags: object) -> list[object]:
    # With a TCP address it leaves PCI alone.
    return [_program("spdk_nvme_perf")[0], "--no-huge", "--hugemem-size", 256,
            "--core-mask", hex(1 << rig.client_cpu), "--transport",
            f"trtype:TCP adrfam:IPv4 traddr:127.0.0.1 trsvcid:{port} subnqn:{NQN}",
            "--default-sock-impl", "posix",
            "--io-pattern", load.pattern, "--io-size", load.io_bytes, "--io-depth", load.depth,
            "--time", math.ceil(rig.seconds) + 60, *flags]


def target(rig: Rig, settings: Settings, file: Path | None = None) -> Service:
    """Pinned as farblock's is. Its disk is `file`, or else RAM, all of which is written."""
    def start() -> Service:
        port, env = free_port(), _program("spdk_nvme_perf")[1]
        server = _start(rig, "nvmf_tgt", _target_calls(settings, rig.size_bytes, port, file),
                        _aligning_mib((0 if file else rig.size_bytes // MIB) + POOLS_MIB))
        server.wait_for_port(port)
        fill = Load("read" if file else "write", 128 * 1024, 8)
        rig.run([*_perf_command(rig, str(port), fill, NO_SHUTDOWN),
                 "--number-ios", rig.size_bytes // fill.io_bytes], rig.client_cpu, env)
        _give_huge_pages(server)
        return Service(server, str(port))

    return rig.keep((settings, file), start)


def _is_working(client: Server) -> bool:
    return "Launching workers" in client.output()


def start_host(rig: Rig, port: str, load: Load) -> Server:
    """spdk_nvme_perf at work on the subsystem NQN, with no keep-alive. SIGINT ends it."""
    client = rig.start(["stdbuf", "--output=L", *_perf_command(rig, port, load, "--keepalive", 0)],
                       rig.client_cpu, _program("spdk_nvme_perf")[1])
    client.wait_until(lambda: _is_working(client))
    return client


def nvme_tcp(rig: Rig, load: Load, file: Path | None = None, flags: Sequence[str] = ()) -> Sample:
    """spdk_nvme_perf, with these `flags`, on SPDK's target."""
    return perf(rig, target(rig, best_settings(load), file).address, load, NO_SHUTDOWN, *flags)


def perf(rig: Rig, port: str, load: Load, *flags: object) -> Sample:
    """spdk_nvme_perf on the subsystem NQN of any target."""
    command = _perf_command(rig, port, load, "--enable-sw-latency-tracking", *flags)
    done = rig.watch(["stdbuf", "--output=L", *command], _is_working, rig.client_cpu,
                     _program("spdk_nvme_perf")[1])
    found = re.search(r"^Total +: +([\d.]+)", done.output, re.MULTILINE)
    p99 = re.search(r"^ *99\.0+% +: +([\d.]+)us", done.output, re.MULTILINE)
    if not found or not p99:
        raise Failed(f"spdk_nvme_perf printed no result:\n{done.output}")
    iops = float(found[1])
    return {**throughput(iops, load.io_bytes, load.depth, done.cores, iops), P99: float(p99[1])}


def vhost_blk(rig: Rig) -> Service:
    """Serves the data file, by Linux AIO: the uring driver was slower on tmpfs.

    blkio-bench cannot be its client. libblkio needs the protocol feature CONFIGURE_MEM_SLOTS, which
    DPDK's vhost library does not offer.
    """
    def start() -> Service:
        socket = rig.scratch / "spdk.sock"
        calls: Calls = {
            "bdev": _aio_disk(rig.data_file()),
            "vhost_blk": {"vhost_create_blk_controller": {
                "ctrlr": socket.name, "dev_name": "disk"}},
        }
        server = _start(rig, "vhost", calls, POOLS_MIB, "-S", rig.scratch)
        server.wait_until(lambda: "binding succeeded" in server.output())
        # It is slow to answer its first client, which must not count as CPU time for the I/O.
        rig.run([rig.farblock, "info", f"vhost:{socket}"])
        return Service(server, f"vhost:{socket}")

    return rig.keep("SPDK vhost", start)
