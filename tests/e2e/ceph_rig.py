"""A real Ceph cluster, and targets that serve one of its images."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import signal
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import pytest
from harness import BUILD, ROOT, Argument, Lab, Process, free_port, require_program, skip_required


def require_plugin() -> None:
    if not (BUILD / "libfarblock-rbd.so").exists():
        skip_required("this build has no Ceph plug-in; install librbd-dev")


class Cluster:
    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        self.folder = lab.path("ceph")
        self.conf = self.folder / "ceph.conf"
        self.env = {"CEPH_CONF": str(self.conf), "CEPH_ARGS": ""}
        self._numbers = itertools.count()

    def run(self, *command: Argument, **options: Any) -> Any:
        """What one of Ceph's programs printed."""
        return self.lab.run_program(*command, env=self.env, **options).stdout

    def image(self, *flags: str, size: str = "8M", folder: str = "rbd") -> Image:
        image = Image(self, f"{folder}/image-{next(self._numbers)}")
        self.run("rbd", "create", "--size", size, *flags, image.name)
        return image

    def blocklist(self) -> dict[str, datetime]:
        """Each address, with the end of its time there."""
        lines = self.run("ceph", "osd", "blocklist", "ls").splitlines()
        return {address: datetime.fromisoformat(end) for address, end in map(str.split, lines)}

    @contextlib.contextmanager
    def watch_timeout(self, seconds: int) -> Iterator[None]:
        """The clients that open an image meanwhile count as dead after so long a silence."""
        self.run("ceph", "config", "set", "osd", "osd_client_watch_timeout", seconds)
        try:
            yield
        finally:
            self.run("ceph", "config", "rm", "osd", "osd_client_watch_timeout")

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Its OSD is stopped meanwhile; its monitor is not."""
        osd = int((self.folder / "run/osd.pid").read_text())
        os.kill(osd, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(osd, signal.SIGCONT)


class Image:
    def __init__(self, cluster: Cluster, name: str) -> None:
        self.cluster, self.name = cluster, name

    def rbd(self, command: str, *arguments: Argument, **options: Any) -> Any:
        return self.cluster.run("rbd", *command.split(), self.name, *arguments, **options)

    def export(self) -> bytes:
        return bytes(self.rbd("export --no-progress", "-", text=False))

    def locks(self) -> Any:
        return json.loads(self.rbd("lock ls", "--format=json"))

    def lock_owners(self) -> list[str]:
        return [lock["address"] for lock in self.locks()]

    def target(self, lab: Lab, *flags: Argument, options: str = "", ceph_args: str = "") -> Process:
        """A ready target with this image as its volume v."""
        env = self.cluster.env | {"CEPH_ARGS": ceph_args}
        return lab.target("--volume", f"v=rbd:{self.name}{options}", *flags, env=env)

    def refusal(self, lab: Lab, options: str = "") -> str:
        """Why a target does not start with it."""
        flags = ("--listen", "tcp://127.0.0.1:0", "--volume", f"v=rbd:{self.name}{options}")
        return str(lab.run("target", *flags, env=self.cluster.env, status=1).stderr)


@pytest.fixture(scope="module", name="ceph")
def cluster_fixture() -> Iterator[Cluster]:
    require_plugin()
    for program in ("ceph-mon", "ceph-osd", "rbd"):
        require_program(program)
    with Lab() as lab:
        cluster, script = Cluster(lab), ROOT / "scripts/ceph-lab"
        try:
            lab.run_program(script, "up", cluster.folder, free_port(), timeout=180)
            yield cluster
        finally:
            lab.run_program(script, "down", cluster.folder)
