"""A `direct` file on the real disk, which is read past the page cache."""

import argparse
from pathlib import Path

import ours
import peers
import spdk
from model import IOPS, Case, Goal, Measure, Sample
from ours import Image, Load
from rig import Rig

READ = Load()
LARGE = Load(io_bytes=2**20, depth=4)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--disk-folder", type=Path, default=Path("/var/tmp"), metavar="FOLDER",
                        help="on the real disk, for the cases that need it (/var/tmp)")


def data_file(rig: Rig) -> Path:
    return rig.data_file(rig.options.disk_folder)


def fio_sides(load: Load) -> dict[str, Measure]:
    """Which is fastest depends on the disk and on the size of a request.

    A virtual disk can be slower while more cores are busy, which the last side shows.
    """
    def fio(batch: int) -> Measure:
        return lambda rig: peers.fio(rig, data_file(rig), load, batch)

    def beside_a_busy_core(rig: Rig) -> Sample:
        rig.start(["sh", "-c", "while :; do :; done"], rig.server_cpu)
        return fio(1)(rig)

    return {"fio, in batches": fio(load.depth), "fio, one by one": fio(1),
            "fio, beside a busy core": beside_a_busy_core}


def over_shm(name: str, title: str, load: Load) -> Case:
    """Client and target share the one core that fio has."""
    def on_one_core(rig: Rig) -> Sample:
        return ours.on_disk(rig, "shm", load, rig.options.disk_folder, rig.client_cpu)

    def on_two_cores(rig: Rig) -> Sample:
        return ours.on_disk(rig, "shm", load, rig.options.disk_folder, rig.server_cpu)

    fio = fio_sides(load)
    return Case(name, title, on_one_core, fio | {"farblock on two cores": on_two_cores},
                [Goal(IOPS, tuple(fio), at_least=0.9)], headline=True)


def on_local_disk(name: str, title: str, load: Load) -> Case:
    """Nothing of farblock's is pinned."""
    def farblock(rig: Rig) -> Sample:
        return ours.bridged(rig, ours.LOCAL, load, Image(on_disk=True, direct=True))

    fio = fio_sides(load)
    return Case(name, title, farblock, fio, [Goal(IOPS, tuple(fio), at_least=0.9)], headline=True)


def over_tcp(name: str, title: str, load: Load) -> Case:
    """Client and target have a core each. fio, with no network, shows what the disk can do."""
    def farblock(rig: Rig) -> Sample:
        return ours.on_disk(rig, "tcp", load, rig.options.disk_folder, rig.server_cpu)

    fio = fio_sides(load)
    return Case(name, title, farblock,
                {"SPDK": lambda rig: spdk.nvme_tcp(rig, load, data_file(rig)), **fio},
                [Goal(IOPS, "SPDK", at_least=1.2), Goal(IOPS, tuple(fio)),
                 Goal(IOPS, "fio, beside a busy core")], headline=True)


CASES = [
    over_shm("file-read", "shm, direct file on disk, 4 KiB random read, depth 32", READ),
    over_shm("file-large", "shm, direct file on disk, 1 MiB random read, depth 4", LARGE),
    on_local_disk("file-large-local", "local disk, direct file, 1 MiB random read, depth 4", LARGE),
    over_tcp("file-tcp", "tcp, direct file on disk, 4 KiB random read, depth 32", READ),
]
