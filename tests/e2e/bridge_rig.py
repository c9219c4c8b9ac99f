"""A file volume, its target and a bridge, as the bridge's tests need them."""

from __future__ import annotations

import re
from pathlib import Path

from harness import BUILD, MIB, Argument, Lab, Process, free_port, require_program, skip_required
from vhost_guest import OK, Ring

IMAGE_BYTES = 16 * MIB


class Rig:
    """The image starts as `content`. Either daemon can be started again at the same place."""

    def __init__(
        self, lab: Lab, *bridge_flags: Argument, transport: str = "shm", options: str = ""
    ) -> None:
        self.lab, self.bridge_flags, self.options = lab, bridge_flags, options
        self.image = lab.random_file("image", IMAGE_BYTES)
        self.content = self.image.read_bytes()
        if transport == "ucx" and not (BUILD / "libfarblock-ucx.so").exists():
            skip_required("the ucx plug-in was not built")
        network = f"{transport}://127.0.0.1:{free_port()}"
        self.listen = "shm:t.sock" if transport == "shm" else network
        self.address = f"{self.listen}/v"
        self.socket: Path = lab.path("v.sock")
        self.start_target()
        self.start_bridge()

    def start_target(self) -> None:
        self.target = self.lab.target(
            "--listen", self.listen, "--volume", f"v=file:image{self.options}"
        )

    def start_bridge(self) -> None:
        self.bridge = self.other_bridge("v.sock", *self.bridge_flags)

    def other_bridge(self, socket: str, *flags: Argument) -> Process:
        return self.lab.bridge("--storage-server", self.address, "--vhost", socket, *flags)

    def stored(self, offset: int, size: int) -> bytes:
        with self.image.open("rb") as image:
            image.seek(offset)
            return image.read(size)

    def trace_target(self, calls: str, *flags: str) -> Path:
        """Restarts it under strace, without io_uring, so that its I/O is system calls."""
        self.target.stop()
        trace = self.lab.path("trace")
        strace: list[Argument] = [require_program("strace"), "-fo", trace, *flags]
        strace += ["-e", "inject=io_uring_setup:error=EPERM", "-e", f"trace=io_uring_setup,{calls}"]
        self.target = self.lab.target(
            "--listen", self.listen, "--volume", "v=file:image", prefix=strace
        )
        return trace


class SyncTrace:
    def __init__(self, rig: Rig) -> None:
        self.path = rig.trace_target("fsync,fdatasync,pwritev2")

    def write_is_synced(self, ring: Ring) -> bool:
        before = len(self.path.read_text())
        assert ring.write(0, bytes(512)) == OK
        return bool(re.search(r"sync\(|RWF_DSYNC", self.path.read_text()[before:]))
