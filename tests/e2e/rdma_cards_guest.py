"""What real cards and networks need of rdma://. Runs only inside the guest of test_rdma.py."""

from __future__ import annotations

import re

import pytest
from harness import FARBLOCK, KIB, MIB, ROOT, Lab
from rdma_guest import HOST, VOLUME, target_on
from rdma_shim import Shim

RELEASED = ROOT / "build/released"
VERIFY = ("--verify", "--overwrite", "--pattern", "randrw", "--operations", 50, "--seconds", 60)


def test_the_ack_timeout_is_67_ms_unless_a_flag_or_a_file_says_otherwise(lab: Lab) -> None:
    target = target_on(lab)
    lab.path("bridge.toml").write_text('ack-timeout = "500ms"\n')
    bridge = lab.bridge("--config", "bridge.toml", "--disk", f"v.sock={target.address}")
    # The log has what the device reports of its queue pair.
    bridge.wait_for_log("traffic class 0, ACK timeout 536 ms")
    target.wait_for_log("traffic class 0, ACK timeout 67 ms")
    shim = Shim(lab, "info")
    lab.run("info", target.address, "--ack-timeout", "0.13", env=shim.env)
    assert shim.calls("ready") == [{"timeout": 15}]


def test_block_buffers_are_relaxed_and_a_worker_gets_the_vector_and_node_of_its_core(
    lab: Lab,
) -> None:
    at_target, at_bridge, at_perf = (Shim(lab, name) for name in ("target", "bridge", "perf"))
    target = target_on(lab, *VOLUME, "--cpu", 1, env=at_target.env)
    bridge = lab.bridge("--disk", f"v.sock={target.address}", "--cpu", 1, env=at_bridge.env)
    assert lab.json("bench", bridge.address, *VERIFY)["errors"] == 0

    def large(shim: Shim) -> list[dict[str, int]]:
        return [call for call in shim.calls("register") if call["bytes"] >= MIB]

    # The volume, which all workers share, and the worker's staging memory.
    assert sorted((call["relaxed"], call["prefers_node"]) for call in large(at_target)) == [
        (1, 0), (1, 1)]
    assert {(call["relaxed"], call["prefers_node"]) for call in large(at_bridge)} == {(1, 1)}
    for shim in (at_target, at_bridge):
        assert not any(call["relaxed"] for call in shim.calls("register") if call["bytes"] < MIB)
    # The first queue of each is that of its control connections, which no pinned thread polls.
    assert at_target.calls("queue")[-1]["vector"] == 1
    assert {call["vector"] for call in at_bridge.calls("queue") if call["prefers_node"]} == {1}

    # The fabric's other users may write atomically.
    lab.run("doctor", "rdma", env=at_perf.env)
    assert large(at_perf) and not any(call["relaxed"] for call in large(at_perf))


def test_a_reject_for_a_stale_connection_is_retried_five_times(lab: Lab) -> None:
    target = target_on(lab)
    patient = ("--control-timeout", 50)
    shim = Shim(lab, "five", stale=5)
    assert lab.json("info", target.address, *patient, env=shim.env)["size_bytes"] == 2 * MIB
    assert len(shim.calls("stale")) == 5
    shim = Shim(lab, "always", stale=1000)
    refused = lab.run("info", target.address, *patient, env=shim.env, status=1).stderr
    assert "still holds an earlier connection" in refused and len(shim.calls("stale")) == 6


@pytest.mark.parametrize("open_end", ["target", "client"])
def test_a_card_that_leaves_access_on_works_with_one_that_does_not(lab: Lab, open_end: str) -> None:
    env = {end: Shim(lab, end, "open-access" if end == open_end else "").env
           for end in ("target", "client")}
    key = (*lab.key("k"), "--control-timeout", 50)
    target = lab.target("--listen", f"rdma://{HOST}:0", *VOLUME, *key[:2], env=env["target"])
    assert lab.json("bench", target.address, *VERIFY, *key, env=env["client"])["errors"] == 0
    assert target.stop() == 0
    assert "older farblock" not in target.log() and re.search(r"writes=[1-9]", target.log())


@pytest.mark.parametrize("card", ["", "open-access"], ids=["obedient", "open"])
@pytest.mark.parametrize("old_end", ["target", "client"])
def test_a_peer_of_the_last_release_is_served(lab: Lab, old_end: str, card: str) -> None:
    assert (RELEASED / "libfarblock-verbs.so").exists(), "run scripts/build-released"
    program = {"target": FARBLOCK, "client": FARBLOCK, old_end: RELEASED / "farblock"}
    env, key = Shim(lab, "both", card).env, lab.key("k")
    source = lab.random_file("source", 64 * KIB)
    target = lab.spawn_program(program["target"], "target", "--listen", f"rdma://{HOST}:0", *key,
                               "--volume", "v=file:v.img,size=64KiB", env=env)
    target.wait_until_ready()
    logs = ""
    for ends in ((str(source), target.address), (target.address, "back")):
        logs += lab.run_program(program["client"], "copy", *ends, *key, "--control-timeout", 50,
                                env=env).stderr
    assert lab.path("v.img").read_bytes() == lab.path("back").read_bytes() == source.read_bytes()
    assert ("upgrade that peer" in logs + target.log()) == bool(card)
    if (old_end, card) == ("target", ""):  # These writes travel in their requests.
        flags = ("--verify", "--overwrite", "--pattern", "randrw", "--depth", 1, "--operations", 40)
        result = lab.json("bench", target.address, *key, *flags, "--control-timeout", 50)
        assert result["errors"] == 0 and result["verify"]["checked_bytes"] > 0
