"""farblock's commands over rdma://. Runs only inside scripts/guest-run; test_rdma.py starts it."""

import json
import os
import re

from harness import BUILD, FARBLOCK, KIB, MIB, ROOT, Argument, Lab, Process, eventually
from rdma_cable import FAR, add_two_devices, ip

HOST = os.environ["GUEST_RDMA_ADDR"]
DEVICE = os.environ["GUEST_RDMA_DEV"]
VOLUME = ("--volume", "v=ram:2MiB")
# The work requests of attaching, detaching and keeping alive, at most.
CONTROL = 80


def target_on(lab: Lab, *arguments: Argument, host: str = HOST, **options: object) -> Process:
    listen = ("--listen", f"rdma://{host}:0", "--insecure")
    return lab.target(*listen, *(arguments or VOLUME), **options)


def limited(size_bytes: int) -> list[str]:
    """A prefix. Root is held to the locked-memory limit only without this capability."""
    return ["prlimit", f"--memlock={size_bytes}", "setpriv", "--bounding-set=-ipc_lock"]


def test_doctor_lists_the_device_and_names_a_low_locked_memory_limit(lab):
    text = lab.run("doctor", "rdma").stdout
    for line in ["port 1: RoCE, active, MTU 1024", f"(::ffff:{HOST}, RoCE v2)", f"address {HOST}"]:
        assert line in text
    low = lab.run("doctor", "rdma", prefix=limited(64 * KIB), status=1).stdout
    assert "limit is 64 KiB" in low and "ulimit -l" in low


def test_an_image_is_copied_and_verified_directly_and_through_a_bridge(lab):
    image = lab.random_file("in.img", 2 * MIB)
    target = target_on(lab, "--volume", "v=file:v.img,size=2MiB")
    bridge = lab.bridge("--storage-server", target.address, "--vhost", "v.sock")
    bridge.wait_for_log("no on-demand paging")
    lab.run("copy", image, bridge.address)
    lab.run("copy", target.address, "out.img")
    assert lab.path("v.img").read_bytes() == lab.path("out.img").read_bytes() == image.read_bytes()
    for address in (bridge.address, target.address):
        flags = ["--verify", "--overwrite", "--pattern", "randrw", "--operations", 400]
        result = lab.json("bench", address, *flags, "--queues", 2, "--seconds", 60)
        assert result["errors"] == 0 and result["verify"]["checked_bytes"] > 0
    assert f"{DEVICE} port 1, GID 1 (::ffff:{HOST}, RoCE v2), MTU 1024" in target.log()
    assert bridge.log().count("no on-demand paging") == 1
    assert bridge.stop() == 0 and target.stop() == 0


