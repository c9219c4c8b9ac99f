"""What the Python fabric's checks share. Each file of checks is a program: FILE SCHEME [CHECK...].

They run outside pytest, so that a crash, a warning or a hang at exit fails one test.
Run as a program, this file is a peer that owns two regions and sleeps.
"""

import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable

from farblock import fabric

KIB = 1024
MIB = 1024 * KIB
SCHEME = sys.argv[1]
PATIENCE = 60

logging.getLogger("farblock").setLevel(logging.ERROR)  # The checks provoke warnings.


def address() -> str:
    return f"shm:{os.urandom(4).hex()}.sock" if SCHEME == "shm" else f"{SCHEME}://127.0.0.1:0"


def pattern(size: int, seed: int = 0) -> bytes:
    cycle = bytes(range(1, 252))
    return (cycle * (size // len(cycle) + 2))[seed:][:size]


def eventually(done: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not done():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def can_resize(buffer: bytearray) -> bool:
    try:
        buffer.append(0)
    except BufferError:
        return False
    del buffer[-1]
    return True


class Pair:
    """Two domains of this process, and a connection between them."""

    def __init__(self, options: fabric.EndpointOptions | None = None) -> None:
        self.owner, self.domain = fabric.Domain.open(SCHEME), fabric.Domain.open(SCHEME)
        self.listener = self.owner.listen(address(), options=options)
        self.client = self.domain.connect(self.listener.address, options=options)
        self.server = self.listener.accept()

    def __enter__(self) -> "Pair":
        return self

    def __exit__(self, *_: object) -> None:
        self.domain.close()
        self.owner.close()


class Owner:
    """Another process with two regions of pattern(MIB): one allocated, and one on its heap.

    On every transport, the one on the heap cannot be reached while the process is stopped.
    """

    def __init__(self) -> None:
        self.process = subprocess.Popen([sys.executable, __file__, SCHEME], stdout=subprocess.PIPE)
        assert self.process.stdout
        self.address, *regions = self.process.stdout.readline().decode().split()
        self.allocated, self.heap = (fabric.RemoteRegion(bytes.fromhex(text)) for text in regions)

    def pause(self) -> None:
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOWAIT)

    def resume(self) -> None:
        self.process.send_signal(signal.SIGCONT)

    def __enter__(self) -> "Owner":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.communicate()


def run_checks(names: dict[str, object]) -> None:
    """Runs the functions check_*, or those that the command line names."""
    for name in sys.argv[2:] or [name for name in names if name.startswith("check_")]:
        print(name, end=" ", flush=True)
        check = names[name]
        assert callable(check)
        start = time.monotonic()
        check()
        print(f"took {time.monotonic() - start:.2f} s", flush=True)


def _own() -> None:
    domain = fabric.Domain.open(SCHEME)
    allocated = domain.allocate(MIB, fabric.Access.READ_WRITE)
    allocated.view()[:] = pattern(MIB)
    heap = domain.register(bytearray(pattern(MIB)), fabric.Access.READ_WRITE)
    listener = domain.listen(address())
    print(listener.address, bytes(allocated.remote()).hex(), bytes(heap.remote()).hex(), flush=True)
    time.sleep(10 * PATIENCE)


if __name__ == "__main__":
    _own()
