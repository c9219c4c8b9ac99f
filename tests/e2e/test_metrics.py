"""The daemons' Prometheus metrics, checked by Prometheus's own promtool."""

import http.client
import os
import random
import re
import socket

import pytest
from bridge_rig import IMAGE_BYTES, Rig
from harness import PATIENCE, ROOT, eventually, skip_required
from vhost_guest import FLUSH, IOERR, OK, READ, Guest

RAM = ("--volume", "v=ram:4MiB")
METRICS = ("--metrics", "0")


def place_of(daemon):
    found = re.search(r"metrics on http://\[?(.*?)\]?:(\d+)/metrics", daemon.log())
    assert found
    return found[1], int(found[2])


def fetch(daemon, method="GET", path="/metrics"):
    host, port = place_of(daemon)
    connection = http.client.HTTPConnection(host, port, timeout=PATIENCE)
    connection.request(method, path)
    response = connection.getresponse()
    return response.status, response.read()


def scrape(daemon):
    """Each sample's value by its name and labels, with no `farblock_KIND_`."""
    status, page = fetch(daemon)
    assert status == 200
    samples = [line.rsplit(" ", 1) for line in page.decode().split("\n")[:-1] if line[0] != "#"]
    values = {name.split("_", 2)[2]: float(value) for name, value in samples}
    assert len(values) == len(samples)
    return values


def lint(lab, daemon):
    found = lab.run_program(ROOT / "scripts/get-promtool", status=None, timeout=5 * PATIENCE)
    if found.returncode != 0:
        skip_required(f"cannot get promtool: {found.stderr}")
    page = fetch(daemon)[1]
    done = lab.run_program(found.stdout.strip(), "check", "metrics", input=page, text=False)
    assert done.stdout + done.stderr == b""


def thread_names(daemon):
    return set(daemon.threads().values())


class MeteredRig(Rig):
    def start_target(self):
        self.target = self.lab.target("--listen", self.listen, "--volume", "v=file:image", *METRICS)


def test_metrics_are_off_unless_asked_for_and_then_on_loopback(lab):
    off, on = lab.target(*RAM), lab.target(*RAM, *METRICS)
    assert "metrics" not in off.log() and "metrics" not in thread_names(off)
    assert place_of(on)[0] == "127.0.0.1" and eventually(lambda: "metrics" in thread_names(on))


def test_both_daemons_count_what_a_client_did_and_pass_promtool(lab):
    rig = MeteredRig(lab, *METRICS)
    guest = Guest(rig.socket)
    ring = guest.ring()
    for _ in range(100):
        ring.read(0, 4096)
    assert ring.write(0, bytes(1024)) == ring.request(FLUSH) == OK
    assert ring.write(IMAGE_BYTES, bytes(512)) == IOERR
    os.truncate(rig.image, 0)
    assert ring.request(READ, 0, guest.ram.room(512)) == IOERR

    for daemon, who in ((rig.target, 'volume="v"'), (rig.bridge, 'disk="v.sock"')):
        lint(lab, daemon)
        values = scrape(daemon)
        for operation, count, size in (("read", 100, 409600), ("write", 1, 1024)):
            assert values[f'operations_total{{{who},operation="{operation}"}}'] == count
            assert values[f'bytes_total{{{who},operation="{operation}"}}'] == size
        assert values[f'operations_total{{{who},operation="flush"}}'] == 1
        assert values[f'errors_total{{{who},cause="io"}}'] == 1
        assert values[f"size_bytes{{{who}}}"] == IMAGE_BYTES and values[f"claimed{{{who}}}"] == 1
        buckets = [value for name, value in values.items() if "_bucket" in name]
        assert buckets == sorted(buckets)
        assert 3 <= buckets[-1] == values[f"latency_seconds_count{{{who}}}"] <= 104
        assert 0 < values[f"latency_seconds_sum{{{who}}}"] < PATIENCE
        polls, hits = (
            sum(value for name, value in values.items() if name.startswith(start))
            for start in ("polls_total", "poll_hits_total")
        )
        assert 0 < hits < polls
    assert scrape(rig.bridge)['errors_total{disk="v.sock",cause="out_of_range"}'] == 1


def test_counts_outlast_a_reconnect_and_a_client(lab):
    rig = MeteredRig(lab, *METRICS)
    guest = Guest(rig.socket)
    ring = guest.ring()
    ring.read(0, 512)
    rig.target.kill()
    assert eventually(lambda: scrape(rig.bridge)['state{disk="v.sock",state="reconnecting"}'])
    rig.start_target()
    ring.read(0, 512)
    guest.close()
    assert eventually(lambda: scrape(rig.bridge)['state{disk="v.sock",state="idle"}'])
    assert eventually(lambda: scrape(rig.target)['sessions{volume="v"}'] == 0)
    values = scrape(rig.bridge)
    assert values['reconnects_total{disk="v.sock"}'] == 1
    assert values['operations_total{disk="v.sock",operation="read"}'] == 2
    assert scrape(rig.target)['operations_total{volume="v",operation="read"}'] == 1