def last_counters(log: str) -> dict[str, int]:
    line = [line for line in log.splitlines() if "doorbells" in line][-1]
    print(line)
    return {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", line)}


def costs(lab: Lab, pattern: str, depth: int, count: int,
          size_bytes: int = 4 * KIB) -> tuple[dict[str, int], dict[str, int]]:
    """The counters of a target and of a bridge, after `count` requests."""
    target = target_on(lab, *VOLUME, "--cpu", 0)
    bridge = lab.bridge("--storage-server", target.address, "--vhost", "v.sock", "--cpu", 0,
                        "--fixed-memory")
    flags = ("--pattern", pattern, "--depth", depth, "--operations", count, "--seconds", 60)
    result = lab.json("bench", bridge.address, *flags, "--io-size", size_bytes, "--cpu", 1)
    assert result["operations"] == count
    assert bridge.stop() == 0 and target.stop() == 0
    return last_counters(target.log()), last_counters(bridge.log())


def test_a_read_is_one_write_and_one_send_posted_together(lab):
    count = 200
    target, bridge = costs(lab, "randread", 1, count)
    assert (target["writes"], target["reads"]) == (count, 0)
    assert 2 * count <= target["work_requests"] <= 2 * count + CONTROL
    assert count <= target["doorbells"] <= count + CONTROL
    assert count <= target["signalled"] <= count + CONTROL
    assert count <= bridge["work_requests"] <= count + CONTROL
    assert bridge["signalled"] <= count / 16
    # Only control messages, which together are smaller than one request's data.
    assert target["copied_bytes"] < 4 * KIB and bridge["copied_bytes"] < 4 * KIB


def test_a_small_write_travels_in_its_request(lab):
    count = 200
    target, bridge = costs(lab, "randwrite", 1, count)
    assert (target["writes"], target["reads"]) == (0, 0)
    for daemon in (target, bridge):
        assert count <= daemon["doorbells"] <= daemon["work_requests"] <= count + CONTROL
    assert target["signalled"] <= count / 16
    assert bridge["signalled"] <= count / 4 + count / 16
    assert bridge["copied_bytes"] // (4 * KIB) == count


def test_a_larger_write_is_one_read_and_one_send(lab):
    count = 100
    target, bridge = costs(lab, "randwrite", 1, count, 8 * KIB)
    assert (target["writes"], target["reads"]) == (0, count)
    assert target["doorbells"] <= 2 * count + CONTROL
    assert count <= target["signalled"] <= count + CONTROL
    assert 2 * count <= target["work_requests"] <= 2 * count + CONTROL
    assert count <= bridge["work_requests"] <= count + CONTROL
    assert target["copied_bytes"] < 4 * KIB and bridge["copied_bytes"] < 4 * KIB


def test_at_depth_32_doorbells_and_completions_are_shared(lab):
    count = 1000
    target, bridge = costs(lab, "randread", 32, count)
    assert target["writes"] == count
    assert target["work_requests"] <= 2 * count + CONTROL
    assert max(target["doorbells"], target["signalled"], bridge["doorbells"]) < count / 2


def test_at_depth_32_the_target_fetches_small_writes(lab):
    count = 320
    target, bridge = costs(lab, "randwrite", 32, count)
    # The first few find the queue nearly empty, and still travel in their requests.
    assert count / 2 < target["reads"] < count
    assert bridge["copied_bytes"] // (4 * KIB) == count - target["reads"]


def busy_client(lab: Lab, target: Process) -> Process:
    client = lab.spawn("bench", target.address, "--seconds", 600, "--depth", 2, "--io-timeout", 1)
    # The control connection, and the queue's.
    target.wait_for_log("rdma connection with", 2)
    return client


def test_a_killed_peer_is_reported_and_a_target_outlives_it(lab):
    target = target_on(lab)
    busy_client(lab, target).kill()
    target.wait_for_log("lost the connection")
    assert lab.json("info", target.address)["transport"] == "rdma"

    target = target_on(lab)
    client = busy_client(lab, target)
    target.kill()
    assert client.wait() == 1
    assert "the peer closed the connection" in client.log()
    assert "no farblock listens there" in lab.run("info", target.address, status=1).stderr


def test_a_low_locked_memory_limit_names_the_limit_the_need_and_the_remedy(lab):
    remedy = r"locked-memory limit is {}, and at least [\d.]+ [KM]iB is needed; raise it with"
    target = target_on(lab)
    refused = lab.run("info", target.address, prefix=limited(64 * KIB), status=1).stderr
    assert re.search(remedy.format("64 KiB"), refused)

    command = ["target", "--listen", f"rdma://{HOST}:0", "--insecure", "--volume", "v=ram:256MiB"]
    refused = lab.run(*command, prefix=limited(128 * MIB), status=1).stderr
    assert re.search(remedy.format("128 MiB"), refused)


def test_a_wrong_device_or_address_is_refused_with_the_choices(lab):
    address = f"rdma://{HOST}:1"
    assert f"choose from {DEVICE}" in lab.run("info", address, "-d", "mlx5_9", status=1).stderr
    ip(lab, "link add plain up type dummy\naddress add 203.0.113.1/32 dev plain")
    assert "no RDMA device has or reaches" in lab.run("info", "rdma://203.0.113.1", status=1).stderr


def test_with_a_device_bare_addresses_mean_rdma_and_the_traffic_class_applies(lab):
    settings = ["-d", DEVICE, "--traffic-class", 104]
    target = lab.target("--listen-port", 7421, "--insecure", *settings)
    bridge = lab.bridge("--storage-server", f"{HOST}:7421", "--vhost", "v.sock", *settings)
    assert lab.json("bench", bridge.address, "--operations", 10)["errors"] == 0
    for daemon in (target, bridge):
        assert "traffic class 104" in daemon.log()


def test_ipv6(lab):
    ip(lab, "address add 2001:db8::1/64 dev rdma0 nodad")
    target = target_on(lab, host="[2001:db8::1]")
    assert lab.json("bench", target.address, "--operations", 10)["errors"] == 0
    assert "(2001:db8::1, RoCE v2)" in target.log()


def test_the_second_host_benchmark_prints_its_ratios(lab):
    flags = ["--rdma-host", HOST, "--remote-shell", "sh -c", "--remote-farblock", FARBLOCK]
    flags += ["--build", BUILD, "--rounds", 1, "--seconds", 2, "--size-mib", 8]
    flags += ["--json", "o"]
    text = lab.run_program(ROOT / "bench/run", "rdma-*", *flags, status=None, timeout=300).stdout
    print(text)
    assert len(json.loads(lab.path("o").read_text())) == 3
    ratios = re.findall(r"against (ib_\w+): ([\d.,]+)x", text)
    assert [peer for peer, _ in ratios] == ["ib_write_bw", "ib_write_bw", "ib_read_lat"]
    assert all(float(ratio.replace(",", "")) > 0 for _, ratio in ratios)


def test_of_two_ports_the_smaller_mtu_is_chosen(lab):
    add_two_devices(lab, near_mtu=9000, far_mtu=2200)
    target = target_on(lab, *VOLUME, "-d", "far", host=FAR)
    flags = ["-d", "near", "--verify", "--pattern", "randrw", "--operations", 50]
    assert lab.json("bench", target.address, *flags)["errors"] == 0
    assert re.search(r"far port 1, .* MTU 2048", target.log())


def test_a_port_that_goes_down_is_named(lab):
    target = target_on(lab)
    client = busy_client(lab, target)
    # On soft-RoCE, a process that is killed just after its port was down may take over a minute.
    client.may_outlast_kill = target.may_outlast_kill = True
    ip(lab, "link set rdma0 down")
    try:
        # A side that is sending just then may hear of its failed request first.
        assert eventually(lambda: f"port 1 of {DEVICE} is down" in client.log() + target.log())
        assert "no port of" in lab.run("doctor", "rdma", status=None).stdout
    finally:
        ip(lab, "link set rdma0 up")
