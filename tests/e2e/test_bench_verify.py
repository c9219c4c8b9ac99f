"""`farblock bench --verify` passes on a sound disk, and catches each kind of wrong block."""

import os
from typing import Any

import pytest
import storage_daemon
from harness import KIB, Lab, eventually, require_program

PATTERNS = ["read", "write", "randread", "randwrite", "randrw"]


@pytest.mark.parametrize("way", ["tcp", "shm", "bridge"])
def test_every_pattern_passes_with_more_depth_than_blocks(lab: Lab, way: str) -> None:
    lab.random_file("v.img", 129 * KIB)
    address = lab.target("--listen", "shm:t.sock" if way == "shm" else "tcp://127.0.0.1:0",
                         "--volume", "v=file:v.img").address
    if way == "bridge":
        address = lab.bridge("--storage-server", address, "--vhost", "v.sock").address
    for pattern, io_size in zip(PATTERNS[::-1], ["4k", "1536", "4k", "8k", "512"]):
        report = lab.json("bench", address, "--verify", "--overwrite", "--pattern", pattern,
                          "--io-size", io_size, "--queues", 3, "--depth", 64, "--operations", 1500)
        assert (report["operations"], report["errors"]) == (1500, 0)
        assert report["verify"]["checked_bytes"] > 100 * KIB


def test_a_run_that_could_check_nothing_says_so(lab: Lab) -> None:
    address = lab.target("--volume", "v=ram:1MiB").address
    done = lab.run("bench", address, "--verify", "--pattern", "read", "--operations", 256)
    assert "nothing could be verified" in done.stderr


def test_a_later_run_finds_a_misplaced_and_a_stale_block(lab: Lab) -> None:
    address = lab.target("--volume", "v=file:v.img,size=1MiB").address
    one_pass = ["bench", address, "--verify", "--overwrite", "--operations", "256", "--pattern"]
    lab.run(*one_pass, "write", "--seed", 1)
    old = lab.path("v.img").read_bytes()
    lab.run(*one_pass, "write", "--seed", 2)
    new = lab.path("v.img").read_bytes()
    lab.run(*one_pass, "read", "--seed", 2)
    for block, words in ((new[:4096], "8192 is misplaced"), (old[8192:12288], "8192 is stale")):
        with lab.path("v.img").open("r+b") as volume:
            os.pwrite(volume.fileno(), block, 8192)
        assert words in lab.run(*one_pass, "read", "--seed", 2, status=1).stderr
        assert lab.json(*one_pass, "read", "--seed", 2, status=1)["errors"] == 1


def faulty_disk(lab: Lab, fault: str) -> str:
    """32 KiB behind nbdkit and QEMU. The shell code `fault` may change where a write goes."""
    lab.path("v.img").write_bytes(bytes(32 * KIB))
    move = "bs=4096 status=none"
    lab.spawn_program(
        require_program("nbdkit"), "--foreground", "--unix", "nbd.sock", "--pidfile", "nbd.pid",
        "eval", "get_size=echo 32768", "flush=true",
        f"pread=dd if={lab.path('v.img')} skip=$4 count=$3 iflag=skip_bytes,count_bytes {move}",
        f"pwrite=cd {lab.folder}; file=v.img at=$4; {fault}\n"
        f"dd of=$file seek=$at oflag=seek_bytes conv=notrunc {move}")
    assert eventually(lab.path("nbd.pid").exists)
    node: dict[str, Any] = {"driver": "nbd", "server": {"type": "unix", "path": "nbd.sock"}}
    return storage_daemon.serve(lab, node)


@pytest.mark.parametrize("pattern", ["write", "randrw"])
@pytest.mark.parametrize("fault, words", [
    ("", None),
    ("[ $at -lt 16384 ] || { tee last | dd of=v.img conv=notrunc status=none; exec <last; }",
     "is misplaced"),
    ("[ ! -e seen$at ] || file=/dev/null; touch seen$at", "is stale"),
    ("file=/dev/null", "has no stamp"),
], ids=["sound", "stray", "first-write-wins", "forgetful"])
def test_a_disk_that_goes_wrong_in_mid_run(lab: Lab, pattern: str, fault: str, words: str) -> None:
    done = lab.run("bench", faulty_disk(lab, fault), "--verify", "--overwrite", "--seed", 1,
                   "--pattern", pattern, "--operations", 40, "--depth", 1,
                   status=1 if words else 0)
    assert (words or "") in done.stderr
