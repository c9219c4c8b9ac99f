"""`farblock list` and `farblock resize`, with clients attached."""

import json
import signal
import socket
import struct
from unittest.mock import ANY

import pytest
from harness import MIB, PATIENCE, eventually, free_port
from pages import without_space
from vhost_guest import IOERR, OK, Guest, Message

KINDS = {"ram": "v=ram:1MiB", "file": "v=file:v.img,size=1MiB"}
LISTEN = {"tcp": "tcp://127.0.0.1:0", "shm": "shm:t.sock"}


def size_of(lab, address):
    return lab.json("info", address)["size_bytes"]


@pytest.mark.parametrize("transport", LISTEN)
def test_list_shows_every_volume_or_the_one_named(lab, transport):
    lab.random_file("b.img", 2 * MIB)
    target = lab.target(
        *("--listen", LISTEN[transport], "--volume", "b=file:b.img,read-only,block-size=4k"),
        *("--volume", "a=ram:1MiB,shared"),
    )
    keys = ("name", "size_bytes", "block_size_bytes", "read_only", "shared", "in_ram", "nvme")
    not_in_a_pool = {"in_pool": False, "is_snapshot": False, "origin": None}
    a = dict(zip(keys, ("a", MIB, 512, False, True, True, None))) | not_in_a_pool
    b = dict(zip(keys, ("b", 2 * MIB, 4096, True, False, False, None))) | not_in_a_pool
    a |= {"used_bytes": ANY, "free_bytes": ANY}
    b |= {"used_bytes": lab.path("b.img").stat().st_blocks * 512, "free_bytes": ANY}
    assert lab.json("list", target.address) == {"volumes": [a, b], "pool": None}
    assert lab.json("list", f"{target.address}/b") == {"volumes": [b], "pool": None}
    assert without_space(lab.run("list", target.address).stdout).splitlines() == [
        "VOLUME        SIZE  BLOCK  ACCESS",
        "a            1 MiB    512  read and write, shared, in RAM",
        "b            2 MiB   4096  read-only",
    ]


def test_list_shows_more_volumes_than_one_message_holds(lab):
    names = [f"{number:03}" + "x" * 100 for number in range(150)]
    target = lab.target(*(f"--volume={name}=ram:4KiB" for name in names))
    assert [volume["name"] for volume in lab.json("list", target.address)["volumes"]] == names


@pytest.mark.parametrize("command", [("list",), ("resize", "2MiB")])
def test_a_failure_is_one_line_with_the_cause(lab, command):
    def failure(address, status):
        (line,) = lab.run(command[0], address, *command[1:], status=status).stderr.splitlines()
        return line

    target = lab.target("--volume", KINDS["ram"])
    nobody = f"tcp://127.0.0.1:{free_port()}"
    assert nobody in failure(nobody, 1)
    assert "other" in failure(f"{target.address}/other", 1)
    assert "tcp://" in failure("v.img", 2)
    words, status = ("target", 2) if command == ("list",) else ("no bridge", 1)
    assert words in failure("vhost:v.sock", status)
    lab.run(command[0], f"{nobody}/v,{target.address}/v", *command[1:])


def test_a_key_lists_what_it_may_use_and_grows_what_it_may_write(lab):
    for name in ("alice", "bob"):
        lab.run("keygen", f"{name}.key")
    target = lab.target(
        *("--key-file", "alice.key", "--key-file", "bob.key"),
        *("--volume", "v=ram:1MiB,writers=alice,readers=bob"),
        *("--volume", "w=ram:1MiB,writers=alice"),
    )
    assert "key" in lab.run("list", target.address, status=1).stderr
    listed = lab.json("list", target.address, "--key-file", "bob.key")["volumes"]
    assert [(volume["name"], volume["read_only"]) for volume in listed] == [("v", True)]
    resize = ("resize", f"{target.address}/v", "2MiB", "--key-file")
    lab.run(*resize, "bob.key", status=1)
    assert lab.run(*resize, "alice.key").stdout == "volume v has 2 MiB (2097152 bytes)\n"


