"""The machine as the cases see it: programs, scratch files, processes and their CPU time."""

import argparse
import enum
import os
import resource
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
START_SECONDS = 60
STOP_SECONDS = 10
TMPFS = Path("/dev/shm")
SPARE_BYTES = 32 * 2**20

Command = Sequence[object]


class Unavailable(Exception):
    """This side cannot run on this machine. The message gives the remedy."""


class Failed(Exception):
    """A program failed, or printed something unexpected."""


class Core(enum.Enum):
    """Where a process runs."""

    ANY = enum.auto()
    SERVER = enum.auto()
    CLIENT = enum.auto()


@dataclass(frozen=True)
class Placement:
    """Of a disk's client, of the daemon that it talks to, and of any server behind that."""

    client: Core = Core.ANY
    daemon: Core = Core.ANY
    server: Core = Core.ANY


@dataclass(frozen=True)
class Finished:
    output: str
    # Of the program and of every running server, for as long as the program ran.
    cpu_seconds: float
    # The servers' part of that.
    server_cpu_seconds: float


@dataclass(frozen=True)
class Watched:
    output: str
    # How many the program and every running server kept busy, start-up and exit aside.
    cores: float


@dataclass(frozen=True)
class Server:
    process: "subprocess.Popen[bytes]"
    log: Path
    ends_on: signal.Signals

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def cpu_seconds(self) -> float:
        # What clock_getcpuclockid(3) gives; /proc counts only in hundredths of a second.
        return time.clock_gettime(~self.process.pid << 3 | 2)

    def wait_until(self, ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise Failed(f"{self.process.args!r} did not start:\n{self.output()}")
            time.sleep(0.01)

    def wait_for_line(self, start: str) -> str:
        """The first line of its output that starts with `start`."""
        def lines() -> list[str]:
            return [line for line in self.output().split("\n")[:-1] if line.startswith(start)]

        self.wait_until(lambda: bool(lines()))
        return lines()[0]

    def wait_for_port(self, port: int) -> None:
        """Does not connect, since some servers take only one client."""
        def listening() -> bool:
            tables = [path.read_text() for path in Path("/proc/net").glob("tcp*")]
            rows = [row.split() for table in tables for row in table.splitlines()]
            return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)

        self.wait_until(listening)

    def stop(self) -> None:
        self.process.send_signal(self.ends_on)
        self.process.send_signal(signal.SIGCONT)
        try:
            self.process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            pass
        finally:
            self.kill()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


@dataclass(frozen=True)
class Service:
    """A server that is ready, and where its clients find it."""

    server: Server
    address: str


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def need(program: str, package: str) -> str:
    """The path of an installed program."""
    path = shutil.which(program, path=os.environ["PATH"] + ":/usr/sbin")
    if path is None:
        raise Unavailable(f"{program} is missing; install it with: apt-get install {package}")
    return path


def _children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


