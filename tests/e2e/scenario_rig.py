"""For the scenarios: daemons that restart in place on any transport, and ways to hold things up."""

from __future__ import annotations

import contextlib
import re
import select
import socket
import subprocess
import threading
from collections.abc import Sequence
from pathlib import Path

from harness import BUILD, MIB, PATIENCE, Argument, Lab, Process, require_program, skip_required

TRANSPORTS = ["tcp", "shm", "ucx"]


def listen_address(transport: str, port: int = 0) -> str:
    if transport == "ucx" and not (BUILD / "libfarblock-ucx.so").exists():
        skip_required("the ucx plug-in was not built")
    return "shm:t.sock" if transport == "shm" else f"{transport}://127.0.0.1:{port}"


def memory_bytes(process: Process, field: str) -> int:
    """One of the sizes in /proc/PID/status."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) * 1024


class Target:
    """A target that comes back at the addresses that it first had."""

    def __init__(self, lab: Lab, listen: Sequence[str], *flags: Argument,
                 prefix: Sequence[Argument] = ()) -> None:
        self.lab, self.addresses, self.flags, self.prefix = lab, list(listen), flags, prefix
        self.start()
        self.address = self.addresses[0]

    def start(self) -> None:
        listen = [word for address in self.addresses for word in ("--listen", address)]
        self.process = self.lab.target(*listen, *self.flags, prefix=self.prefix)
        self.addresses = self.process.addresses

    def restart(self) -> None:
        self.process.kill()
        self.start()


class HoldingProxy:
    """Relays loopback TCP, until a client sends `marker`. It then keeps what that connection sent,
    and resets all its clients while the target hears nothing of it. Later ones are relayed."""

    def __init__(self, target_address: str, marker: bytes) -> None:
        self._target = ("127.0.0.1", int(target_address.rpartition(":")[2]))
        self._marker = marker
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self._partners: dict[socket.socket, socket.socket] = {}
        self._orphans: list[socket.socket] = []
        self.held: tuple[socket.socket, bytes] | None = None
        self._closing = False
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def close(self) -> None:
        self._closing = True
        self._thread.join()
        for each in (self._listener, *self._partners, *self._orphans):
            each.close()

    def release(self) -> None:
        """Sends what was held, and returns once the target has closed that connection."""
        assert self.held
        connection, data = self.held
        connection.settimeout(PATIENCE)
        with contextlib.suppress(ConnectionError):
            connection.sendall(data)
            while connection.recv(MIB):
                pass

    def _run(self) -> None:
        while not self._closing:
            for source in select.select([self._listener, *self._partners], [], [], 0.05)[0][:1]:
                if source is self._listener:
                    client = self._listener.accept()[0]
                    server = socket.create_connection(self._target)
                    self._partners |= {client: server, server: client}
                else:
                    self._relay(source)

    def _relay(self, source: socket.socket) -> None:
        partner = self._partners[source]
        with contextlib.suppress(ConnectionError):
            data = source.recv(MIB)
            if self._marker in data and not self.held:
                self._orphans = list(self._partners)
                for each in self._orphans:
                    if each.getsockname() == self._listener.getsockname():
                        each.close()
                self._partners, self.held = {}, (partner, data)
                return
            if data:
                return partner.sendall(data)
        for each in (source, partner):
            del self._partners[each]
            each.close()


class Freezer:
    """A small filesystem of its own, on which writes hang from freeze() until thaw()."""

    # Its input ends when this process does, however that happens, and then it thaws.
    SCRIPT = ('set -e; mount -o loop frozen.img frozen; echo; read -r _; trap "" PIPE; '
              'mountpoint -q frozen; "$1" -f frozen; echo || :; read -r _ || :; "$1" -u frozen')

    def __init__(self, lab: Lab) -> None:
        lab.path("frozen").mkdir()
        lab.run_program(require_program("mkfs.ext4"), "-q", "frozen.img", "16M")
        self._holder = subprocess.Popen(
            [require_program("unshare"), "--mount", "sh", "-c", self.SCRIPT, "sh",
             require_program("fsfreeze")],
            cwd=lab.folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0,
            start_new_session=True)
        self.folder = Path(f"/proc/{self._holder.pid}/cwd/frozen")
        if not self._answered():
            self.thaw()
            skip_required("a loop device cannot be mounted")

    def freeze(self) -> None:
        assert self._holder.stdin
        self._holder.stdin.write(b"\n")
        assert self._answered()

    def thaw(self) -> None:
        if self._holder.returncode is None:
            self._holder.communicate(timeout=PATIENCE)

    def _answered(self) -> bool:
        assert self._holder.stdout
        return bool(self._holder.stdout.readline())
