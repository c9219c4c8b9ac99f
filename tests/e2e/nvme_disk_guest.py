"""A volume as a disk of Linux's NVMe host. Runs only in the guest of test_nvme_linux.py."""

import os
import re
import shlex
import socket

import pytest
from harness import KIB, MIB, PATIENCE, eventually
from nvme_linux import linux_fixture  # noqa: F401
from nvme_linux import (PATIENT, PATIENT_CLIENT, TRANSPORTS, address_of, disk_attribute, listen,
                        read, restart)
from nvme_wire import DISCOVERY_NQN

NETLINK_KOBJECT_UEVENT = 15
MARK = b"to be trimmed..." * 256
FILE = "v=file:v.img,size=32MiB"
each_transport = pytest.mark.parametrize("transport", TRANSPORTS)


def verify_with_fio(lab, path, size):
    lab.run_program("fio", "--name=verify", f"--filename={path}", f"--size={size}",
                    "--rw=randwrite", "--bssplit=4k/40:8k/20:12k/20:128k/15:1m/5", "--direct=1",
                    "--ioengine=libaio", "--iodepth=16", "--verify=crc32c", "--verify_fatal=1",
                    "--end_fsync=1")


def write_and_delete(lab, folder):
    """Leaves MARK in free space of the filesystem. Returns its offset on the disk."""
    (folder / "marked").write_bytes(MARK * 32)
    os.sync()
    extents = lab.run_program("filefrag", "-e", "-b1", folder / "marked").stdout
    (folder / "marked").unlink()
    # ext4 frees the blocks after the commit that sync waits for, and before its next commit.
    for _ in range(2):
        folder.touch()
        os.sync()
    return int(re.search(r" 0: +0\.\. *\d+: +(\d+)\.\.", extents)[1])


def test_discovery_and_the_printed_commands_reach_each_listener(lab, linux):
    image = lab.random_file("v.img", MIB).read_bytes()
    target = lab.target(*listen(*TRANSPORTS), "--volume", "v=file:v.img")
    addresses = {address_of(target, 0), address_of(target, 1)}
    for address in addresses:
        found = {f"nvme+{each['trtype']}://{each['traddr']}:{each['trsvcid']}"
                 for each in linux.discover(address)}
        assert address in found <= addresses

    listing = lab.run("list", target.address, *PATIENT_CLIENT).stdout
    printed = re.findall(r"nvme connect .*", listing)
    assert len(printed) == 2
    for line in printed:
        assert line in target.log()
        path = linux.new_controller(*shlex.split(line), *PATIENT)
        assert read(path.disk(), 0, MIB) == image
        linux.nvme("disconnect", "--nqn", path.nqn)
    assert not linux.complaints()


