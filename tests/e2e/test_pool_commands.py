"""`farblock create`, `snapshot`, `delete` and `list`, as people and scripts use them."""

import contextlib
import os
import pty
import select
import signal
import socket
import struct
import subprocess
import time
from collections.abc import Iterator
from unittest.mock import ANY

import pytest
from fabric_lab import listen_address
from folder_rig import FolderTarget
from harness import FARBLOCK, KIB, MIB, PATIENCE, Lab, Process, free_port, skip_required
from raw_initiator import ACTIVE, HELLO, PING
from test_upgrade import OLD

NQN = "nqn.2026-01.org.example:host"
WELCOME, PONG = 2, 6
DELETE, PROGRESS = 12, 13
REFUSED, BUSY = 6, 15


def pool_target(lab: Lab, *flags: str, options: str = "") -> Process:
    return FolderTarget(lab, *flags, options=options).process


def names(lab: Lab, *arguments: str) -> list[str]:
    return [volume["name"] for volume in lab.json("list", *arguments)["volumes"]]


def test_each_command_says_what_it_did_and_is_safe_to_repeat(lab: Lab) -> None:
    target = pool_target(lab, "--listen", "shm:t.sock", "--listen", "nvme+tcp://127.0.0.1:0")
    create = ("create", "shm:t.sock/base", "--size", "1M", "--block-size", "4k", "--shared",
              "--iops", 5000, "--bandwidth", "200MiB", "--hosts", f"{NQN}1,{NQN}2")
    base = {"name": "base", "size_bytes": MIB, "block_size_bytes": 4096, "read_only": False,
            "shared": True, "in_ram": False, "used_bytes": ANY, "free_bytes": ANY, "in_pool": True,
            "is_snapshot": False, "origin": None, "nvme": ANY}
    created = lab.json(*create)
    assert created == base | {"changed": True}
    assert created["nvme"]["nqn"].startswith("nqn.")
    stored = lab.path("pool/.farblock/base").read_text()
    for words in ("iops = 5000", f"bandwidth = {200 * MIB}", f'"{NQN}1"', f'"{NQN}2"'):
        assert words in stored
    assert "already a volume base, 1 MiB; it keeps its data" in lab.run(*create).stdout

    lab.run("copy", lab.random_file("data", 64 * KIB), "shm:t.sock/base")
    snapshot = ("snapshot", "shm:t.sock/base", "golden")
    said = lab.run(*snapshot).stdout
    assert said.startswith("created snapshot golden of base, 1 MiB\n") and "nvme connect" in said
    assert "still holds its earlier moment" in lab.run(*snapshot).stdout
    golden = base | {"name": "golden", "read_only": True, "shared": False, "is_snapshot": True,
                     "origin": "base"}
    # The name may also be written as an address.
    assert lab.json("snapshot", "shm:t.sock/base", "shm:t.sock/golden") == golden | {
        "changed": False}
    said = lab.run("create", "shm:t.sock/vm", "--from", "shm:t.sock/golden", "--size", "2M").stdout
    assert said.startswith("created volume vm, 2 MiB, a clone of golden\n")
    assert lab.path("pool/vm").read_bytes() == lab.path("data").read_bytes().ljust(2 * MIB, b"\0")

    listed = lab.json("list", target.address)
    vm = base | {"name": "vm", "size_bytes": 2 * MIB, "shared": False, "origin": "golden"}
    assert listed["volumes"] == [base, golden, vm]
    assert all(64 * KIB <= volume["used_bytes"] < MIB for volume in listed["volumes"])
    assert listed["pool"]["free_bytes"] == listed["volumes"][0]["free_bytes"] > 0
    assert listed["pool"]["used_bytes"] > 0 and listed["pool"]["may_manage"]
    assert lab.json("list", "shm:t.sock/golden")["volumes"] == [golden]
    table = lab.run("list", target.address).stdout
    for words in ("read-only, snapshot of base", "read and write, clone of golden", "The pool has"):
        assert words in table

    assert lab.run("delete", "shm:t.sock/golden").stdout == "deleted volume golden\n"
    assert "nothing was deleted" in lab.run("delete", "shm:t.sock/golden").stdout
    assert lab.json("delete", "shm:t.sock/vm", "--force") == {"name": "vm", "changed": True}
    assert names(lab, target.address) == ["base"]


