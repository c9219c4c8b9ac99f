"""Volumes whose files are damaged, missing, not raw or too large, and reloads that lose data."""

import os
import re
import signal
import struct
import time
from pathlib import Path

import pytest
from harness import DISK_FOLDER, MIB, Lab, eventually, require_program
from scenario_rig import Freezer
from vhost_guest import DISCARD, FLUSH, IOERR, OK, READ, Guest
from volume_rig import (Host, Mounts, assert_gets_errors, assert_goes_on, loop_device, start_guest,
                        volume_status, working_guest)

FILE = "file:v.img"


@pytest.fixture
def lab():
    with Lab(DISK_FOLDER) as made:
        yield made


def configure(lab: Lab, **volumes: str) -> None:
    """A keyword NAME="KEY=VALUE KEY=VALUE" is a volume."""
    lines = ['listen = "shm:t.sock"']
    for name, keys in volumes.items():
        lines += ["[[volume]]", f'name = "{name}"']
        lines += ['{} = "{}"'.format(*key.split("=")) for key in keys.split()]
    lab.path("t.toml").write_text("\n".join(lines) + "\n")


def reload(lab: Lab, *flags: str, status: int = 0, **volumes: str) -> str:
    configure(lab, **volumes)
    return str(lab.run("reload", *flags, status=status).stdout)


@pytest.mark.parametrize("folder", [DISK_FOLDER, "/dev/shm"])
@pytest.mark.parametrize("command, cause, readable", [
    ("rm v.img", "deleted", True),
    ("cp v.img new; mv v.img old; mv new v.img", "replaced", True),
    ("truncate -s 0 v.img", "shortened", False),
    ("dd if=backup of=v.img bs=4M conv=notrunc", "written", False),
    ("cp backup v.img", "(written|shortened)", False),
], ids=["delete", "replace", "truncate", "dd", "cp"])
def test_damage_to_a_served_file_fails_its_volume_with_the_cause(folder, command, cause, readable):
    with Lab(folder) as lab:
        lab.random_file("backup", 4 * MIB)
        start = lab.random_file("v.img", 4 * MIB, seed=2).read_bytes()[:512]
        host = Host(lab, v=FILE, other="file:other.img,size=1M")
        guest = working_guest(lab)
        assert guest.read(0, 512) == start
        lab.run_program("sh", "-ec", f"sleep 0.02; {command}")
        assert_gets_errors(guest)
        room = guest.ram.room(512)
        assert guest.request(READ, 0, room) == (OK if readable else IOERR)
        assert not readable or guest.ram.read(room) == start
        status = host.status()
        assert status["state"] == "failed"
        assert re.search(f"v.img: another process has {cause} it", status["error"])
        host.target.wait_for_log(status["error"])
        working_guest(lab, "other")


@pytest.mark.parametrize("options", ["", ",direct"])
def test_a_larger_backup_over_a_served_file_fails_its_volume(lab, options):
    host = Host(lab, v=f"{FILE},size=4M{options}")
    guest = working_guest(lab)
    lab.run_program("sh", "-ec", "cp v.img backup; truncate -s 8M backup")
    assert (guest.write(3 * MIB, os.urandom(4096)), guest.request(FLUSH)) == (OK, OK)
    # Paused, it sees only the result, as it does of a restore that takes less than a second.
    host.target.pause()
    lab.run_program("sh", "-ec", "sleep 0.02; cp backup v.img")
    host.target.resume()
    assert_gets_errors(guest)
    assert lab.path("v.img").read_bytes() == lab.path("backup").read_bytes()


@pytest.mark.parametrize("folder", [DISK_FOLDER, "/dev/shm"])
def test_a_served_file_may_be_touched_which_hides_no_write(folder):
    with Lab(folder) as lab:
        host = Host(lab, v=FILE + ",size=1M")
        guest = working_guest(lab)
        for command in ("touch v.img", "chmod 640 v.img; touch -d yesterday v.img"):
            lab.run_program("sh", "-ec", f"sleep 0.02; {command}")
            assert_goes_on(guest)
        lab.run_program("sh", "-ec", "sleep 0.02; touch v.img")
        host.restart()
        assert_goes_on(guest)
        lab.run_program("sh", "-ec", "sleep 0.02; echo x | dd of=v.img seek=999 conv=notrunc; "
                                     "touch v.img")
        assert_gets_errors(guest)


