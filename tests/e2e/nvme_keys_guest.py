"""Linux's host with keys: TLS and DH-HMAC-CHAP. It runs in the guest of test_nvme_linux.py."""

import json
import os
import shlex
import signal
import socket
from pathlib import Path

import pytest
from harness import MIB, Argument, Lab, Process, eventually
from nvme_keys import Secrets
from nvme_linux import linux_fixture  # noqa: F401
from nvme_linux import (HOST_ID, HOST_NQN, PATIENT, TRANSPORTS, Controller, Linux, address_of,
                        cli_flags, listen, read, write)
from nvme_wire import DISCOVERY_NQN

MINE, OTHERS = "nqn.2026-01.org.example:mine", "nqn.2026-01.org.example:others"
# Debian 13's nvme and tlshd.
TOOLS = Path(os.environ.get("FARBLOCK_NVME_TOOLS", ""))
WRONG_SECRET = "belongs to none of the target's keys"


def keyed_target(lab: Lab, transport: str, *more: Argument) -> Process:
    return lab.target(*listen(transport, insecure=False), *lab.key("mine"), *lab.key("others"),
                      "--volume", f"mine=ram:8MiB,nqn={MINE},writers=mine",
                      "--volume", f"others=ram:1MiB,nqn={OTHERS},writers=others", *more)


def printed_commands(lab: Lab, address: str, nqn: str = MINE) -> list[list[str]]:
    """The arguments of each `nvme` that nvme-secrets prints, filled in as it says."""
    text = lab.run("nvme-secrets", "--host-file", "/etc/nvme/hostnqn", *lab.key("mine")).stdout
    ours = dict(zip(("tcp", "ADDRESS", "4420"), cli_flags(address)[1::2]), VOLUME_NQN=nqn)
    return [[ours.get(word, word) for word in shlex.split(line)[1:]]
            for line in text.replace("\\\n", "").splitlines() if line.startswith("nvme ")]


def listens_to_the_kernel(process: Process) -> bool:
    """Whether it has joined a group of generic netlink, whose port has the pid in its low bits."""
    sockets = [line.split() for line in Path("/proc/net/netlink").read_text().splitlines()[1:]]
    return any(protocol == "16" and int(port) % (1 << 22) == process.pid and int(groups, 16)
               for _, protocol, port, groups, *_ in sockets)


def drop_the_old_key(lab: Lab, target: Process) -> None:
    lab.path("mine.key").write_text(lab.path("new.key").read_text())
    target.send(signal.SIGHUP)
    target.wait_for_log("reloaded")


def check_io(lab: Lab, path: Controller) -> None:
    data = lab.random_file("data", MIB).read_bytes()
    write(path.disk(), 0, data)
    write(path.disk(), MIB, data[:4096])
    intact = read(path.disk(), 0, MIB + 4096) == data + data[:4096]
    assert intact


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_chap_admits_only_the_right_secrets(lab: Lab, linux: Linux, transport: str) -> None:
    target = keyed_target(lab, transport)
    address = address_of(target)
    path = linux.new_controller("nvme", *printed_commands(lab, address)[-1], *PATIENT)
    linux.wait_for_log("controller authenticated")
    assert "dhgroup ffdhe2048" in linux.log()
    check_io(lab, path)
    path.disconnect()

    mine, wrong = (Secrets.of(lab, key, HOST_NQN) for key in ("mine", "unknown"))
    linux.assert_refused(address, MINE)
    target.wait_for_log("nvme-secrets")
    linux.assert_refused(address, MINE, "--dhchap-secret", wrong.dhchap_secret)
    target.wait_for_log(WRONG_SECRET)
    linux.assert_refused(address, MINE, "--dhchap-secret", mine.dhchap_secret,
                         "--dhchap-ctrl-secret", wrong.dhchap_ctrl_secret)
    target.wait_for_log("rejects the target's proof")
    linux.assert_refused(address, OTHERS, "--dhchap-secret", mine.dhchap_secret)

    # nvme-cli gives a discovery controller no secret, but the kernel takes one.
    options = dict(zip(("transport", "traddr", "trsvcid"), cli_flags(address)[1::2]),
                   nqn=DISCOVERY_NQN, hostnqn=HOST_NQN, hostid=HOST_ID,
                   dhchap_secret=mine.dhchap_secret)
    with open("/dev/nvme-fabrics", "r+b", 0) as fabrics:
        fabrics.write(",".join(f"{name}={value}" for name, value in options.items()).encode())
        number = fabrics.read(256).decode().split(",")[0].removeprefix("instance=")
    log = linux.nvme("get-log", f"/dev/nvme{number}", "--log-id=0x70", "--log-len=4096",
                     "--raw-binary", text=False).stdout
    assert MINE.encode() in log and OTHERS.encode() not in log


def test_a_live_host_moves_to_a_new_key(lab: Lab, linux: Linux) -> None:
    new = Secrets.of(lab, "new", HOST_NQN)
    target = keyed_target(lab, "tcp", "--key-file", "mine=new.key")
    path = linux.new_controller("nvme", *printed_commands(lab, address_of(target))[-1], *PATIENT)
    writer = linux.start_writer(path.disk())
    (path.sysfs / "dhchap_secret").write_text(new.dhchap_secret)
    linux.wait_for_log("qid 0: authentication failed")
    (path.sysfs / "dhchap_ctrl_secret").write_text(new.dhchap_ctrl_secret)
    linux.wait_for_log("controller authenticated", 2)
    writer.await_progress()

    drop_the_old_key(lab, target)
    writer.finish()


def test_tls_admits_only_the_right_key(lab: Lab, linux: Linux) -> None:
    lab.run_program("modprobe", "tls")
    # Linux would load the cipher's modules in the middle of its first connection, which in an
    # emulator can take longer than the target waits.
    with socket.socket(socket.AF_ALG, socket.SOCK_SEQPACKET) as cipher:
        cipher.bind(("aead", "gcm(aes)"))
    lab.path("tlshd.conf").write_text("[authenticate]\nkeyrings=.nvme\n")
    tlshd = lab.spawn_program(TOOLS / "tlshd", "-s", "-c", "tlshd.conf")
    new = Secrets.of(lab, "new", HOST_NQN)
    target = keyed_target(lab, "tcp", "--key-file", "mine=new.key")
    address = address_of(target)
    assert eventually(lambda: listens_to_the_kernel(tlshd))

    nvme = TOOLS / "nvme"
    insert, connect, _ = printed_commands(lab, address)
    lab.run_program(nvme, *insert)
    path = linux.new_controller(nvme, *connect, *PATIENT)
    assert path.attribute("tls_key")
    check_io(lab, path)

    lab.run_program(nvme, *insert[:-1], new.tls_key)
    drop_the_old_key(lab, target)
    linux.wait_for_log("Successfully reconnected")
    check_io(lab, path)
    path.disconnect()

    # The printed command gives version 0 of the identity.
    lab.run_program(nvme, *printed_commands(lab, address, DISCOVERY_NQN)[0], "--identity", 1)
    found = lab.run_program(nvme, "discover", *cli_flags(address), "--tls", "-o", "json").stdout
    assert [(each["subnqn"], each["sectype"]) for each in json.loads(found)["records"]
            if each["subtype"] == "nvme subsystem"] == [(MINE, "tls13")]

    wrong = Secrets.of(lab, "unknown", HOST_NQN)
    assert lab.run_program(nvme, *connect, "--tls-key", wrong.tls_key, status=None).returncode != 0
    target.wait_for_log(WRONG_SECRET)
