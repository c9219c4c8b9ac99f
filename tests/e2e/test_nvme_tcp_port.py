"""An NVMe/TCP port among strangers and without descriptors, and a host without flow control."""

import os
import resource
import uuid
from dataclasses import replace

import nvme_wire as wire
import pytest
from harness import KIB, Lab
from nvme_host import Host, Queue, nvme_address, nvme_target
from nvme_wire import Status

VOLUME = ("--volume", "v=ram:1MiB")


def test_a_native_client_and_the_log_both_say_that_the_port_is_for_nvme(lab: Lab) -> None:
    target = nvme_target(lab, *VOLUME)
    done = lab.run("info", nvme_address(target).removeprefix("nvme+"), status=1)
    assert "this port is for NVMe/TCP" in done.stderr
    target.wait_for_log("it is a farblock client, and this port is for NVMe hosts")


def test_the_log_names_an_nvme_host_on_a_native_port(lab: Lab) -> None:
    target = nvme_target(lab, *VOLUME)
    queue = Queue(Host(target.address))
    queue.send(wire.ic_request())
    target.wait_for_log("the peer is an NVMe/TCP host")


@pytest.mark.no_asan(reason="UBSan needs a free descriptor to check a virtual call")
def test_the_listener_goes_on_after_descriptors_have_run_out(lab: Lab) -> None:
    target = nvme_target(lab, *VOLUME)
    host = Host(nvme_address(target))
    disk = host.connect()
    limits = resource.prlimit(target.pid, resource.RLIMIT_NOFILE)
    lowest_free = min(set(range(999)) - set(map(int, os.listdir(f"/proc/{target.pid}/fd"))))
    resource.prlimit(target.pid, resource.RLIMIT_NOFILE, (lowest_free, limits[1]))
    crowd = [Queue(host) for _ in range(8)]
    target.wait_for_log("cannot accept a connection")
    assert disk.read(0, 512) == bytes(512)
    resource.prlimit(target.pid, resource.RLIMIT_NOFILE, limits)
    for queue in crowd:
        queue.close()
    assert host.discover()


@pytest.mark.parametrize("data_digest", [False, True])
def test_without_flow_control_a_read_ends_with_its_data(lab: Lab, data_digest: bool) -> None:
    host = Host(nvme_address(nvme_target(lab, *VOLUME)), data_digest=data_digest)
    disk = host.connect(io_queues=0)
    disk.set_feature(0x07, 0)
    queue = host.open(disk.subsystem)
    connect = queue.connect_command(1, disk.id)
    assert queue.run(replace(connect, cdw11=connect.cdw11 | 4 << 16)).queue_head == 0xFFFF
    data = os.urandom(200 * KIB)
    queue.run(disk.write_command(0, data))
    command_id = queue.submit(disk.read_command(0, len(data)))
    while not queue.has_completed(command_id):
        pdu = queue.receive()
        assert pdu.kind == wire.C2H_DATA
        queue.handle(pdu)
    assert queue.wait(command_id).data == data
    # A second answer to that read would come first, and be for no command.
    assert queue.execute(disk.read_command(disk.size_bytes, 512)).status == Status.OUT_OF_RANGE


def test_an_ipv4_host_without_an_nqn_is_named_by_its_id_and_its_own_address(lab: Lab) -> None:
    target = lab.target("--listen", "nvme+tcp://[::ffff:127.0.0.1]:0", *VOLUME)
    address = f"nvme+tcp://127.0.0.1:{nvme_address(target).rpartition(':')[2]}"
    host_id = uuid.UUID(int=7)
    disk = Host(address, nqn="", id=host_id).connect()
    disk.write(0, bytes(512))
    target.wait_for_log(f"nqn.2014-08.org.nvmexpress:uuid:{host_id}")
    assert f"127.0.0.1:{disk.admin.socket.getsockname()[1]}" in target.log()
