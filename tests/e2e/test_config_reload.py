"""Reloading, notices to systemd, and volumes that open late."""

import json
import signal
import socket

import pytest
from harness import BUILD, MIB, PATIENCE, Lab, Process, eventually, skip_required

LISTEN = 'listen = "shm:t.sock"\n'
NO_DISK = "disk = []\n"


def volume(name: str, *lines: str) -> str:
    return "\n".join(["[[volume]]", f'name = "{name}"', *(lines or ['ram = "1M"']), ""])


def disk(name: str, volume_name: str, *lines: str) -> str:
    address = f'address = "shm:t.sock/{volume_name}"'
    return "\n".join(["[[disk]]", f'socket = "{name}.sock"', address, *lines, ""])


class Configured:
    """A daemon that runs from a file."""

    def __init__(self, lab: Lab, kind: str, text: str) -> None:
        self.lab = lab
        self.file = lab.path(f"{kind}.toml")
        self.file.write_text(text)
        self.process = lab.daemon(kind, "--config", self.file.name)

    def reload(self, text: str, status: int | None = 0) -> str:
        self.file.write_text(text)
        done = self.lab.run("reload", self.process.pid, status=status)
        return str(done.stdout + done.stderr)


def start_verifying(lab: Lab, target: Process, *arguments: str) -> Process:
    before = target.log().count("for writing")
    bench = lab.spawn("bench", *arguments, "--verify", "--overwrite", "--pattern", "randrw",
                      "--depth", 4, "--seconds", 600, "--json")
    target.wait_for_log("for writing", before + 1)
    return bench


def assert_undisturbed(lab: Lab, bench: Process) -> None:
    def operations() -> int:
        daemons = lab.json("status")["daemons"]
        return sum(each["io"]["operations"] for one in daemons for each in one.get("volumes", []))

    enough = operations() + 500
    assert eventually(lambda: operations() > enough)
    assert bench.running()
    bench.send(signal.SIGINT)
    report = json.loads(bench.output())
    assert report["errors"] == 0 and report["verify"]["checked_bytes"] > 0
    assert "warning" not in bench.log()


def test_volumes_come_and_go_beside_a_busy_one_and_ram_keeps_its_data(lab):
    steady = LISTEN + volume("busy") + volume("kept")
    target = Configured(lab, "target", steady)
    lab.run("copy", lab.random_file("image", MIB), "shm:t.sock/kept")
    bench = start_verifying(lab, target.process, "shm:t.sock/busy")
    extra = volume("extra", 'file = "extra.img"', 'size = "1M"')
    for _ in range(3):
        assert "added volume extra" in target.reload(steady + extra)
        leaver = start_verifying(lab, target.process, "shm:t.sock/extra", "--io-timeout", "0.2")
        assert "removed volume extra" in target.reload(steady)
        assert leaver.wait() == 1
        lab.run("info", "shm:t.sock/extra", status=1)
    assert "nothing changed" in target.reload(steady)
    assert_undisturbed(lab, bench)
    lab.run("copy", "shm:t.sock/kept", "back")
    assert lab.path("back").read_bytes() == lab.path("image").read_bytes()


def test_disks_come_and_go_beside_a_busy_one(lab):
    target = lab.target("--listen", "shm:t.sock", "--volume", "a=ram:1M", "--volume", "b=ram:2M")
    bridge = Configured(lab, "bridge", NO_DISK)
    assert "added disk a.sock" in bridge.reload(disk("a", "a"))
    bench = start_verifying(lab, target, "vhost:a.sock")
    assert "added disk b.sock" in bridge.reload(disk("a", "a") + disk("b", "b"))
    assert lab.json("info", "vhost:b.sock")["size_bytes"] == 2 * MIB
    assert "removed disk b.sock" in bridge.reload(disk("a", "a"))
    assert not lab.path("b.sock").exists()

    assert "nothing changed" in bridge.reload(disk("b", "b") + disk("absent/c", "b"), status=1)
    assert not lab.path("b.sock").exists()
    said = bridge.reload(disk("a", "b"))
    assert "until a restart: the volume or transport of disk a.sock" in said
    assert_undisturbed(lab, bench)


def test_a_disk_that_cannot_drain_is_still_reported_as_removed(lab):
    target = lab.target("--listen", "shm:t.sock", "--volume", "a=ram:1M")
    bridge = Configured(lab, "bridge", disk("a", "a"))
    start_verifying(lab, target, "vhost:a.sock")
    # A disk with no write to flush would drain at once.
    assert eventually(lambda: any(volume["io"]["written_bytes"]
                                  for daemon in lab.json("status")["daemons"]
                                  for volume in daemon.get("volumes", [])))
    target.pause()
    said = bridge.reload(NO_DISK, status=1)
    assert "did not drain" in said and "removed disk a.sock" in said
    assert "nothing changed" not in said


