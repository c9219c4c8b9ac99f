"""What `farblock copy` does to a destination file: all or nothing, and for no more users."""

import os
import signal
import stat
import struct
from pathlib import Path

import pytest
from harness import BUILD, FARBLOCK, KIB, MIB, Lab, require_program, skip_required
from pages import block
from test_copy import copy_from_pipe, loop_device_fixture, serve  # noqa: F401

OTHER_ID = 54321
ACL = "system.posix_acl_access"


def need_root() -> None:
    if os.geteuid() != 0:
        skip_required("only root can give a file away")


def mode_of(path: Path) -> int:
    return path.stat().st_mode & 0o7777


def acl_for_other_user() -> bytes:
    """The owner reads and writes, one more user reads, and the group gets nothing."""
    entries = [(0x01, 6, -1), (0x02, 4, OTHER_ID), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


@pytest.fixture
def backup(lab: Lab) -> Path:
    """Alone in its folder."""
    lab.path("backups").mkdir()
    return lab.random_file("backups/old.img", 8 * MIB, seed=2)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("name", ["old.img", "new.img"])
def test_an_interrupted_copy_leaves_the_folder_as_it_was(
    lab: Lab, backup: Path, number: int, name: str
) -> None:
    old = backup.read_bytes()
    os.mkfifo(lab.path("pipe"))
    copy = lab.spawn("copy", "pipe", f"backups/{name}", prefix=["env", "--default-signal=INT"])
    with lab.path("pipe").open("wb") as pipe:
        pipe.write(b"x" * 6 * MIB)  # More than a copy holds in memory.
        assert copy.stop(number) == -number
    assert backup.read_bytes() == old and list(backup.parent.iterdir()) == [backup]


@pytest.mark.parametrize("interrupted", [False, True])
def test_a_temporary_file_that_needs_a_name_does_not_stay(
    lab: Lab, backup: Path, interrupted: bool
) -> None:
    old = backup.read_bytes()
    os.mkfifo(lab.path("pipe"))
    without_proc = lab.own_mounts("mount -t tmpfs x /proc/$$/fd")
    copy = lab.spawn("copy", "pipe", backup, prefix=without_proc,
                     env={"ASAN_OPTIONS": "detect_leaks=0"})
    with lab.path("pipe").open("wb") as pipe:
        pipe.write(b"x" * 6 * MIB)
        assert len(list(backup.parent.iterdir())) == 2
        if interrupted:
            copy.stop()
    assert copy.wait() == (-signal.SIGTERM if interrupted else 0)
    assert backup.read_bytes() == (old if interrupted else b"x" * 6 * MIB)
    assert list(backup.parent.iterdir()) == [backup]


def test_with_no_room_for_both_the_old_file_stays_unless_written_in_place(lab: Lab) -> None:
    lab.random_file("old.img", 3 * MIB, seed=2)
    lab.random_file("new.img", 2 * MIB)
    small = lab.own_mounts("mkdir small; mount -t tmpfs -o size=4m x small; cp old.img small/b")
    done = lab.run_program(*small, "sh", "-ec", """
        if "$0" copy new.img small/b; then exit 9; fi
        cmp old.img small/b; "$0" copy new.img small/b --in-place; cmp new.img small/b""", FARBLOCK)
    assert "No space left" in done.stderr and "left as it was" in done.stderr


def test_a_pipe_that_gives_nothing_does_not_empty_a_backup(lab: Lab, backup: Path) -> None:
    assert "is empty" in lab.run("copy", "-", backup, input="", status=1).stderr
    assert backup.stat().st_size == 8 * MIB
    lab.run("copy", "-", "empty.img", input="")
    assert lab.path("empty.img").read_bytes() == b""


def test_the_pages_compressed_backup_is_private_and_outlives_a_failed_one(lab: Lab) -> None:
    image = lab.random_file("v.img", MIB)
    target = lab.target("--volume", "vm=file:v.img")
    script = block("tools.md", "copy", "bash").replace("tcp://127.0.0.1:7420", target.address)
    env = {"PATH": f"{BUILD}:{lab.env['PATH']}"}
    lab.run_program("bash", "-c", script, env=env)
    lab.run_program("bash", "-c", script.replace("/vm ", "/missing "), env=env, status=1)
    assert mode_of(lab.path("vm.raw.zst")) == 0o600
    unpacked = lab.run_program(require_program("zstd"), "-dc", "vm.raw.zst", text=False)
    assert unpacked.stdout == image.read_bytes()


def test_a_file_that_appears_during_the_copy_is_not_replaced(lab: Lab) -> None:
    with copy_from_pipe(lab, "out.img") as (copy, pipe):
        pipe.write(b"x" * MIB)
        lab.path("out.img").write_text("another's")
    assert copy.wait() == 1 and lab.path("out.img").read_text() == "another's"
    assert not list(lab.folder.glob(".*"))


def test_a_symbolic_link_is_followed_and_a_hard_link_keeps_the_old_content(
    lab: Lab, backup: Path
) -> None:
    old, new = backup.read_bytes(), lab.random_file("in.img", KIB).read_bytes()
    lab.path("latest").symlink_to("backups/old.img")
    os.link(backup, lab.path("yesterday"))
    lab.run("copy", "in.img", "latest")
    assert lab.path("latest").is_symlink() and backup.read_bytes() == new
    assert lab.path("yesterday").read_bytes() == old
    backup.unlink()
    assert "symbolic link" in lab.run("copy", "in.img", "latest", status=1).stderr
    assert lab.path("latest").is_symlink() and not backup.exists()


@pytest.mark.parametrize("name", ["/dev/stdout", "out.img"])
def test_an_empty_file_that_the_caller_holds_open_gets_the_data(lab: Lab, name: str) -> None:
    new = lab.random_file("in.img", KIB).read_bytes()
    with lab.path("out.img").open("w+b") as out:
        lab.run("copy", "in.img", name, stdout=out)
        assert out.read() == new


def test_a_file_in_use_is_refused_by_any_way_to_it(lab: Lab, loop_device: str) -> None:
    old = lab.random_file("v.img", MIB, seed=2).read_bytes()
    lab.random_file("in.img", KIB)
    assert "in use" in lab.run("copy", "in.img", "device.img", "--in-place", status=1).stderr
    serve(lab, "file:v.img")
    with lab.path("v.img").open("r+b") as served:
        for name in ("-", "/dev/stdout"):
            assert "in use" in lab.run("copy", "in.img", name, stdout=served, status=1).stderr
    assert lab.path("v.img").read_bytes() == old


def test_a_partition_is_not_copied_onto_its_own_disk(lab: Lab) -> None:
    image = lab.random_file("disk.img", 4 * MIB)
    table = struct.pack("<446x4xB3xII48xH", 0x83, 2048, 4096, 0xAA55)  # An MBR with one partition.
    old = table + image.read_bytes()[len(table):]
    image.write_bytes(old)
    made = lab.run_program(require_program("losetup"), "--find", "--show", "--partscan", "disk.img",
                           status=None)
    if made.returncode != 0:
        skip_required(f"no loop device: {made.stderr}")
    disk = made.stdout.strip()
    try:
        lab.run_program(require_program("partx"), "--update", disk)
        major, minor = Path(f"/sys/class/block/{Path(disk).name}p1/dev").read_text().split(":")
        os.mknod(lab.path("part"), stat.S_IFBLK | 0o600, os.makedev(int(major), int(minor)))
        assert "busy" in lab.run("copy", "part", disk, status=1).stderr
    finally:
        lab.run_program(require_program("losetup"), "--detach", disk)
    assert lab.path("disk.img").read_bytes() == old


def test_a_file_that_is_a_mount_point_is_refused_before_the_copy(lab: Lab, backup: Path) -> None:
    new = lab.random_file("in.img", KIB).read_bytes()
    bound = lab.own_mounts("touch bound; mount --bind backups/old.img bound")
    assert "--in-place" in lab.run("copy", "in.img", "bound", prefix=bound, status=1).stderr
    lab.run("copy", "in.img", "bound", "--in-place", prefix=bound)
    assert backup.read_bytes() == new


def test_a_missing_device_does_not_become_a_file(lab: Lab) -> None:
    lab.random_file("in.img", KIB)
    lab.path("dev/shm").mkdir(parents=True)
    lab.path("link").symlink_to("/dev")
    own_dev = lab.own_mounts("mount --bind dev /dev")
    for name in ("/dev/sdq", "link/sdq", "/dev/shm/../sdq", "/dev/mapper/vm"):
        assert "not a device" in lab.run("copy", "in.img", name, prefix=own_dev, status=1).stderr
    lab.run("copy", "in.img", "/dev/shm/out.img", prefix=own_dev)
    assert sorted(path.name for path in lab.path("dev").rglob("*")) == ["out.img", "shm"]


@pytest.mark.parametrize("source, umask, expected", [
    (0o600, 0o022, 0o600), (0o640, 0o022, 0o640), (0o400, 0, 0o400), (0o4777, 0o022, 0o644),
    (0o644, 0o077, 0o600),
])
def test_a_new_file_is_no_wider_than_its_source(
    lab: Lab, source: int, umask: int, expected: int
) -> None:
    lab.random_file("in.img", KIB).chmod(source)
    lab.run("copy", "in.img", "out.img", umask=umask)
    assert mode_of(lab.path("out.img")) == expected


def test_a_new_file_from_a_volume_or_a_pipe_is_private(lab: Lab) -> None:
    for name, source in (("a", serve(lab, "ram:1MiB")), ("b", "-")):
        lab.run("copy", source, name, input="data", umask=0)
        assert mode_of(lab.path(name)) == 0o600


@pytest.mark.parametrize("difference", ["group", "source's ACL", "folder's ACL"])
def test_the_groups_rights_do_not_go_to_other_users(lab: Lab, difference: str) -> None:
    source = lab.random_file("in.img", KIB)
    source.chmod(0o640)
    if difference == "group":
        need_root()
        os.chown(source, -1, OTHER_ID)
    elif difference == "source's ACL":
        os.setxattr(source, ACL, acl_for_other_user())
    else:
        os.setxattr(lab.folder, "system.posix_acl_default", acl_for_other_user())
    lab.run("copy", "in.img", "out.img", umask=0)
    assert mode_of(lab.path("out.img")) == 0o600


def test_a_replaced_file_keeps_its_owner_mode_and_acl(lab: Lab, backup: Path) -> None:
    need_root()
    os.chown(backup, OTHER_ID + 1, OTHER_ID + 2)
    os.setxattr(backup, ACL, acl_for_other_user())
    lab.run("copy", lab.random_file("in.img", KIB), backup)
    status = backup.stat()
    assert (status.st_size, status.st_uid, status.st_gid) == (KIB, OTHER_ID + 1, OTHER_ID + 2)
    assert (mode_of(backup), os.getxattr(backup, ACL)) == (0o640, acl_for_other_user())
