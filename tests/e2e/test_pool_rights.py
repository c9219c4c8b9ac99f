"""Who may manage a pool and use its volumes, and what a repeated command does."""

import re

from folder_rig import FolderTarget
from harness import KIB, Lab

SIZE = 64 * KIB
KEYS = ("admin", "alice", "bob", "backup")


def all_keys(lab: Lab, *names: str) -> list[str]:
    return [word for name in names for word in lab.key(name)]


def test_rights_are_given_at_create_and_outlive_a_restart(lab):
    admin = lab.key("admin")
    pool = FolderTarget(lab, *all_keys(lab, *KEYS), "--volume", "secret=ram:1MiB,writers=alice",
                        "--volume", "open=ram:1MiB,readers=admin+bob",
                        options=",managers=admin,readers=backup")
    lab.random_file("pool/copied", SIZE)
    pool.do("create", "own", "--size", SIZE, *admin)
    pool.do("create", "vm", "--size", SIZE, "--writers", "alice", "--readers", "bob", *admin)
    pool.do("snapshot", "vm", "vm-1", *admin)
    pool.do("snapshot", "open", "open-1", "--readers", "alice", *admin)
    assert re.search(r"key admin \(127\S+\) created snapshot vm-1 of vm", pool.process.log())

    before = pool.files()
    for command in (("create", "x", "--size", SIZE), ("snapshot", "vm", "x"), ("delete", "vm")):
        assert "may not manage" in pool.refusal(*command, *lab.key("alice"))
    assert "no volume 'secret'" in pool.refusal("snapshot", "secret", "x", *admin)
    blank = ("create", "x", "--size", SIZE, *admin)
    assert "no key named 'eve'" in pool.refusal(*blank, "--writers", "eve", status=2)
    assert "with no key" in pool.refusal(*blank, "--hosts", "nqn.2026-01.org.example:h", status=2)
    assert "no volume" in pool.refusal("info", "vm", *admin)
    assert pool.files() == before

    def usable(name: str) -> dict[str, bool]:
        listed = pool.volumes(*lab.key(name)).values()
        return {each["name"]: not each["read_only"] for each in listed if each["in_pool"]}

    # The volumes still name bob, whose key is gone.
    pool.flags = ("--pool", "dir:pool,readers=backup", *all_keys(lab, "admin", "alice", "backup"))
    pool.restart()
    assert usable("admin") == {"own": True, "vm-1": False}
    assert usable("alice") == {"vm": True, "vm-1": False, "open-1": False}
    assert usable("backup") == {"own": False, "copied": False}
    assert "names no managers" in pool.process.log()


def test_a_default_holds_for_each_list_that_is_not_given(lab):
    admin = lab.key("admin")
    pool = FolderTarget(lab, *all_keys(lab, *KEYS), options=",managers=admin,readers=backup")
    create = ("create", "db", "--size", SIZE, "--writers", "alice", *admin)
    assert [pool.do(*create)["changed"] for _ in range(2)] == [True, False]
    assert pool.do("info", "db", *lab.key("backup"))["read_only"]

    copy = ("copy", lab.random_file("image", SIZE), pool.at("db"))
    said = lab.run(*copy, *admin, status=1).stderr
    assert "exists, but this key is not among its writers" in said and "create" not in said
    assert "if it exists, use a key" in lab.run(*copy, *lab.key("bob"), status=1).stderr


def test_a_copy_keeps_its_sources_hosts(lab):
    one, other = (f"nqn.2026-01.org.example:{name}" for name in ("one", "other"))
    pool = FolderTarget(lab, "--listen", "tcp://127.0.0.1:0", "--listen", "nvme+tcp://127.0.0.1:0",
                        "--volume", f"v=ram:1MiB,hosts={one}")
    pool.do("snapshot", "v", "s")
    pool.do("create", "c", "--from", "s")
    pool.do("create", "d", "--from", "s", "--hosts", other)
    for name, host in (("s", one), ("c", one), ("d", other)):
        assert f'hosts = ["{host}"]' in pool.settings(name).read_text()


