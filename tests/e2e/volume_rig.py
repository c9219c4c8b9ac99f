"""For the tests of file volumes: real filesystems and loop devices, and guests on a target."""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import Argument, Lab, Process, require_program, skip_required
from vhost_guest import FLUSH, IOERR, OK, Guest, Ring

MKFS = {
    "ext4": ("mkfs.ext4", "32M", "-q"),
    # Inodes this small have no birth time.
    "old-ext4": ("mkfs.ext4", "32M", "-q", "-I", "128"),
    "xfs": ("mkfs.xfs", "300M", "-q"),
    "btrfs": ("mkfs.btrfs", "128M", "-q"),
}


class Mounts:
    """A mount namespace that ends with the lab. `prefix` runs a command in it."""

    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        unshare = (require_program("unshare"), "--mount")
        if lab.run_program(*unshare, "true", status=None).returncode != 0:
            skip_required("a mount namespace cannot be made")
        holder = lab.spawn_program(*unshare, "sh", "-c", "echo ready; exec sleep infinity")
        holder.wait_until_ready()
        self.prefix: list[Argument] = [
            require_program("nsenter"), "--target", holder.pid, "--mount", "--wd"]

    def shell(self, script: str) -> str:
        path = {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
        return str(self.lab.run_program(*self.prefix, "sh", "-ec", script, env=path).stdout)

    def make(self, kind: str, folder: str = "mnt") -> None:
        """Mounts a new filesystem, whose image is FOLDER.fs."""
        program, size, *flags = MKFS[kind]
        self.shell(f"mkdir -p {folder}; truncate -s {size} {folder}.fs; "
                   f"{require_program(program)} {' '.join(flags)} {folder}.fs")
        self.mount(folder)

    def mount(self, folder: str = "mnt") -> None:
        self.shell(f"mount -o loop {folder}.fs {folder}")

    def change_boot_id(self) -> None:
        new = uuid.uuid4()
        self.shell(f"echo {new} >{new}; mount --bind {new} /proc/sys/kernel/random/boot_id")


@contextlib.contextmanager
def loop_device(lab: Lab, image: Path, *flags: str) -> Iterator[str]:
    losetup = require_program("losetup")
    made = lab.run_program(losetup, "--find", "--show", *flags, image, status=None)
    if made.returncode != 0:
        skip_required("a loop device cannot be made")
    try:
        yield made.stdout.strip()
    finally:
        lab.run_program(losetup, "--detach", made.stdout.strip())


class Host:
    """A target that comes back at one address. A keyword NAME="SPEC" is a volume."""

    def __init__(self, lab: Lab, mounts: Mounts | None = None, **volumes: str) -> None:
        self.lab, self.volumes = lab, volumes
        self.prefix = list(mounts.prefix) if mounts else []
        self.start()

    def flags(self) -> list[str]:
        volumes = [f"--volume={name}={spec}" for name, spec in self.volumes.items()]
        return ["--listen", "shm:t.sock", *volumes]

    def start(self, **volumes: str) -> Process:
        self.volumes = volumes or self.volumes
        self.target = self.lab.target(*self.flags(), prefix=self.prefix)
        return self.target

    def stop(self) -> None:
        assert self.target.stop() == 0

    def restart(self, **volumes: str) -> Process:
        self.stop()
        return self.start(**volumes)

    def refusal(self) -> str:
        """What it says when it does not start."""
        return str(self.lab.run("target", *self.flags(), prefix=self.prefix, status=1).stderr)

    def status(self, name: str = "v") -> dict[str, Any]:
        return volume_status(self.lab, name)


def volume_status(lab: Lab, name: str) -> dict[str, Any]:
    daemons = lab.json("status")["daemons"]
    (found,) = [v for daemon in daemons for v in daemon.get("volumes", []) if v["name"] == name]
    return dict(found)


def start_guest(lab: Lab, name: str = "v", *bridge_flags: str) -> Ring:
    """One behind a bridge of its own, with a volume of the target at shm:t.sock."""
    socket = f"{uuid.uuid4().hex[:8]}.sock"
    lab.bridge("--disk", f"{socket}=shm:t.sock/{name}", *bridge_flags)
    return Guest(lab.path(socket), tracks=True).ring()


def working_guest(lab: Lab, name: str = "v") -> Ring:
    """The same, once it has written and flushed."""
    guest = start_guest(lab, name)
    assert_goes_on(guest)
    return guest


def assert_goes_on(guest: Ring) -> None:
    data = os.urandom(4096)
    assert (guest.write(8192, data), guest.request(FLUSH)) == (OK, OK)
    assert guest.read(8192, 4096) == data


def assert_gets_errors(guest: Ring) -> None:
    assert (guest.write(8192, os.urandom(4096)), guest.request(FLUSH)) == (IOERR, IOERR)
