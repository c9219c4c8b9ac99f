"""What `farblock snapshot` costs a client that writes the volume at random, as fast as it can.

The client runs for --seconds before the command, so the snapshot finds the page cache dirty. Each
run has a new cluster, or a new filesystem on a loop device in --disk-folder, which needs root.
"""

import json
import os
from pathlib import Path

from cases.rbd import cluster
from model import Case, Goal, Measure, Metric, Sample
from ours import Load
from rig import Rig, Unavailable, need

PAUSE = Metric("longest write, ms")
USUAL_PAUSE = Metric("longest before, ms")
RATE = Metric("rate during / before", more_is_better=True)
BEFORE = Metric("writes/s before", more_is_better=True)
DURATION = Metric("snapshot, s")

PACKAGES = {"xfs": "xfsprogs", "btrfs": "btrfs-progs", "ext4": "e2fsprogs"}
BLOCK_BYTES = 4096
WRITE = Load("randwrite")


def fragmented_file(rig: Rig) -> Path:
    """Every second block is a hole, so a sparse copy of 1 GiB has 131,072 extents."""
    path = rig.lasting_path("fragmented.img")
    if not path.exists():
        with path.open("wb") as file:
            for _ in range(rig.size_bytes // (2 * BLOCK_BYTES)):
                file.write(os.urandom(BLOCK_BYTES) + bytes(BLOCK_BYTES))
    return path


def mount_script(rig: Rig, filesystem: str) -> str:
    """Mounts the folder `pool`."""
    size_bytes = 3 * rig.size_bytes + 2**29
    if filesystem == "btrfs":  # A small one stalls a random writer for room for its metadata.
        size_bytes += 2**36
    if filesystem == "tmpfs":
        return f"mount -t tmpfs -o size={size_bytes} none pool"
    mkfs = need(f"mkfs.{filesystem}", PACKAGES[filesystem])
    # Otherwise a kernel thread would initialise ext4 during the run.
    flags = "-E lazy_itable_init=0,lazy_journal_init=0 -N 64" if filesystem == "ext4" else ""
    image = rig.lasting_path("pool.fs", Path(rig.options.disk_folder))
    return (f"truncate -s {size_bytes} '{image}'; {mkfs} -q {flags} '{image}' >/dev/null; "
            f"mount -o loop '{image}' pool; rm '{image}'")


def snapshot_under(rig: Rig, address: str, load: Load) -> Sample:
    writer = rig.program("snapshot_writer")
    report = json.loads(rig.run([writer, address, rig.seconds, load.io_bytes, load.depth]).output)
    return {PAUSE: report["longest_ms"], USUAL_PAUSE: report["longest_before_ms"],
            RATE: report["iops"] / report["iops_before"], BEFORE: report["iops_before"],
            DURATION: report["seconds"]}


def on_ceph(rig: Rig) -> Sample:
    with cluster(rig) as conf:
        target = rig.start([rig.farblock, "target", "--listen", "tcp://127.0.0.1:0",
                            "--pool", f"rbd:rbd,conf={conf}"])
        address = target.wait_for_line("ready").split()[1] + "/v"
        sample = snapshot_under(rig, address, Load("randwrite", depth=1))
        target.stop()
    return sample


def under_writes(filesystem: str, load: Load = WRITE, fragmented: bool = False,
                 in_ram: bool = False) -> Measure:
    def measure(rig: Rig) -> Sample:
        if os.geteuid() != 0:
            raise Unavailable("mounting a filesystem needs root")
        content = fragmented_file(rig) if fragmented else rig.data_file()
        fill = "true" if in_ram else f"cp --sparse=always '{content}' pool/v; sync pool/v"
        target = rig.start([
            "unshare", "--mount", "sh", "-ec",
            f'mkdir pool; {mount_script(rig, filesystem)}; {fill}; exec "$@"', "sh",
            rig.farblock, "target", "--listen", "tcp://127.0.0.1:0", "--pool", "dir:pool",
            *(["--volume", f"v=ram:{rig.size_bytes}"] if in_ram else [])])
        address = target.wait_for_line("ready").split()[1] + "/v"
        if in_ram:
            rig.run([rig.farblock, "copy", content, address])
        return snapshot_under(rig, address, load)

    return measure


SHORT_PAUSE = [Goal(PAUSE, at_most=100)]
HALF_RATE = [Goal(RATE, at_least=0.5), Goal(PAUSE)]
LOAD = "4 KiB random write, depth 32"

CASES = [
    *(Case(f"snapshot-{name}", f"reflinks on {name}, {LOAD}", under_writes(name), {}, SHORT_PAUSE)
      for name in ("xfs", "btrfs")),
    *(Case(f"snapshot-{name}-fragmented", f"reflinks of 4 KiB extents on {name}, {LOAD}",
           under_writes(name, fragmented=True), {}, SHORT_PAUSE, on_request=True)
      for name in ("xfs", "btrfs")),
    Case("snapshot-ceph", "Ceph's own snapshot, 4 KiB random write, depth 1", on_ceph, {},
         SHORT_PAUSE),
    *(Case(f"snapshot-{name}", f"a background copy on {name}, {LOAD}", under_writes(name), {},
           HALF_RATE) for name in ("ext4", "tmpfs")),
    Case("snapshot-ram", f"a background copy of RAM to ext4, {LOAD}",
         under_writes("ext4", in_ram=True), {}, HALF_RATE),
    Case("snapshot-ext4-depth-1", "a background copy on ext4, 4 KiB random write, depth 1",
         under_writes("ext4", Load("randwrite", depth=1)), {}, HALF_RATE, on_request=True),
    Case("snapshot-ext4-large", "a background copy on ext4, 1 MiB random write, depth 4",
         under_writes("ext4", Load("randwrite", 2**20, 4)), {}, HALF_RATE, on_request=True),
]
