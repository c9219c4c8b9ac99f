"""One Linux guest with four processors, which all these tests share.

/dev/vda has QEMU's default queues, goes over shm, and is mounted. /dev/vdb has queues of 1024 and
goes over tcp with a key. /dev/vdc is a local disk, until it moves to the target for the migration.
FARBLOCK_RESTARTS is how often the bridge is restarted.
"""

import hashlib
import itertools
import os
import random
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

import pytest
from harness import MIB, Lab, eventually, free_port, require_program
from linux_guest import GUEST_PATIENCE, Linux, make_boot_files
from pages import Reader, block
from qemu_machine import reconnect_option

pytestmark = pytest.mark.guest

RESTARTS = int(os.environ.get("FARBLOCK_RESTARTS", "4"))
DEPTH = 64

# Each pass writes other data, so that a lost write cannot pass for a good one.
FIO = (f"fio --ioengine=libaio --direct=1 --iodepth={DEPTH} --rw=randwrite --bsrange=512-64k "
       "--size=8m --verify=crc32c --verify_fatal=1 --verify_state_save=0 --randrepeat=0 "
       "--refill_buffers --thread --loops=1000000 --exitall_on_error --eta=never "
       "--name=file --filename=/mnt/load --name=device --filename=/dev/vdb "
       "--name=local --filename=/dev/vdc")
# Into pages that only the target writes, and that are looked at a while later.
CACHED_READS = "echo 1 >/proc/sys/vm/drop_caches; cat /mnt/cached >/dev/null; md5sum -c /tmp/sum"


class Site:
    """A target, and the bridge and QEMU that the guest is on at present."""

    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        self.tcp = f"tcp://127.0.0.1:{free_port()}"
        self._hosts = (f"host{number}" for number in itertools.count())
        make_boot_files(lab, ("fio", "mkfs.ext4", "e2fsck"), ("crc32c_generic", "ext4"))
        lab.run("keygen", "vm.key")
        lab.random_file("vm.img", 16 * MIB)
        lab.random_file("root.img", 64 * MIB)
        lab.random_file("local.img", 16 * MIB)
        self.has_local_disk = True
        self.start_target()
        self.start_host()
        self.guest.wait_for_boot()
        self.guest.run("/usr/bin/mkfs.ext4 -q -b 4096 /dev/vda; mount -t ext4 /dev/vda /mnt")

    def start_target(self) -> None:
        self.target = self.lab.target(
            "--listen", "shm:t.sock", "--listen", self.tcp, "--key-file", "vm.key",
            "--volume", "root=file:root.img", "--volume", "vm=file:vm.img",
            *([] if self.has_local_disk else ["--volume", "moved=file:local.img"]))

    def start_bridge(self) -> None:
        third = "file:local.img" if self.has_local_disk else "shm:t.sock/moved"
        self.bridge = self.lab.bridge(
            "--key-file", "vm.key", "--disk", f"{self.host}.sock=shm:t.sock/root",
            "--disk", f"{self.host}-b.sock={self.tcp}/vm", "--disk", f"{self.host}-c.sock={third}")

    def move_local_disk_to_target(self) -> None:
        assert self.bridge.stop() == self.target.stop() == 0
        self.has_local_disk = False
        self.start_target()
        self.start_bridge()

    def start_host(self, *flags: str) -> None:
        self.host = next(self._hosts)
        self.start_bridge()
        self.guest = Linux(
            self.lab, self.host, 4, *flags,
            "-chardev", f"socket,id=b,path={self.host}-b.sock,{reconnect_option()}",
            "-device", "vhost-user-blk-pci,chardev=b,queue-size=1024",
            "-chardev", f"socket,id=c,path={self.host}-c.sock,{reconnect_option()}",
            "-device", "vhost-user-blk-pci,chardev=c")

    def _completed(self) -> list[list[int]]:
        """For each disk, its reads and its writes so far."""
        stats = self.guest.run("test ! -e /tmp/fio.ended || { cat /tmp/fio.log; false; }; "
                               "cat /sys/block/vd[abc]/stat")
        return [[int(line.split()[0]), int(line.split()[4])] for line in stats.splitlines()]

    def await_progress(self) -> None:
        """Until fio has written and verified more on each disk than was in flight."""
        before = self._completed()

        def progressed() -> bool:
            time.sleep(0.1)  # Asking takes the guest's time.
            return all(new > old + 2 * DEPTH for now, then in zip(self._completed(), before)
                       for new, old in zip(now, then))

        assert eventually(progressed, GUEST_PATIENCE), "the guest's I/O hangs"

    @contextmanager
    def verified_load(self) -> Iterator[None]:
        self.guest.run(f"rm -f /tmp/fio.*; (set +e; {FIO} & echo $! >/tmp/fio.pid; wait $!; "
                       "touch /tmp/fio.ended) >/tmp/fio.log 2>&1 &")
        self.await_progress()
        yield
        self.await_progress()
        report = self.guest.run("kill $(cat /tmp/fio.pid); until [ -e /tmp/fio.ended ]; "
                                "do sleep 0.1; done; rm /mnt/load; cat /tmp/fio.log")
        assert report.count("err= 0") == 3 and "verify" not in report, report