def test_a_key_is_rotated_under_a_busy_disk(lab):
    old, new = lab.key("old"), lab.key("new")

    def accepting(*names: str) -> str:
        return LISTEN + f"key-file = {[f'host={name}.key' for name in names]}\n" + volume("v")

    target = Configured(lab, "target", accepting("old"))
    bridge = Configured(lab, "bridge", disk("v", "v", 'key-file = "old.key"'))
    bench = start_verifying(lab, target.process, "vhost:v.sock")
    assert "added key host" in target.reload(accepting("old", "new"))
    assert "changed disk v.sock" in bridge.reload(disk("v", "v", 'key-file = "new.key"'))
    assert "removed key host" in target.reload(accepting("new"))
    target.process.wait_for_log("for writing", 2)
    assert_undisturbed(lab, bench)
    lab.run("info", "shm:t.sock", *old, status=1)
    assert "no key is left" in target.reload(accepting(), status=1)
    lab.run("info", "shm:t.sock", status=1)
    lab.run("info", "shm:t.sock", *new)


def test_a_first_key_and_a_lost_right_end_the_sessions_that_they_concern(lab):
    alice, bob = lab.key("alice"), lab.key("bob")
    target = Configured(lab, "target", LISTEN + volume("v"))
    keys = LISTEN + 'key-file = ["alice.key", "bob.key"]\n'
    keyless = start_verifying(lab, target.process, "shm:t.sock", "--io-timeout", "1")
    target.reload(keys + volume("v"))
    assert keyless.wait() == 1
    writer = start_verifying(lab, target.process, "shm:t.sock", "--io-timeout", "1", *bob)
    lists = volume("v", 'ram = "1M"', 'writers = "alice"', 'readers = "bob"')
    assert "changed who may use v" in target.reload(keys + lists)
    assert writer.wait() == 1
    lab.run("copy", lab.random_file("image", MIB), "shm:t.sock", *alice)


@pytest.mark.parametrize("fault, words", [
    ("lisen = 1", "target.toml:7: unknown key 'lisen'"),
    (volume("bad", 'file = "absent.img"'), "volume bad: cannot serve absent.img"),
    (volume("renamed", 'file = "old.img"'), "is served as old; remove that volume and reload"),
], ids=["key", "file", "rename"])
def test_a_bad_file_changes_nothing(lab, fault, words):
    target = Configured(lab, "target", LISTEN + volume("old", 'file = "old.img"', 'size = "1M"'))
    lab.key("a")
    good = LISTEN + 'key-file = "a.key"\n' + volume("new", 'file = "new.img"', 'size = "1M"')
    said = target.reload(good + fault, status=1)
    assert words in said and "nothing changed" in said
    target.process.wait_for_log(words)
    assert not lab.path("new.img").exists()
    lab.run("info", "shm:t.sock/old")
    lab.run("info", "shm:t.sock/new", status=1)


def test_a_volume_that_opens_but_whose_state_is_damaged_changes_nothing_either(lab):
    late = volume("late", 'file = "late.img"', 'size = "1M"')
    target = Configured(lab, "target", LISTEN + late)
    lab.run("copy", lab.random_file("image", MIB), "shm:t.sock")
    target.reload(LISTEN + volume("old"))
    (state,) = lab.state_folder.glob("volume-*")
    state.write_text("nonsense")
    said = target.reload(LISTEN + volume("new") + late, status=1)
    assert "nothing changed: volume late: " in said and state.name in said
    lab.run("info", "shm:t.sock/old")
    lab.run("info", "shm:t.sock/new", status=1)
    assert "the file is empty" in target.reload("", status=1)


@pytest.mark.parametrize("keys_before", [["alice.key"], ["alice.key", "bob.key"]])
def test_a_name_that_passes_to_another_key_and_file_does_not_open_the_old_file(lab, keys_before):
    alice, bob = lab.key("alice"), lab.key("bob")
    keys = LISTEN + 'key-file = ["alice.key", "bob.key"]\n'

    def served(file: str, writer: str, size: str = "1M") -> str:
        return volume("v", f'file = "{file}"', f'size = "{size}"', f'writers = "{writer}"')

    target = Configured(lab, "target", f"{LISTEN}key-file = {keys_before}\n{served('a', 'alice')}")
    said = target.reload(keys + served("b", "bob"), status=None)
    lab.run("info", "shm:t.sock/v", *bob, status=1)
    lab.run("info", "shm:t.sock/v", *alice)
    assert "nothing changed" in said and "would open to key bob; remove the volume" in said
    assert "changed who may use v" in target.reload(keys + served("a", "bob", size="2M"))
    lab.run("info", "shm:t.sock/v", *bob)


