"""The fabric's examples, and through the persistent log, what a persistent flush proves."""

import re
from collections.abc import Iterator

import pytest
from fabric_lab import (
    example,
    lines_of_log,
    listen_address,
    on_every_provider,
    require_provider,
    serve,
)
from harness import DISK_FOLDER, ROOT, Lab, Process, eventually, require_program

LOG = example("04_persistent_log")


@pytest.fixture
def disk_lab() -> Iterator[Lab]:
    """A lab on a disk, which /tmp may not be."""
    with Lab(DISK_FOLDER) as made:
        yield made


@on_every_provider
def test_ping_pong(lab: Lab, provider: str) -> None:
    server = serve(lab, example("01_ping_pong_server"), listen_address(provider))
    client = lab.run_program(example("01_ping_pong_client"), server.address)
    assert client.stdout == "counted to 100 in 100 round trips\n"
    assert server.wait() == 0


def test_ping_pong_takes_under_60_lines_a_side() -> None:
    shared = (ROOT / "examples/fabric/example.h").read_text()
    for side in ("server", "client"):
        own = (ROOT / f"examples/fabric/01_ping_pong_{side}.cpp").read_text()
        assert own.count("\n") < 60
        assert len([line for line in (own + shared).splitlines() if line]) < 60


@on_every_provider
def test_read_and_write(lab: Lab, provider: str) -> None:
    program = example("02_read_write")
    server = serve(lab, program, "server", listen_address(provider), "far, far away")
    assert lab.run_program(program, "client", server.address).stdout == "far, far away\n"
    assert server.output() == "FAR, FAR AWAY\n"
    assert server.wait() == 0


@on_every_provider
def test_write_with_immediate(lab: Lab, provider: str) -> None:
    program = example("03_write_immediate")
    server = serve(lab, program, "server", listen_address(provider))
    lab.run_program(program, "client", server.address, "one", "", "three")
    assert server.output() == "slot 0: one\nslot 1: \nslot 2: three\n"
    assert server.wait() == 0


@on_every_provider
def test_mesh(lab: Lab, provider: str) -> None:
    program = example("05_mesh")
    peers = [lab.spawn_program(program, require_provider(provider), ".", 4, n) for n in range(4)]
    for rank, peer in enumerate(peers):
        assert peer.output() == f"peer {rank} heard from 3 others; the ranks add up to 6\n"
        assert peer.wait() == 0


@on_every_provider
def test_epoll_loop(lab: Lab, provider: str) -> None:
    program = example("06_epoll")
    server = serve(lab, program, "server", listen_address(provider))
    for line in ("first", "second"):
        lab.run_program(program, "client", server.address, line)
    assert server.stop() == 0
    assert server.output() == "first\nsecond\n"


@on_every_provider
def test_server_on_several_threads(lab: Lab, provider: str) -> None:
    program = example("07_threaded_server")
    server = serve(lab, program, "server", listen_address(provider), 2)
    groups = [["one", "two", "three"], ["four", "five"]]
    clients = [lab.spawn_program(program, "client", server.address, *words) for words in groups]
    for client, words in zip(clients, groups):
        assert client.output().split() == [word.upper() for word in words]
        assert client.wait() == 0
    assert server.output() == "changed 5 words\n"
    assert server.wait() == 0


def append_when_free(lab: Lab, server: Process, line: str) -> None:
    def appended() -> bool:
        done = lab.run_program(LOG, "client", server.address, line, status=None)
        assert done.returncode == 0 or "has a writer" in done.stderr
        return done.returncode == 0

    assert eventually(appended)


@on_every_provider
@pytest.mark.parametrize("victim", ["server", "client"])
def test_the_log_survives_a_kill(disk_lab: Lab, provider: str, victim: str) -> None:
    lab, lines = disk_lab, [f"line {n} " + "x" * (n % 50) for n in range(10000)]
    server = serve(lab, LOG, "server", listen_address(provider), "log")
    client = lab.spawn_program(LOG, "client", server.address, *lines)
    assert eventually(lambda: lab.path("log").read_bytes()[:8] != bytes(8))
    assert eventually(lambda: len(lines_of_log(lab.path("log"))) >= 3)
    (server if victim == "server" else client).kill()
    durable = client.output().count("durable: ")
    assert client.wait() != 0

    if victim == "server":
        server = serve(lab, LOG, "server", listen_address(provider), "log")
    append_when_free(lab, server, "afterwards")
    *kept, last = lines_of_log(lab.path("log"))
    assert last == "afterwards"
    assert kept in (lines[:durable], lines[: durable + 1])


def serve_log_traced(lab: Lab, provider: str, injection: str) -> Process:
    strace = [require_program("strace"), "-f", "--seccomp-bpf", "-ttt", "-T", "-o", "owner.trace"]
    strace += ["-e", "trace=msync", "-e", f"inject=msync:{injection}"]
    return serve(lab, *strace, LOG, "server", listen_address(provider), "log")


@on_every_provider
def test_the_owners_sync_precedes_the_completion(disk_lab: Lab, provider: str) -> None:
    # Each sync is held up, so a completion that did not wait for it would come long before.
    lab, delay = disk_lab, 0.25
    server = serve_log_traced(lab, provider, f"delay_enter={int(delay * 1e6)}")
    strace = [require_program("strace"), "-ttt", "-o", "client.trace", "-e", "trace=write"]
    lab.run_program(*strace, LOG, "client", server.address, "hello")

    sync = r"([\d.]+) msync\((0x\w+), (\d+), MS_SYNC\) += 0 \(DELAYED\) <([\d.]+)>"
    line, tail = re.findall(sync, lab.path("owner.trace").read_text())
    (told,) = re.findall(r'([\d.]+) write\(1, "durable', lab.path("client.trace").read_text())
    assert (int(line[1], 16) - int(tail[1], 16), line[2], tail[2]) == (4096, "6", "8")
    assert float(line[0]) + delay <= float(tail[0])
    assert float(tail[0]) + max(delay, float(tail[3])) <= float(told)


@on_every_provider
def test_a_failed_sync_fails_the_flush_and_all_later_ones(disk_lab: Lab, provider: str) -> None:
    lab = disk_lab
    server = serve_log_traced(lab, provider, "error=EIO:when=1")
    errors: list[str] = []

    def tried_twice() -> bool:
        done = lab.run_program(LOG, "client", server.address, "lost", status=1)
        assert done.stdout == ""
        errors.extend([] if "has a writer" in done.stderr else [done.stderr])
        return len(errors) == 2

    assert eventually(tried_twice)
    assert all("the sync failed: Input/output error" in error for error in errors)
    # Linux reports the failure only once, so the region is not synced again.
    assert lab.path("owner.trace").read_text().count("msync(") == 1
    assert lines_of_log(lab.path("log")) == []


def test_a_log_in_ram_is_refused() -> None:
    with Lab("/dev/shm") as lab:
        assert "lives in RAM" in lab.run_program(LOG, "server", "shm:s", "log", status=1).stderr
