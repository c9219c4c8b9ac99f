"""A target on a second host over rdma://, against what perftest gets from the same link.

    bench/run 'rdma-*' --rdma-host 192.0.2.7

That host needs farblock and perftest on its PATH, and is reached by ssh.
"""

import argparse
import json
import math
import re
import shlex
import time

from model import BANDWIDTH, IOPS, LATENCY, Case, Goal, Metric, Sample
from rig import Command, Failed, Rig, Server, Unavailable, free_port, need

# Ending ssh sends the remote command no signal, so it watches whether its output is still read.
WATCHED = ("{} & server=$!; trap 'kill $server' EXIT; trap exit TERM PIPE; "
           "while kill -0 $server && echo; do sleep 0.2; done")
# perftest's server gives no sign that it listens.
CONNECT_ATTEMPTS = 20
RETRY_SECONDS = 0.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("a second host, for the rdma-* cases")
    group.add_argument("--rdma-host", metavar="IP", help="the IPv4 address of its RDMA device")
    group.add_argument("--remote-shell", metavar="COMMAND",
                       help="runs its last argument on that host (ssh IP)")
    group.add_argument("--remote-farblock", metavar="PATH", default="farblock",
                       help="the program on that host (farblock)")


def start_remotely(rig: Rig, command: Command) -> Server:
    options = rig.options
    shell = shlex.split(options.remote_shell or "") or [
        need("ssh", "openssh-client"), "-o", "BatchMode=yes", options.rdma_host]
    return rig.start([*shell, WATCHED.format(shlex.join(str(word) for word in command))])


def host_of(rig: Rig) -> str:
    if not rig.options.rdma_host:
        raise Unavailable("name a second host with --rdma-host")
    return str(rig.options.rdma_host)


def reads(rig: Rig, io_bytes: int, depth: int) -> Sample:
    listen = f"rdma://{host_of(rig)}:0"
    target = start_remotely(rig, [rig.options.remote_farblock, "target", "--listen", listen,
                                  "--insecure", "--volume", f"bench=ram:{rig.size_bytes}"])
    address = target.wait_for_line("ready").split()[1]
    flags = ["--pattern", "randread", "--io-size", io_bytes, "--depth", depth,
             "--seconds", rig.seconds, "--json"]
    result = json.loads(rig.run([rig.farblock, "bench", address, *flags], rig.client_cpu).output)
    return {IOPS: result["iops"], BANDWIDTH: result["bytes_per_second"] / 2**20,
            LATENCY: result["latency_us"]["mean"]}


def perftest(rig: Rig, program: str, size_bytes: int, *more: object) -> float:
    """Its operations per second, from their count.

    Its own figures rest on a calibration of the cycle counter, which fails on a busy machine.
    """
    seconds = math.ceil(rig.seconds)
    flags = ["--rdma_cm", "--CPU-freq", "--port", free_port(), "--size", size_bytes,
             "--duration", seconds, "--margin", 0, *more]
    output = run_pair(rig, program, flags)
    row = re.search(rf"^\s*{size_bytes}\s+([1-9]\d*)\s", output, re.MULTILINE)
    if not row:
        raise Failed(f"{program} measured nothing; try more --seconds:\n{output}")
    return int(row[1]) / seconds


def run_pair(rig: Rig, program: str, flags: Command) -> str:
    """Runs perftest's server there and its client here; what the client printed."""
    host = host_of(rig)
    local = need(program, "perftest")
    server = start_remotely(rig, [program, *flags])
    for _ in range(CONNECT_ATTEMPTS):
        time.sleep(RETRY_SECONDS)
        try:
            return rig.run([local, *flags, host], rig.client_cpu).output
        except Failed as error:
            problem = str(error)
        if server.process.poll() is not None:
            break
    raise Failed(f"{problem}\nOn {host}:\n{server.output().strip()}")


def against_writes(name: str, io_bytes: int, depth: int, metric: Metric) -> Case:
    """A read of a volume is an RDMA write by the target."""
    def link(rig: Rig) -> Sample:
        flags = ["--tx-depth", depth, "--cq-mod", 1 + depth // 32]
        rate = perftest(rig, "ib_write_bw", io_bytes, *flags)
        return {IOPS: rate, BANDWIDTH: rate * io_bytes / 2**20}

    return Case(name, f"rdma to a second host, RAM, {io_bytes >> 10} KiB reads, depth {depth}",
                lambda rig: reads(rig, io_bytes, depth), {"ib_write_bw": link},
                [Goal(metric, "ib_write_bw")], on_request=True)


def read_latency(rig: Rig) -> Sample:
    return {LATENCY: 1e6 / perftest(rig, "ib_read_lat", 4096)}


CASES = [
    against_writes("rdma-bandwidth", 64 * 1024, 16, BANDWIDTH),
    against_writes("rdma-iops", 4096, 32, IOPS),
    Case("rdma-latency", "rdma to a second host, RAM, 4 KiB reads, depth 1",
         lambda rig: reads(rig, 4096, 1), {"ib_read_lat": read_latency},
         [Goal(LATENCY, "ib_read_lat")], on_request=True),
]
