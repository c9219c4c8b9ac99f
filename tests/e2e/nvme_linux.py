"""Linux's own NVMe host, for the tests that run in the guest of test_nvme_linux.py.

    from nvme_linux import linux_fixture  # noqa: F401

    @pytest.mark.parametrize("transport", TRANSPORTS)
    def test_reads(lab, linux, transport):
        target = lab.target(*listen(transport), "--volume", "v=ram:8MiB")
        path = linux.connect(address_of(target))
        assert read(path.disk(), 0, 4096) == bytes(4096)
"""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import re
import struct
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from harness import Argument, Lab, Process, eventually

TRANSPORTS = ("tcp", "rdma")
IP_ADDRESSES = {"tcp": "127.0.0.1", "rdma": os.environ.get("GUEST_RDMA_ADDR", "")}
# The guest's /etc/nvme has these.
HOST_ID = "11111111-2222-4333-8444-555555555555"
HOST_NQN = f"nqn.2014-08.org.nvmexpress:uuid:{HOST_ID}"
CONTROLLERS = Path("/sys/class/nvme")
# Where the guest reaches two ports of the loopback outside it, and nothing else.
OUTSIDE = ("10.0.2.101:4420", "10.0.2.102:4420")
# A stalled guest must not lose its controller, and a lost one must come back soon.
PATIENT = ("--keep-alive-tmo", 120, "--reconnect-delay", 1)
PATIENT_CLIENT = ("--control-timeout", 50)  # For farblock's own commands.


def listen(*transports: str, port: int = 0, insecure: bool = True) -> list[Argument]:
    """A target's flags: a native listener, which is its `address`, and one for each transport."""
    flags: list[Argument] = ["--cpu", 0, "--listen", "tcp://127.0.0.1:0"]
    for transport in transports:
        flags += ["--listen", f"nvme+{transport}://{IP_ADDRESSES[transport]}:{port}"]
    return flags + ["--insecure"] * (insecure and "rdma" in transports)


def address_of(target: Process, index: int = 0) -> str:
    return [each for each in target.addresses if each.startswith("nvme+")][index]


def restart(lab: Lab, target: Process, *flags: Argument, **options: Any) -> Process:
    """A new target, whose NVMe listeners are those of one that has ended."""
    addresses = [each for each in target.addresses if each.startswith("nvme+")]
    return lab.target(*listen(), "--insecure", *(f"--listen={each}" for each in addresses), *flags,
                      **options)


def cli_flags(address: str) -> list[str]:
    """How nvme-cli names a listener."""
    found = re.fullmatch(r"nvme\+(\w+)://(.*):(\d+)", address)
    assert found, address
    return ["--transport", found[1], "--traddr", found[2], "--trsvcid", found[3]]


def read(path: Path, offset: int, length: int) -> bytes:
    """Past the page cache, as write() is."""
    with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", 0) as file:
        buffer = mmap.mmap(-1, length)
        assert os.preadv(file.fileno(), [buffer], offset) == length
        return buffer[:]


def write(path: Path, offset: int, data: bytes, flags: int = 0) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_DIRECT | flags), "wb", 0) as file:
        buffer = mmap.mmap(-1, len(data))
        buffer[:] = data
        assert os.pwrite(file.fileno(), buffer, offset) == len(data)


def fsync(path: Path) -> None:
    with open(path, "rb", 0) as file:
        os.fsync(file)


