"""For tests of a folder's pool: a target on it, and strace to hold up or kill that target."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from harness import Argument, Lab, Process, require_program
from pool_rig import PoolTarget


class FolderTarget(PoolTarget):
    """A target whose pool is the folder `folder`, which is made if it is missing."""

    def __init__(self, lab: Lab, *flags: Argument, folder: str = "pool", options: str = "",
                 prefix: Sequence[Argument] = ()) -> None:
        self.lab, self.prefix = lab, prefix
        self.folder = lab.path(folder)
        self.folder.mkdir(exist_ok=True)
        configured = "--config" in flags
        self.flags = flags if configured else ("--pool", f"dir:{folder}{options}", *flags)
        self.start()

    def start(self) -> None:
        self.process = self.lab.target(*self.flags, prefix=self.prefix)

    def restart(self) -> None:
        assert self.process.stop() == 0
        self.start()

    def status(self) -> Any:
        (own,) = [d for d in self.lab.json("status")["daemons"] if d["pid"] == self.process.pid]
        return own

    def settings(self, name: str) -> Path:
        return self.folder / ".farblock" / name

    def files(self) -> set[str]:
        """All that the folder holds, at any depth, except what every pool has."""
        found = {str(path.relative_to(self.folder)) for path in self.folder.rglob("*")}
        return found - {".farblock", ".farblock/.work", ".farblock/.lock"}

    def open_files(self) -> list[Path]:
        """The volumes' files that the target has open."""
        paths = []
        for link in Path(f"/proc/{self.process.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                paths.append(link.readlink())
        return [path for path in paths if path.parent == self.folder.resolve()]

    def paths_of(self, name: str) -> list[Argument]:
        """Flags that narrow strace to the folders and to one volume's files."""
        paths = [".", ".farblock", ".farblock/.work"]
        return [f"-P{(self.folder / path / last).resolve()}"
                for path in paths for last in (".", name)]

    @contextlib.contextmanager
    def traced(self, *flags: Argument) -> Iterator[Process]:
        """Has strace attached. Its end lets the calls go on that it delays."""
        strace = self.lab.spawn_program(
            require_program("strace"), "-fy", "-p", self.process.pid, *flags)
        strace.wait_for_log("attached")
        try:
            yield strace
        finally:
            strace.stop(signal.SIGKILL)
