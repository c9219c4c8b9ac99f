"""What a loopback address opens beside an RDMA device. Runs only in the guest of test_rdma.py."""

import os
import re

import pytest

HOST = os.environ["GUEST_RDMA_ADDR"]
PATIENT = ("--control-timeout", 50)


def test_rdma_listens_on_every_device_and_so_needs_a_key(lab):
    listen = ("--listen", "rdma://127.0.0.1:7425")
    assert "--insecure" in lab.run("target", *listen, status=2).stderr
    lab.target(*listen, "--insecure")
    lab.run("info", f"rdma://{HOST}:7425", *PATIENT)


@pytest.mark.parametrize("host", [HOST, "0.0.0.0"])
def test_ucx_on_an_rdma_device_opens_no_tcp_port_and_so_a_key_is_enough(lab, host):
    del lab.env["UCX_NET_DEVICES"]
    target = lab.target("--listen", f"ucx://{host}:7426", *lab.key("a"), "--cpu", 0)
    address = f"ucx://{HOST}:7426"
    bridge = lab.bridge("--storage-server", address, *lab.key("a"), *PATIENT, "--cpu", 0,
                        "--vhost", "v.sock")
    lab.run("info", bridge.address, *PATIENT)
    sockets = lab.run_program("ss", "-Htanp").stdout
    assert f"pid={target.pid}," not in sockets and f"pid={bridge.pid}," not in sockets


def test_ucx_needs_insecure_if_the_users_variables_turn_tcp_on(lab):
    del lab.env["UCX_NET_DEVICES"]
    check = ("target", "--listen", f"ucx://{HOST}", *lab.key("a"), "--check")
    for env in ({"UCX_TLS": "rc,tcp"}, {"UCX_SOCKADDR_TLS_PRIORITY": "rdmacm,tcp"}):
        assert "key or no key" in lab.run(*check, env=env, status=2).stderr
    assert "UCX_TLS=tcp" in lab.run("info", f"ucx://{HOST}:1", *PATIENT, status=1).stderr


@pytest.mark.parametrize("listeners", [1, 2])
def test_ucx_opens_nothing_but_loopback(lab, listeners):
    del lab.env["UCX_NET_DEVICES"]
    target = lab.target(*("--listen", "ucx://127.0.0.1:0") * listeners, "--cpu", 0)
    assert " with tcp/lo;" in target.log()
    sockets = lab.run_program("ss", "-Hltnp").stdout
    assert set(re.findall(rf"(\S+):\d+ .*pid={target.pid},", sockets)) == {"127.0.0.1"}
    on_devices = lab.run_program("rdma", "resource", "show", "cm_id").stdout
    assert target.address.removeprefix("ucx://") not in on_devices
    lab.run("info", target.address, *PATIENT)
