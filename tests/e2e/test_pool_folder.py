"""A folder as a pool: which files are volumes, whose settings they get, and its filesystem."""

import os
import shutil

from folder_rig import FolderTarget
from harness import KIB, MIB, eventually
from volume_rig import Mounts

SIZE = 64 * KIB
QCOW2 = b"QFI\xfb\0\0\0\3".ljust(SIZE, b"\0")


def test_only_plain_raw_files_are_served_and_others_are_left_alone(lab):
    lab.path("pool/lost+found").mkdir(parents=True)
    outside = lab.random_file("outside", SIZE)
    for name in ("raw", "диск 1", "ro", ".hidden", "-dash", "line\nbreak", "a,b", "bad\udcff",
                 "configured"):
        lab.random_file(f"pool/{name}", SIZE)
    lab.path("pool/ro").chmod(0o444)
    lab.path("pool/empty").touch()
    lab.path("pool/image").write_bytes(QCOW2)
    lab.path("pool/link").symlink_to(outside)
    os.mkfifo(lab.path("pool/fifo"))
    os.link(lab.path("pool/configured"), lab.path("pool/alias"))
    key = lab.key("pool/admin")
    lab.key("pool/stray")
    pool = FolderTarget(lab, *key, "--volume", "c=file:pool/configured", options=",managers=admin")
    pool.do("create", "made", "--size", SIZE, *key)
    os.link(lab.path("pool/made"), lab.path("pool/a-second-name"))

    with lab.path("pool/arriving").open("wb", buffering=0) as arriving:
        arriving.write(bytes(SIZE))
        volumes = pool.volumes(*key)
    assert set(volumes) == {"c", "raw", "диск 1", "ro", "made"}
    assert (volumes["ro"]["read_only"], volumes["raw"]["read_only"]) == (True, False)
    for cause in ("holds 0 bytes", "looks like qcow2", "hard link", "still writing",
                  "if it is a key"):
        assert pool.process.log().count(cause) == 1
    assert pool.do("info", "arriving", *key)["size_bytes"] == SIZE

    before = pool.files()
    for name in ("link", "fifo", "lost+found", "admin.key", "configured", "alias"):
        assert "choose another name" in pool.refusal("create", name, "--size", SIZE, *key)
        assert not pool.do("delete", name, *key)["changed"]
    assert "another program has made it" in pool.refusal("create", "raw", "--size", SIZE, *key)
    assert "configuration" in pool.refusal("delete", "c", *key)
    assert pool.files() == before

    assert pool.do("delete", "empty", *key)["changed"]
    lab.path("pool/raw").unlink()
    assert "no volume 'raw'" in pool.refusal("info", "raw", *key)
    # A guest may write any header into a volume that the pool has made.
    lab.path("pool/made").write_bytes(QCOW2)
    assert pool.do("info", "made", *key)["size_bytes"] == SIZE


def test_a_name_is_never_a_path(lab):
    pool = FolderTarget(lab)
    pool.do("create", "v", "--size", SIZE)
    for name in ("..", ".", ".farblock", "../escape", "a/b", "-rf", " v", "v.", "tab\there",
                 "\u202egnp", "bad\udcff", "x" * 256):
        lab.run("snapshot", pool.at("v"), "--", name, status=2)
        assert lab.run("delete", pool.at(name), status=None).returncode in (1, 2)
    assert "no volume" in pool.refusal("create", "w", "--from", "..")
    assert pool.files() == {"v", ".farblock/v"} and not lab.path("escape").exists()

    good = {"V", "x" * 255, "é" * 127, 'q"u\\o$(te)', "v.work"}
    for name in good:
        pool.do("snapshot", "v", name)
    pool.do("create", "clone", "--from", 'q"u\\o$(te)')
    pool.restart()
    volumes = pool.volumes()
    assert set(volumes) == good | {"v", "clone"}
    assert volumes["clone"]["origin"] == 'q"u\\o$(te)'
    assert lab.path("pool/v").stat().st_mode & 0o777 == 0o600
    assert lab.path("pool/v").stat().st_blocks < SIZE // 512


def test_settings_follow_their_file_and_no_other(lab):
    pool = FolderTarget(lab)
    for name in ("overwritten", "replaced", "removed", "moved", "renamed"):
        pool.do("create", name, "--size", SIZE, "--block-size", 4096)

    def with_settings(target: FolderTarget) -> set[str]:
        return {name for name, v in target.volumes().items() if v["block_size_bytes"] == 4096}

    lab.random_file("pool/overwritten", SIZE)
    lab.path("pool/replaced").unlink()
    lab.random_file("pool/replaced", SIZE)
    lab.path("pool/removed").unlink()
    lab.path("pool/moved").rename(lab.path("away"))
    lab.path("pool/renamed").rename(lab.path("pool/new-name"))
    pool.settings("renamed").rename(pool.settings("new-name"))
    assert pool.do("info", "new-name")["block_size_bytes"] == 4096
    assert with_settings(pool) == {"overwritten", "new-name"}
    lab.path("away").rename(lab.path("pool/moved"))
    kept = {"overwritten", "new-name", "moved"}
    assert with_settings(pool) == kept
    assert pool.process.log().count("the settings of the earlier one do not apply") == 1

    # As rsync -a copies: with new inodes, and no extended attributes.
    shutil.copytree(pool.folder, lab.path("copy"), copy_function=shutil.copyfile)
    lab.random_file("copy/removed", SIZE)
    copy = FolderTarget(lab, folder="copy")
    assert with_settings(copy) == kept
    assert copy.process.stop() == 0
    lab.path("copy/moved").unlink()
    lab.random_file("copy/moved", SIZE)
    copy.start()
    assert with_settings(copy) == kept - {"moved"}

    text = pool.settings("replaced").read_text()
    pool.settings("replaced").write_text(text[:text.index("file =")])
    assert with_settings(pool) == kept | {"replaced"}
    assert not pool.do("delete", "removed")["changed"] and not pool.settings("removed").exists()

    # Two volumes with one id would have one NQN.
    lab.random_file("pool/twin", SIZE)
    pool.settings("twin").write_text(text[:text.index("file =")])
    assert "twin" not in pool.volumes() and "the id of another volume" in pool.process.log()


