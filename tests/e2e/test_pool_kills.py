"""A pool's commands when the target is killed, stopped or held up, and when the power is cut."""

import itertools
import json
import os
import re
import signal

import pytest
from folder_rig import FolderTarget
from harness import KIB, Lab, Process, eventually
from volume_rig import Mounts

SIZE = 256 * KIB
FOREVER = "delay_enter=600s"
MAKING = ["ftruncate", "write", "fsync", "renameat2"]


@pytest.mark.parametrize("command, calls", [
    (("create", "new", "--size", SIZE), MAKING),
    (("snapshot", "base", "new"), ["pwrite64", "fsync"]),
    (("delete", "new"), ["renameat,renameat2", "fsync", "unlinkat"]),
], ids=["create", "snapshot", "delete"])
def test_a_kill_at_each_step_leaves_the_volume_whole_or_absent(lab, command, calls):
    key = lab.key("admin")
    base = lab.random_file("base", SIZE).read_bytes()
    pool = FolderTarget(lab, *key, *lab.key("reader"),
                        "--volume", f"base=ram:{SIZE},readers=admin",
                        "--binary-content", "base", options=",managers=admin")
    verb, name, *flags = command
    rights = [] if verb == "delete" else ["--readers", "reader"]
    outcomes = []
    for call in calls:
        for nth in itertools.count(1):
            if verb == "delete":
                pool.do("create", "new", "--size", SIZE, "--readers", "reader", *key)
            inject = f"--inject={call}:signal=KILL:when={nth}"
            with pool.traced(*pool.paths_of("new"), f"--trace={call}", inject):
                done = lab.run(verb, pool.at(name), *flags, *rights, *key, status=None)
            if done.returncode == 0:
                assert nth > 1, f"{verb} never calls {call}"
                pool.do("delete", "new", *key)
                break
            assert pool.process.wait() == -signal.SIGKILL
            pool.start()
            exists = "new" in pool.volumes(*lab.key("reader"))
            outcomes.append(exists)
            assert pool.files() == ({"new", ".farblock/new"} if exists else set())
            if exists:
                content = base if verb == "snapshot" else bytes(SIZE)
                assert (pool.folder / "new").read_bytes() == content
                assert not pool.do(verb, name, *flags, *rights, *key)["changed"] or verb == "delete"
                pool.do("delete", "new", *key)
    assert set(outcomes) == {False, True}


def test_a_volume_is_durable_before_it_has_its_name_also_with_the_calls_of_nfs(lab):
    pool = FolderTarget(lab)
    with pool.traced(*pool.paths_of("v"), "--trace=fsync,renameat2,linkat",
                     "--inject=renameat2:error=EINVAL") as strace:
        pool.do("create", "v", "--size", SIZE)
    assert re.findall(r"(fsync|linkat)\(\d+<[^>]*/(pool[^>]*)>", strace.log()) == [
        ("fsync", "pool/.farblock/.work/v"), ("fsync", "pool/.farblock/v"),
        ("fsync", "pool/.farblock"), ("linkat", "pool/.farblock/.work"), ("fsync", "pool")]
    assert pool.files() == {"v", ".farblock/v"}

    with pool.traced(*pool.paths_of("w"), "--trace=fsync", "--inject=fsync:error=EIO:when=2"):
        assert "Input/output error" in pool.refusal("create", "w", "--size", SIZE)
    assert pool.files() == {"v", ".farblock/v"}


# FS_IOC_SHUTDOWN, which drops all that the filesystem has not stored yet.
CUT_POWER = ("/usr/bin/python3 -c \"import fcntl, os, struct; "
             "fcntl.ioctl(os.open('mnt', os.O_RDONLY), 0x8004587d, struct.pack('I', 2))\"")


def test_what_a_command_has_done_survives_a_power_cut(lab):
    mounts = Mounts(lab)
    mounts.make("ext4")
    data = lab.random_file("data", SIZE)
    pool = FolderTarget(lab, "--volume", f"data=file:{data}", folder="mnt", prefix=mounts.prefix)
    pool.do("create", "gone", "--size", SIZE)
    pool.do("delete", "gone")
    pool.do("snapshot", "data", "kept")
    mounts.shell(CUT_POWER)
    pool.process.kill()
    mounts.shell("umount mnt; mount -o loop mnt.fs mnt; cmp data mnt/kept")
    pool.start()
    volumes = pool.volumes()
    assert set(volumes) == {"data", "kept"}
    assert volumes["kept"]["is_snapshot"] and volumes["kept"]["read_only"]