def test_odd_names_are_escaped_and_stay_apart(lab):
    names = {
        b'a"} 1 #': r'a\"} 1 #',
        b"back\\": r"back\\",
        "é".encode(): "é",
        b"\xff": r"\\xff",
        b"\\xff": r"\\x5cxff",
        "\u2028".encode(): r"\\xe2\\x80\\xa8",
    }
    volumes = [f"--volume={os.fsdecode(name)}=ram:1MiB" for name in names]
    target = lab.target(*volumes, *METRICS)
    lint(lab, target)
    sizes = {name for name in scrape(target) if name.startswith("size_bytes")}
    assert sizes == {f'size_bytes{{volume="{shown}"}}' for shown in names.values()}

    address = f"{target.address}/é"
    bridge = lab.spawn("bridge", "--storage-server", address, "--vhost", 'x\n"y', *METRICS)
    bridge.wait_for_log("metrics on")
    lint(lab, bridge)
    assert r'size_bytes{disk="x\\x0a\"y"}' in scrape(bridge)
    assert "\u2028" not in lab.run("status", "--timeout", PATIENCE).stdout


def test_peers_add_no_series_and_no_key_shows(lab):
    lab.run("keygen", "alice.key")
    target = lab.target(*RAM, *METRICS, "--key-file", "alice.key")
    before = scrape(target)
    lab.run("info", target.address, status=1)
    for name in ("one", "two"):
        lab.run("info", f"{target.address}/{name}", "--key-file", "alice.key", status=1)
    lab.bridge("--disk", f"v.sock={target.address}", "--key-file", "alice.key")
    ring = Guest(lab.path("v.sock")).ring()
    assert ring.write(0, bytes(512)) == OK

    after = scrape(target)
    assert after.keys() == before.keys() and after['sessions{volume="v"}'] == 1
    assert after['refusals_total{cause="access_denied"}'] == 1
    assert after['refusals_total{cause="not_found"}'] == 2
    secret = max(lab.path("alice.key").read_text().split(), key=len)[-32:]
    shown = fetch(target)[1].decode() + lab.run("status", "--json", "--timeout", PATIENCE).stdout
    assert "alice" in shown and secret not in shown


def test_other_requests_get_http_s_answers(lab):
    target = lab.target(*RAM, *METRICS)
    assert fetch(target, path="/metrics?x=1")[0] == 200
    assert fetch(target, "HEAD") == (200, b"")
    assert fetch(target, path="/")[0] == fetch(target, path="/metrics/x")[0] == 404
    assert fetch(target, "DELETE")[0] == 405


def test_junk_and_silence_on_the_port_harm_nothing(lab):
    target = lab.target(*RAM, *METRICS)
    log = target.log()
    descriptors = len(os.listdir(f"/proc/{target.pid}/fd"))
    junk = [b"\r\n\r\n", b"GET\r\n\r\n", b"GET HTTP/1.1\r\n\r\n", b" HTTP/1.1\r\n\r\n", b"GET /met"]
    junk += [random.Random(1).randbytes(20000), b"GET /metrics HTTP/1.1\r\n\r\n", b"", b"", b""]
    held = []
    for words in junk * 20:
        held.append(socket.create_connection(place_of(target), PATIENCE))
        held[-1].sendall(words)
    assert scrape(target)['size_bytes{volume="v"}'] == 4 << 20
    assert len(os.listdir(f"/proc/{target.pid}/fd")) <= descriptors + 33
    assert held[0].recv(100).startswith(b"HTTP/1.1 400") and target.log() == log
    lab.run("info", target.address)
    assert target.stop() == 0


@pytest.mark.parametrize("address", ["localhost:0", ":0", "127.0.0.1:0"])
def test_the_address_has_several_forms(lab, address):
    assert fetch(lab.target(*RAM, "--metrics", address))[0] == 200


@pytest.mark.parametrize("address", ["host", "65536", "::1", "[::1]", "http://a:1", "@a:1", ":"])
def test_a_wrong_address_is_wrong_usage(lab, address):
    done = lab.run("target", "--listen", "shm:t.sock", *RAM, "--metrics", address, status=2)
    assert "write PORT, HOST:PORT" in done.stderr


def test_a_port_in_use_is_refused_and_is_free_again_at_once(lab):
    first = lab.target(*RAM, *METRICS)
    port = place_of(first)[1]
    done = lab.run("target", "--listen", "shm:t.sock", *RAM, "--metrics", port, status=1)
    assert f"cannot serve metrics on 127.0.0.1:{port}: Address already in use" in done.stderr
    scrape(first)
    first.stop()
    scrape(lab.target(*RAM, "--metrics", port))
