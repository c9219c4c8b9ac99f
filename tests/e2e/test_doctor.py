"""`farblock doctor`, and rdma:// on a machine with no RDMA device."""

from pathlib import Path

import pytest
from harness import BUILD, skip_required


@pytest.fixture
def no_rdma_device() -> None:
    if not (BUILD / "libfarblock-verbs.so").exists():
        skip_required("this build has no verbs provider")
    if Path("/dev/infiniband").exists():
        pytest.skip("this machine has an RDMA device")


def test_every_transport_gets_a_verdict(lab):
    transports = lab.json("doctor")["transports"]
    assert list(transports) == ["shm", "tcp", "rdma", "ucx"]
    assert transports["shm"]["works"] and transports["tcp"]["works"]
    text = lab.run("doctor").stdout.splitlines()
    for name, report in transports.items():
        assert report["works"] == (report["problem"] is None)
        verdict = "works" if report["works"] else f"cannot work: {report['problem']}"
        assert f"{name}: {verdict}" in text


def test_a_missing_plug_in_is_reported_with_its_packages(lab):
    nowhere = {"FARBLOCK_PLUGIN_DIR": str(lab.folder)}
    transports = lab.json("doctor", env=nowhere)["transports"]
    assert "libibverbs-dev" in transports["rdma"]["problem"]
    assert "libucx-dev" in transports["ucx"]["problem"]
    assert transports["tcp"]["works"]


def test_a_named_transport_decides_the_exit_status(lab):
    nowhere = {"FARBLOCK_PLUGIN_DIR": str(lab.folder)}
    assert list(lab.json("doctor", "tcp", env=nowhere)["transports"]) == ["tcp"]
    assert "rdma cannot work" in lab.run("doctor", "tcp", "rdma", env=nowhere, status=1).stderr
    assert "choose shm, tcp, rdma or ucx" in lab.run("doctor", "udp", status=2).stderr


@pytest.mark.usefixtures("no_rdma_device")
def test_with_no_device_it_gives_the_remedy_and_the_locked_memory_limit(lab):
    rdma = lab.json("doctor", prefix=["prlimit", "--memlock=65536"])["transports"]["rdma"]
    assert "no RDMA device" in rdma["problem"] and "rdma link add" in rdma["problem"]
    assert rdma["findings"] == ["locked-memory limit: 64 KiB"]


@pytest.mark.usefixtures("no_rdma_device")
@pytest.mark.parametrize(
    "command",
    [
        ["info", "rdma://127.0.0.1:1/v"],
        ["target", "--listen", "rdma://127.0.0.1:0", "--insecure", "--volume", "v=ram:1MiB"],
    ],
    ids=["client", "target"],
)
def test_with_no_device_an_rdma_address_fails_with_the_reason(lab, command):
    assert "no RDMA device was found" in lab.run(*command, status=1).stderr