def test_a_read_only_file_may_be_touched(lab):
    start = lab.random_file("v.img", MIB).read_bytes()[:512]
    host = Host(lab, v=FILE + ",read-only")
    guest = start_guest(lab)
    assert guest.read(0, 512) == start
    (record,) = lab.state_folder.glob("storage-*")
    earlier = record.read_bytes()
    lab.run_program("sh", "-ec", "sleep 0.02; touch v.img")
    assert eventually(lambda: record.read_bytes() != earlier)
    assert guest.read(0, 512) == start
    host.restart()
    assert guest.read(0, 512) == start


def test_the_id_in_the_error_lets_a_guest_go_on_after_holes_were_dug(lab):
    host = Host(lab, v=FILE + ",size=1M")
    guest = working_guest(lab)
    assert (guest.write(65536, bytes(65536)), guest.request(FLUSH)) == (OK, OK)
    lab.run_program("sh", "-ec", "sleep 0.02; fallocate --dig-holes v.img")
    assert_gets_errors(guest)
    its_id = host.status()["error"].partition("restart the daemon with ")[2]
    host.target.stop()
    host.start(v=FILE + its_id)
    assert_goes_on(guest)


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_a_restore_of_a_served_file_is_noticed_while_its_guest_s_bridge_is_away(lab, how):
    lab.random_file("backup", MIB)
    host = Host(lab, v=FILE + ",size=1M")
    disk = ("--disk", "v.sock=shm:t.sock/v")
    bridge = lab.bridge(*disk)
    assert_goes_on(guest := Guest(lab.path("v.sock"), tracks=True).ring())
    getattr(bridge, how)()
    assert eventually(lambda: not host.status()["sessions"])
    lab.run_program("dd", "if=backup", "of=v.img", "bs=1M", "conv=notrunc")
    lab.bridge(*disk)
    assert guest.guest
    guest.guest.connect()
    guest.guest.start(guest, guest.used_index())
    assert_gets_errors(guest)
    assert lab.path("v.img").read_bytes() == lab.path("backup").read_bytes()


def test_a_served_file_that_was_restored_after_its_guest_left_serves_again_after_a_reload(lab):
    backup = lab.random_file("backup", MIB).read_bytes()
    host = Host(lab, v=FILE + ",size=1M")
    first = working_guest(lab)
    assert first.guest
    first.guest.stop(first)
    first.guest.close()
    assert eventually(lambda: not host.status()["sessions"])
    lab.run_program("dd", "if=backup", "of=v.img", "bs=1M", "conv=notrunc")
    host.target.wait_for_log("send the daemon SIGHUP")
    host.target.send(signal.SIGHUP)
    host.target.wait_for_log("reopened volume v")
    assert working_guest(lab).read(0, 512) == backup[:512]


@pytest.mark.parametrize("options", ["", ",direct"])
def test_a_served_device_may_be_filled_before_its_guest_comes_but_not_under_it(lab, options):
    with loop_device(lab, lab.random_file("v.img", MIB)) as device:
        host = Host(lab, v=f"file:{device}{options}")
        restore = ("dd", f"if={lab.random_file('backup', MIB, seed=2)}", f"of={device}", "bs=1M")
        lab.run_program(*restore)
        guest = working_guest(lab)
        os.truncate(lab.path("v.img"), 2 * MIB)
        lab.run_program(require_program("losetup"), "--set-capacity", device)
        lab.run("resize", "shm:t.sock/v", "2M")
        assert_goes_on(guest)
        lab.run_program(*restore, "conv=fsync")
        assert_gets_errors(guest)
        assert "another process has written it" in host.status()["error"]
        host.target.kill()


@pytest.mark.parametrize("offset", [0, MIB - 512])
def test_no_flush_succeeds_after_a_file_was_cut_short_amid_writes(lab, offset):
    Host(lab, v=FILE + ",size=1M")
    guest = working_guest(lab)
    assert guest.write(0, bytes(512)) == OK
    os.truncate(lab.path("v.img"), 0)
    guest.write(offset, bytes(512))
    assert guest.request(FLUSH) == IOERR


def test_a_served_file_may_be_moved_enlarged_and_filled_before_its_clients_come(lab):
    host = Host(lab, v=FILE + ",size=1M")
    content = lab.random_file("content", MIB).read_bytes()
    with lab.path("v.img").open("r+b") as image:
        image.write(content)
    time.sleep(0.02)
    guest = working_guest(lab)
    assert guest.read(0, 512) == content[:512]
    lab.run_program("sh", "-ec", "mv v.img moved; chmod 640 moved; truncate -s 2M moved")
    lab.run("resize", "shm:t.sock/v", "2M")
    assert_goes_on(guest)
    host.restart(v="file:moved")
    assert_goes_on(guest)


