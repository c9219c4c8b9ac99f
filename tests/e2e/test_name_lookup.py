"""Hosts' names, in namespaces whose only name server is a silent one of the test's own."""

from __future__ import annotations

import sys

import pytest
from harness import MIB, Argument, Lab, require_program, skip_required
from vhost_guest import OK, Guest

SILENT_SERVER = """
import socket, sys
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("127.0.0.1", 53))
print("ready", flush=True)
while True:
    print(server.recv(512)[12:], file=sys.stderr, flush=True)
"""
# Each lookup takes 150 s, so whatever waits for one outlasts the harness's patience.
RESOLV_CONF = "nameserver 127.0.0.1\noptions timeout:30 attempts:5\n"


class Host:
    """A command runs on it after `prefix`."""

    def __init__(self, lab: Lab, hosts: str = "") -> None:
        unshare = (require_program("unshare"), "--map-root-user", "--net", "--mount")
        if lab.run_program(*unshare, "true", status=None).returncode != 0:
            skip_required("network and mount namespaces cannot be made")
        files = {"resolv.conf": RESOLV_CONF, "hosts": hosts, "nsswitch.conf": "hosts: files dns\n"}
        script = f"{require_program('ip')} link set lo up"
        for name, content in files.items():
            lab.path(name).write_text(content)
            script += f" && mount --bind {name} /etc/{name}"
        self.server = lab.spawn_program(
            *unshare, "sh", "-c", f'{script} && exec "$@"', "-", sys.executable, "-c", SILENT_SERVER
        )
        self.server.wait_until_ready()
        self.prefix: list[Argument] = [require_program("nsenter"), "--target", self.server.pid]
        self.prefix += ["--user", "--net", "--mount", "--preserve-credentials", "--wd"]
        self.env = {"RESOLV_MULTI": "on"}


@pytest.mark.parametrize("scheme", ["tcp", "ucx"])
@pytest.mark.parametrize("command", ["info", "list"])
def test_a_tool_keeps_to_its_timeout_and_blames_the_name_server(
    lab: Lab, scheme: str, command: str
) -> None:
    flags = (f"{scheme}://far.test", "--control-timeout", 0.2)
    error = lab.run(command, *flags, prefix=Host(lab).prefix, status=1).stderr
    assert "'far.test': the name server did not answer within 0.2 s" in error
    assert "check that the server runs" not in error


def test_disks_whose_names_are_not_answered_delay_no_other(lab: Lab) -> None:
    host = Host(lab, "127.0.0.1 near.test\n")
    volumes = ("--volume", "a=ram:1MiB", "--volume", "b=ram:1MiB")
    lab.target("--listen", "tcp://127.0.0.1:7420", *volumes, prefix=host.prefix)
    disks = [f"far{n}.sock=tcp://far.test/v{n}" for n in range(3)]
    disks += ["ucx.sock=ucx://far.test/v", "a.sock=tcp://127.0.0.1/a", "b.sock=tcp://near.test/b"]
    flags = [word for disk in disks for word in ("--disk", disk)]
    bridge = lab.bridge(*flags, "--control-timeout", 1, prefix=host.prefix)
    for name in ("a.sock", "b.sock"):
        assert Guest(lab.path(name)).ring().write(0, bytes(4096)) == OK
    bridge.wait_for_log("the name server did not answer", 4)
    # All those disks, and all their attempts, have shared one lookup of IPv4 and IPv6 addresses.
    assert 1 <= host.server.log().count("far") <= 2
    assert bridge.stop() == 0


@pytest.mark.parametrize("silent, listening", [(2, 3), (3, 2)])
def test_a_host_is_reached_though_one_of_its_addresses_drops_all_packets(
    lab: Lab, silent: int, listening: int
) -> None:
    host = Host(lab, "127.0.0.2 twin.test\n127.0.0.3 twin.test\n")
    rules = (
        "add table ip faults; add chain ip faults cut { type filter hook input priority 0; }; "
        f"add rule ip faults cut ip daddr 127.0.0.{silent} drop"
    )
    lab.run_program(*host.prefix, require_program("nft"), rules)
    listen = f"tcp://127.0.0.{listening}:7420"
    lab.target("--listen", listen, "--volume", "v=ram:1MiB", prefix=host.prefix)
    flags = ("tcp://twin.test/v", "--control-timeout", 3)
    assert lab.json("info", *flags, prefix=host.prefix, env=host.env)["size_bytes"] == MIB


def test_queues_go_where_the_control_connection_went(lab: Lab) -> None:
    host = Host(lab, "127.0.0.1 near.test\n")
    lab.target("--listen", "tcp://127.0.0.1:7420", "--volume", "v=ram:1MiB", prefix=host.prefix)
    lab.bridge("--disk", "v.sock=tcp://near.test/v", prefix=host.prefix)
    guest = Guest(lab.path("v.sock"))
    lab.path("hosts").write_text("")
    assert guest.ring().read(0, 4096) == bytes(4096)
    assert "near" not in host.server.log()


@pytest.mark.parametrize("command", ["info ucx://[::1]:1", "target --listen ucx://[::1]:0"])
def test_ucx_names_its_limit_for_the_ipv6_loopback_address(lab: Lab, command: str) -> None:
    if "UCX 1.13" not in lab.run("doctor", "ucx").stdout:
        pytest.skip("the limit is that of UCX 1.13")
    error = lab.run(*command.split(), prefix=Host(lab).prefix, status=1).stderr
    assert "cannot use the IPv6 loopback address; use ucx://127.0.0.1" in error
    assert "UCX_*" not in error
