"""What the tests of the Python package's disks share. Importing it makes the package importable."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness import BUILD, Argument, Lab, Process

PACKAGES = BUILD / "python"
sys.path.insert(0, str(PACKAGES))


@dataclass
class Served:
    """A target that listens on tcp and shm."""

    lab: Lab
    target: Process

    def address(self, transport: str, volume: str = "") -> str:
        (listener,) = (one for one in self.target.addresses if one.startswith(transport))
        return f"{listener}/{volume}"


@contextmanager
def serving(*volumes: str) -> Iterator[Served]:
    with Lab() as lab:
        flags = [word for volume in volumes for word in ("--volume", volume)]
        yield Served(lab, lab.target("--listen", "tcp://127.0.0.1:0",
                                     "--listen", f"shm:{lab.path('target.sock')}", *flags))


def run_python(lab: Lab, *arguments: Argument, status: int = 0, quiet: bool = True) -> str:
    """Runs an interpreter with all its checks on, and returns what it printed."""
    done = lab.run_program(sys.executable, "-X", "dev", *arguments, status=status,
                           env={"PYTHONPATH": f"{PACKAGES}:{Path(__file__).parent}"})
    assert not (quiet and done.stderr), done.stderr
    return str(done.stdout)
