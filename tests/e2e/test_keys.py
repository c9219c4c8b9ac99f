"""Keys through the real commands: who gets in, to what, and that no output holds a key."""

import base64
import contextlib
import os
import re
import signal
import struct
import sys
from collections.abc import Iterator

import pytest
from fabric_lab import listen_address
from harness import KIB, MIB, Lab, eventually
from test_status import NOBODY, as_nobody

RAM = ("--volume", "v=ram:1MiB")
on_each_provider = pytest.mark.parametrize("provider", ["tcp", "shm", "ucx"])


def secret(lab: Lab, name: str) -> str:
    lab.key(name)
    return lab.path(f"{name}.key").read_text().strip()


def write_private(lab: Lab, name: str, content: bytes) -> None:
    lab.path(name).write_bytes(content)
    lab.path(name).chmod(0o600)


@pytest.fixture(autouse=True)
def no_log_holds_a_key(lab: Lab) -> Iterator[None]:
    yield
    logs = "".join(path.read_text(errors="replace") for path in lab.folder.glob("*.log")).lower()
    for path in lab.folder.glob("*.key"):
        assert secret(lab, path.stem)[:16] not in logs


def test_keygen_writes_a_new_private_file_and_prints_nothing(lab):
    done = lab.run("keygen", "a.key", umask=0)
    assert done.stdout + done.stderr == ""
    assert lab.path("a.key").stat().st_mode & 0o777 == 0o600
    first = secret(lab, "a")
    assert len(bytes.fromhex(first)) == 32 and first != secret(lab, "b")
    assert "a.key" in lab.run("keygen", "a.key", status=1).stderr
    assert secret(lab, "a") == first
    assert "never printed" in lab.run("keygen", "-", status=2).stderr


@on_each_provider
def test_only_the_right_key_gets_in(lab, provider):
    listen = ("--listen", listen_address(provider), "--log-level", "debug")
    target = lab.target(*listen, *RAM, *lab.key("right"))
    source = lab.random_file("source", 64 * KIB)
    for key in ((), lab.key("wrong")):
        for command in (("info",), ("copy", source), ("bench",)):
            refusal = lab.run(*command, target.address, *key, status=1).stderr
            assert "key" in refusal and secret(lab, "wrong") not in refusal
    assert "attached" not in target.log()

    lab.run("copy", source, target.address, *lab.key("right"))
    lab.run("copy", target.address, "back", *lab.key("right"))
    assert lab.path("back").read_bytes().startswith(source.read_bytes())
    report = lab.json("bench", target.address, *lab.key("right"), "--verify", "--queues", 2,
                      "--pattern", "randrw", "--operations", 200)
    assert (report["operations"], report["errors"]) == (200, 0)
    caveat = "ucx authenticates but does not encrypt, and it trusts its network"
    assert (caveat in target.log()) == (provider == "ucx")


def test_a_client_with_a_key_does_not_talk_to_a_target_without(lab):
    assert "key" in lab.run("info", lab.target().address, *lab.key("a"), status=1).stderr


@on_each_provider
def test_a_bridge_needs_the_key_and_its_client_does_not(lab, provider):
    target = lab.target("--listen", listen_address(provider), *RAM, *lab.key("right"))
    for name, key in (("none", ()), ("wrong", lab.key("wrong"))):
        bridge = lab.bridge("--disk", f"{name}.sock={target.address}", *key)
        lab.run("info", bridge.address, "--control-timeout", 0.3, status=1)
        cause = re.compile(rf"(warning|error): {name}\.sock: .*key")
        assert eventually(lambda: cause.search(bridge.log()))
    assert "attached" not in target.log()

    bridge = lab.bridge("--disk", f"v.sock={target.address}", *lab.key("right"),
                        "--log-level", "debug")
    lab.run("copy", lab.random_file("source", MIB), bridge.address)
    lab.run("copy", target.address, "back", *lab.key("right"))
    assert lab.path("back").read_bytes() == lab.path("source").read_bytes()


@on_each_provider
def test_each_volume_has_its_readers_and_writers_and_is_hidden_from_others(lab, provider):
    lab.key("file")
    target = lab.target(
        *("--listen", listen_address(provider), *lab.key("alice"), *lab.key("bob")),
        *("--key-file", "carol=file.key"),
        *("--volume", "common=ram:64k,writers=alice,readers=bob+carol"),
        *("--volume", "diary=ram:64k,writers=carol"),
    )
    common, diary, absent = (f"{target.address}/{name}" for name in ("common", "diary", "absent"))
    source = lab.random_file("source", 64 * KIB)
    lab.run("copy", source, common, *lab.key("alice"))
    for force in ((), ("--force",)):
        other = lab.random_file("other", 64 * KIB, seed=2)
        lab.run("copy", other, common, *force, *lab.key("bob"), status=1)
    lab.run("copy", common, "back", *lab.key("bob"))
    assert lab.path("back").read_bytes() == source.read_bytes()

    lab.run("copy", source, diary, *lab.key("file"))
    hidden = lab.run("info", diary, *lab.key("bob"), status=1).stderr
    missing = lab.run("info", absent, *lab.key("bob"), status=1).stderr
    assert "diary" not in missing and hidden.replace("diary", "absent") == missing
    listed = lab.run("list", target.address, *lab.key("bob")).stdout
    assert "common" in listed and "diary" not in listed