def test_moving_files_about_never_gives_a_volume_the_pools_default_rights(lab):
    mounts = Mounts(lab)
    mounts.make("ext4")
    admin, own, other = (lab.key(name) for name in ("admin", "own", "other"))
    pool = FolderTarget(lab, *admin, *own, *other, folder="mnt", prefix=mounts.prefix,
                        options=",managers=admin,writers=other")
    for name in ("a", "b", "c", "d", "e", "f"):
        pool.do("create", name, "--size", SIZE, "--writers", "own", "--iops", 70, *admin)
    mounts.shell("cd mnt; mv a a2; cp b .x; mv .x b; cp -a c twin; cp c plain; mv d e;"
                 "mv f f.old; cp f.old f")
    assert set(pool.volumes(*other)) == {"plain"}
    assert set(pool.volumes(*own)) == {"a2", "c", "f.old"}
    volumes = {volume["name"]: volume for volume in pool.status()["volumes"]}
    assert volumes["a2"]["limits"]["iops"] == 70
    for words in ("b is not served: its file is new", "twin is not served: its file comes from",
                  "e is not served: its file was that of volume d"):
        assert words in pool.process.log()

    # The remedies that the messages give, and a rename back.
    mounts.shell("cd mnt; sed -i '/^file =/d' .farblock/b .farblock/f; mv .farblock/d .farblock/e;"
                 "mv a2 a; cp a a2")
    pool.restart()
    assert set(pool.volumes(*other)) == {"plain"}
    assert set(pool.volumes(*own)) == {"a", "b", "c", "e", "f", "f.old"}


def test_two_targets_share_a_folder(lab):
    one, other = FolderTarget(lab), FolderTarget(lab)
    assert one.do("create", "v", "--size", MIB)["changed"]
    assert not other.do("create", "v", "--size", MIB)["changed"]
    writer = lab.spawn("bench", other.at("v"), "--pattern", "randwrite", "--overwrite",
                       "--depth", 1, "--seconds", 600)
    other.process.wait_for_log("for writing")
    assert "in use" in one.refusal("delete", "v", "--force")
    writer.kill()
    assert eventually(lambda: not other.status()["volumes"][0]["sessions"])
    assert other.do("delete", "v", "--force")["changed"]
    assert not one.volumes() and not one.files()


def test_a_filesystem_that_is_full_read_only_or_not_mounted(lab):
    mounts = Mounts(lab)
    mounts.make("ext4")
    pool = FolderTarget(lab, folder="mnt", prefix=mounts.prefix)
    for name in ("v", "spare", "restored"):
        pool.do("create", name, "--size", MIB, "--block-size", 4096)
    mounts.shell("cp -a mnt/restored mnt/.backup; mv mnt/.backup mnt/restored")
    assert pool.volumes()["restored"]["block_size_bytes"] == 4096
    assert "cannot be 100 TiB long" in pool.refusal("create", "huge", "--size", "100TiB")

    free_bytes = pool.status()["pool"]["free_bytes"]
    mounts.shell("for size in 1M 32K 1K; do "
                 "while fallocate -l $size $(mktemp mnt/.filler-XXXXXX); do :; done; done")
    assert pool.status()["pool"]["free_bytes"] < free_bytes // 10
    assert "No space left" in pool.refusal("create", "w", "--size", MIB)
    assert pool.do("delete", "spare")["changed"]
    assert mounts.shell("find mnt -name w -o -name spare") == ""

    mounts.shell("rm mnt/.filler*; mount -o remount,ro mnt")
    assert pool.volumes()["v"]["read_only"]
    assert "Read-only file system" in pool.refusal("create", "w", "--size", MIB)
    assert "Read-only file system" in pool.refusal("delete", "v")

    mounts.shell("umount mnt")
    pool.restart()
    assert "is not mounted" in pool.status()["pool"]["error"]
    assert "is not mounted" in pool.refusal("create", "w", "--size", MIB)
    assert "is not mounted" in pool.refusal("delete", "v")
    assert not any(pool.folder.iterdir())
    mounts.mount()
    assert not pool.do("info", "v")["read_only"]
    assert not pool.status()["pool"]["error"]
