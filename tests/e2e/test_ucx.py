"""The farblock program over ucx://, with UCX on loopback TCP."""

import json
import os
import re
import shutil
import signal
import time
from pathlib import Path

import pytest
from harness import BUILD, FARBLOCK, MIB, Lab, Process, eventually, skip_required

PLUGIN = BUILD / "libfarblock-ucx.so"
VERIFY = "bench --verify --overwrite --pattern randrw --io-size 16KiB --depth 32".split()


@pytest.fixture(autouse=True)
def plugin() -> None:
    if not PLUGIN.exists():
        skip_required("the ucx plug-in was not built")


def start_target(lab: Lab, address: str = "ucx://127.0.0.1:0", **env: str) -> Process:
    return lab.target("--listen", address, "--volume", "v=file:v.img,size=8MiB", env=env)


def caught_signals(process: Process) -> set[int]:
    status = Path(f"/proc/{process.pid}/status").read_text()
    mask = int(re.findall(r"SigCgt:\s*(\w+)", status)[0], 16)
    return {number for number in range(1, 32) if mask >> (number - 1) & 1}


def cpu_seconds(process: Process) -> float:
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@pytest.mark.parametrize("bridged", [False, True], ids=["direct", "bridged"])
def test_an_image_is_copied_and_a_verifying_bench_passes(lab: Lab, bridged: bool) -> None:
    target = start_target(lab)
    address = target.address
    if bridged:
        address = lab.bridge("--storage-server", address, "--vhost", "v.sock").address
    image = lab.random_file("in.img", 8 * MIB).read_bytes()
    lab.run("copy", "in.img", address)
    lab.run("copy", address, "out.img")
    assert lab.path("v.img").read_bytes() == image
    assert lab.path("out.img").read_bytes() == image
    assert lab.json(*VERIFY, address, "--seconds", 1)["errors"] == 0
    assert "ucx trusts its network" in target.log()
    assert target.stop() == 0


def test_io_goes_on_when_a_killed_target_restarts_on_its_port(lab: Lab) -> None:
    target = start_target(lab)
    bench = lab.spawn(*VERIFY, target.address, "--seconds", 3, "--json")
    assert eventually(lambda: any(lab.path("v.img").read_bytes()[:MIB]))
    target.kill()
    start_target(lab, target.address)
    assert json.loads(bench.output())["errors"] == 0
    assert bench.wait() == 0


def test_the_target_outlives_killed_clients_and_then_sleeps(lab: Lab) -> None:
    target = start_target(lab)
    for _ in range(3):
        before = cpu_seconds(target)
        bench = lab.spawn("bench", target.address, "--pattern", "randread", "--seconds", 60)
        assert eventually(lambda: cpu_seconds(target) > before + 0.1)
        bench.kill()
    assert lab.json("info", target.address)["size_bytes"] == 8 * MIB

    def sleeps() -> bool:
        before = cpu_seconds(target)
        return not eventually(lambda: cpu_seconds(target) > before + 0.05, timeout=1)

    assert eventually(sleeps)


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
@pytest.mark.parametrize("server", ["target", "target --check", "perf server"])
def test_a_tcp_port_needs_insecure_even_with_a_key(lab: Lab, server: str, host: str) -> None:
    network = lab.own_network()
    for key in ((), lab.key("a")):
        command = (*server.split(), "--listen", f"ucx://{host}:0", *key)
        refusal = lab.run(*command, status=2, prefix=network).stderr
        assert "key or no key" in refusal and "--insecure" in refusal and "tcp://" in refusal


def test_a_reload_cannot_take_insecure_away_from_an_open_tcp_port(lab: Lab) -> None:
    settings = 'listen = ["ucx://127.0.0.1:0"]\n'
    lab.path("t.toml").write_text(settings + "insecure = true\n")
    target = lab.target("--config", "t.toml")
    lab.path("t.toml").write_text(settings)
    os.kill(target.pid, signal.SIGHUP)
    assert eventually(lambda: "insecure = true (--insecure)" in target.log())
    assert target.stop() == 0


def test_a_client_over_tcp_is_told_of_its_own_open_port(lab: Lab) -> None:
    told = lab.run("info", start_target(lab).address).stderr
    assert "whoever can reach its TCP ports" in told


