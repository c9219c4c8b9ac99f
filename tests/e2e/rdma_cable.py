"""Inside scripts/guest-run: two more soft-RoCE devices, on a cable that can be cut.

A device's traffic to itself never reaches the network stack, so it cannot be filtered.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import Lab

NEAR, FAR = "198.51.100.1", "198.51.100.2"
ROCE_PORT = 4791


def ip(lab: Lab, commands: str) -> None:
    lab.run_program("ip", "-batch", "-", input=commands)


def add_two_devices(lab: Lab) -> None:
    """`near` and `far`, whose MTUs differ. The rules send what is meant for one from the other."""
    if Path("/sys/class/net/near").exists():
        return
    ends = [("near", NEAR, FAR, 9000), ("far", FAR, NEAR, 2200)]
    ip(lab, "link add near type veth peer name far")
    ip(lab, "rule add pref 100 lookup local\nrule del pref 0")
    for table, (name, own, other, mtu) in enumerate(ends, start=10):
        Path(f"/proc/sys/net/ipv4/conf/{name}/accept_local").write_text("1")
        ip(
            lab,
            f"link set {name} mtu {mtu} up\naddress add {own}/32 dev {name}\n"
            f"rule add pref 1 iif {name} to {own} lookup local\n"
            f"rule add pref 2 to {other} lookup {table}\n"
            f"route add {other} dev {name} src {own} table {table}",
        )
    for name, *_ in ends:
        lab.run_program("rdma", "link", "add", name, "type", "rxe", "netdev", name)


@contextmanager
def cut(lab: Lab) -> Iterator[None]:
    """Packets vanish as they arrive, so their sender learns nothing."""
    lab.run_program("nft", "add table ip cut; "
                    "add chain ip cut input { type filter hook input priority 0; }; "
                    f"add rule ip cut input udp dport {ROCE_PORT} drop")
    try:
        yield
    finally:
        lab.run_program("nft", "delete table ip cut")
