"""`farblock perf`: the sweep and the soak."""

import json
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import pytest
from fabric_lab import RDMA_HOST, example, listen_address, on_every_provider, serve
from harness import DISK_FOLDER, KIB, MIB, Argument, Lab, Process, eventually

OPERATIONS = ["send", "tagged", "active", "write", "write-immediate", "atomic-write", "read"]
OPERATIONS += ["flush", "persistent-flush"]
ATOMICS = ["compare-swap", "fetch-add"]
BATCHES = ["write-batch", "read-batch"]
# Above what any provider sends inline. An emulated RDMA link is too slow for more.
LARGE = 70 * KIB if RDMA_HOST else MIB + 1


def perf_server(lab: Lab, *flags: Argument, address: str = "tcp://127.0.0.1:0") -> Process:
    return lab.daemon("perf", "server", "--listen", address, "--insecure", *flags)


@on_every_provider
def test_the_sweep_measures_each_operation_at_each_size(lab: Lab, provider: str) -> None:
    server = perf_server(lab, "--folder", DISK_FOLDER, address=listen_address(provider))
    sizes = [LARGE] if RDMA_HOST else [1, LARGE]
    flags = [word for name in OPERATIONS for word in ("--operation", name)]
    flags += [word for size in sizes for word in ("--size", str(size))]
    report = lab.json("perf", "client", server.address, *flags, "--iterations", 5, "--window", 2)

    assert [(r["mode"], r["operation"], r["size_bytes"]) for r in report["results"]] == [
        (mode, name, size)
        for mode in ("latency", "bandwidth")
        for name in OPERATIONS
        for size in ([8] if name == "atomic-write" else sizes)
    ]
    for result in report["results"]:
        assert result["iterations"] == 5
        assert result["bytes_per_second"] == pytest.approx(
            5 * result["size_bytes"] / result["seconds"]
        )
        if result["mode"] == "latency":
            trips = 1 if result["operation"] in ("read", "flush", "persistent-flush") else 2
            whole_us = result["latency_us"]["mean"] * trips * 5
            assert whole_us == pytest.approx(result["seconds"] * 1e6, abs=0.1)
    assert server.stop() == 0
    notices = ("does not encrypt", "there is no key", "ucx trusts its network")
    assert all(any(words in line for words in notices) for line in server.log().splitlines())


@on_every_provider
def test_the_sweep_measures_atomics_and_batches(lab: Lab, provider: str) -> None:
    server = perf_server(lab, address=listen_address(provider))
    client = ["perf", "client", server.address, "--size", "4KiB", "--ranges", "9"]
    client += ["--span", "64KiB", "--iterations", "5", "--window", "2"]
    for names, flags in ((ATOMICS + BATCHES, []), (BATCHES, ["--one-by-one"])):
        flags += [word for name in names for word in ("--operation", name)]
        results = lab.json(*client, *flags)["results"]
        assert [(r["operation"], r["size_bytes"], r.get("ranges")) for r in results] == 2 * [
            (name, 8, None) if name in ATOMICS else (name, 4 * KIB, 9) for name in names
        ]
        for result in results:
            moved_bytes = 5 * result["size_bytes"] * result.get("ranges", 1)
            assert result["bytes_per_second"] == pytest.approx(moved_bytes / result["seconds"])
    done = lab.run("perf", "client", server.address, "--operation", "read-batch", "--span", 7,
                   status=None)
    assert done.returncode != 0 and "give a larger --span" in done.stderr


def test_the_sweep_prints_a_table_for_each_mode(lab: Lab) -> None:
    address = perf_server(lab).address
    text = lab.run("perf", "client", address, "--operation", "write", "--seconds", 0.01).stdout
    latency, bandwidth = [table.splitlines() for table in text.split("\n\n")]
    assert latency[0].split() == ["latency,", "us", "size", "min", "mean", "p50", "p99", "max"]
    assert bandwidth[0].split() == ["bandwidth", "size", "per", "second", "MiB/s"]
    for table in (latency, bandwidth):
        sizes = [" ".join(row.split()[1:3]) for row in table[1:]]
        assert sizes == ["8 bytes", "64 bytes", "512 bytes", "4 KiB", "64 KiB", "1 MiB"]


@pytest.mark.parametrize(
    ("server_flags", "client_flags", "words"),
    [
        ([], ["--operation", "persistent-flush"], "--folder"),
        (["--folder", "/dev/shm"], ["--operation", "persistent-flush"], "lives in RAM"),
        (["--memory", "1MiB"], ["--size", "1MiB"], "--memory"),
    ],
)
def test_a_refused_test_says_why_and_the_server_goes_on(
    lab: Lab, server_flags: list[str], client_flags: list[str], words: str
) -> None:
    client = ["perf", "client", perf_server(lab, *server_flags).address, "--iterations", "1"]
    assert words in lab.run(*client, *client_flags, status=1).stderr
    lab.run(*client, "--size", "64KiB")


def test_other_programs_are_not_taken_for_perf(lab: Lab) -> None:
    server = perf_server(lab)
    done = lab.run_program(example("01_ping_pong_client"), server.address, status=1)
    assert "server for `farblock perf`" in done.stderr
    other = serve(lab, example("06_epoll"), "server", "tcp://127.0.0.1:0")
    done = lab.run("perf", "client", other.address, status=1)
    assert "is not a `farblock perf server`" in done.stderr


