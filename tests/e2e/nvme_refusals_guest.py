"""What Linux's NVMe host gets when it is refused. Runs only in the guest of test_nvme_linux.py."""

import errno
import os

import pytest
from harness import MIB, eventually
from nvme_host import OTHER_HOST_NQN, Host
from nvme_keys import Secrets
from nvme_linux import linux_fixture  # noqa: F401
from nvme_linux import (HOST_NQN, PATIENT_CLIENT, TRANSPORTS, address_of, cli_flags,
                        disk_attribute, fsync, listen, read, restart, write)
from rdma_guest import limited
from test_scenarios_data import after_a_reboot

NQN = "nqn.2026-01.org.example:v"
DATA = b"ours" * 1024
# It keeps the right to open any file, such as /dev/nvme-fabrics.
AS_NOBODY = ("setpriv", "--reuid=65534", "--inh-caps=+dac_override", "--ambient-caps=+dac_override")
MEDIUM_ERROR = errno.ENODATA  # What Linux makes of the status Write Fault.
each_transport = pytest.mark.parametrize("transport", TRANSPORTS)


def assert_write_protected(linux, disk):
    assert eventually(lambda: disk_attribute(disk, "ro") == "1")
    with pytest.raises(PermissionError):
        write(disk, 0, DATA)
    # This goes past the kernel's own check.
    assert "Write Protected" in linux.nvme("write-zeroes", disk, status=1).stderr


def assert_one_fsync_fails(disk):
    with pytest.raises(OSError) as caught:
        fsync(disk)
    assert caught.value.errno == MEDIUM_ERROR
    fsync(disk)


def assert_writes_after_connecting_anew(linux, path, address):
    linux.nvme("disconnect", "--nqn", path.nqn)
    disk = linux.connect(address, path.nqn).disk()
    write(disk, 0, DATA)
    assert read(disk, 0, len(DATA)) == DATA


@each_transport
def test_unknown_subsystems_and_unlisted_hosts_are_refused(lab, linux, transport):
    target = lab.target(*listen(transport),
                        "--volume", f"theirs=ram:1MiB,nqn={NQN},hosts={OTHER_HOST_NQN}",
                        "--volume", f"ours=ram:1MiB,nqn={NQN}-ours,hosts={HOST_NQN}")
    address = address_of(target)
    assert [each["subnqn"] for each in linux.discover(address)] == [f"{NQN}-ours"]
    linux.assert_refused(address, f"{NQN}-unknown")
    target.wait_for_log(f"{NQN}-unknown")
    linux.assert_refused(address, NQN)
    assert linux.log().count("failed to connect queue: 0") == 2
    write(linux.connect(address, f"{NQN}-ours").disk(), 0, DATA)


@each_transport
def test_a_held_volume_is_write_protected_until_the_host_connects_anew(lab, linux, transport):
    target = lab.target(*listen("tcp", transport), "--volume", "v=ram:1MiB")
    holder = Host(address_of(target, 0), OTHER_HOST_NQN).connect()
    path = linux.connect(address_of(target, 1))
    holder.write(0, b"held" * 1024)
    assert_write_protected(linux, path.disk())
    assert read(path.disk(), 0, 4096) == b"held" * 1024
    holder.shut_down()
    assert_write_protected(linux, path.disk())
    assert_writes_after_connecting_anew(linux, path, address_of(target, 1))


@each_transport
def test_a_superseded_host_stays_out_although_it_reconnects(lab, linux, transport):
    volume = ("--volume", "v=file:v.img,size=1MiB")
    image = lab.random_file("theirs.img", MIB).read_bytes()
    target = lab.target(*listen(transport), *volume)
    path = linux.connect(address_of(target))
    write(path.disk(), 0, DATA)
    lab.run("copy", "--force", "theirs.img", target.address, *PATIENT_CLIENT)
    with pytest.raises(OSError):
        write(path.disk(), 0, DATA)
    assert_write_protected(linux, path.disk())

    target.kill()
    path.await_state("connecting")
    target = restart(lab, target, *volume)
    path.await_state("live")
    assert_write_protected(linux, path.disk())
    assert lab.path("v.img").read_bytes() == image
    assert_writes_after_connecting_anew(linux, path, address_of(target))


@each_transport
def test_old_writes_do_not_reach_a_new_ram_volume_under_the_same_nqn(lab, linux, transport):
    volume = ("--volume", f"v=ram:1MiB,nqn={NQN}")
    target = lab.target(*listen(transport), *volume)
    path = linux.connect(address_of(target), NQN)
    writer = linux.start_writer(path.disk())
    target.kill()
    path.await_state("connecting")
    target = restart(lab, target, *volume)
    writer.await_failure()
    assert not any(lab.run("copy", target.address, "-", *PATIENT_CLIENT, text=False).stdout)
    assert_writes_after_connecting_anew(linux, path, address_of(target))


