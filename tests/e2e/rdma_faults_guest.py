"""Keys and faults over rdma:// and ucx://. Runs only inside the guest of test_rdma.py."""

import itertools
import signal
from collections.abc import Callable

import pytest
from fault_rig import Client, Volume
from harness import KIB, Lab, Process
from rdma_cable import FAR, add_two_devices, cut

pytestmark = pytest.mark.parametrize("transport", ["rdma", "ucx"])

CONTROL_TIMEOUT = ("--control-timeout", 6)
# A port is not used again, so that no test meets the connections of an earlier one.
PORTS = itertools.count(7430)


class FarTarget:
    """A target at the cable's far end. The lab's other programs are at the near end."""

    def __init__(self, lab: Lab, transport: str, *flags: object) -> None:
        add_two_devices(lab)
        lab.env |= {"UCX_NET_DEVICES": "near:1", "UCX_TLS": "rc_verbs",
                    "UCX_SOCKADDR_TLS_PRIORITY": "rdmacm", "UCX_WARN_UNUSED_ENV_VARS": "n"}
        if transport == "rdma":
            flags += ("--device", "far")
        self.address = f"{transport}://{FAR}:{next(PORTS)}"
        self.start: Callable[[], Process] = lambda: lab.target(
            "--listen", self.address, "--cpu", 0, *map(str, flags),
            env={"UCX_NET_DEVICES": "far:1"})
        self.process = self.start()


def test_only_the_right_key_gets_in_and_only_a_writers_key_writes(lab, transport):
    for name in ("writer", "reader", "wrong"):
        lab.run("keygen", f"{name}.key")
    before = lab.random_file("v.img", 64 * KIB).read_bytes()
    source = lab.random_file("source", 64 * KIB, seed=2)
    target = FarTarget(lab, transport, "--key-file", "writer.key", "--key-file", "reader.key",
                       "--volume", "v=file:v.img,readers=reader,writers=writer")
    address = f"{target.address}/v"

    def run(*arguments: object, status: int = 0) -> str:
        return str(lab.run(*map(str, arguments), "--control-timeout", 50, status=status).stderr)

    for flags in ((), ("--key-file", "wrong.key")):
        assert "key" in run("info", address, *flags, status=1)
    assert "attached" not in target.process.log()
    assert "may only read" in run("copy", source, address, "--key-file", "reader.key", status=1)
    run("copy", address, "copy", "--key-file", "reader.key")
    assert lab.path("copy").read_bytes() == lab.path("v.img").read_bytes() == before
    run("copy", source, address, "--key-file", "writer.key")
    assert lab.path("v.img").read_bytes() == source.read_bytes()

    assert "encrypt" in target.process.log()
    for key in lab.folder.glob("*.key"):
        assert key.read_text().strip() not in target.process.log()


def test_every_fault_is_only_a_pause_directly_and_through_a_bridge(lab, transport):
    key = lab.key("k")
    volumes = [Volume(lab, "direct", 4 * KIB), Volume(lab, "bridged", 4 * KIB)]
    target = FarTarget(lab, transport, *key, *volumes[0].flags, *volumes[1].flags)
    bridge_flags = ("--disk", f"v.sock={target.address}/bridged", "--cpu", 1,
                    *key, *CONTROL_TIMEOUT)
    bridge = lab.bridge(*bridge_flags)
    clients = [
        Client(lab, volumes[0], f"{target.address}/direct", *key, *CONTROL_TIMEOUT,
               "--io-timeout", 0),
        Client(lab, volumes[1], bridge.address, "--io-timeout", 0, "--control-timeout", 60),
    ]

    def await_progress() -> None:
        for client in clients:
            client.await_progress()

    def last_until_both_sessions_are_lost() -> None:
        initiators = (clients[0].process, bridge)
        losses = [initiator.log().count("trying again") for initiator in initiators]
        for initiator, count in zip(initiators, losses):
            initiator.wait_for_log("trying again", count + 1)

    await_progress()
    for number in (signal.SIGKILL, signal.SIGTERM):
        target.process.stop(number)
        target.process = target.start()
        await_progress()

    target.process.pause()
    last_until_both_sessions_are_lost()
    target.process.resume()
    await_progress()

    with cut(lab):
        last_until_both_sessions_are_lost()
    await_progress()

    bridge.kill()
    bridge = lab.bridge(*bridge_flags)
    await_progress()

    for client in clients:
        client.finish()
    assert (bridge.stop(), target.process.stop()) == (0, 0)