def attribute(path: Path) -> str:
    """Of sysfs. It is empty if the object has gone."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def disk_attribute(disk: Path, name: str) -> str:
    return attribute(Path("/sys/block", disk.name, name))


class Controller:
    """One path to a subsystem."""

    def __init__(self, name: str) -> None:
        self.name, self.device, self.sysfs = name, Path("/dev", name), CONTROLLERS / name
        self.nqn = self.attribute("subsysnqn")

    def attribute(self, name: str) -> str:
        return attribute(self.sysfs / name)

    def disks(self) -> list[Path]:
        return [Path("/dev", each.name) for each in Path("/sys/block").glob("nvme*")
                if re.fullmatch(r"nvme\d+n\d+", each.name) and Path("/dev", each.name).exists()
                and attribute(each / "device/subsysnqn") == self.nqn]

    def disk(self) -> Path:
        """The subsystem's block device, once it is there."""
        assert eventually(self.disks), f"{self.name} has no block device"
        (disk,) = self.disks()
        return disk

    def ana_state(self) -> str:
        return "".join(attribute(each) for each in self.sysfs.glob("nvme*c*n*/ana_state"))

    def await_state(self, state: str) -> None:
        assert eventually(lambda: self.attribute("state") == state), self.attribute("state")

    def await_ana_state(self, state: str) -> None:
        assert eventually(lambda: self.ana_state() == state), self.ana_state()

    def disconnect(self) -> None:
        """What `nvme disconnect` does."""
        (self.sysfs / "delete_controller").write_text("1")


