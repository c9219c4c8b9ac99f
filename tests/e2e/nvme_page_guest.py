"""The commands of docs/nvme.md. It runs in the guest of test_nvme_linux.py."""

import os
from pathlib import Path

from harness import MIB, Lab, eventually
from nvme_linux import linux_fixture  # noqa: F401
from nvme_linux import Controller, Linux
from pages import Reader, block, blocks

PAGE = "nvme.md"
SECOND_ADDRESS = "198.51.100.1"  # The guest has the page's first address already.


def test_the_pages_commands_mount_and_grow_a_disk_with_two_paths(lab: Lab, linux: Linux) -> None:
    changes = {"20GiB": "16MiB", "40GiB": "64MiB", "/srv/db": lab.path("db"),
               "--insecure": f"--insecure --cpu 0 --listen nvme+tcp://{SECOND_ADDRESS}",
               "--ctrl-loss-tmo=-1": "--ctrl-loss-tmo=-1 --keep-alive-tmo 120"}
    lab.run_program("ip", "address", "replace", SECOND_ADDRESS, "dev", "lo")
    target = Reader(lab, changes).start(blocks(PAGE, "1. Serve a volume")[0])
    shown = Reader(lab, changes).run(block(PAGE, "2. Connect"))
    assert "subnqn:  nqn.2026-01.com.example:db" in shown
    (name,) = linux.controllers()
    disk = Controller(name).disk()

    # The guest has no udev, which would make this name from the model and the serial number.
    assert Controller(name).attribute("model") == "farblock"
    reader = Reader(lab, changes | {"/dev/disk/by-id/nvme-farblock_5c1f0a9e3b7d2486": disk})
    reader.run(block(PAGE, "3. Make a filesystem"), timeout=300)
    _, second_path, show_paths = block(PAGE, "Several paths").splitlines()
    reader.run(second_path)
    assert eventually(lambda: "non-optimized" in reader.run(show_paths))

    grow_volume, grow_filesystem = blocks(PAGE, "Growing a disk")
    reader.run(grow_volume)
    assert eventually(lambda: int(Path("/sys/block", disk.name, "size").read_text()) == 2**17)
    reader.run(grow_filesystem, timeout=300)
    room = os.statvfs(lab.path("db"))
    assert room.f_blocks * room.f_frsize > 32 * MIB

    reader.run(block(PAGE, "4. Disconnect"))
    target.wait_for_log("detached ", 2)
    lab.run_program("e2fsck", "-fn", "db.img")