@pytest.mark.parametrize("kind", KINDS)
def test_a_size_that_does_not_suit_changes_nothing(lab, kind):
    target = lab.target("--volume", KINDS[kind])
    assert "shrink" in lab.run("resize", target.address, "512KiB", status=1).stderr
    assert "512" in lab.run("resize", target.address, MIB + 1, status=1).stderr
    lab.run("resize", target.address, 2**62, status=1)
    for wrong in ("0", "big", "+big", "2MB"):
        lab.run("resize", target.address, wrong, status=2)
    lab.run("resize", target.address, "1MiB")
    assert size_of(lab, target.address) == MIB


def test_a_read_only_volume_does_not_grow(lab):
    image = lab.random_file("v.img", MIB)
    target = lab.target("--volume", "v=file:v.img,read-only")
    assert "read-only" in lab.run("resize", target.address, "2MiB", status=1).stderr
    assert image.stat().st_size == MIB


@pytest.mark.parametrize("transport", LISTEN)
@pytest.mark.parametrize("kind", KINDS)
def test_a_guest_is_told_of_growth_and_uses_the_new_end(lab, kind, transport):
    target = lab.target("--listen", LISTEN[transport], "--volume", KINDS[kind])
    bridge = lab.bridge("--disk", f"v.sock={target.address}")
    guest = Guest(lab.path("v.sock"))
    notices, theirs = socket.socketpair()
    notices.settimeout(PATIENCE)
    guest.must(Message.SET_BACKEND_REQ_FD, b"", [theirs.fileno()])
    ring = guest.ring()
    assert ring.write(MIB - 512, b"a" * 512) == OK

    for old, new in ((MIB, 3 * MIB), (3 * MIB, 64 * MIB)):
        assert ring.write(new - 512, b"b" * 512) == IOERR
        lab.run("resize", target.address, new)
        assert notices.recv(12) == struct.pack("III", 2, 1, 0)
        assert guest.config(0, 8) == struct.pack("<Q", new // 512)
        assert ring.read(old - 512, 1024) == b"a" * 512 + bytes(512)
        assert ring.write(new - 512, b"a" * 512) == OK
        assert ring.write(new, b"b" * 512) == IOERR
    assert "again" not in bridge.log()
    if kind == "file":
        assert lab.path("v.img").read_bytes()[-513:] == b"\0" + b"a" * 512


@pytest.mark.parametrize("through_bridge", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_growth_does_not_disturb_a_verifying_writer(lab, kind, through_bridge):
    target = lab.target("--listen", LISTEN["shm"], "--volume", KINDS[kind])
    server = lab.bridge("--disk", f"v.sock={target.address}") if through_bridge else target
    bench = lab.spawn(
        *("bench", server.address, "--pattern", "randrw", "--verify", "--overwrite"),
        *("--seconds", 600, "--json"),
    )
    status = ("status", "--timeout", PATIENCE)
    assert eventually(lambda: lab.json(*status)["daemons"][0]["volumes"][0]["io"]["written_bytes"])
    attaches = target.log().count("for writing")
    for size in range(2, 12):
        lab.run("resize", target.address, size * MIB)
    assert bench.running() and target.log().count("for writing") == attaches
    bench.send(signal.SIGINT)
    report = json.loads(bench.output())
    assert report["errors"] == 0 and report["verify"]["checked_bytes"] > 0

    assert eventually(lambda: size_of(lab, server.address) == 11 * MIB)
    image = lab.random_file("whole", 11 * MIB)
    lab.run("copy", image, server.address)
    assert lab.run("copy", server.address, "-", text=False).stdout == image.read_bytes()


def test_a_file_keeps_its_new_size_across_a_restart(lab):
    target = lab.target("--volume", KINDS["file"])
    lab.run("resize", target.address, "1GiB")
    target.kill()
    assert size_of(lab, lab.target("--volume", KINDS["file"]).address) == 1024 * MIB
    assert lab.path("v.img").stat().st_blocks * 512 < 16 * MIB
