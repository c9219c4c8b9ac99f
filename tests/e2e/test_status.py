"""`farblock status` and `farblock reload`, and the admin sockets behind them."""

import os
import re
import shutil
import socket
import stat
import sys

import pytest
from bridge_rig import Rig
from harness import FARBLOCK, MIB, PATIENCE, eventually, require_program, skip_required
from vhost_guest import OK, Guest

RAM = ("--volume", "v=ram:4MiB")
NOBODY = 65534


def daemons(lab, **options):
    """By process id."""
    listed = lab.json("status", "--timeout", PATIENCE, **options)["daemons"]
    return {daemon["pid"]: daemon for daemon in listed}


def first(lab, daemon):
    """Its first volume or disk."""
    entry = daemons(lab)[daemon.pid]
    return entry["volumes" if entry["kind"] == "target" else "disks"][0]


def admin_sockets(lab):
    return sorted(lab.runtime_folder.glob("*.admin"))


def call(lab):
    """A connection to the only daemon."""
    (path,) = admin_sockets(lab)
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(PATIENCE)
    connection.connect(str(path))
    return connection


def configured_target(lab, file, *volumes):
    write_config(lab, file, *volumes)
    return lab.daemon("target", "--config", file)


def write_config(lab, file, *volumes):
    tables = [f'[[volume]]\nname = "{name}"\nram = "1MiB"\n' for name in volumes]
    lab.path(file).write_text('listen = ["tcp://127.0.0.1:0"]\n' + "".join(tables))


def volume_names(lab, target):
    return [volume["name"] for volume in lab.json("list", target.address)["volumes"]]


def as_nobody(lab):
    """A prefix that runs a program as another user, who may enter the lab."""
    if os.geteuid() != 0:
        skip_required("only root can be two users")
    lab.folder.chmod(0o755)
    return [require_program("setpriv"), f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]


def test_with_no_daemon_status_says_so_and_creates_nothing(lab):
    assert "no daemon of yours is running" in lab.run("status").stdout
    assert lab.json("status") == {"daemons": []}
    assert not lab.runtime_folder.exists()


def test_status_shows_who_holds_the_claim_and_what_was_done(lab):
    rig = Rig(lab, transport="tcp")
    guest = Guest(rig.socket)
    ring = guest.ring()
    assert ring.write(0, bytes(4096)) == OK
    ring.read(0, 512)

    found = daemons(lab)
    assert [daemon["kind"] for daemon in found.values()] == ["target", "bridge"]
    (volume,), (disk,) = found[rig.target.pid]["volumes"], found[rig.bridge.pid]["disks"]
    io = {"operations": 2, "read_bytes": 512, "written_bytes": 4096, "errors": {}}
    io |= {"iops": 0, "bytes_per_second": 0}
    for entry in (volume, disk):
        latency = entry["io"].pop("latency_us")
        assert latency.keys() == {"mean", "p50", "p99"}
        assert latency["mean"] / 2 <= latency["p99"] <= latency["mean"] * 4 + 1
    (session,) = volume["sessions"]
    assert "127.0.0.1:" in session.pop("peer")
    del volume["used_bytes"], volume["free_bytes"]
    writer = {"initiator": disk["initiator"], "key": None}
    assert volume == {
        "name": "v", "state": "serving", "error": None, "size_bytes": 16 * MIB,
        "block_size_bytes": 512, "read_only": False, "shared": False, "reconnects": 0,
        "failed_syncs": 0, "io": io, "nvme": None, "in_pool": False, "open": True,
        "in_flight": 0, "oldest_request_seconds": 0, "limits": None, "delayed_requests": 0,
        "claim": writer | {"generation": 1, "connected": True},
        "sessions": [
            writer | {"transport": "tcp", "state": "attached", "read_only": False, "queues": 1,
                      "uses_old_key": False, "reads_snapshot": False}
        ],
    }
    assert disk.pop("volume") is None
    assert disk == {
        "socket": "v.sock", "initiator": writer["initiator"], "state": "connected", "error": None,
        "addresses": [rig.address], "address_in_use": rig.address, "holds_claim": True,
        "guest_memory": "direct",
        "client": f"process {os.getpid()}", "size_bytes": 16 * MIB, "reconnects": 0, "io": io,
    }

    text = lab.run("status", "--timeout", PATIENCE).stdout
    assert f"target {rig.target.pid}: " in text and f"bridge {rig.bridge.pid}: " in text
    assert "volume v: serving, 16 MiB\n" in text and "disk v.sock: connected, 16 MiB\n" in text
    assert f"claim     {writer['initiator']}, generation 1\n" in text
    assert text.count("2 operations, 512 bytes read, 4 KiB written, 0 reconnects") == 2

    guest.stop(ring)
    assert first(lab, rig.target)["claim"] == volume["claim"]
    guest.close()
    rig.bridge.wait_for_log("has detached")
    assert first(lab, rig.target)["claim"] is None


