"""QEMU, started by the command of docs/qemu.md in software emulation, and its monitor."""

import functools
import json
import re
import shlex
import socket
import subprocess
from collections.abc import Mapping
from typing import Any

from harness import PATIENCE, Argument, Lab, Process, eventually, require_program
from pages import block, commands, replaced

BRIDGE_COMMAND, QEMU_COMMAND = commands(block("qemu.md", "Command line"))


@functools.cache
def qemu_version() -> tuple[int, ...]:
    command = [require_program("qemu-system-x86_64"), "--version"]
    return tuple(map(int, re.findall(r"\d+", subprocess.check_output(command, text=True))[:2]))


def reconnect_option() -> str:
    """The page's option, or what the page says that QEMU takes before 9.2."""
    return "reconnect-ms=1000" if qemu_version() >= (9, 2) else "reconnect=1"


def connect(lab: Lab, name: str, server: Process, timeout: float = PATIENCE) -> Any:
    """A text stream to a Unix socket that `server` is about to make."""
    with socket.socket(socket.AF_UNIX) as connection:
        path = str(lab.path(name))
        assert eventually(lambda: not server.running() or connection.connect_ex(path) == 0)
        assert server.running(), server.log()
        connection.settimeout(timeout)
        return connection.makefile("rw", errors="replace")


class Machine:
    """Its first disk is the socket `name`.sock. `changes` are made to the page's command."""

    def __init__(self, lab: Lab, name: str, *flags: Argument, memory_mib: int = 32,
                 changes: Mapping[str, str] | None = None) -> None:
        # In software emulation, QEMU 7.2 migrates memory without some of the processor's own writes
        # if its size is a multiple of 256 KiB. scripts/guest-run says why it has a single thread.
        memory = f"{memory_mib * 1024 + 8}K"
        changes = {"kvm": "tcg,thread=single", "4G": memory, "vm.sock": f"{name}.sock",
                   "reconnect-ms=1000": reconnect_option(), **(changes or {})}
        self.process = lab.spawn_program(
            *shlex.split(replaced(QEMU_COMMAND, changes)), "-nodefaults", "-display", "none",
            "-qmp", f"unix:{name}.qmp,server=on,wait=off", *flags)
        self._monitor = connect(lab, f"{name}.qmp", self.process)
        self.ask("qmp_capabilities")

    def ask(self, command: str, **arguments: Any) -> Any:
        arguments = {name.replace("_", "-"): value for name, value in arguments.items()}
        print(json.dumps({"execute": command, "arguments": arguments}), file=self._monitor,
              flush=True)
        while "return" not in (answer := json.loads(self._monitor.readline())):
            assert "error" not in answer, answer
        return answer["return"]

    def await_migration(self, status: str) -> None:
        ends = (status, "failed")
        assert eventually(lambda: self.ask("query-migrate").get("status") in ends, 300)
        assert self.ask("query-migrate")["status"] == status, self.process.log()

    def cancel_a_migration(self) -> None:
        """At the switch-over, when its disks have stopped."""
        hold = {"capability": "pause-before-switchover", "state": True}
        self.ask("migrate-set-capabilities", capabilities=[hold])
        self.ask("migrate-set-parameters", max_bandwidth=1 << 30, downtime_limit=10_000)
        self.ask("migrate", uri="exec:cat >/dev/null")
        self.await_migration("pre-switchover")
        self.ask("migrate_cancel")
        self.await_migration("cancelled")
        self.ask("migrate-set-capabilities", capabilities=[hold | {"state": False}])

    def migrate(self, uri: str) -> None:
        """Sends all memory while it runs, so that only the log tells what changed after that."""
        def sent_once() -> bool:
            state = self.ask("query-migrate")
            return (state["status"] in ("completed", "failed")
                    or state.get("ram", {}).get("dirty-sync-count", 0) > 2)

        self.ask("migrate-set-parameters", max_bandwidth=64 << 20, downtime_limit=1)
        self.ask("migrate", uri=uri)
        assert eventually(sent_once, 300)
        self.ask("migrate-set-parameters", downtime_limit=10_000)
        self.await_migration("completed")
