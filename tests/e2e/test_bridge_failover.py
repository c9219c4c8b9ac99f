"""Several targets for one volume. A file that is served read-only can have several; with writes,
see test_ceph_failover.py."""

import re

import pytest
from harness import MIB, Lab, Process
from vhost_guest import READ, UNANSWERED, Guest


def target(lab: Lab, image: str = "image", *flags: str) -> Process:
    return lab.target("--volume", f"v=file:{image},read-only", *flags)


def bridge(lab: Lab, *targets: Process, timeout: float = 5) -> Process:
    paths = ",".join(f"{each.address}/v" for each in targets)
    return lab.bridge("--disk", f"v.sock={paths}", "--control-timeout", timeout)


def story(process: Process) -> list[tuple[str, str]]:
    """What its log says of each address, in order."""
    return re.findall(r"sock: (lost|cannot attach to|attached to) (tcp://[\d.:]+)", process.log())


def test_a_paused_target_is_left_and_tried_last_and_a_killed_one_is_left(lab: Lab) -> None:
    content = lab.random_file("image", MIB).read_bytes()[:512]
    first, second, third = (target(lab) for _ in range(3))
    daemon = bridge(lab, first, second, third)
    guest = Guest(lab.path("v.sock"), tracks=True)
    ring = guest.ring()
    assert ring.read(0, 512) == content
    first.pause()
    assert ring.read(0, 512) == content
    second.kill()
    assert ring.read(0, 512) == content
    guest.close()
    assert Guest(lab.path("v.sock")).ring().read(0, 512) == content
    assert story(daemon) == [
        ("lost", first.address),
        ("attached to", second.address),
        ("lost", second.address),
        ("attached to", third.address),
    ]
    assert "silent for 2.5 s" in daemon.log()


def test_a_dead_first_address_does_not_use_up_the_deadline(lab: Lab) -> None:
    lab.random_file("image", MIB)
    silent, gone, live = (target(lab) for _ in range(3))
    silent.pause()
    gone.kill()
    paths = ",".join(f"{each.address}/v" for each in (silent, gone, live))
    assert lab.json("info", paths, "--control-timeout", 3600)["size_bytes"] == MIB
    bridge(lab, silent, gone, live, timeout=3600)
    Guest(lab.path("v.sock")).ring().read(0, 512)

    live.kill()
    failed = lab.run("info", paths, "--control-timeout", 0.5, status=1)
    assert all(each.address in failed.stderr for each in (silent, gone, live))


@pytest.mark.parametrize("client_comes", ["before", "after"])
def test_another_volume_behind_the_second_address_is_never_used(
    lab: Lab, client_comes: str
) -> None:
    content = lab.random_file("image", MIB).read_bytes()[:512]
    lab.random_file("other", MIB, seed=2)
    right, wrong = target(lab), target(lab, "other")
    daemon = bridge(lab, right, wrong)
    daemon.wait_for_log("the volume has")
    guest = Guest(lab.path("v.sock"))
    ring = guest.ring()
    if client_comes == "after":
        guest.close()
        daemon.wait_for_log("has detached")
    right.kill()
    if client_comes == "before":
        status = ring.begin(READ, 0, guest.ram.room(512))
    else:
        copy = lab.spawn("copy", "vhost:v.sock", "copied", "--control-timeout", 60)
    daemon.wait_for_log("this address leads to another")
    if client_comes == "before":
        assert guest.ram.read(status) == bytes([UNANSWERED])

    target(lab, "image", "--listen", right.address)
    if client_comes == "before":
        ring.wait()
        assert ring.read(0, 512) == content
    else:
        assert (copy.wait(), lab.path("copied").read_bytes()[:512]) == (0, content)
    assert len(re.findall("warning: .*leads to another", daemon.log())) == 1
    assert len([what for what, address in story(daemon) if address == right.address]) <= 2
    assert "for reading" not in wrong.log()
