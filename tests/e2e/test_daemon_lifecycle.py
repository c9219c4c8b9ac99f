"""The daemons as processes: starting, signals, limits and restarts."""

import os
import resource
import signal
import time

import pytest
from harness import MIB, require_program
from volume_rig import Mounts

# A daemon ends within 5 s of its signal; the rest is for a loaded machine.
STOP_SECONDS = 15
FILE = ("--volume", "v=file:v.img,size=4MiB")


def keep_busy(lab, address, pattern="randread"):
    return lab.spawn("bench", address, "--pattern", pattern, "--seconds", 600, "--overwrite")


@pytest.mark.parametrize("listen", ["tcp://127.0.0.1:0", "shm:t.sock"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_image_goes_through_both_daemons_and_a_signal_ends_them_cleanly(lab, listen, number):
    image = lab.random_file("image", 4 * MIB).read_bytes()
    target = lab.target("--listen", listen, *FILE)
    bridge = lab.bridge("--storage-server", f"{target.address}/v", "--vhost", "v.sock")
    lab.run("copy", "image", bridge.address)
    lab.run("copy", bridge.address, "back")
    for daemon in (bridge, target):
        assert daemon.stop(number) == 0
        assert daemon.output() == ""
        assert " warning: " not in daemon.log() and " error: " not in daemon.log()
    assert lab.path("back").read_bytes() == image == lab.path("v.img").read_bytes()
    assert list(lab.folder.glob("*.sock")) == []


@pytest.mark.parametrize("listen", ["tcp://127.0.0.1:0", "shm:t.sock"])
def test_a_target_with_a_busy_and_a_paused_peer_exits_and_restarts_in_place(lab, listen):
    target = lab.target("--listen", listen, *FILE)
    paused = keep_busy(lab, target.address)
    keep_busy(lab, target.address, "randwrite")
    target.wait_for_log("attached", count=2)
    time.sleep(0.2)
    paused.pause()
    target.send(signal.SIGINT)
    assert target.wait(STOP_SECONDS) in (0, 1)
    successor = lab.target("--listen", target.address, *FILE)
    assert lab.json("info", successor.address)["size_bytes"] == 4 * MIB


def test_a_bridge_with_a_busy_and_a_paused_client_exits_0_and_restarts_in_place(lab):
    target = lab.target("--volume", "a=ram:4MiB", "--volume", "b=ram:4MiB")
    disks = ("--disk", f"a.sock={target.address}/a", "--disk", f"b.sock={target.address}/b")
    bridge = lab.bridge(*disks)
    clients = [keep_busy(lab, address, "randwrite") for address in bridge.addresses]
    target.wait_for_log("attached bridge-", count=2)
    time.sleep(0.2)
    clients[0].pause()
    bridge.send(signal.SIGINT)
    assert bridge.wait(STOP_SECONDS) == 0
    for client in clients:
        client.kill()
    assert lab.json("info", lab.bridge(*disks).address)["size_bytes"] == 4 * MIB


@pytest.mark.slow
def test_a_bridge_whose_target_is_paused_exits_1_after_4_seconds(lab):
    target = lab.target(*FILE)
    bridge = lab.bridge("--disk", f"v.sock={target.address}")
    keep_busy(lab, bridge.address, "randwrite")
    target.wait_for_log("attached bridge-")
    time.sleep(0.5)
    target.pause()
    start = time.monotonic()
    assert bridge.stop() == 1
    assert 4 <= time.monotonic() - start < STOP_SECONDS
    assert "did not stop cleanly" in bridge.log()


@pytest.mark.parametrize(
    "daemon", [("target", "--listen", "shm:a.sock"), ("bridge", "--disk", "a.sock=shm:t.sock/v")]
)
def test_a_live_socket_is_not_taken_and_a_dead_one_is(lab, daemon):
    first = lab.daemon(*daemon)
    assert "a running process listens on a.sock" in lab.run(*daemon, status=1).stderr
    first.kill()
    assert lab.path("a.sock").is_socket()
    assert lab.daemon(*daemon).stop() == 0


def test_a_port_in_use_is_refused_by_its_address(lab):
    address = lab.target().address
    refusal = lab.run("target", "--listen", address, status=1).stderr.splitlines()[-1]
    assert address.removeprefix("tcp://") in refusal and "in use" in refusal


def test_a_daemon_raises_its_limit_on_descriptors(lab):
    target = lab.target(prefix=[require_program("prlimit"), "--nofile=64:512"])
    assert resource.prlimit(target.pid, resource.RLIMIT_NOFILE) == (512, 512)


def test_a_daemon_outlives_the_reader_of_its_log(lab):
    close_log = ["bash", "-c", 'exec 2> >(exit); wait $!; exec "$@"', "bash"]
    target = lab.target(prefix=close_log)
    lab.run("info", target.address)
    assert target.stop() == 0


def test_a_target_with_no_state_folder_serves_and_says_what_it_forgets(lab):
    mounts = Mounts(lab)
    mounts.shell("mount -t tmpfs -o ro none /var/tmp")
    target = lab.target(*FILE, env={"XDG_STATE_HOME": "", "HOME": ""}, prefix=mounts.prefix)
    assert "forgotten at a restart" in target.log()
    lab.run("copy", lab.random_file("image", MIB), target.address)


@pytest.mark.parametrize("listen", ["tcp://127.0.0.1:0", "shm:t.sock"])
def test_no_privilege_and_little_locked_memory_are_enough(lab, listen):
    prefix = [require_program("prlimit"), "--memlock=65536"]
    if os.geteuid() == 0:
        prefix += [require_program("setpriv"), "--bounding-set=-all", "--inh-caps=-all"]
    target = lab.target("--listen", listen, *FILE, prefix=prefix)
    bridge = lab.bridge("--disk", f"v.sock={target.address}", prefix=prefix)
    lab.run("copy", lab.random_file("image", 4 * MIB), bridge.address, prefix=prefix)
    assert lab.path("v.img").read_bytes() == lab.path("image").read_bytes()
