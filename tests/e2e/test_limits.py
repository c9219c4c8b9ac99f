"""iops= and bandwidth=. Only upper bounds hold on any machine; bench/run measures the accuracy."""

import json
import time
from typing import Any

from harness import KIB, MIB, Lab, eventually
from nvme_host import Host, nvme_address, nvme_target
from test_config_reload import LISTEN, Configured, volume
from test_local_disks import disks, guest_on
from vhost_guest import OK, WRITE, Ring
from volume_rig import volume_status

NQN = "nqn.2026-01.org.example:v"
BURST_SECONDS = 0.1
# Under this, a request of 1 MiB waits for minutes.
TRICKLE = "bandwidth=4KiB"


def local_status(lab: Lab, socket: str) -> dict[str, Any]:
    return dict(disks(lab)[socket]["volume"])


def begin_write(guest: Ring, size_bytes: int) -> Any:
    return guest.begin(WRITE, 0, guest.ram.put(b"w" * size_bytes))


def test_all_clients_and_protocols_share_one_limit(lab):
    iops, each = 1000, 200
    target = nvme_target(lab, "--listen", "shm:t.sock", "--volume",
                         f"v=ram:4M,shared,iops={iops},nqn={NQN}")
    host = Host(nvme_address(target)).connect(NQN)
    start = time.monotonic()
    clients = [lab.spawn("bench", address, "--pattern", "randrw", "--overwrite", "--queues", 2,
                         "--operations", each, "--json")
               for address in (target.address, "shm:t.sock")]
    for _ in range(2):
        writes = [host.io.submit(host.write_command(3 * MIB, bytes([n]) * 4096))
                  for n in range(each // 2)]
        assert not any(host.io.wait(write).status for write in writes)
    reports = [json.loads(client.output()) for client in clients]
    assert time.monotonic() - start >= 3 * each / iops - BURST_SECONDS
    assert [(report["operations"], report["errors"]) for report in reports] == [(each, 0)] * 2
    shown = volume_status(lab, "v")
    assert shown["limits"]["iops"] == iops and shown["io"]["operations"] == 3 * each


def test_requests_outlast_the_timeouts_of_our_clients(lab):
    """Each waits 3 s. A timeout would fail it, or on a remote disk at least reconnect."""
    spec, size_bytes = "ram:1M,bandwidth=64KiB", 192 * KIB
    target = lab.target(*(f"--volume={name}={spec}" for name in "ab"))
    bridge = lab.bridge("--disk", f"remote.sock={target.address}/b", "--disk", f"local.sock={spec}",
                        "--io-timeout", 2, "--stop-timeout", 2)
    client = lab.spawn("bench", f"{target.address}/a", "--io-size", size_bytes, "--operations", 1,
                       "--depth", 1, "--io-timeout", 2, "--json")
    guests = [guest_on(lab, "remote.sock"), guest_on(lab, "local.sock")]
    results = [begin_write(guest, size_bytes) for guest in guests]
    assert eventually(lambda: volume_status(lab, "b")["delayed_requests"] >= 1)
    assert guests[0].guest.stop(guests[0]) == 1
    guests[1].wait()
    assert [guest.ram.read(result)[0] for guest, result in zip(guests, results)] == [OK, OK]
    assert json.loads(client.output())["errors"] == 0
    assert "no answer" not in bridge.log() + client.log()


def test_a_reload_sets_changes_and_removes_limits_under_a_waiting_request(lab):
    def config(*limits: str) -> str:
        return LISTEN + volume("v", 'ram = "1M"', *limits)

    target = Configured(lab, "target", config())
    assert "changed the limits of v to 4 KiB/s" in target.reload(config('bandwidth = "4KiB"'))
    client = lab.spawn("bench", "shm:t.sock", "--io-size", MIB, "--operations", 1, "--json")
    assert eventually(lambda: volume_status(lab, "v")["in_flight"] == 1)
    assert "limits" not in target.reload(config("bandwidth = 4096"))
    assert "target.toml:5" in target.reload(config("iops = 0"), status=None)
    assert "to 7 IOPS and 5 KiB/s" in target.reload(config("iops = 7", 'bandwidth = "5k"'))
    assert client.running()
    said = target.reload(config())
    assert "changed the limits of v to none" in said and "restart" not in said
    assert json.loads(client.output())["operations"] == 1


def test_a_local_disk_follows_a_reload_and_its_bridge_stops_with_requests_waiting(lab):
    def config(limit: str) -> str:
        return f'[[disk]]\nsocket = "v.sock"\naddress = "file:v.img,size=1M,{limit}"\n'

    bridge = Configured(lab, "bridge", config("iops=100000"))
    assert "to 4 KiB/s" in bridge.reload(config(TRICKLE))
    guest = guest_on(lab)
    result = begin_write(guest, MIB)
    assert eventually(lambda: local_status(lab, "v.sock")["in_flight"] == 1)
    assert bridge.process.stop() == 0
    assert guest.ram.read(result)[0] == OK and lab.path("v.img").read_bytes() == b"w" * MIB


def test_a_target_that_stops_answers_the_requests_that_wait(lab):
    target = nvme_target(lab, "--volume", f"v=file:v.img,size=4M,{TRICKLE},nqn={NQN}")
    host = Host(nvme_address(target)).connect(NQN)
    data = lab.random_file("data", 100 * 8 * KIB).read_bytes()
    writes = [host.io.submit(host.write_command(at, data[at:at + 8 * KIB]))
              for at in range(0, len(data), 8 * KIB)]
    assert eventually(lambda: volume_status(lab, "v")["delayed_requests"] == 100)
    target.popen.terminate()
    assert not any(host.io.wait(write).status for write in writes)
    assert target.wait() == 0
    assert lab.path("v.img").read_bytes().startswith(data)


def test_a_bad_limit_is_wrong_usage(lab):
    for option, words in (("iops=5k", "such as 5000"), ("bandwidth=200MB/s", "units of 1024")):
        said = lab.run("target", "--listen", "shm:t.sock", "--volume", f"v=ram:1M,{option}",
                       status=2).stderr
        assert words in said
