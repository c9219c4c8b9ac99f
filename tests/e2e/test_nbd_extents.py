"""The nbdkit plugin's map of the ranges that hold data, and its export of one moment."""

import json
import os

from harness import KIB, MIB, Lab
from pages import Reader, block
from test_nbd import lab_fixture, pytestmark  # noqa: F401
from test_nbd import ADDRESS, URI, Connection, export, serve, start_nbdkit

GIB = 1024 * MIB
PIECE = 64 * KIB
# One lies across the 4 GiB that a request can span.
PIECES = [0, 3 * PIECE, 4 * GIB - PIECE, 4 * GIB, 64 * GIB - PIECE]
DATA = [(0, PIECE), (3 * PIECE, PIECE), (4 * GIB - PIECE, 2 * PIECE), (64 * GIB - PIECE, PIECE)]


def make_sparse(lab: Lab) -> None:
    with lab.path("v.img").open("wb") as image:
        for offset in PIECES:
            image.seek(offset)
            image.write(os.urandom(PIECE))


def pieces_of(lab: Lab, name: str) -> list[bytes]:
    with lab.path(name).open("rb") as image:
        return [os.pread(image.fileno(), PIECE, offset) for offset in PIECES]


def mapped(lab: Lab) -> list[tuple[int, int]]:
    ranges = json.loads(lab.run_program("nbdinfo", "--map", "--json", URI).stdout)
    assert {each["type"] for each in ranges} <= {0, 3}
    return [(each["offset"], each["length"]) for each in ranges if each["type"] == 0]


def write(lab: Lab, data: bytes) -> None:
    lab.run("copy", "-", "shm:t.sock/v", input=data, text=False)


def test_clients_see_the_holes_and_copy_only_the_data(lab):
    make_sparse(lab)
    serve(lab)
    start_nbdkit(lab, "-r", ADDRESS)
    assert mapped(lab) == DATA
    # QEMU asks for one extent at a time.
    ranges = json.loads(lab.run_program("qemu-img", "map", "--output=json", URI).stdout)
    assert [(each["start"], each["length"]) for each in ranges if each["data"]] == DATA
    lab.run_program("nbdcopy", URI, "one")
    lab.run_program("qemu-img", "convert", "-O", "raw", URI, "two")
    assert pieces_of(lab, "one") == pieces_of(lab, "two") == pieces_of(lab, "v.img")
    (volume,) = lab.json("status")["daemons"][0]["volumes"]
    assert volume["io"]["read_bytes"] < 16 * MIB


def test_the_map_follows_the_exports_own_changes(lab):
    make_sparse(lab)
    serve(lab, ",block-size=4k")
    start_nbdkit(lab)
    with Connection(lab) as connection:
        assert mapped(lab) == DATA
        assert "wrote 1/1" in connection.ask(f"write {GIB + 1} 1")
        assert mapped(lab) == sorted([*DATA, (GIB, 4 * KIB)])
        assert "wrote 4096" in connection.ask(f"write -z -u {GIB} 4k")
        assert "discard 65536" in connection.ask("discard 0 64k")
        assert mapped(lab) == DATA[1:]


def test_the_map_of_a_shared_volume_follows_other_writers(lab):
    make_sparse(lab)
    serve(lab, ",shared")
    start_nbdkit(lab)
    with Connection(lab):
        assert mapped(lab) == DATA
        write(lab, b"\7" * 2 * PIECE)
        assert mapped(lab) == [(0, 2 * PIECE), *DATA[1:]]


def test_a_read_only_export_shows_no_hole_of_a_later_state(lab):
    serve(lab)
    start_nbdkit(lab, "-r", ADDRESS)
    with Connection(lab, "-r") as connection:
        assert "read 4096" in connection.ask("read 0 4k")
        write(lab, bytes(2 * MIB))
        assert mapped(lab) == [(0, 8 * MIB)]


def test_a_snapshot_shows_the_moment_of_the_first_connection(lab):
    make_sparse(lab)
    old = pieces_of(lab, "v.img")
    serve(lab)
    start_nbdkit(lab, ADDRESS, "snapshot=true")
    with Connection(lab, "-r"):
        assert export(lab)["is_read_only"]
        write(lab, bytes(PIECE) + b"\7" * 3 * PIECE)
        lab.run_program("nbdcopy", URI, "copy")
    assert pieces_of(lab, "copy") == old != pieces_of(lab, "v.img")


def test_the_pages_commands_map_a_volume_and_copy_one_moment(lab):
    os.truncate(lab.path("v.img"), 16 * MIB)
    target = lab.target(*lab.key("vm"), "--volume", "vm=file:v.img")
    reader = Reader(lab, {"tcp://storage1": target.address})
    assert "hole,zero" in reader.run(block("nbd.md", "See which ranges hold data"))
    reader.run(block("nbd.md", "Copy a volume that is being written"))
    lab.run_program("qemu-img", "compare", "backup.qcow2", "v.img")
