"""The commands of docs/pools.md, in the order of the page."""

import json

from harness import MIB, Lab
from pages import Reader, block, blocks, without_space

PAGE = "pools.md"


def test_the_pages_commands_provision_back_up_and_restore(lab: Lab) -> None:
    image = lab.random_file("debian.raw", MIB).read_bytes()

    def start_of(name: str) -> bytes:
        with lab.path(name).open("rb") as file:
            return file.read(MIB)

    target = Reader(lab, {":7420": ":0"}).start(block(PAGE, "Start a target with a pool"))
    reader = Reader(lab, {"tcp://127.0.0.1:7420": target.address})
    fill, clone = blocks(PAGE, "Create, snapshot and clone")
    reader.run(fill)
    said, header, table = reader.run(clone).partition("VOLUME")
    shown = block(PAGE, "Create, snapshot and clone", "text").partition("VOLUME")
    assert (said, without_space(header + table)) == (shown[0], without_space("".join(shown[1:])))

    reader.run("".join(blocks(PAGE, "Back up a running VM")))
    assert start_of("vm1.raw") == image
    for restore in blocks(PAGE, "Restore"):
        lab.run("copy", lab.random_file("damage", MIB, seed=2), f"{target.address}/vm1")
        reader.run(restore)
        assert start_of("volumes/vm1") == image
    reader.run(block(PAGE, "Delete"))
    assert start_of("volumes/vm2") == image and not lab.path("volumes/golden").exists()

    printed = json.loads(reader.run(block(PAGE, "In scripts")))
    expected = json.loads(block(PAGE, "In scripts", "json"))
    assert printed == expected | {name: printed[name] for name in ("used_bytes", "free_bytes")}

    assert target.stop() == 0
    serve, use = blocks(PAGE, "Who may do what")
    target = Reader(lab, {"0.0.0.0": "127.0.0.1:0"}).start(serve)
    Reader(lab, {"tcp://storage1": target.address}).run(use)
    assert lab.path("db.raw").stat().st_size == 20 * 1024 * MIB


def test_the_readmes_commands_clone_a_volume_and_back_it_up(lab: Lab) -> None:
    *_, serve, use = blocks("../README.md", "Use")
    reader = Reader(lab, {})
    reader.start(serve)
    reader.run(use)
    assert lab.path("backup.raw").stat().st_size == lab.path("volumes/vm1").stat().st_size