@pytest.mark.parametrize("operation", ["tagged", "write"])
@pytest.mark.parametrize("mode", ["latency", "bandwidth"])
def test_a_sweep_ends_when_its_server_dies(lab: Lab, operation: str, mode: str) -> None:
    server = perf_server(lab, address="shm:s")
    flags = ["--operation", operation, "--mode", mode, "--seconds", "600"]
    client = lab.spawn("perf", "client", server.address, *flags)
    with open(f"/proc/{server.pid}/maps") as maps:
        assert eventually(lambda: maps.seek(0) == 0 and "farblock-region" in maps.read())
    server.kill()
    assert client.wait() == 1
    assert "shm:s" in client.log()


@pytest.mark.parametrize(
    "arguments",
    [
        ["server"],
        ["client", "nonsense"],
        ["client", "shm:s", "--size", "0"],
        ["client", "shm:s", "--operation", "jump"],
        ["soak", "shm:s", "--size", "2k:1k"],
        ["soak", "shm:s", "--read-percent", "101"],
        ["soak", "shm:s", "tcp://127.0.0.1:1"],
    ],
)
def test_wrong_usage_gets_one_line(lab: Lab, arguments: list[str]) -> None:
    assert lab.run("perf", *arguments, status=2).stderr.count("\n") == 1


@on_every_provider
@pytest.mark.parametrize("messages", ["active", "tagged"])
def test_a_soak_mixes_sizes_reads_and_writes(lab: Lab, provider: str, messages: str) -> None:
    address = listen_address(provider)
    servers = [perf_server(lab, address=address.replace("fabric", name)) for name in "ab"]
    count = 40 if RDMA_HOST else 300
    flags = ["--clients", "2", "--size", "1:100KiB", "--chunk-size", "5000", "--window", "3"]
    flags += ["--messages", messages, "--iterations", str(count)]
    total = lab.json("perf", "soak", *(server.address for server in servers), *flags)
    assert total["reads"] + total["writes"] == count
    assert min(total["reads"], total["writes"]) > count / 8
    assert 25 * KIB < total["bytes"] / count < 75 * KIB
    assert (total["interrupted"], total["reconnects"]) == (0, 0)


def test_a_seed_repeats_its_requests(lab: Lab) -> None:
    soak = ["perf", "soak", perf_server(lab).address, "--size", "1:9k", "--iterations", "50"]
    first, again, other = (lab.json(*soak, "--seed", seed)["bytes"] for seed in (5, 5, 6))
    assert first == again != other


def test_a_soak_reports_and_goes_on_through_a_restart(lab: Lab) -> None:
    server = perf_server(lab, address="shm:s")
    flags = ["--retries", "10000", "--retry-interval", "0.02", "--report-interval", "0.05"]
    client = lab.spawn("perf", "soak", "shm:s", "--clients", 2, "--window", 4, *flags, "--json")
    client.wait_for_log("2 connected")
    server.kill()
    client.wait_for_log("0 connected")
    seen = client.log().count("2 connected")
    perf_server(lab, address="shm:s")
    client.wait_for_log("2 connected", seen + 1)
    assert client.stop() == 0
    total = json.loads(client.output())
    assert (total["reconnects"], total["interrupted"], total["connected"]) == (2, 8, 2)


def test_a_soak_gives_up_when_its_retries_run_out(lab: Lab) -> None:
    done = lab.run("perf", "soak", "shm:s", "--retries", 2, "--retry-interval", 0, status=1)
    assert done.stderr.count("cannot connect to shm:s") == 3
    assert "gave up after 2 retries" in done.stderr


@contextmanager
def corrupting_proxy(address: str, towards_server: bool, offset: int) -> Iterator[str]:
    """Relays one connection, and flips the byte at `offset` of one direction."""

    def relay(source: socket.socket, sink: socket.socket, left: int) -> None:
        with suppress(OSError):
            while data := bytearray(source.recv(1 << 16)):
                if 0 <= left < len(data):
                    data[left] ^= 1
                left -= len(data)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def connect(listener: socket.socket) -> None:
        port = int(address.rsplit(":", 1)[1])
        with listener.accept()[0] as near, socket.create_connection(("127.0.0.1", port)) as far:
            up, down = (offset, -1) if towards_server else (-1, offset)
            threading.Thread(target=relay, args=(near, far, up), daemon=True).start()
            relay(far, near, down)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=connect, args=(listener,), daemon=True).start()
        yield f"tcp://127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize("kind", ["read", "write"])
@pytest.mark.parametrize("messages", ["active", "tagged"])
def test_a_soak_catches_one_flipped_bit(lab: Lab, kind: str, messages: str) -> None:
    flags = ["--size", "4000", "--window", "1", "--iterations", "10", "--messages", messages]
    flags += ["--read-percent", "100" if kind == "read" else "0"]
    # The greeting and the headers take far less, so this byte is in the first request's data.
    with corrupting_proxy(perf_server(lab).address, kind == "write", 2000) as address:
        error = lab.run("perf", "soak", address, *flags, status=1).stderr
    assert "wrong data at byte 1" in error
    assert f"of a {kind} of 4000 bytes" in error
