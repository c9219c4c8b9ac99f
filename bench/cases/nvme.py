"""farblock's NVMe/TCP target against SPDK's. spdk_nvme_perf is the host of both.

It does not compare the data that it reads, except by the digests.
"""

import signal
from collections.abc import Sequence

import ours
import spdk
from cases import idle
from model import CPU, IOPS, Case, Goal, Sample
from ours import Image, Load
from rig import STOP_SECONDS, Failed, Rig, Service

# Every case has to be level with SPDK, and aims to be a quarter faster.
FLOOR, GOAL = 1, 1.25
DIRECT = Image(on_disk=True, direct=True)
# Those that can share their kept servers follow each other.
LOADS = {
    "read-1": ("4 KiB random read, depth 1", Load(depth=1)),
    "read-32": ("4 KiB random read, depth 32", Load()),
    "large": ("1 MiB random read, depth 4", Load(io_bytes=2**20, depth=4)),
    "write-1": ("4 KiB random write, depth 1", Load("randwrite", depth=1)),
    "write-32": ("4 KiB random write, depth 32", Load("randwrite")),
}


def start_target(rig: Rig, volume: str) -> Service:
    """Its address is that of its native listener."""
    return ours.start_target(rig, "tcp", f"{volume},nqn={spdk.NQN}", rig.server_cpu,
                             flags=["--listen", "nvme+tcp://127.0.0.1:0"])


def nvme_port(target: Service) -> str:
    words = target.server.wait_for_line("ready").split()
    return next(word for word in words if word.startswith("nvme+tcp:")).rpartition(":")[2]


def ram_target(rig: Rig) -> Service:
    def start() -> Service:
        target = start_target(rig, f"ram:{rig.size_bytes}")
        rig.run([rig.farblock, "copy", rig.data_file(), target.address])
        return target

    return rig.keep("farblock for NVMe", start)


def compared(name: str, title: str, load: Load, on_file: bool, flags: Sequence[str]) -> Case:
    def farblock(rig: Rig) -> Sample:
        spdk.require()
        target = (start_target(rig, DIRECT.spec(DIRECT.prepare(rig, load))) if on_file
                  else ram_target(rig))
        return spdk.perf(rig, nvme_port(target), load, *flags)

    def peer(rig: Rig) -> Sample:
        return spdk.nvme_tcp(rig, load, DIRECT.prepare(rig, load) if on_file else None, flags)

    return Case(name, title, farblock, {"SPDK": peer},
                [Goal(IOPS, "SPDK", at_least=FLOOR), Goal(IOPS, "SPDK", at_least=GOAL),
                 Goal(CPU, "SPDK")])


def with_an_idle_host(rig: Rig) -> Sample:
    """spdk_nvme_perf cannot rest, so it is suspended in the middle of its work."""
    spdk.require()
    target = start_target(rig, f"file:{rig.data_file()}")
    host = spdk.start_host(rig, nvme_port(target), Load())
    host.process.send_signal(signal.SIGSTOP)
    sample = idle.watch(rig, {"target": target.server})
    host.process.send_signal(signal.SIGINT)
    host.process.send_signal(signal.SIGCONT)
    if host.process.wait(STOP_SECONDS) != 0:
        raise Failed(f"the host did not stay connected:\n{host.output()}")
    return sample


CASES = [
    *(compared(f"nvme-{place}-{name}{'-digests' if flags else ''}",
               f"NVMe/TCP, {storage}, {title}{', both digests' if flags else ''}",
               load, place == "file", flags)
      for place, storage in (("ram", "RAM"), ("file", "direct file on disk"))
      for name, (title, load) in LOADS.items()
      for flags in ((), spdk.DIGESTS)),
    Case("nvme-idle", "NVMe/TCP, a host connected and idle", with_an_idle_host, {},
         [Goal(idle.CPU_SHARE["target"], at_most=1), Goal(idle.MEMORY["target"], at_most=32)]),
]