class Writer:
    """Threads that rewrite the start of a disk or file, and check each block before they do."""

    THREADS, BLOCKS_PER_THREAD, BLOCK_BYTES = 4, 4, 16384
    SIZE_BYTES = THREADS * BLOCKS_PER_THREAD * BLOCK_BYTES

    def __init__(self, path: Path) -> None:
        self.path = path
        self.expected = bytearray(self.SIZE_BYTES)
        write(path, 0, self.expected)
        self._rounds = [0] * self.THREADS
        self._errors: list[Exception] = []
        self._stopping = False
        self._threads = [threading.Thread(target=self._run, args=(index,), daemon=True)
                         for index in range(self.THREADS)]
        for thread in self._threads:
            thread.start()

    def _run(self, index: int) -> None:
        size = self.BLOCK_BYTES
        file, buffer = os.open(self.path, os.O_RDWR | os.O_DIRECT), mmap.mmap(-1, size)
        try:
            while not self._stopping:
                for at in range(index * size, self.SIZE_BYTES, self.THREADS * size):
                    assert os.preadv(file, [buffer], at) == size
                    if buffer[:] != self.expected[at : at + size]:
                        raise ValueError(f"{buffer[:16].hex()} at {at}, round {self._rounds}")
                    buffer[:] = struct.pack("<QQ", at, self._rounds[index] + 1) * (size // 16)
                    assert os.pwrite(file, buffer, at) == size
                    self.expected[at : at + size] = buffer
                os.fsync(file)
                self._rounds[index] += 1
        except Exception as error:
            self._errors.append(error)
        finally:
            os.close(file)

    def await_progress(self) -> None:
        """Until each thread has begun and ended a round."""
        before = list(self._rounds)
        assert eventually(lambda: self._errors or all(
            now >= then + 2 for now, then in zip(self._rounds, before))), "the writer hangs"
        assert not self._errors

    def await_failure(self) -> None:
        """Until each thread has got an error from the kernel. None may have read wrong data."""
        assert eventually(lambda: len(self._errors) == self.THREADS), self._errors
        assert all(isinstance(error, OSError) for error in self._errors), self._errors

    def stop(self) -> None:
        self._stopping = True

    def finish(self) -> None:
        self.await_progress()
        self.stop()
        assert eventually(lambda: not any(thread.is_alive() for thread in self._threads))
        assert not self._errors
        intact = read(self.path, 0, self.SIZE_BYTES) == self.expected
        assert intact


class Linux:
    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        self._mounts: list[Path] = []
        self._writers: list[Writer] = []
        self._records: list[tuple[int, str]] = []
        self._kmsg = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
        os.lseek(self._kmsg, 0, os.SEEK_END)

    def nvme(self, *arguments: Argument, **options: Any) -> Any:
        """Runs nvme-cli, with the options of Lab.run_program."""
        return self.lab.run_program("nvme", *arguments, **options)

    def json(self, *arguments: Argument) -> Any:
        return json.loads(self.nvme(*arguments, "--output-format=json").stdout)

    def discover(self, address: str, *flags: Argument) -> list[dict[str, Any]]:
        """The entries of NVM subsystems."""
        records = self.json("discover", *cli_flags(address), *flags)["records"]
        return [each for each in records if each["subtype"] == "nvme subsystem"]

    def controllers(self) -> set[str]:
        return {each.name for each in CONTROLLERS.iterdir()}

    def new_controller(self, *command: Argument) -> Controller:
        """Runs a command that makes one."""
        before = self.controllers()
        self.lab.run_program(*command)
        (name,) = self.controllers() - before
        return Controller(name)

    def connect(self, address: str, nqn: str | None = None, *flags: Argument) -> Controller:
        """By default to the only subsystem that discovery shows."""
        if nqn is None:
            (nqn,) = {each["subnqn"] for each in self.discover(address)}
        return self.new_controller("nvme", "connect", *cli_flags(address), "--nqn", nqn, *PATIENT,
                                   *flags)

    def assert_refused(self, address: str, nqn: str, *flags: Argument) -> None:
        before = self.controllers()
        done = self.nvme("connect", *cli_flags(address), "--nqn", nqn, *flags, status=None)
        assert done.returncode != 0 and self.controllers() <= before

    def make_filesystem(self, disk: Path) -> Path:
        """Mounts a new ext4. Returns its folder."""
        self.lab.run_program("mkfs.ext4", "-q", "-b", 4096, "-E", "lazy_itable_init=0", disk)
        return self.mount(disk.name, "-t", "ext4", disk)

    def mount(self, name: str, *arguments: Argument) -> Path:
        """On a new folder of the lab, until the test ends."""
        self.lab.run_program("mount", "--mkdir", *arguments, self.lab.path(name))
        self._mounts.append(self.lab.path(name))
        return self._mounts[-1]

    def unmount_and_check(self, disk: Path) -> None:
        self.lab.run_program("umount", disk)
        self._mounts.remove(self.lab.path(disk.name))
        self.lab.run_program("e2fsck", "-fn", disk)

    def start_writer(self, path: Path) -> Writer:
        self._writers.append(Writer(path))
        self._writers[-1].await_progress()
        return self._writers[-1]

    def log(self, level: int = 7) -> str:
        """The kernel's messages since the test began. Level 4 leaves only warnings and worse."""
        with contextlib.suppress(BlockingIOError):
            while True:
                head, _, message = os.read(self._kmsg, 8192).decode().partition(";")
                self._records.append((int(head.split(",")[0]) & 7, message.splitlines()[0]))
        return "".join(f"{message}\n" for each, message in self._records if each <= level)

    def complaints(self) -> list[str]:
        """Its warnings about disks. A busy machine causes others, such as about timers."""
        return re.findall(r"(?im)^.*(?:nvme|ext4|I/O).*$", self.log(level=4))

    def wait_for_log(self, words: str, count: int = 1) -> None:
        assert eventually(lambda: self.log().count(words) >= count), f"no {words!r} in dmesg"

    def close(self) -> None:
        log = self.log()
        print(f"--- the kernel\n{log[-8000:]}")
        for writer in self._writers:
            writer.stop()
        # First, since that fails the I/O that waits for a path.
        for name in self.controllers():
            with contextlib.suppress(FileNotFoundError):
                Controller(name).disconnect()
        for folder in self._mounts:
            self.lab.run_program("umount", "--lazy", folder)
        assert "Call Trace:" not in self.log()
        os.close(self._kmsg)


@pytest.fixture(name="linux")
def linux_fixture(lab: Lab) -> Iterator[Linux]:
    """It disconnects all controllers afterwards. A kernel warning with a trace fails the test."""
    with contextlib.closing(Linux(lab)) as linux:
        yield linux
