"""A file volume, its target and a bridge, as the bridge's tests need them."""

from __future__ import annotations

from pathlib import Path

from harness import MIB, Argument, Lab, Process, free_port

IMAGE_BYTES = 16 * MIB


class Rig:
    """The image starts as `content`. Either daemon can be started again at the same place."""

    def __init__(
        self, lab: Lab, *bridge_flags: Argument, transport: str = "shm", options: str = ""
    ) -> None:
        self.lab, self.bridge_flags, self.options = lab, bridge_flags, options
        self.image = lab.random_file("image", IMAGE_BYTES)
        self.content = self.image.read_bytes()
        self.listen = "shm:t.sock" if transport == "shm" else f"tcp://127.0.0.1:{free_port()}"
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