class Rig:
    def __init__(self, options: argparse.Namespace, cleanup: ExitStack) -> None:
        self.options = options
        self.build = Path(options.build).resolve()
        self.farblock = self.build / "farblock"
        self.seconds: float = options.seconds
        self.size_bytes: int = options.size_mib * 2**20
        cpus = sorted(os.sched_getaffinity(0))
        self.server_cpu, self.client_cpu = cpus[0], cpus[-1]
        # On tmpfs, and empty at the start of each run.
        self.scratch = Path()
        self._cleanup = cleanup
        self._run_cleanup = ExitStack()
        self._cgroup: Path | None = None
        self._folders: dict[Path, Path] = {}
        self._servers: list[Server] = []
        self._kept: dict[Hashable, Service] = {}
        self._wanted: set[Hashable] = set()

    def cpu(self, core: Core) -> int | None:
        return {Core.SERVER: self.server_cpu, Core.CLIENT: self.client_cpu}.get(core)

    def program(self, name: str) -> Path:
        """What was built from programs/NAME.cpp."""
        path = self.build / f"bench_{name}"
        if not path.exists():
            raise Unavailable(f"{path} is missing; build the target bench_programs")
        return path

    def lasting_path(self, name: str, parent: Path = TMPFS) -> Path:
        """For a file that all runs share."""
        return self._folder(parent) / name

    def random_file(self, name: str, size_bytes: int, parent: Path = TMPFS,
                    written_by_bytes: int = 2**20) -> Path:
        """Made on first use, and the same for all later runs."""
        path = self.lasting_path(name, parent)
        if not path.exists():
            if shutil.disk_usage(parent).free < size_bytes + 2**24:
                raise Unavailable(f"{parent} is too full; free some space or lower --size-mib")
            with path.open("wb") as file:
                for _ in range(size_bytes // written_by_bytes):
                    file.write(os.urandom(written_by_bytes))
                    file.flush()
                os.fsync(file.fileno())
        return path

    def data_file(self, parent: Path = TMPFS) -> Path:
        """A file of `size_bytes` of random data that all runs share."""
        return self.random_file("data.img", self.size_bytes, parent)

    def spare_file(self, parent: Path = TMPFS) -> Path:
        """A small file that any run may overwrite."""
        return self.random_file("spare.img", SPARE_BYTES, parent)

    @contextmanager
    def one_run(self) -> Iterator[None]:
        with tempfile.TemporaryDirectory(dir=self._folder(TMPFS)) as scratch, self._run_cleanup:
            self.scratch = Path(scratch)
            try:
                yield
            finally:
                servers, self._servers = self._servers, []
                # The newest first, and all of them even if one is interrupted.
                with ExitStack() as ending:
                    for server in servers:
                        if any(server is kept.server for kept in self._kept.values()):
                            ending.callback(server.process.send_signal, signal.SIGSTOP)
                        else:
                            ending.callback(server.stop)

    def after_run(self, action: Callable[[], None]) -> None:
        """Once the servers of this run have ended."""
        self._run_cleanup.callback(action)

    @contextmanager
    def starting_in(self, cgroup: Path) -> Iterator[None]:
        """The servers that start meanwhile are in this cgroup from their first instruction."""
        self._cgroup = cgroup
        try:
            yield
        finally:
            self._cgroup = None

    @contextmanager
    def busy_tasks(self, count: int) -> Iterator[None]:
        """Runs tasks that never sleep. Their processor time counts for no side."""
        with ExitStack() as ending:
            for _ in range(count):
                task = subprocess.Popen(["sha1sum", "/dev/zero"])
                ending.callback(task.wait)
                ending.callback(task.kill)
            yield

    def keep(self, key: Hashable, start: Callable[[], Service]) -> Service:
        """A server that is slow to set up, for all runs that ask with this `key`.

        It is suspended between them, so that one that spins takes nothing from the other sides.
        """
        self._wanted.add(key)
        if key in self._kept:
            self._kept[key].server.process.send_signal(signal.SIGCONT)
            self._servers.append(self._kept[key].server)
            return self._kept[key]
        scratch, self.scratch = self.scratch, Path(tempfile.mkdtemp(dir=self._folder(TMPFS)))
        try:
            self._kept[key] = start()
        finally:
            self.scratch = scratch
        self._cleanup.callback(self._kept[key].server.kill)
        return self._kept[key]

    def end_case(self, failed: bool) -> None:
        """Ends the kept servers, except those that a good case used: the next may want them."""
        for key in list(self._kept):
            if failed or key not in self._wanted:
                self._kept.pop(key).server.kill()
        self._wanted.clear()

    def start(self, command: Command, cpu: int | None = None,
              env: Mapping[str, str] | None = None,
              ends_on: signal.Signals = signal.SIGTERM) -> Server:
        """Starts a server, which is stopped at the end of the run."""
        descriptor, log = tempfile.mkstemp(".log", dir=self.scratch)
        if self._cgroup:
            script = 'echo $$ >"$0/cgroup.procs" && exec "$@"'
            command = ["sh", "-c", script, self._cgroup, *command]
        with open(descriptor, "wb") as file:
            process = subprocess.Popen(self._words(command, cpu), env=self._environment(env),
                                       cwd=self.scratch, stdin=subprocess.DEVNULL, stdout=file,
                                       stderr=file)
        self._servers.append(Server(process, Path(log), ends_on))
        return self._servers[-1]

    def run(self, command: Command, cpu: int | None = None, env: Mapping[str, str] | None = None,
            patience_seconds: float = 300) -> Finished:
        """Runs a client to its end."""
        servers = [server for server in self._servers if server.process.poll() is None]

        def server_seconds() -> float:
            return sum(server.cpu_seconds() for server in servers)

        words = self._words(command, cpu)
        client_before, servers_before = _children_cpu_seconds(), server_seconds()
        try:
            done = subprocess.run(words, env=self._environment(env), cwd=self.scratch, text=True,
                                  stdin=subprocess.DEVNULL, capture_output=True, check=False,
                                  timeout=2 * self.seconds + patience_seconds)
        except subprocess.TimeoutExpired as error:
            raise Failed(f"{' '.join(words)} did not end") from error
        if done.returncode != 0:
            raise Failed(f"{' '.join(words)} ended with status {done.returncode}:\n"
                         f"{done.stdout}{done.stderr}")
        in_servers = server_seconds() - servers_before
        return Finished(done.stdout, _children_cpu_seconds() - client_before + in_servers,
                        in_servers)

    def watch(self, command: Command, working: Callable[[Server], bool], cpu: int | None = None,
              env: Mapping[str, str] | None = None, status: int = 0) -> Watched:
        """Lets a client work for `seconds`, then sends SIGINT, on which it ends with `status`."""
        client = self.start(command, cpu, env)
        client.wait_until(lambda: working(client))
        servers = [server for server in self._servers if server.process.poll() is None]
        start, before = time.monotonic(), sum(server.cpu_seconds() for server in servers)
        time.sleep(self.seconds)
        cores = (sum(server.cpu_seconds() for server in servers) - before) / (
            time.monotonic() - start)
        ended_early = client.process.poll() is not None
        client.process.send_signal(signal.SIGINT)
        try:
            got = client.process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired as error:
            raise Failed(f"{client.process.args!r} did not end") from error
        if ended_early or got != status:
            raise Failed(f"{client.process.args!r} ended with status {got}:\n{client.output()}")
        return Watched(client.output(), cores)

    def _folder(self, parent: Path) -> Path:
        if parent not in self._folders:
            folder = tempfile.TemporaryDirectory(prefix="farblock-bench-", dir=parent)
            self._folders[parent] = Path(self._cleanup.enter_context(folder))
        return self._folders[parent]

    @staticmethod
    def _words(command: Command, cpu: int | None) -> list[str]:
        pin: Command = [] if cpu is None else ["taskset", "-c", cpu]
        return [str(word) for word in [*pin, *command]]

    def _environment(self, extra: Mapping[str, str] | None) -> dict[str, str]:
        return {"UCX_NET_DEVICES": "lo", **os.environ, "RUNTIME_DIRECTORY": str(self.scratch),
                "STATE_DIRECTORY": str(self.scratch), **(extra or {})}