def test_an_idle_volume_shows_its_damage_and_a_reload_reopens_it_as_a_new_one(lab):
    configure(lab, v="file=v.img size=1M")
    lab.target("--config", "t.toml")
    guest = working_guest(lab)
    os.truncate(lab.path("v.img"), 4096)
    assert eventually(lambda: "cause     cannot serve v.img" in lab.run("status").stdout)
    lab.random_file("v.img", MIB)
    assert "reopened volume v" in lab.run("reload").stdout
    assert_gets_errors(guest)
    working_guest(lab)


@pytest.mark.parametrize("damage", ["truncate -s 0 v.img", "sleep 0.02; cp backup v.img"])
def test_id_does_not_vouch_for_a_file_that_was_damaged_while_it_was_served(lab, damage):
    lab.random_file("backup", MIB)
    configure(lab, v="file=v.img size=1M id=one")
    lab.target("--config", "t.toml")
    guest = working_guest(lab)
    lab.run_program("sh", "-c", damage)
    assert eventually(lambda: "cause     cannot serve v.img" in lab.run("status").stdout)
    assert "another id=" in reload(lab, status=1, v="file=v.img size=1M id=one")
    reload(lab, v="file=v.img size=1M id=two")
    assert_gets_errors(guest)
    working_guest(lab)


def test_size_makes_no_blank_disk_under_the_id_of_a_volume_that_was_served(lab):
    host = Host(lab, v=FILE + ",size=1M,id=one")
    guest = working_guest(lab)
    host.stop()
    lab.path("v.img").rename(lab.path("away.img"))
    assert "another id=" in host.refusal() and not lab.path("v.img").exists()
    lab.path("away.img").rename(lab.path("v.img"))
    host.start()
    assert_goes_on(guest)


@pytest.mark.parametrize("kind", ["ext4", "xfs", "btrfs"])
def test_size_makes_no_blank_disk_where_a_filesystem_is_not_mounted(lab, kind):
    mounts = Mounts(lab)
    mounts.make(kind)
    host = Host(lab, mounts, v="file:mnt/v.img,size=1M")
    assert "created mnt/v.img, a blank disk of 1 MiB" in host.target.log()
    host.stop()
    mounts.shell("rm mnt/v.img")
    assert "in place of one that was served before" in host.start().log()
    host.stop()
    mounts.shell("umount mnt")
    assert "so is the filesystem that held it" in host.refusal()
    assert not lab.path("mnt/v.img").exists()
    mounts.shell("rm mnt.fs")
    mounts.make(kind)
    mounts.shell(host.refusal().partition("run: ")[2])
    assert "created mnt/v.img" in host.start().log()


def test_size_makes_no_file_in_dev_or_where_fstab_has_a_filesystem(lab):
    mounts = Mounts(lab)
    lab.path("fstab").write_text(f"/dev/sdq1 {lab.folder}/mnt/ ext4 nofail 0 0\n")
    lab.path("link").symlink_to("mnt/v.img")
    mounts.shell("mkdir mnt etc; cp -a /etc/ld.so.* fstab etc; mount -t tmpfs none /dev; "
                 "mount --bind etc /etc")
    for path, words in (("link", "/etc/fstab has at"), ("/dev/sdq", "no such device")):
        volume = f"v=file:{path},size=1M"
        said = lab.run("target", "--listen", "shm:t.sock", "--volume", volume,
                       prefix=mounts.prefix, status=1).stderr
        assert words in said
        mounts.shell(f"test ! -e {path}")


def test_a_missing_volume_is_tried_again_while_the_others_are_served(lab):
    mounts = Mounts(lab)
    mounts.make("ext4")
    host = Host(lab, mounts, v="file:mnt/v.img,size=1M", other="file:other.img,size=1M")
    guest, other = working_guest(lab), working_guest(lab, "other")
    host.stop()
    mounts.shell("umount mnt")
    host.start().wait_for_log("volume v is not served, and will be tried again")
    assert_goes_on(other)
    status = host.status()
    assert status["state"] == "failed" and "it is missing" in status["error"]
    mounts.mount()
    assert_goes_on(guest)
    status = host.status()
    assert (status["state"], status["error"]) == ("serving", None)

    host.stop()
    host.volumes["mistyped"] = "file:absent.img"
    assert "volume mistyped" in host.refusal()


