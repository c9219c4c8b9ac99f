"""A bond of two RDMA devices. Runs only inside the guest of test_rdma.py."""

import pytest
from harness import Lab, eventually
from rdma_cable import ip
from rdma_cards_guest import VERIFY
from rdma_guest import target_on


# The kernel sends ADDR_CHANGE only with `active`, where the bond takes the port's hardware address.
@pytest.mark.parametrize("number, fail_over_mac", [(1, "active"), (2, "none")])
def test_a_target_follows_its_bond_to_the_other_device(
    lab: Lab, number: int, fail_over_mac: str
) -> None:
    bond, host, ports = f"pair{number}", f"10.0.{number}.1", [f"left{number}", f"right{number}"]
    ip(lab, f"link add {bond} type bond mode active-backup fail_over_mac {fail_over_mac}")
    for port in ports:
        ip(lab, f"link add {port} type dummy\nlink set {port} master {bond}")
        lab.run_program("rdma", "link", "add", port, "type", "rxe", "netdev", port)
    ip(lab, f"link set {bond} up\naddress add {host}/24 dev {bond}")
    assert eventually(lambda: f"{ports[0]}: address {host}" in lab.run("doctor", "rdma").stdout)
    target = target_on(lab, host=host)
    bridge = lab.bridge("--disk", f"v.sock={target.address}")
    assert lab.json("bench", bridge.address, *VERIFY)["errors"] == 0
    assert f"{ports[0]} port 1" in target.log()

    ip(lab, f"link set {bond} type bond active_slave {ports[1]}")
    place = target.address.split("/")[2]
    target.wait_for_log(f"listening again on rdma://{place}, with {ports[1]}")
    assert lab.json("bench", bridge.address, *VERIFY)["errors"] == 0
    assert f"{ports[1]} port 1" in target.log()
    assert (bridge.stop(), target.stop()) == (0, 0)
