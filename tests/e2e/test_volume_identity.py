"""A guest goes on after a target's restart if, and only if, its volume is the same."""

import os
import re
import shutil
import time
from pathlib import Path

import pytest
from harness import DISK_FOLDER, MIB, Lab, eventually, require_program
from vhost_guest import FLUSH, IOERR, OK, READ, Guest
from volume_rig import (Host, Mounts, assert_gets_errors, assert_goes_on, loop_device, start_guest,
                        working_guest)

FILE = "file:v.img"
RESTORES = ["cp backup v.img", "cp -p backup v.img", "dd if=backup of=v.img conv=notrunc"]


@pytest.fixture
def lab():
    with Lab(DISK_FOLDER) as made:
        shutil.copy(made.random_file("v.img", 4 * MIB), made.path("backup"))
        os.utime(made.path("backup"), (time.time() - 3600,) * 2)
        yield made


def shell(lab: Lab, script: str) -> None:
    # Before Linux 6.13, a file's time moves only with the clock's tick.
    lab.run_program("sh", "-ec", f"sleep 0.02; {script}")


def suggested_id(host: Host) -> str:
    return str(re.findall(r"add (,id=[0-9a-f]{16})", host.target.log())[0])


@pytest.mark.parametrize("restore", RESTORES)
@pytest.mark.parametrize("killed", [False, True])
def test_a_file_that_was_restored_in_place_is_a_new_volume(lab, restore, killed):
    host = Host(lab, v=FILE)
    guest = working_guest(lab)
    host.target.kill() if killed else host.stop()
    shell(lab, restore)
    assert "v.img was written since it was last served" in host.start().log()
    assert_gets_errors(guest)
    assert lab.path("v.img").read_bytes() == lab.path("backup").read_bytes()
    successor = working_guest(lab)
    host.restart()
    assert_goes_on(successor)


def test_stops_kills_and_reboots_with_any_writes_before_them_are_pauses(lab):
    mounts = Mounts(lab)
    host = Host(lab, mounts, v=FILE)
    guest = working_guest(lab)
    for _ in range(40):  # More flushes than are each recorded.
        assert_goes_on(guest)
    for stop in ("stop", "kill", "kill", "stop"):
        assert guest.write(0, os.urandom(512)) == OK
        getattr(host.target, stop)()
        shell(lab, "chmod 640 v.img; ln v.img link; rm link; cat v.img >/dev/null")
        host.start()
        assert_goes_on(guest)

    # A power cut loses what was last saved in the state folder.
    (record,) = lab.state_folder.glob("storage-*")
    earlier = record.read_bytes()
    time.sleep(0.02)
    assert_goes_on(guest)
    host.target.kill()
    record.write_bytes(earlier)
    mounts.change_boot_id()
    host.start()
    assert_goes_on(guest)

    host.stop()
    mounts.change_boot_id()
    shell(lab, "mv v.img moved.img")
    host.start(v="file:moved.img")
    assert_goes_on(guest)


@pytest.mark.parametrize("command, same", [
    ("truncate -s 8M v.img", True),
    ("cp backup v.img; truncate -s 8M v.img", False),
    ("cat backup >>v.img", False),
])
def test_a_file_that_was_only_enlarged_is_the_same_volume(lab, command, same):
    host = Host(lab, v=FILE)
    guest = working_guest(lab)
    host.stop()
    shell(lab, command)
    host.start()
    assert_goes_on(guest) if same else assert_gets_errors(guest)


@pytest.mark.parametrize("restore", [
    "cp older v.img; truncate -s 8M v.img",
    "touch -r v.img older; cp -p older v.img",
])
def test_a_backup_that_lacks_only_the_last_write_is_a_new_volume(lab, restore):
    host = Host(lab, v=FILE)
    guest = working_guest(lab)
    shell(lab, "cp v.img older")
    assert (guest.write(3 * MIB, os.urandom(512)), guest.request(FLUSH)) == (OK, OK)
    host.restart()
    host.stop()
    shell(lab, restore)
    host.start()
    assert_gets_errors(guest)


def test_a_restore_is_noticed_after_a_kill_amid_writes(lab):
    host = Host(lab, v=FILE)
    guest = working_guest(lab)
    assert guest.write(0, bytes(512)) == OK
    host.target.kill()
    # As if by cp, a minute later.
    shell(lab, "cp backup v.img; touch -d '+1 minute' v.img")
    host.start()
    assert_gets_errors(guest)

    guest = working_guest(lab)
    assert guest.write(0, bytes(512)) == OK
    host.target.kill()
    shell(lab, "cp -p backup v.img")
    host.start()
    assert_gets_errors(guest)


@pytest.mark.parametrize("restore", ["", *RESTORES[:2]])
def test_a_restore_is_noticed_after_a_power_cut(lab, restore):
    mounts = Mounts(lab)
    host = Host(lab, mounts, v=FILE)
    guest = working_guest(lab)
    host.target.kill()
    mounts.change_boot_id()
    # In a time namespace, the host seems to have started at the next whole second of its uptime.
    booted = int(float(Path("/proc/uptime").read_text().split()[0]) + 0.05) + 1
    assert eventually(lambda: float(Path("/proc/uptime").read_text().split()[0]) > booted)
    shell(lab, restore)
    host.prefix += [require_program("unshare"), "--time", "--fork", f"--boottime=-{booted}"]
    host.start()
    assert_gets_errors(guest) if restore else assert_goes_on(guest)


