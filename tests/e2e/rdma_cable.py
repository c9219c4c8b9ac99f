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


def add_two_devices(lab: Lab, near_mtu: int = 1500, far_mtu: int = 1500) -> None:
    """`near` and `far`, unless they exist, with these MTUs."""
    if not Path("/sys/class/net/near").exists():
        _lay_cable(lab)
    ip(lab, f"link set near mtu {near_mtu}\nlink set far mtu {far_mtu}")


def _lay_cable(lab: Lab) -> None:
    """The rules send what is meant for one end from the other, and not over loopback."""
    ends = [("near", NEAR, FAR), ("far", FAR, NEAR)]
    ip(lab, "link add near type veth peer name far")
    ip(lab, "rule add pref 100 lookup local\nrule del pref 0")
    for table, (name, own, other) in enumerate(ends, start=10):
        Path(f"/proc/sys/net/ipv4/conf/{name}/accept_local").write_text("1")
        ip(
            lab,
            f"link set {name} up\naddress add {own}/32 dev {name}\n"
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