def test_the_path_in_use_is_marked_when_its_address_has_no_port(lab):
    network = lab.own_network()
    lab.target("--listen", "tcp://127.0.0.2", *RAM, prefix=network)
    lab.bridge("--disk", "v.sock=tcp://127.0.0.1/v,tcp://127.0.0.2/v", prefix=network)
    guest = Guest(lab.path("v.sock"))
    assert guest.ring().write(0, bytes(512)) == OK
    text = lab.run("status", "--timeout", PATIENCE).stdout
    assert re.findall(r"address +(.*)", text) == ["tcp://127.0.0.1/v", "tcp://127.0.0.2/v, in use"]


def test_status_shows_a_lost_target_with_the_cause_and_then_the_reconnect(lab):
    rig = Rig(lab)
    ring = Guest(rig.socket).ring()
    ring.read(0, 512)
    rig.target.kill()
    assert eventually(lambda: first(lab, rig.bridge)["state"] == "reconnecting")
    text = lab.run("status", "--timeout", PATIENCE).stdout
    assert re.search(r"disk v.sock: reconnecting.*\n +cause .*t\.sock", text)

    rig.start_target()
    ring.read(0, 512)
    disk = first(lab, rig.bridge)
    assert (disk["state"], disk["error"], disk["reconnects"]) == ("connected", None, 1)


def test_status_gives_the_rates_of_a_running_load_and_the_key_s_name(lab):
    lab.run("keygen", "alice.key")
    target = lab.target(*RAM, "--key-file", "alice.key")
    lab.run("info", target.address, status=1)
    lab.spawn("bench", target.address, "--key-file", "alice.key", "--seconds", 600, "--depth", 1)
    seen = []

    def busy():
        seen.append(daemons(lab)[target.pid])
        return seen[-1]["volumes"][0]["io"]["iops"] > 100

    assert eventually(busy)
    (volume,) = seen[-1]["volumes"]
    io = volume["io"]
    assert io["bytes_per_second"] == pytest.approx(io["iops"] * 4096, rel=0.05)
    assert io["iops"] / 2 <= io["operations"] + 1
    assert volume["sessions"][0]["key"] == "alice" and volume["claim"] is None
    assert seen[-1]["refusals"] == {"access_denied": 1}


def test_many_daemons_run_side_by_side_and_dead_ones_leave_nothing(lab):
    stopped, killed, *living = [lab.target(*RAM) for _ in range(5)]
    assert [stat.S_IMODE(path.stat().st_mode) for path in admin_sockets(lab)] == [0o600] * 5
    stopped.stop()
    killed.kill()
    assert len(admin_sockets(lab)) == 4
    assert daemons(lab).keys() == {target.pid for target in living}
    assert len(admin_sockets(lab)) == 3

    living[0].kill()
    lab.target(*RAM)
    assert len(admin_sockets(lab)) == 3


def test_a_paused_daemon_is_named_and_hides_no_other(lab):
    paused, other = configured_target(lab, "a.toml", "v"), lab.target(*RAM)
    paused.pause()

    def other_answers():
        listed = lab.json("status", "--timeout", 1.5, status=1)["daemons"]
        by_pid = {daemon["pid"]: daemon for daemon in listed}
        assert "no answer within 1.5 s" in by_pid[paused.pid]["error"]
        return "volumes" in by_pid[other.pid]

    assert eventually(other_answers)
    write_config(lab, "a.toml", "v", "w")
    assert "paused" in lab.run("reload", paused.pid, "--timeout", 0.1, status=1).stdout
    paused.resume()
    assert len(daemons(lab)[paused.pid]["volumes"]) == 1


def test_a_request_that_was_given_up_is_not_carried_out(lab):
    target = configured_target(lab, "a.toml", "v")
    target.pause()
    write_config(lab, "a.toml", "v", "w")
    with call(lab) as connection:
        connection.sendall(b"reload\n")
    target.resume()
    assert len(daemons(lab)[target.pid]["volumes"]) == 1


def test_stuck_and_wrong_callers_hold_up_neither_status_nor_a_stop(lab):
    target = lab.target(*RAM)
    with call(lab) as connection:
        connection.sendall(b"\xff\x00what\n")
        assert b"does not know this request" in connection.recv(1000)
    stuck = [call(lab) for _ in range(100)]
    stuck[-1].sendall(b"stat")
    stuck[-2].sendall(b"x" * 20000)
    stuck[-3].sendall(b"status\n")
    assert daemons(lab).keys() == {target.pid}
    assert target.stop() == 0


@pytest.mark.parametrize(
    "answer",
    [b"", b'{"kind": "tar', b'{"a":' * 100_000 + b"1" + b"}" * 100_000, b"7"],
    ids=["none", "cut", "deep", "number"],
)
def test_a_garbled_answer_is_reported(lab, answer):
    lab.runtime_folder.mkdir()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.settimeout(PATIENCE)
        listener.bind(str(lab.runtime_folder / "target-7-0.admin"))
        listener.listen()
        status = lab.spawn("status", "--timeout", PATIENCE)
        with listener.accept()[0] as connection:
            assert connection.recv(100) == b"status\n"
            connection.sendall(answer)
        assert status.output().startswith("target 7: " + ("its answer" if answer else "it hung"))
    assert status.wait() == 1


