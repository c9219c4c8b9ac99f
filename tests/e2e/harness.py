"""Runs the farblock program and its daemons in a scratch folder.

    def test_info_gives_the_size(lab):
        target = lab.target("--volume", "v=ram:1MiB")
        bridge = lab.bridge("--storage-server", f"{target.address}/v", "--vhost", "v.sock")
        assert lab.json("info", bridge.address)["size_bytes"] == MIB

FARBLOCK_BUILD names the build folder; the default is build/release. With build/asan, a sanitizer's
report from any process fails the test, whatever its exit status.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import random
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("FARBLOCK_BUILD", ROOT / "build/release")).resolve()
FARBLOCK = BUILD / "farblock"
SANITIZED = FARBLOCK.exists() and b"libasan.so" in FARBLOCK.read_bytes()
# On a real disk, which /tmp may not be.
DISK_FOLDER = os.environ.get("FARBLOCK_DISK_FOLDER", "/var/tmp")

KIB = 1024
MIB = 1024 * KIB

# In seconds: longer than any healthy step takes on a loaded machine.
PATIENCE = 60.0

Argument = str | float | Path
CRASHES = {-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS, -signal.SIGILL, -signal.SIGFPE}


def skip_required(reason: str) -> NoReturn:
    """Ends a test whose real part is missing: a skip with the reason, and in CI a failure."""
    if os.environ.get("CI"):
        pytest.fail(f"cannot run: {reason}")
    pytest.skip(reason)


def require_program(name: str) -> str:
    """The path of a program that the test cannot do without."""
    found = shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin:/sbin")
    return found or skip_required(f"{name} is not installed")


def eventually(done: Callable[[], object], timeout: float = PATIENCE) -> bool:
    """Calls `done` until it is true; False if that takes longer than `timeout`."""
    deadline = time.monotonic() + timeout
    while not done():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


# Below the ports that the kernel hands out, and apart from those of pytest's other processes.
_FIRST_PORT = 16000 + 2000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 8)
_PORTS = itertools.cycle(random.sample(range(_FIRST_PORT, _FIRST_PORT + 2000), 2000))


def free_port() -> int:
    """A loopback port that was free just now. Prefer port 0 where a command takes it."""
    for port in itertools.islice(_PORTS, 2000):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    pytest.fail("no port is free")


class Process:
    """A background process whose standard error goes to a file."""

    # Set where the kernel may hold the process after SIGKILL. That then fails no test.
    may_outlast_kill = False

    def __init__(self, popen: subprocess.Popen[bytes], log_path: Path) -> None:
        self.popen = popen
        self.pid = popen.pid
        self.log_path = log_path
        self.addresses: list[str] = []

    @property
    def address(self) -> str:
        """The first address of a daemon's `ready` line."""
        return self.addresses[0]

    def wait_until_ready(self) -> None:
        assert self.popen.stdout
        readable, _, _ = select.select([self.popen.stdout], [], [], PATIENCE)
        words = self.popen.stdout.readline().decode().split() if readable else []
        assert words[:1] == ["ready"], f"{self.popen.args!r} did not get ready:\n{self.log()}"
        self.addresses = words[1:]

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def wait_for_log(self, words: str, count: int = 1) -> None:
        assert eventually(lambda: self.log().count(words) >= count), f"no {words!r} in the log"

    def running(self) -> bool:
        return self.popen.poll() is None

    def threads(self) -> dict[Path, str]:
        """Each thread's folder in /proc, with its name. One that ends meanwhile is left out."""
        names = {}
        for task in Path(f"/proc/{self.pid}/task").iterdir():
            try:
                names[task] = (task / "comm").read_text().strip()
            except (FileNotFoundError, ProcessLookupError):
                continue
        return names

    def send(self, number: int) -> None:
        self.popen.send_signal(number)

    def pause(self) -> None:
        """Stops it, and returns once all its threads have stopped."""
        self.send(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOWAIT)

    def resume(self) -> None:
        self.send(signal.SIGCONT)

    def wait(self, timeout: float = PATIENCE) -> int:
        return self.popen.wait(timeout)

    def output(self) -> str:
        """Waits for its end; what it wrote to standard output, after any `ready` line."""
        return self.popen.communicate(timeout=PATIENCE)[0].decode()

    def stop(self, number: int = signal.SIGTERM) -> int:
        """Signals it and waits; its exit status."""
        self.send(number)
        return self.wait()

    def kill(self) -> int:
        return self.stop(signal.SIGKILL)

    def check_for_leaks(self) -> None:
        """Asks one of our programs to exit, since LeakSanitizer looks only then.

        A test may leave a daemon unable to stop, for example on storage that hangs.
        """
        with contextlib.suppress(FileNotFoundError, subprocess.TimeoutExpired):
            if Path(os.readlink(f"/proc/{self.pid}/exe")).is_relative_to(BUILD):
                self.send(signal.SIGTERM)
                self.resume()
                self.wait(timeout=5)


