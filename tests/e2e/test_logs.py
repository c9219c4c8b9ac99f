"""The daemons' logs: their form, their rate limits, and one line for each failure."""

import fcntl
import os
import re
import select
import socket

import pytest
from bridge_rig import Rig
from harness import MIB, PATIENCE, eventually
from raw_initiator import QUERY, Connection
from vhost_guest import IOERR, OK, Guest

RAM = ("--volume", "v=ram:4MiB")
TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}[+-]\d\d:\d\d"
LINE = re.compile(TIME + r" (debug|info|warning|error): (.*)")
INTO_PIPE = ["sh", "-c", 'exec "$@" 2>log', "sh"]
F_GETPIPE_SZ = 1032
SUMMARY = re.compile(r"left out (\d+) more like this: ")


def lines(log, *levels):
    """The messages of those levels. Every line must have the log's form."""
    parsed = [LINE.fullmatch(line) for line in log.splitlines()]
    assert all(parsed), log
    return [line[2] for line in parsed if line and line[1] in levels]


def complaints(daemon):
    return lines(daemon.log(), "warning", "error")


def events(messages):
    """How many lines they stand for."""
    return sum(int(found[1]) if (found := SUMMARY.match(line)) else 1 for line in messages)


def send_junk(target, count):
    """Connections that the target has to refuse."""
    port = int(target.address.rsplit(":", 1)[1])
    for _ in range(count):
        with socket.create_connection(("127.0.0.1", port), PATIENCE) as peer:
            peer.sendall(b"GET / HTTP/1.1\r\n" * 20)
            try:
                while peer.recv(4096):
                    pass
            except ConnectionResetError:
                pass


@pytest.mark.parametrize(
    ("level", "shown"),
    [("debug", {"debug", "info", "warning"}), ("info", {"info", "warning"}), ("error", set())],
)
def test_the_level_chooses_the_lines(lab, level, shown):
    target = lab.target(*RAM, "--log-level", level, env={"TZ": "XST+3:30"})
    lab.run("info", f"{target.address}/other", status=1)
    target.stop()
    assert {name for name in ("debug", "info", "warning") if lines(target.log(), name)} == shown
    assert all("-03:30 " in line for line in target.log().splitlines())


def test_the_journal_gets_priorities_and_no_times(lab):
    journal = ["sh", "-c", 'JOURNAL_STREAM=$(stat -Lc %d:%i /dev/stderr) exec "$@"', "sh"]
    target = lab.target(*RAM, prefix=journal)
    lab.run("info", f"{target.address}/other", status=1)
    target.stop()
    assert target.log().startswith("<6>farblock ") and "\n<4>refused" in target.log()
    inherited = lab.target(*RAM, env={"JOURNAL_STREAM": "1:2"})
    assert lines(inherited.log(), "info")


def test_one_line_stays_one_line(lab):
    odd = "é\n2030-01-01T00:00:00.000+00:00 error: forged\r\x1b[2J\u2028\x85\udcff"
    target = lab.target("--volume", f"v=file:{odd},size=1MiB")
    lab.run("info", f"{target.address}/\u2028\x85\udcff", status=1, text=False)
    target.stop()
    log = target.log_path.read_bytes().decode()
    assert r"é\x0a2030" in log and r"forged\x0d\x1b[2J\xe2\x80\xa8\xc2\x85\xff" in log
    assert not lines(log, "error") and len(lines(log, "warning")) == 1


@pytest.mark.parametrize("until", ["stop", pytest.param("time", marks=pytest.mark.slow)])
def test_a_flood_is_counted_and_hides_no_other_kind(lab, until):
    target = lab.target(*RAM, *lab.key("alice"))
    send_junk(target, 250)
    lab.run("info", target.address, *lab.key("other"), status=1)
    send_junk(target, 250)
    if until == "stop":
        target.stop()
    else:
        eventually(lambda: events(complaints(target)) == 501)
    assert events(complaints(target)) == 501
    assert len(complaints(target)) < 200
    assert sum("GET" not in line and not SUMMARY.match(line) for line in complaints(target)) == 1


def test_a_flood_that_varies_its_words_is_one_kind(lab):
    target = lab.target(*RAM)
    # Starting a program for each query can be too slow to count as a flood.
    connections = [Connection(target, role=1) for _ in range(2)]
    for number in range(60):
        connections[number % 2].step(QUERY, text=f"name{number}".encode())
    send_junk(target, 1)
    target.stop()
    assert events(complaints(target)) == 61 and any(map(SUMMARY.match, complaints(target)))
    assert sum("name" not in line for line in complaints(target)) == 1


def test_a_start_with_many_volumes_is_logged_in_full(lab):
    target = lab.target(*(f"--volume=v{number}=ram:4KiB" for number in range(100)))
    assert sum(line.startswith("volume v") for line in lines(target.log(), "info")) == 100


