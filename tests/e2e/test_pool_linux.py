"""Snapshots and copies of a running Linux guest's disks, which lie in pools on ext4, XFS and Ceph.

The guest has an ext4 filesystem on each disk. fio writes and verifies one file there, while a loop
adds numbered files and syncs each.
"""

from collections.abc import Callable, Iterator

import pytest
from ceph_rig import Cluster, cluster_fixture  # noqa: F401
from harness import Lab, eventually, require_program
from linux_guest import GUEST_PATIENCE, Linux, make_boot_files
from volume_rig import Mounts

pytestmark = pytest.mark.guest

DISKS = {"ext4": "vda", "xfs": "vdb", "ceph": "vdc"}
LINES = 1500

LOAD = """
mkdir /mnt/{disk}; /usr/bin/mkfs.ext4 -q -b 4096 /dev/{disk}; mount -t ext4 /dev/{disk} /mnt/{disk};
cd /mnt/{disk}; mkdir files; echo 0 >/tmp/synced; rm -f /tmp/stop /tmp/*.ended;
(set +e; fio --ioengine=libaio --direct=1 --iodepth=16 --rw=randwrite --bsrange=512-64k --size=4m
 --verify=crc32c --verify_fatal=1 --verify_state_save=0 --randrepeat=0 --refill_buffers --thread
 --loops=1000000 --eta=never --name=load & echo $! >/tmp/fio.pid; wait $!; touch /tmp/fio.ended)
 >/tmp/fio.log 2>&1 &
(n=1; until [ -e /tmp/stop ]; do seq $n $((n + {last})) >files/$n; sync files/$n files;
 echo $n >/tmp/next; mv /tmp/next /tmp/synced; n=$((n + 1)); usleep 20000; done;
 touch /tmp/loop.ended) &
until [ -s load.0.0 ]; do sleep 0.1; done
""".replace("\n", " ")
STOP = """
test ! -e /tmp/fio.ended || { cat /tmp/fio.log; false; }; touch /tmp/stop; kill $(cat /tmp/fio.pid);
until [ -e /tmp/fio.ended -a -e /tmp/loop.ended ]; do sleep 0.1; done; cat /tmp/fio.log
""".replace("\n", " ")


class Site:
    """Three targets, each with a pool and its volume vm, and one guest on all three."""

    def __init__(self, lab: Lab, cluster: Cluster) -> None:
        self.lab = lab
        mounts = Mounts(lab)
        mounts.make("xfs", "xfs")
        mounts.shell("truncate -s 300M ext4.fs; mkfs.ext4 -q ext4.fs; mkdir ext4")
        mounts.mount("ext4")
        pools = {"ext4": "dir:ext4", "xfs": "dir:xfs", "ceph": "rbd:rbd"}
        self.targets = {kind: lab.target("--pool", pool, prefix=mounts.prefix, env=cluster.env)
                        for kind, pool in pools.items()}
        for kind in DISKS:
            lab.run("create", self.address(kind, "vm"), "--size", "48MiB")
        lab.bridge(*(f"--disk={kind}.sock={self.address(kind, 'vm')}" for kind in DISKS))
        make_boot_files(lab, ("fio", "mkfs.ext4"), ("crc32c_generic", "ext4"))
        self.guest = Linux(lab, "ext4", 2, *(
            flag for kind in ("xfs", "ceph")
            for flag in ("-chardev", f"socket,id={kind},path={kind}.sock",
                         "-device", f"vhost-user-blk-pci,chardev={kind}")))
        self.guest.wait_for_boot()

    def address(self, kind: str, volume: str) -> str:
        return f"{self.targets[kind].address}/{volume}"

    def synced(self) -> int:
        return int(self.guest.run("cat /tmp/synced"))

    def await_progress(self) -> None:
        wanted = self.synced() + 4
        assert eventually(lambda: self.synced() >= wanted, GUEST_PATIENCE), "the guest's I/O hangs"

    def files_during(self, command: Callable[[], object]) -> range:
        """How many whole files a moment during the command may hold."""
        self.await_progress()
        before = self.synced()
        command()
        after = self.synced()
        self.await_progress()
        return range(before, after + 2)

    def check_image(self, image: str, allowed: range) -> None:
        e2fsck = require_program("e2fsck")
        # As at a mount after a power cut, the journal is replayed. Nothing may be left to repair.
        self.lab.run_program(e2fsck, "-y", "-E", "journal_only", image)
        self.lab.run_program(e2fsck, "-fn", image)
        folder = self.lab.path(f"{image}.files")
        folder.mkdir()
        self.lab.run_program(require_program("debugfs"), "-R", f"rdump files {folder}", image)
        files = {int(path.name): path.read_text() for path in (folder / "files").iterdir()}
        assert sorted(files) == list(range(1, len(files) + 1))
        assert len(files) in allowed
        for number, text in files.items():
            whole = "".join(f"{line}\n" for line in range(number, number + LINES))
            may_be_unsynced = number == len(files) > allowed.start
            assert whole.startswith(text) if may_be_unsynced else text == whole


@pytest.fixture(scope="module")
def site(ceph: Cluster) -> Iterator[Site]:
    with Lab() as lab:
        yield Site(lab, ceph)


@pytest.mark.parametrize("kind", DISKS)
def test_a_snapshot_and_a_copy_pass_fsck_and_hold_all_that_was_synced(site, kind):
    lab, vm = site.lab, site.address(kind, "vm")
    site.guest.run(LOAD.format(disk=DISKS[kind], last=LINES - 1))
    in_snapshot = site.files_during(lambda: lab.run("snapshot", vm, "backup"))
    in_copy = site.files_during(lambda: lab.run("copy", vm, f"{kind}-copy.img"))
    report = site.guest.run(STOP)
    assert "err= 0" in report and "verify" not in report, report
    console = site.guest.console.read_text(errors="replace")
    assert "I/O error" not in console and "EXT4-fs error" not in console, console

    lab.run("copy", site.address(kind, "backup"), f"{kind}-snapshot.img")
    site.check_image(f"{kind}-snapshot.img", in_snapshot)
    site.check_image(f"{kind}-copy.img", in_copy)