def test_a_damaged_record_fails_safe(lab):
    host = Host(lab, v=FILE)
    guest = working_guest(lab)
    host.stop()
    (record,) = lab.state_folder.glob("storage-*")
    record.write_bytes(record.read_bytes().replace(b"v.img", b"?.img"))
    assert "has a damaged record" in host.start().log()
    assert_gets_errors(guest)
    working_guest(lab)


def test_id_settles_which_volume_a_file_is(lab):
    host = Host(lab, v=FILE)
    guest = working_guest(lab)
    host.stop()
    shell(lab, "cp v.img copy.img; touch v.img")
    its_id = suggested_id_while_away(lab, host)
    host.start(v="file:copy.img" + its_id)
    assert_goes_on(guest)
    host.restart(v="file:copy.img")
    assert_goes_on(guest)
    host.restart(v="file:copy.img,id=another")
    assert_gets_errors(guest)


def test_the_remedy_in_the_warning_brings_back_a_guest_that_was_refused(lab):
    host = Host(lab, v=FILE)
    disk = ("--disk", "v.sock=shm:t.sock/v")
    bridge = lab.bridge(*disk)
    guest = Guest(lab.path("v.sock"), tracks=True)
    assert_goes_on(ring := guest.ring())
    host.stop()
    shell(lab, "touch v.img")
    assert "restart those clients or their bridges" in host.start().log()
    assert_gets_errors(ring)
    host.restart(v=FILE + suggested_id(host))
    bridge.stop()
    lab.bridge(*disk)
    guest.connect()
    guest.start(ring, ring.used_index())
    assert_goes_on(ring)


def test_the_logged_id_moves_a_volume_under_a_running_guest(lab):
    host = Host(lab, v=FILE)
    guest = working_guest(lab)
    (its_id,) = re.findall(r"known as (id=\w+)", host.target.log())
    host.stop()
    shell(lab, "cp v.img copy.img; rm v.img")
    host.start(v=f"file:copy.img,{its_id}")
    assert_goes_on(guest)


def suggested_id_while_away(lab: Lab, host: Host) -> str:
    """Starts it under an address where its guests do not find it."""
    host.target = lab.target("--volume", f"v={host.volumes['v']}")
    host.stop()
    return suggested_id(host)


@pytest.fixture
def btrfs(lab):
    mounts = Mounts(lab)
    mounts.make("btrfs")
    mounts.shell("btrfs subvolume create mnt/live; cp v.img mnt/live")
    return mounts


@pytest.mark.parametrize("options", ["", ",read-only"])
def test_a_snapshot_in_its_originals_place_is_a_new_volume(lab, btrfs, options):
    btrfs.shell("btrfs subvolume snapshot mnt/live mnt/snap")
    host = Host(lab, btrfs, v="file:mnt/live/v.img" + options)
    guest = start_guest(lab)
    guest.read(0, 512)
    host.stop()
    btrfs.shell("mv mnt/live mnt/old; mv mnt/snap mnt/live")
    host.start()
    assert guest.request(READ, 0, guest.ram.room(512)) == IOERR
    assert start_guest(lab).read(0, 512) == lab.path("v.img").read_bytes()[:512]


def test_a_file_and_its_snapshot_are_two_volumes(lab, btrfs):
    btrfs.shell("btrfs subvolume snapshot mnt/live mnt/snap")
    host = Host(lab, btrfs, a="file:mnt/live/v.img", b="file:mnt/snap/v.img")
    guests = [working_guest(lab, name) for name in "ab"]
    host.restart()
    for guest in guests:
        assert_goes_on(guest)
    host.restart(b="file:mnt/live/v.img", a="file:mnt/snap/v.img")
    for guest in guests:
        assert_gets_errors(guest)


def test_a_read_only_snapshot_and_its_original_keep_the_identity_of_the_last_release(lab, btrfs):
    btrfs.shell("btrfs subvolume snapshot -r mnt/live mnt/snap")
    # Each alone, with nothing known of the other, gets what that release gave both.
    host = Host(lab, btrfs, b="file:mnt/snap/v.img,read-only")
    reader = start_guest(lab, "b")
    content = reader.read(8192, 512)
    host.stop()
    next(lab.state_folder.glob("storage-*")).unlink()
    host.start(a="file:mnt/live/v.img")
    writer = working_guest(lab, "a")
    host.stop()
    next(lab.state_folder.glob("storage-*")).unlink()
    host.start(a="file:mnt/live/v.img", b="file:mnt/snap/v.img,read-only")
    assert_goes_on(writer)
    assert reader.read(8192, 512) == content