@pytest.fixture(scope="module")
def shared_site() -> Iterator[Site]:
    with Lab() as lab:
        yield Site(lab)


@pytest.fixture
def site(shared_site: Site) -> Iterator[Site]:
    yield shared_site
    console = shared_site.guest.console.read_text(errors="replace")
    print(console, shared_site.bridge.log()[-4000:], shared_site.target.log()[-4000:])
    assert "I/O error" not in console and "Call Trace" not in console


def test_the_guest_sees_its_queues_and_serial_number_and_can_switch_the_cache(site):
    assert site.guest.run("cat /sys/block/vda/serial").startswith("fb-vol-")
    assert site.guest.run("cat /sys/block/vdb/mq/*/nr_tags").split() == ["1024"] * 4
    assert len(site.guest.run("ls /sys/block/vda/mq").split()) == 4
    for mode in ("write through", "write back"):
        assert site.guest.run(f"cd /sys/block/vda; echo {mode} >cache_type; cat cache_type") == mode


def test_verified_writes_live_through_restarts_of_the_bridge_and_the_target(site):
    moments = random.Random(1)
    with site.verified_load():
        for number in itertools.islice(itertools.cycle([signal.SIGTERM, signal.SIGKILL]), RESTARTS):
            time.sleep(moments.uniform(0, 0.2))
            assert site.bridge.stop(number) == (0 if number == signal.SIGTERM else -number)
            site.start_bridge()
            site.await_progress()
        for number in (signal.SIGKILL, signal.SIGTERM):
            site.target.stop(number)
            site.start_target()
            site.await_progress()


@pytest.mark.parametrize(("page", "device", "file"),
                         [("qemu.md", "vdb", "vm.img"), ("local-disks.md", "vdc", "local.img")])
def test_the_guest_is_told_that_a_volume_has_grown_and_uses_the_new_end(site, page, device, file):
    size = 32 * MIB
    changes = {"tcp://storage1": site.tcp, "20GiB": size, "vm.sock": f"{site.host}-c.sock"}
    Reader(site.lab, changes).run(block(page, "Growing a disk"))
    assert eventually(lambda: int(site.guest.run(f"cat /sys/block/{device}/size")) * 512 == size)
    site.guest.run(f"dd if=/dev/{device} of=/dev/{device} bs=1M count=1 skip=15 "
                   f"seek={size // MIB - 1} iflag=direct oflag=direct")
    image = site.lab.path(file).read_bytes()
    assert len(image) == size and image[-MIB:] == image[15 * MIB:16 * MIB] != bytes(MIB)


def test_the_guest_migrates_under_verified_io_after_a_cancelled_attempt(site):
    site.guest.run("dd if=/dev/urandom of=/mnt/cached bs=1M count=4 conv=fsync; "
                   "md5sum /mnt/cached >/tmp/sum; echo 4096 >/sys/block/vda/queue/read_ahead_kb")
    with site.verified_load():
        site.move_local_disk_to_target()
        site.await_progress()
        site.guest.cancel_a_migration()
        site.await_progress()

        site.guest.run(f"(until [ -e /tmp/stop ]; do {CACHED_READS} || true; done; "
                       "touch /tmp/stopped) >/tmp/sums 2>&1 &")
        source, bridge = site.guest, site.bridge
        site.start_host("-incoming", "unix:migration.sock")
        source.migrate("unix:migration.sock")
        assert eventually(lambda: site.guest.ask("query-status")["running"])
        site.await_progress()
        source.process.kill()
        assert bridge.stop() == 0
        sums = site.guest.run("touch /tmp/stop; until [ -e /tmp/stopped ]; do sleep 0.1; done; "
                              "cat /tmp/sums")
        assert set(sums.splitlines()) == {"/mnt/cached: OK"}


def test_after_a_trim_and_a_reboot_the_filesystem_is_right_in_the_guest_and_on_the_target(site):
    image = site.lab.path("root.img")
    digest = site.guest.run("head -c 1234567 /dev/urandom >/mnt/kept; md5sum </mnt/kept").split()[0]
    site.guest.run("dd if=/dev/zero of=/mnt/gone bs=1M count=16 conv=fsync; rm /mnt/gone; sync")
    used = image.stat().st_blocks
    site.guest.run("fstrim /mnt; umount /mnt; touch /tmp/booted")
    assert (used - image.stat().st_blocks) * 512 >= 15 * MIB

    site.guest.reboot()
    site.guest.run("test ! -e /tmp/booted; e2fsck -fn /dev/vda")
    site.lab.run_program(require_program("e2fsck"), "-fn", image)
    site.lab.run_program(require_program("debugfs"), "-R", "dump /kept kept", image)
    assert hashlib.md5(site.lab.path("kept").read_bytes()).hexdigest() == digest
    assert digest in site.guest.run("mount -t ext4 /dev/vda /mnt; md5sum /mnt/kept; "
                                    "cp /mnt/kept /mnt/again; sync")