@pytest.fixture
def full_pipe(lab):
    """Where INTO_PIPE sends standard error."""
    os.mkfifo(lab.path("log"))
    with open(os.open(lab.path("log"), os.O_RDWR), "r+b", buffering=0) as pipe:
        pipe.write(bytes(fcntl.fcntl(pipe, F_GETPIPE_SZ)))
        yield pipe


def test_a_log_that_nobody_reads_stalls_neither_io_nor_a_stop(lab, full_pipe):
    target = lab.target(*RAM, prefix=INTO_PIPE)
    send_junk(target, 50)
    report = lab.json("bench", target.address, "--pattern", "randrw", "--operations", 1000)
    assert report["errors"] == 0
    assert target.stop() == 0


def test_a_blocked_log_keeps_a_mebibyte_and_counts_the_rest(lab, full_pipe):
    lab.random_file("image", 4096)
    long_path = "./" * 1400 + "image"
    names = [f"{kind} {number}" for kind in "abcd" for number in range(100)]
    lab.target(*(f"--volume={name}=file:{long_path},read-only" for name in names), prefix=INTO_PIPE)
    log = b""
    while not (lost := re.search(rb"lost (\d+) lines while standard error was blocked\n", log)):
        assert select.select([full_pipe], [], [], PATIENCE)[0]
        log += full_pipe.read(MIB)
    kept = lines(log.lstrip(b"\0").decode(), "info")
    assert kept[0].startswith("farblock ") and 0.9 * MIB < sum(map(len, kept)) < 1.1 * MIB
    assert 0 <= sum(line.startswith("volume ") for line in kept) + int(lost[1]) - len(names) < 10


def test_a_lost_target_is_logged_once_and_so_is_its_return(lab):
    rig = Rig(lab, transport="tcp")
    guest = Guest(rig.socket)
    rings = [guest.ring(index) for index in range(4)]
    for ring in rings:
        ring.read(0, 512)
    rig.target.kill()

    # Stands in for the target until the bridge has tried several times.
    with socket.create_server(("127.0.0.1", int(rig.listen.rsplit(":", 1)[1]))) as stand_in:
        stand_in.settimeout(PATIENCE)
        for _ in range(3):
            stand_in.accept()[0].close()
    rig.start_target()
    for ring in rings:
        ring.read(0, 512)
    rig.bridge.wait_for_log(" again\n", 2)
    (line,) = complaints(rig.bridge)
    assert "v.sock" in line and rig.listen in line
    assert sum("attached to" in line for line in lines(rig.bridge.log(), "info")) == 1


def test_a_client_that_comes_during_a_bridges_first_look_causes_no_warning(lab):
    target = lab.target(*RAM)
    target.pause()
    bridge = lab.bridge("--disk", f"v.sock={target.address}", "--control-timeout", PATIENCE)
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(lab.path("v.sock")))
        target.resume()
        bridge.wait_for_log("has attached")
    assert "the volume has 4 MiB" in bridge.log()
    for daemon in (bridge, target):
        daemon.stop()
        assert not complaints(daemon)


def test_a_killed_client_is_logged_once(lab):
    target = lab.target(*RAM)
    load = ("--pattern", "randrw", "--queues", 4, "--seconds", 600)
    bench = lab.spawn("bench", target.address, *load)
    status = ("status", "--timeout", PATIENCE)
    assert eventually(lambda: lab.json(*status)["daemons"][0]["volumes"][0]["io"]["operations"])
    bench.kill()
    target.wait_for_log("ended the session")
    target.stop()
    (line,) = complaints(target)
    assert "volume v" in line


@pytest.mark.parametrize("wrong", ["no key", "key", "volume", "claim"])
def test_a_refused_client_is_logged_once_with_the_cause(lab, wrong):
    alice = lab.key("alice")
    target = lab.target(*RAM, *alice)
    lab.bridge("--disk", f"v.sock={target.address}", *alice)
    ring = Guest(lab.path("v.sock")).ring()
    assert ring.write(0, bytes(512)) == OK
    key = {"no key": (), "key": lab.key("other")}.get(wrong, alice)
    volume = "missing" if wrong == "volume" else "v"
    image = lab.random_file("image", 512)
    done = lab.run("copy", image, f"{target.address}/{volume}", *key, status=1)
    assert len(done.stderr.splitlines()) == 1
    assert eventually(lambda: complaints(target))
    lab.run("info", target.address, *alice)
    (line,) = complaints(target)
    assert "127.0.0.1" in line and {"volume": "missing", "claim": "writ"}.get(wrong, "key") in line


def test_a_full_filesystem_is_logged_once_by_each_daemon(lab):
    small = lab.own_mounts("mkdir small; mount -t tmpfs -o size=1M none small")
    target = lab.target("--volume", "v=file:small/v.img,size=16MiB", prefix=small)
    bridge = lab.bridge("--disk", f"v.sock={target.address}")
    ring = Guest(lab.path("v.sock")).ring()
    assert ring.write(0, b"x" * MIB) == OK
    assert ring.write(MIB, b"x" * 4096) == IOERR
    for daemon in (bridge, target):
        daemon.stop()
        (line,) = complaints(daemon)
        assert "no space left" in line.lower()