def test_a_file_and_its_twin_in_a_copy_of_its_filesystem_are_two_volumes(lab):
    mounts = Mounts(lab)
    mounts.make("ext4")
    mounts.shell("cp v.img mnt; umount mnt; cp mnt.fs twin.fs; mkdir twin")
    mounts.mount()
    mounts.mount("twin")
    host = Host(lab, mounts, a="file:mnt/v.img", b="file:twin/v.img")
    guests = [working_guest(lab, name) for name in "ab"]
    host.restart()
    for guest in guests:
        assert_goes_on(guest)


@pytest.mark.parametrize("kind", ["old-ext4", "xfs", "btrfs"])
def test_a_file_is_the_same_after_a_remount_from_another_device(lab, kind):
    mounts = Mounts(lab)
    mounts.make(kind)
    host = Host(lab, mounts, v="file:mnt/v.img,size=4M")
    guest = working_guest(lab)
    host.stop()
    with loop_device(lab, lab.path("mnt.fs")) as other:
        mounts.shell(f"umount mnt; mount {other} mnt")
        host.start()
        assert_goes_on(guest)
        host.stop()
        mounts.shell("umount mnt")


def hide(image: Path) -> None:
    """Leaves it under another name than the one that a loop device knows."""
    os.link(image, image.with_suffix(".hidden"))
    image.unlink()


def test_a_device_with_no_id_is_the_same_only_while_it_stays_attached(lab):
    with loop_device(lab, lab.path("v.img")) as first, \
            loop_device(lab, lab.path("backup")) as second:
        hide(lab.path("v.img"))
        hide(lab.path("backup"))
        lab.path("disk").symlink_to(first)
        host = Host(lab, v="file:disk")
        guest = working_guest(lab)
        for stop in ("stop", "kill"):
            getattr(host.target, stop)()
            assert "has no id of its own" in host.start().log()
            assert_goes_on(guest)
        host.stop()
        # The device keeps its number, and another disk is behind it.
        losetup = require_program("losetup")
        lab.run_program(losetup, "--detach", first)
        assert eventually(lambda: lab.run_program(
            losetup, first, lab.random_file("other", 4 * MIB), status=None).returncode == 0)
        hide(lab.path("other"))
        before = lab.path("other.hidden").read_bytes()
        host.start()
        assert_gets_errors(guest)
        assert lab.path("other.hidden").read_bytes() == before

        guest = working_guest(lab)
        host.stop()
        shell(lab, f"ln -sf {second} disk")
        host.start()
        assert_gets_errors(guest)


def test_devices_with_no_id_and_the_same_number_on_two_machines_are_two_volumes(lab):
    with loop_device(lab, lab.path("v.img")) as device:
        hide(lab.path("v.img"))
        mounts, identities = Mounts(lab), set()
        for _ in range(2):
            host = Host(lab, mounts, v=f"file:{device}")
            identities.add(suggested_id(host))
            host.stop()
            mounts.change_boot_id()
            shutil.rmtree(lab.state_folder)
        assert len(identities) == 2


@pytest.mark.parametrize("with_id", [False, True])
def test_after_a_reboot_only_id_vouches_for_a_device_with_none(lab, with_id):
    with loop_device(lab, lab.path("v.img")) as device:
        hide(lab.path("v.img"))
        mounts = Mounts(lab)
        host = Host(lab, mounts, v=f"file:{device}")
        guest = working_guest(lab)
        host.stop()
        mounts.change_boot_id()
        host.start(v=f"file:{device}{suggested_id(host) if with_id else ''}")
        assert_goes_on(guest) if with_id else assert_gets_errors(guest)
        host.stop()


@pytest.mark.parametrize("how", ["stop", "kill", "reboot", "backing file"])
def test_a_device_that_was_restored_in_place_is_a_new_volume(lab, how):
    # With a size limit, the backing file's time says nothing of the device.
    flags = [] if how == "backing file" else ["--sizelimit=3M"]
    with loop_device(lab, lab.path("v.img"), *flags) as device:
        mounts = Mounts(lab)
        host = Host(lab, mounts, v=f"file:{device}")
        guest = working_guest(lab)
        for restore in (False, True):
            host.target.kill() if how == "kill" else host.stop()
            if how == "reboot":
                mounts.change_boot_id()
            # After a reboot only a change near the start shows.
            place = 0 if how == "reboot" else 600
            onto = "v.img" if how == "backing file" else device
            if restore:
                shell(lab, f"dd if=backup of={onto} bs=4k count=4 seek={place} conv=notrunc,fsync")
            host.start()
            assert_gets_errors(guest) if restore else assert_goes_on(guest)
        host.stop()


def test_a_target_with_no_home_remembers_in_var_tmp(lab):
    mounts = Mounts(lab)
    mounts.shell("mount -t tmpfs none /var/tmp")
    lab.env |= {"XDG_STATE_HOME": "", "HOME": "", "XDG_RUNTIME_DIR": "run"}
    host = Host(lab, mounts, v=FILE)
    assert f"state folder: /var/tmp/farblock-{os.geteuid()}\n" in host.target.log()
    guest = working_guest(lab)
    host.restart()
    assert_goes_on(guest)
    host.stop()
    shell(lab, "cp backup v.img")
    host.start()
    assert guest.request(FLUSH) == IOERR