def test_a_damaged_state_file_keeps_only_its_own_volume_from_being_served(lab):
    host = Host(lab, v=FILE + ",size=1M")
    host.stop()
    (state,) = lab.state_folder.glob("volume-*")
    state.write_text("nonsense")
    host.start(v=FILE, other="ram:1M")
    assert state.name in host.status()["error"]
    working_guest(lab, "other")


@pytest.mark.parametrize("kind", ["ext4", "xfs", "btrfs"])
def test_guests_come_pause_and_free_space_when_the_state_folder_is_full(lab, kind):
    mounts = Mounts(lab)
    mounts.make(kind, "state")
    host = Host(lab, mounts, v=FILE + ",size=1M", sparse="file:state/sparse.img,size=1G")
    guest = working_guest(lab)
    mounts.shell("touch state/last; fallocate -l 4M state/sparse.img; "
                 "n=4194304; for size in 16777216 1048576 65536 4096; do "
                 "while fallocate -o $n -l $size state/sparse.img; do n=$((n + size)); done; done; "
                 "sync -f state; ! dd if=/dev/zero of=state/last bs=4k count=999 conv=fsync")
    host.restart()
    assert guest.guest
    guest.guest.start(guest, guest.guest.stop(guest))
    assert_goes_on(guest)
    newcomer = start_guest(lab, "sparse")
    everything = newcomer.ram.put(struct.pack("<QII", 0, 4 * MIB // 512, 0))
    assert newcomer.request(DISCARD, 0, everything) == OK


def test_a_frozen_state_folder_holds_up_no_volume_elsewhere(lab):
    freezer = Freezer(lab)
    try:
        lab.env["STATE_DIRECTORY"] = str(freezer.folder)
        Host(lab, v=FILE + ",size=1M")
        guest = working_guest(lab)
        freezer.freeze()
        for _ in range(3):
            assert_goes_on(guest)
    finally:
        freezer.thaw()


@pytest.mark.parametrize("options", ["", ",direct,block-size=4k"])
@pytest.mark.parametrize("make", [
    "qemu-img convert -O qcow2 raw 'my vm.img'",
    "qemu-img convert -O vdi raw 'my vm.img'",
    "qemu-img convert -O vpc -o subformat=fixed,force_size raw 'my vm.img'",
    "xz -0 <raw >'my vm.img'",
    "truncate -s 0 raw; truncate -s 1M raw; xz <raw >'my vm.img'",
], ids=["qcow2", "vdi", "vhd", "xz", "tiny xz"])
def test_an_image_that_is_not_raw_is_refused_with_the_command_that_converts_it(lab, make, options):
    require_program("qemu-img")
    raw = lab.random_file("raw", MIB)
    lab.run_program("sh", "-ec", make)
    for _ in range(2):
        said = lab.run("target", "--listen", "shm:t.sock", "--volume",
                       f"v=file:my vm.img{options}", status=1).stderr
    assert "format=raw" in said
    before = set(lab.folder.iterdir())
    lab.run_program("sh", "-c", said.partition("convert it with: ")[2])
    (converted,) = set(lab.folder.iterdir()) - before
    assert converted.read_bytes()[:MIB] == raw.read_bytes()


def test_an_image_is_served_or_loaded_once_it_is_said_to_be_raw(lab):
    lab.run_program(require_program("qemu-img"), "create", "-f", "qcow2", "v.img", "1M")
    Host(lab, v=FILE + ",format=raw").stop()
    load = ("target", "--listen", "shm:t.sock", "--binary-content", "v.img")
    assert "qemu-img convert" in lab.run(*load, status=1).stderr
    lab.daemon(*load, "--volume", "v=ram:1M,format=raw")


@pytest.mark.parametrize("served_by_release", [False, True])
def test_a_header_that_a_guest_wrote_does_not_stop_its_volume(lab, served_by_release):
    lab.run_program(require_program("qemu-img"), "create", "-f", "qcow2", "header", "1M")
    lab.random_file("v.img", MIB)
    host = Host(lab, v=FILE)
    guest = working_guest(lab)
    assert (guest.write(0, lab.path("header").read_bytes()[:512]), guest.request(FLUSH)) == (OK, OK)
    host.target.kill()
    if served_by_release:  # Which kept only the claim.
        next(lab.state_folder.glob("storage-*")).unlink()
    host.start()
    assert_goes_on(guest)
    host.stop()
    lab.run_program("cp", "header", "v.img")
    assert "qemu-img convert" in host.refusal()


def test_ram_volumes_must_fit_the_machine_together(lab):
    sizes = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    most = f"{(int(sizes['MemTotal:']) + int(sizes['SwapTotal:'])) * 6 // 10 // 1024}M"
    configure(lab, a=f"ram={most}", b=f"ram={most}")
    for flags in (["--check"], []):
        said = lab.run("target", "--config", "t.toml", *flags, status=1).stderr
        assert re.search(r"RAM volumes of .* in all do not fit: .* [GT]iB of memory", said)


def test_ram_volumes_must_fit_the_cgroup_at_a_start_a_reload_and_a_resize(lab):
    mounts = Mounts(lab)
    # Only the files that give the limit, since a test may not be allowed a cgroup of its own.
    mounts.shell("for folder in $(findmnt -nl -t cgroup,cgroup2 -o TARGET); do "
                 "mount -t tmpfs none $folder; "
                 f"echo {512 * MIB} | tee $folder/memory.max $folder/memory.limit_in_bytes; done")
    configure(lab, a="ram=256M", b="ram=256M")
    said = lab.run("target", "--config", "t.toml", prefix=mounts.prefix, status=1).stderr
    assert "512 MiB in all do not fit: the daemon's cgroup allows 512 MiB" in said
    configure(lab, a="ram=128M")
    lab.target("--config", "t.toml", prefix=mounts.prefix)
    lab.run("resize", "shm:t.sock/a", "256M")
    assert "do not fit" in lab.run("resize", "shm:t.sock/a", "500M", status=1).stderr
    assert "456 MiB in all do not fit" in reload(lab, a="ram=128M", b="ram=200M", status=1)
    reload(lab)
    assert "added volume b" in reload(lab, b="ram=300M")


@pytest.mark.parametrize("in_use", [False, True])
def test_a_reload_destroys_a_ram_volume_only_with_force(lab, in_use):
    configure(lab, scratch="ram=1M")
    target = lab.target("--config", "t.toml")
    if in_use:
        guest = start_guest(lab, "scratch")
        guest.read(0, 512)
    else:
        lab.run("copy", lab.random_file("image", MIB), "shm:t.sock/scratch")
    said = reload(lab, scrtach="ram=1M", status=1)
    assert "nothing changed" in said and "RAM volume scratch" in said and "--force" in said
    target.send(signal.SIGHUP)
    target.wait_for_log("would destroy the data of RAM volume scratch", 2)
    lab.run("info", "shm:t.sock/scratch")
    lab.run("info", "shm:t.sock/scrtach", status=1)


def test_a_deleted_file_stays_open_until_it_is_saved_or_given_up(lab):
    content = lab.random_file("v.img", MIB).read_bytes()
    configure(lab, v="file=v.img")
    target = lab.target("--config", "t.toml")
    lab.path("v.img").unlink()
    target.wait_for_log("has deleted it")
    assert "volume v, whose file is gone" in reload(lab, status=1)
    lab.run("copy", "shm:t.sock/v", "saved")
    assert lab.path("saved").read_bytes() == content


@pytest.mark.parametrize("second", ["./v.img", "link"])
def test_one_file_in_two_volumes_is_refused_with_both_names(lab, second):
    os.link(lab.random_file("v.img", MIB), lab.path("link"))
    configure(lab, one="file=v.img", two=f"file={second}")
    for flags in (["--check"], []):
        said = lab.run("target", "--config", "t.toml", *flags, status=2).stderr
        assert "volumes one and two are the same file" in said


def test_one_id_in_two_volumes_is_refused(lab):
    configure(lab, one="file=a size=1M id=x", two="file=b size=1M id=x")
    said = lab.run("target", "--config", "t.toml", status=2).stderr
    assert "one and two have the same id" in said


def test_a_larger_size_in_the_file_names_the_command_that_grows_the_volume(lab):
    configure(lab, v="file=v.img size=1M")
    lab.target("--config", "t.toml")
    said = reload(lab, v="file=v.img size=2M")
    assert "restart" not in said
    command = re.findall("`farblock (resize .*)`", said)[0]
    lab.run(*command.replace("ADDRESS", "shm:t.sock").split())
    assert volume_status(lab, "v")["size_bytes"] == 2 * MIB
    assert lab.run("reload").stdout.endswith(": nothing changed\n")