def test_a_repeat_fails_if_its_source_is_another_volume_now(lab):
    lab.random_file("data", SIZE)
    pool = FolderTarget(lab, "--volume", "data=file:data")
    snapshot, clone = ("snapshot", "data", "golden"), ("create", "c", "--from", "golden")
    pool.do(*snapshot)
    pool.do(*clone)
    assert lab.path("pool/golden").stat().st_mode & 0o777 == 0o400
    assert "is read-only" in lab.run("copy", "pool/c", "pool/golden", status=1).stderr
    said = lab.run("create", pool.at("c"), "--from", "golden").stdout
    assert "nothing was copied or restored; to restore it, delete c and repeat" in said
    pool.do("delete", "golden")
    assert not pool.do(*clone)["changed"]
    pool.do(*snapshot)
    assert "a clone of an earlier volume named golden" in pool.refusal(*clone)

    assert pool.process.stop() == 0
    lab.random_file("new", SIZE).rename(lab.path("data"))
    pool.start()
    assert ("volume golden exists already, and it is a snapshot of an earlier volume named data, "
            "not of the present one; delete golden,") in pool.refusal(*snapshot)


def test_a_volume_beside_a_pool_is_not_open_to_all_of_its_users(lab):
    lab.path("pool").mkdir()
    refused = lab.run("target", "--check", "--pool", "dir:pool,managers=admin", "--volume",
                      "v=ram:1MiB", *all_keys(lab, "admin", "alice"), status=2)
    assert "volume v lists no readers or writers" in refused.stderr


def test_a_repeat_changes_nothing_and_one_that_differs_says_how(lab):
    data = lab.random_file("data", SIZE)
    pool = FolderTarget(lab, "--volume", "data=file:data", options=",block-size=4096,iops=900")
    commands = [("create", "v", "--size", SIZE, "--iops", 500), ("snapshot", "data", "s"),
                ("create", "c", "--from", "s", "--size", 2 * SIZE)]
    assert [pool.do(*command)["changed"] for command in commands] == [True] * 3
    assert lab.path("pool/c").read_bytes() == data.read_bytes() + bytes(SIZE)
    assert {v["name"]: (v["block_size_bytes"], v["limits"]["iops"])
            for v in pool.status()["volumes"] if v["in_pool"]} == {
        "v": (4096, 500), "s": (512, 900), "c": (512, 900)}

    for command, words in [
        (("create", "v", "--size", 2 * SIZE), f"size in bytes is {SIZE}, not {2 * SIZE}"),
        (("create", "v", "--size", SIZE, "--iops", 7), "iops limit is 500, not 7"),
        (("create", "v", "--size", SIZE, "--shared"), "'shared' is false"),
        (("create", "s", "--from", "data"), "a snapshot of data, not a clone of data"),
        (("snapshot", "v", "c"), "a clone of s, not a snapshot of v"),
        (("create", "data", "--size", SIZE), "in the target's configuration"),
    ]:
        assert words in pool.refusal(*command)
    for flags, words in [
        (("--from", "s", "--size", 512), "smaller than its source"),
        (("--size", 512), "multiple of 4096"),
        (("--size", SIZE, "--readers", "bob"), "it has no keys"),
    ]:
        assert words in pool.refusal("create", "x", *flags, status=2)

    pool.flags = ("--pool", "dir:pool", "--volume", "data=file:data")
    pool.restart()
    assert [pool.do(*command)["changed"] for command in commands] == [False] * 3
    assert [pool.do("delete", "s")["changed"] for _ in range(2)] == [True, False]
    assert not pool.do(*commands[2])["changed"]
    assert pool.do("delete", "c")["changed"] and pool.do("create", "c", "--size", SIZE)["changed"]
    assert lab.path("pool/c").read_bytes() == bytes(SIZE)