@pytest.mark.slow
def test_a_target_stops_cleanly_while_clients_reconnect(lab: Lab) -> None:
    target = start_target(lab)
    soak = ("bench", target.address, "--pattern", "randread", "--depth", 1, "--seconds", 120)
    clients = [lab.spawn(*soak) for _ in range(4)]
    assert eventually(lambda: target.log().count("attached") >= len(clients))
    for attempt in range(12):
        time.sleep(attempt * 0.02)  # Only to stop it at different steps of reconnecting.
        assert target.stop() == 0
        target = start_target(lab, target.address)
    assert all(client.running() for client in clients)


def test_a_port_that_is_closed_or_taken_is_named(lab: Lab) -> None:
    target = start_target(lab)
    second = lab.run("target", "--listen", target.address, "--insecure", status=1)
    assert "in use; stop what listens there, or choose another port" in second.stderr
    assert target.stop() == 0
    refused = lab.run("info", target.address, status=1).stderr
    assert target.address in refused
    assert "refused" in refused


def test_an_address_of_the_other_ip_family_is_refused(lab: Lab) -> None:
    mixed = ("--listen", "ucx://127.0.0.1:0", "--listen", "ucx://[::1]:0", "--insecure")
    assert "UCX_TCP_AF_PRIO=inet6" in lab.run("target", *mixed, status=1).stderr
    refused = lab.run("info", "ucx://[::1]:1", env={"UCX_TCP_AF_PRIO": "inet"}, status=1)
    assert "UCX_TCP_AF_PRIO=inet6" in refused.stderr


def test_the_users_settings_win_and_bad_ones_are_explained(lab: Lab) -> None:
    assert "self/" not in start_target(lab).log()
    chosen = lab.target(
        "--listen", "ucx://127.0.0.1:0", "--volume", "v=ram:1MiB", env={"UCX_TLS": "tcp,self"}
    )
    assert "self/" in chosen.log()
    lab.run("copy", lab.random_file("in.img", MIB), chosen.address)
    bad = lab.run("info", chosen.address, env={"UCX_TLS": "pigeon"}, status=1)
    assert "pigeon" in bad.stderr
    assert "UCX_*" in bad.stderr
    assert bad.stdout == ""


@pytest.mark.parametrize("level", ["info", "debug"])  # With debug, it logs while it loads.
def test_its_log_stays_off_standard_output(lab: Lab, level: str) -> None:
    target = start_target(lab, UCX_LOG_LEVEL=level)
    assert lab.json("info", target.address, env={"UCX_LOG_LEVEL": level})["size_bytes"] == 8 * MIB
    assert target.stop() == 0
    assert target.output() == ""
    assert "UCX: " in target.log()


def test_it_leaves_no_signal_handler_unless_the_user_asks(lab: Lab) -> None:
    volume = ("--volume", "v=ram:1MiB")
    listen = ("--listen", "ucx://127.0.0.1:0")
    assert caught_signals(lab.target(*listen, *volume)) == caught_signals(lab.target(*volume))
    asked = lab.target(*listen, *volume, env={"UCX_HANDLE_ERRORS": "bt"})
    assert signal.SIGILL in caught_signals(asked)


@pytest.mark.parametrize("missing", ["plug-in", "UCX"])
def test_without_it_the_program_works_and_says_what_is_missing(lab: Lab, missing: str) -> None:
    assert "libuc" not in lab.run_program("ldd", FARBLOCK).stdout
    shutil.copy(FARBLOCK, lab.folder)
    named = PLUGIN.name
    if missing == "UCX":
        # The same plug-in, in need of a library that no machine has.
        named = "libxcp.so.0"
        lab.path(PLUGIN.name).write_bytes(PLUGIN.read_bytes().replace(b"libucp.so", b"libxcp.so"))
    target = lab.target("--volume", "v=ram:1MiB")
    lab.run_program("./farblock", "info", target.address)
    error = lab.run_program("./farblock", "info", "ucx://127.0.0.1:1", status=1).stderr
    assert named in error
    assert ("libucx0" if missing == "UCX" else "libucx-dev") in error