def test_a_bridge_with_a_reader_s_key_cannot_write(lab):
    source = lab.random_file("v.img", 64 * KIB).read_bytes()
    target = lab.target(*lab.key("bob"), "--volume", "v=file:v.img,readers=bob")
    bridge = lab.bridge("--disk", f"v.sock={target.address}", *lab.key("bob"))
    lab.run("copy", lab.random_file("other", 4 * KIB, seed=2), bridge.address, status=1)
    lab.run("copy", bridge.address, "back")
    assert lab.path("back").read_bytes() == source == lab.path("v.img").read_bytes()


def test_two_keys_of_one_name_are_both_valid(lab):
    keys = [lab.key(name) for name in ("old", "new")]
    target = lab.target("--key-file", "alice=old.key", "--key-file", "alice=new.key",
                        "--volume", "v=ram:64k,writers=alice")
    for key in keys:
        lab.run("copy", lab.random_file("source", 4 * KIB), target.address, *key)


def test_sighup_reads_the_key_files_again(lab):
    target = lab.target(*RAM, *lab.key("a"))
    lab.path("a.key").rename(lab.path("old.key"))
    lab.key("a")
    target.send(signal.SIGHUP)
    target.wait_for_log("reloaded: added key a, removed key a")
    lab.run("info", target.address, *lab.key("a"))
    lab.run("info", target.address, *lab.key("old"), status=1)


def test_key_files_work_as_editors_save_them(lab):
    target = lab.target(*RAM, *lab.key("a"))
    digits = secret(lab, "a").encode()
    for content in (digits, digits + b"\r\n", b"\xef\xbb\xbf" + digits + b"\n\n",
                    b" " + digits.upper() + b" \n"):
        write_private(lab, "ma clé", content)
        lab.run("info", target.address, "--key-file", "ma clé")
    for content in (b"", digits[:-1], digits + b"0", b"key = " + digits):
        write_private(lab, "bad", content)
        refusal = lab.run("info", target.address, "--key-file", "bad", status=2).stderr
        assert "keygen" in refusal and digits[:16].decode() not in refusal


@pytest.mark.parametrize("mode", [0o640, 0o604, 0o620])
def test_a_key_file_that_others_can_use_is_refused(lab, mode):
    key = lab.key("a")
    lab.path("a.key").chmod(mode)
    for command in (("target",), ("bridge", "--disk", "v.sock=shm:t.sock"), ("info", "shm:t.sock")):
        assert "chmod 600" in lab.run(*command, *key, status=1).stderr


def test_a_pasted_key_is_not_repeated(lab):
    key = secret(lab, "a")
    commands = [
        ("info", "shm:t.sock", "--key-file", key),
        ("info", "shm:t.sock", "--key", key),
        ("info", "shm:t.sock", key),
        ("info", "shm:t.sock", f"--key={key}"),
        ("target", "--key-file", f"alice={key}"),
        ("target", "--key-file", f"{key}=a.key"),
        ("target", "--key-file", key[:40]),
        ("target", "--config", key),
        ("target", "--config", "a.key"),
        ("target", "--volume", f"v=ram:1M,writers={key}"),
    ]
    for number, line in enumerate(['key-file = "{}"', "key-file = {}", 'key = "{}"', '{} = 1',
                                   'key-file = "{}', 'key-file = 0x{}', 'cpu = "{}"']):
        lab.path(f"{number}.toml").write_text(line.format(key))
        commands += [(daemon, "--config", f"{number}.toml") for daemon in ("target", "bridge")]
    for command in commands:
        done = lab.run(*command, status=None)
        assert done.returncode in (1, 2)
        assert not any(key[i : i + 12] in done.stdout + done.stderr for i in range(52)), command
    assert "give the path of the file" in lab.run(*commands[0], status=2).stderr

    ceph_key = base64.b64encode(b"\1\0" + os.urandom(26)).decode()
    volume = ("--volume", f"v=rbd:pool/image,keyring={ceph_key}")
    assert "cannot use [hidden" in lab.run("target", *volume, "--check", status=1).stderr