def test_a_mistake_gets_one_line_with_the_remedy_and_changes_nothing(lab: Lab) -> None:
    at = pool_target(lab).address
    lab.run("create", f"{at}/only", "--size", MIB)
    lab.path("debian.raw").touch()
    many_hosts = ",".join(f"{NQN}{number:0150}" for number in range(30))
    for arguments, status, words in [
        (f"delete {at}", 2, f"must name the volume to delete; write {at}/NAME"),
        (f"delete {at}/", 2, "must name the volume"),
        (f"delete {at}/only,{at}", 2, "must name the volume"),
        (f"delete {at}/only,{at}/other", 2, "one volume at a time"),
        (f"delete {at}/../only", 2, "no valid volume name"),
        ("delete only", 2, "write tcp://HOST[:PORT]/VOLUME"),
        ("delete vhost:vm.sock", 2, "is not a target's address"),
        (f"create {at} --size 1G", 2, "must name the volume to create"),
        (f"create nvme+{at}/v --size 1G", 2, "give one of the target's other addresses"),
        (f"create {at}/v", 2, "such as --size 20GiB, or --from SOURCE"),
        (f"create {at}/v 20G", 2, "unexpected argument '20G'"),
        (f"create {at}/v --size 20GB", 2, "could count in thousands"),
        (f"create {at}/v --size 0", 2, "is not a size from 512 bytes"),
        (f"create {at}/v --size 1000", 2, "block"),
        (f"create {at}/v --size 1M --block-size 1000", 2, "block"),
        (f"create {at}/v --size 1M --iops 0", 2, "--iops"),
        (f"create {at}/v --size 1M --readers a,,b", 2, "a name is missing"),
        (f"create {at}/v --size 1M --writers alice", 2, "no key named 'alice'"),
        (f"create {at}/v --size 1M --hosts host1", 2, "NQN"),
        (f"create {at}/v --size 1M --hosts {many_hosts}", 2, "name fewer keys or hosts"),
        (f"create {at}/.. --size 1M", 2, "cannot name a volume"),
        (f"create {at}/only --size 2M", 1, "exists already"),
        (f"create {at}/only --from only", 2, "choose a new name"),
        (f"create {at}/v --from only --size 4k", 2, "smaller than its source"),
        (f"create {at}/v --from absent", 1, "no volume 'absent'"),
        (f"create {at}/v --from debian.raw", 1, "to use the local file"),
        (f"create {at}/v --from ./debian.raw", 2, "is a path"),
        (f"create {at}/v --from shm:other.sock/only", 2, "fill it with `farblock copy`"),
        (f"snapshot {at} s", 2, "must name the volume to snapshot"),
        (f"snapshot {at}/only", 2, "NAME is missing"),
        (f"snapshot {at}/only backups/s", 2, "use `farblock copy` to save"),
        (f"snapshot {at}/only \x1b[2J", 2, "'\\x1b[2J' cannot name a volume"),
    ]:
        done = lab.run(*arguments.split(), "--json", status=status)
        assert done.stdout == "" and done.stderr.count("\n") == 1, arguments
        assert words in done.stderr, arguments
    assert sorted(os.listdir(lab.path("pool"))) == [".farblock", "only"]


def test_a_manager_lists_the_whole_pool_and_another_key_only_its_own(lab: Lab) -> None:
    admin, host = lab.key("admin"), lab.key("host")
    at = pool_target(lab, *admin, *host, options=",managers=admin").address
    lab.run("create", f"{at}/secret", "--size", MIB, *admin)
    lab.run("create", f"{at}/vm", "--from", "secret", "--writers", "host", *admin)
    assert names(lab, at, *admin) == ["secret", "vm"]
    assert "none for this key, clone of secret" in lab.run("list", f"{at}/vm", *admin).stdout
    for form in ((), ("--json",)):
        shown = lab.run("list", at, *host, *form).stdout
        assert "vm" in shown and "secret" not in shown
    assert not lab.json("list", at, *host)["pool"]["may_manage"]
    assert "no volume 'secret'" in lab.run("list", f"{at}/secret", *host, status=1).stderr
    assert "may not manage" in lab.run("delete", f"{at}/vm", *host, status=1).stderr


def test_a_list_of_several_large_pages_arrives_whole_on_each_transport(lab: Lab) -> None:
    expected = [f"{number:04}".ljust(255, "x") for number in range(3500)]
    lab.path("pool").mkdir()
    for name in expected:
        with lab.path(f"pool/{name}").open("wb") as file:
            file.truncate(4096)
    listeners = [listen_address(provider) for provider in ("tcp", "shm", "ucx")]
    target = pool_target(lab, *(word for each in listeners for word in ("--listen", each)))
    for address in target.addresses:
        assert names(lab, address) == expected
    assert names(lab, f"{target.address}/{expected[1000]}") == [expected[1000]]


def test_a_target_with_no_pool_says_how_to_get_one(lab: Lab) -> None:
    at = lab.target("--volume", "v=ram:1MiB").address
    for command in (("create", f"{at}/new", "--size", MIB), ("snapshot", f"{at}/v", "s"),
                    ("delete", f"{at}/v")):
        assert "start it with --pool dir:PATH" in lab.run(*command, status=1).stderr