def test_a_daemon_with_no_runtime_folder_serves_and_says_so(lab):
    lab.path("file").touch()
    target = lab.target(*RAM, env={"XDG_RUNTIME_DIR": str(lab.path("file"))})
    assert target.log().count("`farblock status` and `farblock reload` will not find") == 1
    assert "set XDG_RUNTIME_DIR" in target.log()
    lab.run("info", target.address)


def test_a_runtime_folder_may_be_longer_than_a_socket_s_name(lab):
    env = {"XDG_RUNTIME_DIR": str(lab.path("é " * 60))}
    target = lab.target(*RAM, env=env)
    assert daemons(lab, env=env).keys() == {target.pid}


def test_another_user_is_refused_even_if_the_socket_s_mode_lets_them_in(lab):
    nobody = as_nobody(lab)
    target = lab.target(*RAM)
    (path,) = admin_sockets(lab)
    for opened in (path, path.parent, path.parent.parent):
        opened.chmod(0o777)
    ask = "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect(sys.argv[1]);"
    ask += "s.sendall(b'status\\n'); print(s.recv(100))"
    command = (sys.executable, "-c", ask, path)
    assert "kind" in lab.run_program(*command).stdout
    assert "kind" not in lab.run_program(*nobody, *command, status=None).stdout
    target.wait_for_log(f"refused user {NOBODY} on the admin socket")


def test_root_finds_the_system_s_daemons_and_others_are_told_how(lab):
    nobody = as_nobody(lab)
    # An empty /run, and an empty folder for those of root's daemons that have no variable.
    private = f"""
        mount -t tmpfs none /run && mkdir -pm 700 /tmp/farblock-0 &&
        mount -t tmpfs -o mode=700 none /tmp/farblock-0 && mkdir /run/farblock &&
        install -dm 700 -o {NOBODY} /run/farblock/target && echo ready && exec sleep infinity"""
    if lab.run_program(require_program("unshare"), "--mount", "true", status=None).returncode:
        skip_required("mount namespaces are forbidden here")
    holder = lab.spawn_program("unshare", "--mount", "sh", "-c", private)
    holder.wait_until_ready()
    inside = [require_program("nsenter"), "--mount", f"--target={holder.pid}"]
    inside += ["env", "-u", "XDG_RUNTIME_DIR"]
    program = shutil.copy(FARBLOCK, lab.path("farblock"))
    serve = (program, "target", "--listen", "tcp://127.0.0.1:0", *RAM)
    service = lab.spawn_program(*inside, "RUNTIME_DIRECTORY=/run/farblock/target", *nobody, *serve)
    own = lab.spawn_program(*inside, *serve)
    service.wait_until_ready()
    own.wait_until_ready()

    assert daemons(lab, prefix=inside).keys() == {service.pid, own.pid}
    stranger = [word.replace(str(NOBODY), str(NOBODY - 1)) for word in nobody]
    told = lab.run_program(*inside, *stranger, program, "status").stdout
    assert told == "no daemon of yours is running; use sudo for those in /run/farblock/target\n"


def test_reload_reports_each_daemon_and_fails_for_a_bad_file(lab):
    good, bad = configured_target(lab, "a.toml", "v"), configured_target(lab, "b.toml", "v")
    plain = lab.target(*RAM)
    write_config(lab, "a.toml", "v", "added")
    lab.path("b.toml").write_text('\nlisen = ["tcp://127.0.0.1:0"]\n')
    done = lab.run("reload", "--timeout", PATIENCE, status=1)
    lines = dict(line.split(": ", 1) for line in done.stdout.splitlines())
    assert lines.keys() == {f"target {good.pid}", f"target {bad.pid}"}
    assert "added" in lines[f"target {good.pid}"] and "b.toml:2" in lines[f"target {bad.pid}"]
    assert done.stderr == f"farblock reload: could not reload target {bad.pid}\n"
    assert (volume_names(lab, good), volume_names(lab, bad)) == (["added", "v"], ["v"])
    assert daemons(lab)[good.pid]["config_file"] == str(lab.path("a.toml"))
    assert "no configuration file" in lab.run("reload", plain.pid, status=1).stdout


@pytest.mark.parametrize("by", ["pid", "file", "link"])
def test_reload_can_choose_one_daemon(lab, by):
    chosen, other = configured_target(lab, "a.toml", "v"), configured_target(lab, "b.toml", "v")
    lab.path("link").symlink_to("a.toml")
    for file in ("a.toml", "b.toml"):
        write_config(lab, file, "w")
    lab.run("reload", {"pid": chosen.pid, "file": "./a.toml", "link": "link"}[by])
    assert (volume_names(lab, chosen), volume_names(lab, other)) == (["w"], ["v"])


@pytest.mark.parametrize("which", [(), ("99999999",), ("other.toml",)])
def test_reload_fails_if_it_finds_no_such_daemon(lab, which):
    lab.target(*RAM)
    assert "no daemon of yours has" in lab.run("reload", *which, status=1).stderr