def test_what_needs_a_restart_is_named_and_the_rest_is_done(lab):
    target = Configured(lab, "target", LISTEN + "traffic-class = 1\n" + volume("v"))
    changed = volume("v", 'ram = "2M"', "shared = true")
    said = target.reload('listen = "shm:u.sock"\n' + changed + volume("w"))
    done, _, waiting = said.partition("unchanged until a restart: ")
    assert "added volume w" in done and "`farblock resize ADDRESS/v" in done
    assert all(word in waiting for word in ("volume v", "listen", "traffic-class"))
    assert lab.json("info", "shm:t.sock/v")["size_bytes"] == MIB


@pytest.mark.parametrize("kind, before, after", [
    ("target", LISTEN, LISTEN + volume("v")), ("bridge", NO_DISK, disk("v", "v")),
], ids=["target", "bridge"])
def test_sighup_reloads_and_systemd_hears_of_each_step(lab, kind, before, after):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(lab.path("notify")))
        systemd.settimeout(PATIENCE)
        lab.env["NOTIFY_SOCKET"] = str(lab.path("notify"))
        daemon = Configured(lab, kind, before)
        assert systemd.recv(100) == b"READY=1"
        for text, words in (("nonsense", "not reloaded"), (after, "reloaded: added")):
            daemon.file.write_text(text)
            daemon.process.send(signal.SIGHUP)
            assert systemd.recv(100).startswith(b"RELOADING=1\nMONOTONIC_USEC=")
            assert systemd.recv(100) == b"READY=1"
            daemon.process.wait_for_log(words)
        assert daemon.process.stop() == 0
        assert systemd.recv(100) == b"STOPPING=1"


@pytest.fixture
def silent_cluster(lab):
    """The lines of a volume whose monitor takes connections and never answers, and that monitor."""
    if not (BUILD / "libfarblock-rbd.so").exists():
        skip_required("libfarblock-rbd.so was not built")
    with socket.create_server(("127.0.0.1", 0)) as monitor:
        monitor.settimeout(PATIENCE)
        lab.path("ceph.conf").write_text(
            f"[global]\nmon_host = v2:127.0.0.1:{monitor.getsockname()[1]}\n"
            "auth_client_required = none\nkeyring = /dev/null\nlog_file = /dev/null\n"
        )
        yield ('rbd = "pool/image"', 'conf = "ceph.conf"'), monitor


def test_ram_is_served_beside_a_cluster_that_never_answers(lab, silent_cluster):
    lines, _ = silent_cluster
    far = volume("far", *lines, "open-timeout = 0.5")
    target = Configured(lab, "target", LISTEN + far + volume("near"))
    lab.run("copy", lab.random_file("image", MIB), "shm:t.sock/near")
    target.process.wait_for_log("volume far is not served, and will be tried again: ")
    assert "0.5 s" in lab.run("info", "shm:t.sock/far", "--control-timeout", 1, status=1).stderr
    assert "nothing changed" in target.reload(LISTEN + far + volume("near"))
    target.reload(LISTEN + volume("far") + volume("near"))
    assert lab.json("info", "shm:t.sock/far")["in_ram"]
    assert target.process.stop() == 0

    wrong = volume("wrong", 'file = "absent.img"')
    target.file.write_text(LISTEN + far + wrong)
    assert "volume wrong: " in lab.run("target", "--config", target.file, status=1).stderr


@pytest.mark.slow
def test_the_start_does_not_wait_out_a_cluster_s_timeout(lab, silent_cluster):
    far = volume("far", *silent_cluster[0], "open-timeout = 600")
    target = Configured(lab, "target", LISTEN + far + volume("near"))
    lab.run("info", "shm:t.sock/near")
    assert "has not answered yet" in lab.run("info", "shm:t.sock/far", status=1).stderr
    assert target.process.stop() == 0


def test_a_reload_that_waits_for_a_cluster_holds_up_neither_clients_nor_a_stop(lab, silent_cluster):
    lines, monitor = silent_cluster
    target = Configured(lab, "target", LISTEN + volume("near"))
    target.file.write_text(LISTEN + volume("near") + volume("far", *lines, "open-timeout = 600"))
    target.process.send(signal.SIGHUP)
    with monitor.accept()[0]:
        lab.run("copy", lab.random_file("image", MIB), "shm:t.sock/near")
        assert "near" in lab.run("status").stdout
        assert target.process.stop() == 0