@each_transport
def test_a_read_only_volume_and_a_reader_s_key_cannot_write(lab, linux, transport):
    images = {name: lab.random_file(f"{name}.img", MIB).read_bytes() for name in ("fixed", "lent")}
    lab.path("data").write_bytes(DATA)
    target = lab.target(
        *listen(transport, insecure=False), *lab.key("mine"), *lab.key("theirs"),
        "--volume", f"fixed=file:fixed.img,nqn={NQN}-fixed,read-only,writers=mine",
        "--volume", f"lent=file:lent.img,nqn={NQN}-lent,writers=theirs,readers=mine")
    secret = Secrets.of(lab, "mine", HOST_NQN).dhchap_secret
    for name, image in images.items():
        disk = linux.connect(address_of(target), f"{NQN}-{name}", "--dhchap-secret", secret,
                             "--nr-io-queues", 1).disk()
        assert_write_protected(linux, disk)
        done = linux.nvme("write", disk, "--data=data", "--data-size=4096", "--block-count=7",
                          status=1)
        assert "Write Protected" in done.stderr
        intact = read(disk, 0, MIB) == image == lab.path(f"{name}.img").read_bytes()
        assert intact


@each_transport
def test_one_fsync_fails_after_a_reboot_but_none_after_a_restart(lab, linux, transport):
    volume = ("--volume", "v=file:v.img,size=1MiB")
    target = lab.target(*listen(transport), *volume)
    path = linux.connect(address_of(target))

    def crash_with_an_unflushed_write(old, prefix=()):
        write(path.disk(), 0, DATA)
        old.kill()
        path.await_state("connecting")
        new = restart(lab, old, *volume, prefix=prefix)
        path.await_state("live")
        return new

    target = crash_with_an_unflushed_write(target)
    fsync(path.disk())
    target = crash_with_an_unflushed_write(target, after_a_reboot(lab))
    assert_one_fsync_fails(path.disk())
    target.wait_for_log("failed a flush")
    write(path.disk(), 0, DATA)
    fsync(path.disk())


def test_a_failed_sync_fails_its_write_and_the_next_fsync(lab, linux):
    target = lab.target(*listen("tcp"), "--volume", "v=file:v.img,size=1MiB")
    disk = linux.connect(address_of(target)).disk()
    write(disk, 0, DATA)
    strace = lab.spawn_program("strace", "-fp", target.pid, "-P", lab.path("v.img"),
                               "--trace=fdatasync", "--inject=fdatasync:error=EIO")
    strace.wait_for_log("attached")
    with pytest.raises(OSError) as caught:
        write(disk, len(DATA), DATA, os.O_DSYNC)
    assert caught.value.errno == MEDIUM_ERROR
    strace.stop()
    assert_one_fsync_fails(disk)


def test_a_full_filesystem_fails_writes_until_space_is_freed(lab, linux):
    small = linux.mount("small", "-t", "tmpfs", "-o", "size=1M", "none")
    (small / "v.img").touch()
    os.truncate(small / "v.img", 4 * MIB)
    (small / "filler").write_bytes(bytes(MIB * 3 // 4))
    target = lab.target(*listen("tcp"), "--volume", "v=file:small/v.img")
    disk, large = linux.connect(address_of(target)).disk(), DATA * 128
    write(disk, 0, DATA)
    with pytest.raises(OSError) as caught:
        write(disk, MIB, large)
    assert caught.value.errno == errno.ENOSPC
    (small / "filler").unlink()
    write(disk, MIB, large)
    fsync(disk)
    intact = (read(disk, 0, len(DATA)), read(disk, MIB, len(large))) == (DATA, large)
    assert intact


def test_the_locked_memory_limit_refuses_an_rdma_host_until_it_is_raised(lab, linux):
    target = lab.target(*listen("rdma"), "--volume", f"v=ram:1MiB,nqn={NQN}",
                        prefix=limited(256 * MIB))
    lab.run_program("prlimit", "--pid", target.pid, f"--memlock={MIB}:")
    linux.assert_refused(address_of(target), NQN)
    target.wait_for_log("the locked-memory limit is")
    lab.run_program("prlimit", "--pid", target.pid, f"--memlock={256 * MIB}:")
    write(linux.connect(address_of(target), NQN).disk(), 0, DATA)


def test_loopback_refuses_another_user_s_controller(lab, linux):
    target = lab.target(*listen("tcp"), "--volume", f"v=ram:1MiB,nqn={NQN}")
    done = lab.run_program(*AS_NOBODY, "nvme", "connect", *cli_flags(address_of(target)),
                           "--nqn", NQN, status=None)
    assert done.returncode != 0 and not linux.controllers()
    target.wait_for_log("65534")


def test_a_user_s_target_admits_root_s_controller_and_its_reconnects(lab, linux):
    for folder in (lab.folder, lab.runtime_folder.parent):
        os.chown(folder, 65534, 0)
    target = lab.target(*listen("tcp"), "--volume", "v=ram:1MiB", prefix=AS_NOBODY)
    path = linux.connect(address_of(target))
    write(path.disk(), 0, DATA)
    linux.nvme("reset", path.device)
    assert read(path.disk(), 0, len(DATA)) == DATA
