"""What a key costs: TLS on tcp, and nothing on shm."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ours
import peers
from model import BANDWIDTH, CPU, IOPS, LATENCY, P99, Case, Goal, Measure, Sample
from ours import Load
from rig import Failed, Rig, Unavailable

MIB = 2**20
SUM = "no key, plus the cipher"
LOADS = {"tls-read": ("4 KiB random read, depth 32", Load()),
         "tls-write": ("4 KiB random write, depth 32", Load("randwrite")),
         "tls-large": ("1 MiB random read, depth 4", Load("randread", MIB, depth=4)),
         "tls-large-write": ("1 MiB random write, depth 4", Load("randwrite", MIB, depth=4))}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--openssl", type=Path, metavar="FOLDER",
                        help="with libssl and libcrypto of another release of OpenSSL, for the "
                             "cases *-openssl")


def ram(transport: str, load: Load) -> Measure:
    return lambda rig: ours.on_ram(rig, transport, load, rig.data_file())


def plain_plus_cipher(load: Load) -> Measure:
    """As if each request took as long as on plain tcp, and then as long as in the cipher.

    Both ends run the cipher, each on its own core, so it counts once in the rate and twice in the
    processor time. The p99 is plain tcp's own.
    """
    def measure(rig: Rig) -> Sample:
        cipher = peers.floor(rig, "tls_floor", "cipher", load, one_core=True)
        plain = ram("tcp", load)(rig)
        iops = 1 / (1 / plain[IOPS] + 1 / cipher[IOPS])
        return {IOPS: iops, BANDWIDTH: iops * load.io_bytes / MIB, LATENCY: load.depth / iops * 1e6,
                CPU: plain[CPU] + 2 * cipher[CPU], P99: plain[P99]}

    return measure


@contextmanager
def libraries_from(folder: str) -> Iterator[None]:
    """The programs that start meanwhile look in `folder` first."""
    before = os.environ.get("LD_LIBRARY_PATH")
    os.environ["LD_LIBRARY_PATH"] = f"{folder}:{before}" if before else folder
    try:
        yield
    finally:
        del os.environ["LD_LIBRARY_PATH"]
        if before is not None:
            os.environ["LD_LIBRARY_PATH"] = before


def with_other_openssl(side: Measure) -> Measure:
    def measure(rig: Rig) -> Sample:
        if rig.options.openssl is None:
            raise Unavailable("name a folder with another OpenSSL's libraries in --openssl")
        folder = str(rig.options.openssl.resolve())
        with libraries_from(folder):
            loaded = rig.run(["ldd", rig.farblock]).output
            if not all(f"{folder}/{name}.so" in loaded for name in ("libssl", "libcrypto")):
                raise Failed(f"farblock does not load OpenSSL from {folder}:\n{loaded}")
            return side(rig)

    return measure


def keyed(name: str, title: str, load: Load, other_openssl: bool) -> Case:
    def side(measure: Measure) -> Measure:
        return with_other_openssl(measure) if other_openssl else measure

    def bare(rig: Rig) -> Sample:
        return peers.floor(rig, "tls_floor", "write" if load.writes else "read", load)

    return Case(f"{name}-openssl" if other_openssl else name,
                f"tcp with TLS{' from --openssl' if other_openssl else ''}, RAM, {title}",
                side(ram("tls", load)),
                {SUM: side(plain_plus_cipher(load)), "bare libssl": side(bare)},
                [Goal(IOPS, SUM, at_least=0.9), Goal(IOPS, "bare libssl")])


CASES = [
    *(keyed(name, title, load, other_openssl) for other_openssl in (False, True)
      for name, (title, load) in LOADS.items()),
    Case("shm-keyed", "shm with a key, RAM, 4 KiB random read, depth 32", ram("keyed-shm", Load()),
         {"no key": ram("shm", Load())}, [Goal(IOPS, "no key", at_least=0.95)]),
]
