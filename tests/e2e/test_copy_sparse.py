"""`farblock copy` moves only data, and still leaves no old data where the source has holes."""

import os
import random
from pathlib import Path

from harness import KIB, MIB, Lab
from test_copy import allocated_bytes
from volume_rig import volume_status

TIB = 2**40


def make_sparse(path: Path, size_bytes: int, pieces: dict[int, bytes]) -> Path:
    with path.open("wb") as file:
        for offset, data in pieces.items():
            file.seek(offset)
            file.write(data)
        file.truncate(size_bytes)
    return path


def holds_only(path: Path, pieces: dict[int, bytes]) -> bool:
    """The pieces must be whole pages, and apart."""
    found, offset = {}, 0
    with path.open("rb", 0) as file:
        while offset < TIB:  # The last page has data.
            start = file.seek(offset, os.SEEK_DATA)
            offset = file.seek(start, os.SEEK_HOLE)
            found[start] = os.pread(file.fileno(), offset - start, start)
    return found == pieces and offset == path.stat().st_size


def test_a_huge_volume_costs_only_its_data(lab: Lab) -> None:
    chance = random.Random(1)
    pieces = {offset: chance.randbytes(size) for offset, size in (
        (2 * MIB + 4 * KIB, 8 * KIB), (5 * 2**30 - 64 * KIB, MIB), (TIB - 4 * KIB, 4 * KIB))}
    old = {offset: b"o" * 64 * KIB for offset in (0, 2 * MIB, 2**35, 2**39 - 4 * KIB)}
    source = make_sparse(lab.path("source.img"), TIB, pieces)
    make_sparse(lab.path("blank.img"), TIB, {})
    make_sparse(lab.path("used.img"), TIB, old)
    address = lab.target(*(f"--volume={name}=file:{name}.img"
                           for name in ("source", "blank", "used"))).address

    lab.run("copy", f"{address}/source", "out.img")
    assert volume_status(lab, "source")["io"]["read_bytes"] == sum(map(len, pieces.values()))
    lab.run("copy", source, f"{address}/blank")
    lab.run("copy", f"{address}/source", f"{address}/used")
    for name in ("blank", "used"):
        # A target that answers slowly counts as distant, and gets smaller requests.
        assert volume_status(lab, name)["io"]["operations"] < 100
    for name in ("out", "blank", "used"):
        assert holds_only(lab.path(f"{name}.img"), pieces), name


def scattered(seed: int, size_bytes: int) -> dict[int, bytes]:
    """Data and holes of all lengths around the units in which a copy works."""
    chance, pieces, offset = random.Random(seed), {}, 0
    lengths = [512, 4 * KIB, 60 * KIB, 64 * KIB, 68 * KIB, 508 * KIB, 516 * KIB, 1100 * KIB]
    while (offset := offset + chance.choice(lengths)) < size_bytes:
        pieces[offset] = chance.randbytes(chance.choice(lengths[:-2]))
        offset += len(pieces[offset])
    return pieces


def test_scattered_data_replaces_other_scattered_data(lab: Lab) -> None:
    size, room = 24 * MIB + 512, 25 * MIB
    source = make_sparse(lab.path("source.img"), size, scattered(1, size))
    new = source.read_bytes()
    old = {name: make_sparse(lab.path(f"{name}.img"), room, scattered(seed, room)).read_bytes()
           for seed, name in enumerate(("small", "large", "other"), 2)}
    address = lab.target("--volume=source=file:source.img", "--volume=small=file:small.img",
                         "--volume=large=file:large.img,block-size=65536",
                         f"--volume=ram=ram:{room}").address
    lab.run("copy", "other.img", f"{address}/ram")
    lab.run("copy", source, f"{address}/small")
    for name in ("large", "ram"):
        lab.run("copy", f"{address}/source", f"{address}/{name}")
    for name, before in (("small", "small"), ("large", "large"), ("ram", "other")):
        piped = lab.run("copy", f"{address}/{name}", "-", text=False).stdout
        assert piped == new + old[before][size:], name
    lab.run("copy", f"{address}/source", "other.img", "--in-place")
    assert lab.path("other.img").read_bytes() == new


def test_more_extents_than_are_fetched_ahead(lab: Lab) -> None:
    def every_other_page(first: int) -> dict[int, bytes]:
        return {page * 4 * KIB: b"%4096d" % page for page in range(first, 5000, 2)}

    source = make_sparse(lab.path("source.img"), 40 * MIB, every_other_page(0))
    copy = make_sparse(lab.path("copy.img"), 40 * MIB, every_other_page(1) | {39 * MIB: b"old"})
    address = lab.target("--volume=source=file:source.img", "--volume=copy=file:copy.img").address
    lab.run("copy", f"{address}/source", f"{address}/copy")
    assert copy.read_bytes() == source.read_bytes() and allocated_bytes(copy) < 11 * MIB


def test_progress_tells_data_from_holes(lab: Lab) -> None:
    make_sparse(lab.path("in.img"), 2**30, {2**29: b"x" * MIB})
    reader, terminal = os.openpty()
    with open(reader, "rb", 0) as screen, open(terminal, "wb") as stream:
        lab.run("copy", "in.img", "out.img", stderr=stream)
        shown = b""
        while not shown.endswith(b"\n"):
            shown += screen.read(4096)
    assert b"\r1 GiB of 1 GiB (100%), 1 MiB of data, " in shown