@pytest.mark.slow
def test_the_last_release_uses_a_pool_and_its_target_is_said_to_be_too_old(lab: Lab) -> None:
    if not OLD.exists():
        skip_required("the last release is not built; run scripts/build-released")
    lab.path("pool").mkdir()
    for number in range(100):  # Its pages have 4 KiB.
        lab.random_file(f"pool/{number:050}", 4096, number)
    at = pool_target(lab).address
    assert lab.run_program(OLD, "list", at).stdout.count("read and write") == 100
    lab.run_program(OLD, "copy", f"{at}/{7:050}", "copied")
    assert lab.path("copied").read_bytes() == lab.path(f"pool/{7:050}").read_bytes()

    old = lab.spawn_program(OLD, "target", "--listen", "shm:old.sock", "--volume", "v=ram:1MiB")
    old.wait_until_ready()
    assert "no pools; upgrade it" in lab.run("delete", "shm:old.sock/v", status=1).stderr
    listed = lab.json("list", "shm:old.sock")
    assert listed["pool"] is None and listed["volumes"][0]["used_bytes"] is None


class ScriptedTarget:
    """Takes one command over tcp, and answers it as the test says."""

    def __init__(self) -> None:
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.listener.settimeout(PATIENCE)
        self.address = f"tcp://127.0.0.1:{self.listener.getsockname()[1]}"

    def take_command(self) -> None:
        # A client with several addresses gives each only a second at first, and comes back later.
        while True:
            with contextlib.suppress(ConnectionError):
                return self.accept()

    def accept(self) -> None:
        self.link, _ = self.listener.accept()
        self.link.settimeout(PATIENCE)
        self.link.sendall(self.read(len(b"farblock/1\r\n")))
        assert self.receive() == HELLO
        self.send(WELCOME, struct.pack("<4sIQQQI4x", b"ffab", 1, 3, 0x11, 0, MIB),
                  struct.pack("<4sHHQ16x", b"FBLK", 1, 1, 8))
        while self.receive() != ACTIVE:
            pass

    def read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            data += (more := self.link.recv(size - len(data)))
            if not more:
                raise ConnectionError("the client has left")
        return data

    def receive(self) -> int:
        kind = self.read(sum(struct.unpack("<II", self.read(8))))[0]
        if kind == PING:
            self.send(PONG, b"")
        return kind

    def send(self, kind: int, head: bytes, payload: bytes = b"") -> None:
        self.link.sendall(struct.pack("<IIB7x", 8 + len(head), len(payload), kind) + head + payload)

    def notify(self, done: int, total: int) -> None:
        self.send(ACTIVE, struct.pack("<H2xII4x", PROGRESS, 0, 16), struct.pack("<QQ", done, total))

    def refuse(self, status: int, text: bytes) -> None:
        self.send(ACTIVE, struct.pack("<HHII4x", DELETE, status, 1, 0), text)


@pytest.fixture
def scripted() -> Iterator[ScriptedTarget]:
    target = ScriptedTarget()
    with target.listener:
        yield target


def test_the_next_address_is_tried_only_if_no_target_has_begun(
    lab: Lab, scripted: ScriptedTarget
) -> None:
    second = ScriptedTarget()

    def start() -> Process:
        paths = f"tcp://127.0.0.1:{free_port()}/v,{scripted.address}/v,{second.address}/v"
        client = lab.spawn("delete", paths, "--control-timeout", PATIENCE)
        scripted.take_command()
        return client

    with second.listener:
        client = start()
        scripted.refuse(REFUSED, b"it is stopping")
        second.take_command()
        second.refuse(BUSY, b"in\nuse\x1b[2J")
        assert client.wait() == 1
        assert client.log().endswith(f"{second.address}/v: in\\x0ause\\x1b[2J\n")

        client = start()
        scripted.link.close()
        assert client.wait() == 1
        assert "may have done it" in client.log() and second.address not in client.log()


def test_a_terminal_shows_progress_and_an_interrupt_says_that_the_target_goes_on(
    lab: Lab, scripted: ScriptedTarget
) -> None:
    screen, terminal = pty.openpty()
    command = ("env", "--default-signal=INT", FARBLOCK, "snapshot", f"{scripted.address}/v", "s",
               "--control-timeout", "60")

    def wait_for(words: bytes) -> None:
        shown = b""
        while words not in shown:
            assert select.select([screen], [], [], PATIENCE)[0], shown
            shown += os.read(screen, 4096)

    with subprocess.Popen(command, env=lab.env, stderr=terminal) as client:
        try:
            scripted.take_command()
            scripted.notify(MIB, 4 * MIB)
            wait_for(b"1 MiB of 4 MiB (25%)")
            client.send_signal(signal.SIGINT)
            wait_for(b"the target goes on; run the same command")
            assert client.wait(PATIENCE) == -signal.SIGINT
        finally:
            client.kill()
            os.close(screen)
            os.close(terminal)


@pytest.mark.slow
def test_a_command_outlasts_its_timeout_while_the_target_reports_progress(
    lab: Lab, scripted: ScriptedTarget
) -> None:
    client = lab.spawn("delete", f"{scripted.address}/v", "--control-timeout", 2)
    scripted.take_command()
    for _ in range(35):  # With no notice it would wait for 3 s.
        scripted.notify(0, 0)
        time.sleep(0.1)
    scripted.refuse(BUSY, b"the answer")
    assert client.wait() == 1 and client.log().endswith("the answer\n")
