"""Volumes on Linux's NFS client and server. Runs only in the guest of test_nfs.py."""

import os
import subprocess
from pathlib import Path

import pytest
from harness import MIB, Lab, eventually
from vhost_guest import FLUSH, IOERR, OK
from volume_rig import Host, assert_gets_errors, assert_goes_on, working_guest

SERVER, CLIENT = Path("/run/server"), Path("/run/client")
MOUNT = f"mount -t nfs4 127.0.0.1:/ {CLIENT}"
VOLUME = f"file:{CLIENT}/v.img,size=4M"


def shell(script: str) -> None:
    subprocess.run(["sh", "-ec", script], check=True)


@pytest.fixture(scope="module", autouse=True)
def server():
    assert "GUEST_RDMA_ADDR" in os.environ, "this would start an NFS server on the host"
    shell(f"""
        modprobe -a nfsd nfsv4
        mkdir {SERVER} {CLIENT}
        mount -t tmpfs -o size=8M none {SERVER}
        mount -t nfsd none /proc/fs/nfsd
        exportfs -o rw,fsid=0,no_root_squash,no_subtree_check 127.0.0.1:{SERVER}
        rpc.mountd -N 2 -N 3
        rpc.nfsd -N 3 --grace-time 10
        echo Y >/proc/fs/nfsd/v4_end_grace
        {MOUNT}""")


@pytest.fixture
def lab():
    with Lab("/dev/shm") as made:
        yield made
    shell(f"rm -f {CLIENT}/*")


def test_a_write_back_error_that_a_later_write_has_met_still_fails_the_flush(lab):
    Host(lab, v=VOLUME)
    guest = working_guest(lab)
    shell(f"! cat /dev/zero >{SERVER}/filler")
    assert guest.write(MIB, os.urandom(4096)) == OK
    # The kernel writes the page back, which fails, and tells the next write.
    shell(f"sync -f {CLIENT} || true")
    assert guest.write(2 * MIB, os.urandom(4096)) == IOERR
    (SERVER / "filler").unlink()
    assert guest.request(FLUSH) == IOERR
    assert_goes_on(guest)


def test_a_kill_and_a_remount_are_pauses_and_a_restore_on_the_server_is_not(lab):
    host = Host(lab, v=VOLUME)
    assert "has no id of its own" not in host.target.log()
    guest = working_guest(lab)
    host.target.kill()
    host.start()
    assert_goes_on(guest)
    host.stop()
    # Meanwhile another filesystem takes its device number.
    shell(f"umount {CLIENT}; mkdir /run/other; mount -t tmpfs none /run/other; {MOUNT}")
    host.start()
    assert_goes_on(guest)
    host.stop()
    shell(f"dd if=/dev/urandom of={SERVER}/v.img bs=4k count=1 seek=600 conv=notrunc")
    host.start()
    assert_gets_errors(guest)


@pytest.mark.parametrize("where", [CLIENT, SERVER], ids=["client", "server"])
@pytest.mark.parametrize("command, cause", [("rm", "deleted"), ("true >", "shortened")])
def test_no_flush_succeeds_after_the_file_was_deleted_or_cut_short(lab, where, command, cause):
    host = Host(lab, v=VOLUME)
    guest = working_guest(lab)
    shell(f"{command} {where}/v.img")
    guest.write(0, os.urandom(4096))
    assert guest.request(FLUSH) == IOERR
    status = host.status()
    assert status["state"] == "failed" and f"has {cause} it" in status["error"]


def test_a_silent_server_holds_up_only_its_own_volume(lab):
    host = Host(lab, v=VOLUME, other="file:other.img,size=1M")
    guest, other = working_guest(lab), working_guest(lab, "other")
    host.stop()
    shell("ip link set lo down")
    try:
        host.start()
        assert_goes_on(other)
        assert host.status()["state"] == "opening"
    finally:
        shell("ip link set lo up")
    assert eventually(lambda: host.status()["state"] == "serving")
    assert_goes_on(guest)