class Lab:
    """A scratch folder: the working folder of all that is run, with its own XDG folders.

    `prefix` puts a command such as strace before farblock, and `env` adds variables.
    """

    def __init__(self, parent: str | None = None) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="farblock-", dir=parent))
        self.runtime_folder = self.folder / "run/farblock"
        self.state_folder = self.folder / "state/farblock"
        (self.folder / "run").mkdir(mode=0o700)
        self.env = dict(
            os.environ,
            XDG_RUNTIME_DIR=str(self.runtime_folder.parent),
            XDG_STATE_HOME=str(self.state_folder.parent),
            UCX_NET_DEVICES="lo",
            # From 3.12 on, Python warns of a fork() beside threads, which tests do on purpose.
            PYTHONWARNINGS="ignore:This process:DeprecationWarning",
        )
        for name in ("RUNTIME_DIRECTORY", "STATE_DIRECTORY", "CREDENTIALS_DIRECTORY",
                     "NOTIFY_SOCKET"):
            self.env.pop(name, None)
        self._processes: list[Process] = []
        # Outside the scratch folder, which processes of other users cannot enter.
        self._reports = Path(tempfile.mkdtemp(prefix="farblock-reports-"))
        self._reports.chmod(0o1733)

    def __enter__(self) -> Lab:
        return self

    def __exit__(self, *_: object) -> None:
        crashed = []
        for process in reversed(self._processes):
            if SANITIZED and process.running():
                process.check_for_leaks()
            if process.running():
                # Its whole group, which holds what a prefix started.
                os.killpg(process.pid, signal.SIGKILL)
            try:
                process.wait()
            except subprocess.TimeoutExpired:
                if not process.may_outlast_kill:
                    raise
            if process.popen.returncode in CRASHES or "Sanitizer" in process.log():
                crashed.append(process.popen.args)
            if process.popen.stdout:
                process.popen.stdout.close()
            # pytest shows this only for a test that failed.
            print(f"--- {process.popen.args!r}\n{process.log()[-8000:]}")
        reports = [path.read_text(errors="replace") for path in self._reports.iterdir()]
        shutil.rmtree(self._reports)
        shutil.rmtree(self.folder)
        if reports:
            pytest.fail("a sanitizer reported:\n" + "\n".join(reports), pytrace=False)
        assert not crashed

    def _environment(
        self, command: Sequence[Argument], more: Mapping[str, str] | None
    ) -> dict[str, str]:
        env = self.env | dict(more or {})
        to_file = f"log_path={self._reports}/report:log_exe_name=1"
        # LeakSanitizer needs ptrace, so it cannot work in a process that strace is tracing.
        traced = any(Path(str(word)).name == "strace" for word in command)
        env["ASAN_OPTIONS"] = f"{to_file}:detect_leaks={int(not traced)}:" + env.get(
            "ASAN_OPTIONS", "")
        # GCC's UBSan writes only its summary to the file, and the rest to standard error.
        env["UBSAN_OPTIONS"] = f"{to_file}:print_summary=1:print_stacktrace=1"
        return env

    def path(self, name: str) -> Path:
        return self.folder / name

    def random_file(self, name: str, size_bytes: int, seed: int = 1) -> Path:
        self.path(name).write_bytes(random.Random(seed).randbytes(size_bytes))
        return self.path(name)

    def key(self, name: str) -> tuple[str, str]:
        """The flag that gives NAME.key, which is made at its first use."""
        if not self.path(f"{name}.key").exists():
            self.run("keygen", f"{name}.key")
        return "--key-file", f"{name}.key"

    def own_network(self) -> list[Argument]:
        """A prefix that runs commands in one new network namespace, which has only loopback."""
        unshare = (require_program("unshare"), "--map-root-user", "--net")
        up = f"{require_program('ip')} link set lo up"
        if self.run_program(*unshare, "sh", "-c", up, status=None).returncode != 0:
            skip_required("a network namespace cannot be made")
        holder = self.spawn_program(*unshare, "sh", "-c", f"{up}; echo ready; exec sleep infinity")
        holder.wait_until_ready()
        return [require_program("nsenter"), "--target", holder.pid, "--user", "--net",
                "--preserve-credentials"]

    def own_mounts(self, script: str) -> list[Argument]:
        """A prefix that runs a command in a new mount namespace, after the shell commands given."""
        unshare = (require_program("unshare"), "--map-root-user", "--mount")
        if self.run_program(*unshare, "true", status=None).returncode != 0:
            skip_required("a mount namespace cannot be made")
        return [*unshare, "sh", "-ec", f'{script}; exec "$@"', "sh"]

    def run_program(
        self,
        *command: Argument,
        status: int | None = 0,
        timeout: float = PATIENCE,
        env: Mapping[str, str] | None = None,
        **options: Any,
    ) -> subprocess.CompletedProcess[Any]:
        """Runs any program to its end, which must give `status` unless that is None.

        Other options are subprocess.run's; output is text unless `text=False`.
        """
        options = {"text": True, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        done = subprocess.run(
            [str(word) for word in command],
            cwd=self.folder,
            env=self._environment(command, env),
            timeout=timeout,
            check=False,
            **options,
        )
        assert status in (None, done.returncode), f"{done.args}: {done.returncode}\n{done.stderr}"
        return done

    def run(
        self, *arguments: Argument, prefix: Sequence[Argument] = (), **options: Any
    ) -> subprocess.CompletedProcess[Any]:
        """Runs farblock, with the options of run_program."""
        return self.run_program(*prefix, FARBLOCK, *arguments, **options)

    def json(self, *arguments: Argument, **options: Any) -> Any:
        """Runs farblock with --json added; what it printed."""
        return json.loads(self.run(*arguments, "--json", **options).stdout)

    def spawn_program(self, *command: Argument, env: Mapping[str, str] | None = None) -> Process:
        """Starts any program in the background. It is killed when the lab closes."""
        log_path = self.path(f"process-{len(self._processes)}.log")
        with log_path.open("wb") as log:
            popen = subprocess.Popen(
                [str(word) for word in command],
                cwd=self.folder,
                env=self._environment(command, env),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                process_group=0,
            )
        self._processes.append(Process(popen, log_path))
        return self._processes[-1]

    def spawn(
        self, *arguments: Argument, prefix: Sequence[Argument] = (), **options: Any
    ) -> Process:
        """Starts farblock in the background."""
        return self.spawn_program(*prefix, FARBLOCK, *arguments, **options)

    def daemon(self, *arguments: Argument, **options: Any) -> Process:
        """Starts farblock and waits for its `ready` line."""
        process = self.spawn(*arguments, **options)
        process.wait_until_ready()
        return process

    def target(self, *arguments: Argument, **options: Any) -> Process:
        """A ready target. Unless told where to listen, it takes a free loopback port.

        UCX serves loopback over TCP, so such a listener gets the --insecure that it needs.
        """
        if "--insecure" not in arguments and any(
            str(word).startswith("ucx://127.") for word in arguments
        ):
            arguments = (*arguments, "--insecure")
        if not any(str(word).startswith(("--listen", "--config")) for word in arguments):
            arguments = ("--listen", "tcp://127.0.0.1:0", *arguments)
        return self.daemon("target", *arguments, **options)

    def bridge(self, *arguments: Argument, **options: Any) -> Process:
        """A ready bridge. Its addresses are vhost:SOCKET, one for each disk."""
        return self.daemon("bridge", *arguments, **options)