@pytest.mark.parametrize("listen", [
    "--listen tcp://0.0.0.0:0", "--listen tcp://[::]:0", "--listen tcp://192.0.2.1",
    "--listen rdma://192.0.2.1", "--listen-port 0",
    "--listen shm:t.sock --listen tcp://0:0", "--listen rdma://127.0.0.1",
])
def test_listening_off_loopback_needs_a_key_or_insecure(lab, listen):
    command = ("target", *listen.split())
    refusal = lab.run(*command, status=2, prefix=lab.own_network()).stderr
    assert "farblock keygen" in refusal and "--key-file" in refusal and "--insecure" in refusal
    for way in (lab.key("a"), ("--insecure",)):
        lab.run(*command, *way, "--check")


def test_every_form_of_loopback_needs_neither(lab):
    for host in ("127.0.0.1", "127.8.9.10", "[::1]", "localhost"):
        lab.run("target", "--listen", f"tcp://{host}", "--check")


def test_the_warning_of_no_key_has_the_wildcard_and_the_bound_port(lab):
    wildcards = ("tcp://0.0.0.0", "nvme+tcp://0.0.0.0")
    target = lab.target(*(f"--listen={each}:0" for each in wildcards), "--insecure",
                        prefix=lab.own_network())
    for wildcard, address in zip(wildcards, target.addresses, strict=True):
        assert f"whoever can reach {wildcard}:{address.rpartition(':')[2]} gets in" in target.log()


def test_insecure_warns_and_does_not_switch_a_key_off(lab):
    network = lab.own_network()
    everywhere = ("--listen", "tcp://0.0.0.0:7420", "--insecure")
    target = lab.target(*everywhere, prefix=network)
    assert "warning: there is no key: whoever can reach tcp://0.0.0.0:7420" in target.log()
    assert target.stop() == 0
    lab.target(*everywhere, *lab.key("a"), prefix=network)
    lab.run("info", "tcp://127.0.0.1", prefix=network, status=1)
    lab.run("info", "tcp://127.0.0.1", *lab.key("a"), prefix=network)


def test_perf_follows_the_same_rules(lab):
    network = lab.own_network()
    listen = ("perf", "server", "--listen", "tcp://0.0.0.0:7420")
    refusal = lab.run(*listen, status=2, prefix=network).stderr
    assert "--key-file" in refusal and "--insecure" in refusal
    assert lab.daemon(*listen, "--insecure", prefix=network).stop() == 0
    lab.daemon(*listen, *lab.key("right"), prefix=network)
    for client in (("client", "--operation", "read", "--size", 8), ("soak", "--retries", 0)):
        command = ("perf", *client, "--iterations", 5, "tcp://127.0.0.1")
        lab.run(*command, *lab.key("right"), prefix=network)
        for key in ((), lab.key("wrong")):
            assert "key" in lab.run(*command, *key, prefix=network, status=1).stderr


def test_a_file_can_name_a_key_that_systemd_hands_over(lab):
    folder = lab.path("credentials")
    folder.mkdir(mode=0o700)
    (folder / "host1").write_text(secret(lab, "a"))
    (folder / "host1").chmod(0o400)
    # Where it can, systemd lets the service's user in by an access list; the mode is then 0440.
    entries = ((1, 4, -1), (2, 4, os.geteuid()), (4, 0, -1), (16, 4, -1), (32, 0, -1))
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    with contextlib.suppress(OSError):
        os.setxattr(folder / "host1", "system.posix_acl_access", acl)
    lab.path("t.toml").write_text(
        'listen = "shm:t.sock"\nkey-file = "$CREDENTIALS_DIRECTORY/host1"\nvolume = "v=ram:1M"\n'
    )
    assert "t.toml:2: key-file: $CREDENTIALS_DIRECTORY is not set" in (
        lab.run("target", "--config", "t.toml", status=2).stderr
    )
    target = lab.target("--config", "t.toml", env={"CREDENTIALS_DIRECTORY": str(folder)})
    lab.run("info", target.address, *lab.key("a"))
    lab.run("info", target.address, status=1)


def test_an_abstract_socket_of_a_bridge_is_for_its_owner_only(lab):
    nobody = as_nobody(lab)
    name = f"farblock-test-{os.urandom(8).hex()}"
    bridge = lab.bridge("--disk", f"@{name}={lab.target(*RAM).address}")
    ask = f"import socket, struct; s = socket.socket(socket.AF_UNIX); s.connect('\\0{name}');"
    ask += "s.sendall(struct.pack('<III', 1, 1, 0)); assert s.recv(1)"  # GET_FEATURES
    lab.run_program(*nobody, sys.executable, "-c", ask, status=1)
    bridge.wait_for_log(f"refused user {NOBODY}")
    lab.run_program(sys.executable, "-c", ask)