def held_create(lab: Lab, pool: FolderTarget, name: str) -> Process:
    client = lab.spawn("create", pool.at(name), "--size", SIZE, "--json")
    assert eventually(lambda: (pool.folder / ".farblock/.work" / name).exists())
    return client


def test_a_command_that_is_held_up_blocks_only_its_name_and_outlasts_its_client(lab):
    pool, other = FolderTarget(lab), FolderTarget(lab)
    work = pool.folder / ".farblock/.work/slow"
    with pool.traced(f"-P{work}", "--trace=fsync", f"--inject=fsync:{FOREVER}"):
        held_create(lab, pool, "slow").kill()
        repeats = [held_create(lab, pool, "slow")]
        assert "another `create` of that name is running" in pool.refusal("delete", "slow")
        assert pool.do("create", "quick", "--size", SIZE)["changed"]
        assert [(job["command"], job["volume"]) for job in pool.status()["pool"]["jobs"]] == [
            ("create", "slow")]
        # Neither target's scan takes the unfinished file for a volume, or for litter.
        assert set(pool.volumes()) == set(other.volumes()) == {"quick"} and work.exists()
        repeats.append(held_create(lab, other, "slow"))
    assert [json.loads(repeat.output())["changed"] for repeat in repeats] == [False, False]
    assert pool.process.log().count("created volume slow") == 1
    assert set(other.volumes()) == {"quick", "slow"}


def test_a_reload_that_removes_the_source_of_a_copy_says_when_it_is_closed(lab):
    data = lab.random_file("v.img", SIZE).read_bytes()
    head = 'listen = "tcp://127.0.0.1:0"\n[pool]\ndir = "pool"\n'
    lab.path("t.toml").write_text(head + '[[volume]]\nname = "v"\nfile = "v.img"\n')
    pool = FolderTarget(lab, "--config", "t.toml")
    work = pool.folder / ".farblock/.work/new"
    with pool.traced(f"-P{work}", f"--inject=pwrite64,ioctl:{FOREVER}"):
        client = lab.spawn("snapshot", pool.at("v"), "new")
        assert eventually(lambda: any(job["total_bytes"] for job in pool.status()["pool"]["jobs"]))
        lab.path("t.toml").write_text(head)
        said = lab.run("reload", status=1)
        assert "it is being copied" in said.stdout + said.stderr
    assert client.wait() == 0 and (pool.folder / "new").read_bytes() == data


def test_a_stop_cancels_a_copy_and_leaves_nothing_of_it(lab):
    pool = FolderTarget(lab)
    with (pool.folder / "base").open("wb") as base:
        for i in range(400):
            os.pwrite(base.fileno(), os.urandom(4 * KIB), i << 24)
    work = pool.folder / ".farblock/.work/new"
    with pool.traced(f"-P{work}", "--inject=pwrite64,ioctl,copy_file_range:delay_enter=200ms"):
        client = lab.spawn("snapshot", pool.at("base"), "new")
        assert eventually(lambda: any(job["total_bytes"] for job in pool.status()["pool"]["jobs"]))
        assert "in use" in pool.refusal("delete", "base")
        pool.process.send(signal.SIGTERM)
        pool.process.wait_for_log("gave up copying base to new")
    assert (pool.process.wait(), client.wait()) == (0, 1)
    assert pool.files() == {"base"}


@pytest.mark.slow
def test_a_folder_that_hangs_is_reported_and_holds_up_nothing_else(lab):
    pool = FolderTarget(lab, "--volume", "ram=ram:1MiB")
    pool.do("create", "v", "--size", SIZE)
    with pool.traced(f"-P{pool.folder}", "--trace=getdents64", f"--inject=getdents64:{FOREVER}"):
        assert set(pool.volumes()) == {"ram", "v"}
        assert eventually(lambda: "has not answered" in str(pool.status()["pool"]["error"]))
        assert pool.do("info", "ram")["size_bytes"] == 1024 * KIB
    assert eventually(lambda: not pool.status()["pool"]["error"])