@pytest.mark.parametrize("transport, volume, flags", [
    ("tcp", FILE, ()),
    ("tcp", "v=ram:32MiB,block-size=4096", ("--hdr-digest", "--data-digest")),
    ("rdma", FILE + ",block-size=4096", ()),
    ("rdma", "v=ram:32MiB", ()),
], ids=["tcp-file", "tcp-ram-digests", "rdma-file", "rdma-ram"])
def test_a_filesystem_is_made_verified_trimmed_and_grown(lab, linux, transport, volume, flags):
    target = lab.target(*listen(transport), "--volume", volume)
    disk = linux.connect(address_of(target), None, *flags).disk()
    assert [disk_attribute(disk, f"queue/{name}") for name in ("logical_block_size", "fua")] == [
        "4096" if "4096" in volume else "512", "1"]
    folder = linux.make_filesystem(disk)
    verify_with_fio(lab, folder / "fio", "6m")

    offset = write_and_delete(lab, folder)
    assert read(disk, offset, len(MARK)) == MARK
    lab.run_program("fstrim", folder)
    # A RAM volume keeps the pages that an RDMA device has pinned.
    if transport == "tcp" or "file:" in volume:
        assert not any(read(disk, offset, len(MARK)))

    lab.run("resize", target.address, "64MiB", *PATIENT_CLIENT)
    assert eventually(lambda: disk_attribute(disk, "size") == str(64 * MIB // 512))
    lab.run_program("resize2fs", disk)
    assert os.statvfs(folder).f_blocks * 4096 > 48 * MIB
    linux.unmount_and_check(disk)
    assert not linux.complaints()


@each_transport
def test_zeroing_and_the_commands_of_nvme_cli_work(lab, linux, transport):
    image = lab.random_file("v.img", 8 * MIB).read_bytes()
    target = lab.target(*listen(transport), "--volume", "v=file:v.img")
    path = linux.connect(address_of(target))
    disk = path.disk()
    assert int(disk_attribute(disk, "queue/write_zeroes_max_bytes")) > 0
    lab.run_program("blkdiscard", "--zeroout", "--offset", 512, "--length", 64 * KIB, disk)
    intact = read(disk, 0, 8 * MIB) == image[:512] + bytes(64 * KIB) + image[512 + 64 * KIB :]
    assert intact
    assert linux.json("id-ns", disk)["nsze"] == 8 * MIB // 512
    for command in ("id-ctrl", "smart-log", "error-log", "fw-log", "effects-log", "ana-log"):
        linux.nvme(command, path.device)
    assert not linux.complaints()


@each_transport
def test_a_mount_outlives_a_reset_and_a_target_that_is_killed_or_stopped(lab, linux, transport):
    target = lab.target(*listen(transport), "--volume", FILE)
    path = linux.connect(address_of(target))
    file = linux.make_filesystem(path.disk()) / "data"
    file.touch()
    writer = linux.start_writer(file)
    linux.nvme("reset", path.device)
    writer.await_progress()
    for end in ("kill", "stop"):
        getattr(target, end)()
        path.await_state("connecting")
        target = restart(lab, target, "--volume", FILE)
        writer.await_progress()
    writer.finish()
    linux.unmount_and_check(path.disk())
    assert "I/O error" not in linux.log()


@pytest.mark.parametrize("transports", [("tcp", "rdma"), ("rdma", "tcp")], ids="-".join)
def test_writes_fail_over_to_another_listener_and_back(lab, linux, transports):
    target = lab.target(*listen(*transports), "--volume", FILE)
    first = linux.connect(address_of(target, 0))
    first.await_ana_state("optimized")
    second = linux.connect(address_of(target, 1), first.nqn)
    second.await_ana_state("non-optimized")
    writer = linux.start_writer(first.disk())

    # The kernel drops the path's connections, and sends its requests down the other path.
    (first.sysfs / "reset_controller").write_text("1")
    writer.await_progress()
    assert eventually(
        lambda: {first.ana_state(), second.ana_state()} == {"optimized", "non-optimized"}
        and first.attribute("state") == second.attribute("state") == "live")
    active, standby = (first, second) if first.ana_state() == "optimized" else (second, first)
    active.disconnect()
    standby.await_ana_state("optimized")
    writer.finish()
    # The takeovers have left no command of the old controllers unanswered.
    assert "timeout" not in linux.log()
    assert "I/O error" not in linux.log()


@each_transport
def test_a_discovery_controller_is_told_of_a_new_volume(lab, linux, transport):
    volume = '[[volume]]\nname = "{}"\nram = "1M"\n'
    lab.path("target.toml").write_text(volume.format("a"))
    target = lab.target(*listen(transport), "--config", "target.toml")
    linux.connect(address_of(target), DISCOVERY_NQN)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, NETLINK_KOBJECT_UEVENT) as events:
        events.bind((0, 1))
        events.settimeout(PATIENCE)
        lab.path("target.toml").write_text(volume.format("a") + volume.format("b"))
        lab.run("reload", target.pid)
        # The event on which udev runs `nvme connect-all`.
        while b"NVME_AEN=0x70f002" not in events.recv(4096):
            pass
    assert len(linux.discover(address_of(target))) == 2
