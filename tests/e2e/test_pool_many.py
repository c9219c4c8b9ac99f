"""A pool with very many volumes. bench/cases/pool.py has the times."""

from collections.abc import Iterator

import pytest
from folder_rig import FolderTarget
from harness import MIB, Lab
from nvme_host import Host, nvme_address
from raw_initiator import QUERY, Connection

COUNT = 10_000


@pytest.fixture
def lab() -> Iterator[Lab]:
    with Lab("/dev/shm") as made:
        yield made


def test_10_000_volumes_are_listed_and_discovered_and_cost_no_descriptor(lab):
    lab.path("pool").mkdir()
    names = [f"v{index:05}" for index in range(COUNT)]
    for name in names:
        with lab.path(f"pool/{name}").open("wb") as file:
            file.truncate(MIB)
    pool = FolderTarget(lab, "--listen", "tcp://127.0.0.1:0", "--listen", "nvme+tcp://127.0.0.1:0")
    volumes = pool.volumes()
    assert list(volumes) == names
    address = nvme_address(pool.process)
    discovered = {volume["nvme"]["nqn"] for volume in lab.json("list", address)["volumes"]}
    assert discovered == {volume["nvme"]["nqn"] for volume in volumes.values()}
    assert len(discovered) == COUNT and not pool.open_files()
    assert len(pool.process.log().splitlines()) < 20
    assert Host(address).connect(volumes[names[-1]]["nvme"]["nqn"]).size_bytes == MIB

    # More than may be idle at once, so that some are closed again.
    client = Connection(pool.process, 1)
    for name in names[:100]:
        assert client.step(QUERY, text=name.encode()).endswith(name.encode())
    assert len(pool.process.log().splitlines()) < 20
    assert pool.process.stop() == 0
