"""An NVMe host with a path through each of two targets that serve one Ceph image."""

import pytest
from ceph_rig import Image, cluster_fixture  # noqa: F401
from harness import Lab, Process
from nvme_host import HOST_NQN, OTHER_HOST_NQN, Closed, Controller, Host, nvme_address
from test_nvme_writers import MINE, NON_OPTIMIZED, OPTIMIZED, THEIRS, assert_protected, begin_write

pytestmark = pytest.mark.slow


def two_targets(lab: Lab, image: Image) -> list[Process]:
    return [image.target(lab, "--listen", "tcp://127.0.0.1:0", "--listen", "nvme+tcp://127.0.0.1:0")
            for _ in range(2)]


def connect(target: Process, nqn: str = HOST_NQN) -> Controller:
    return Host(nvme_address(target), nqn).connect()


def test_a_host_fails_over_from_a_stalled_target_and_back_from_a_killed_one(ceph, lab):
    image = ceph.image(size="1M")
    first, second = two_targets(lab, image)
    active, standby = connect(first), connect(second)
    # Linux joins two paths only if their serial number, model and identifiers are equal.
    assert (active.subsystem, active.identity[4:64]) == (standby.subsystem, standby.identity[4:64])
    assert active.identify(3, 1) == standby.identify(3, 1)
    assert (active.ana_state(), standby.ana_state()) == (OPTIMIZED, NON_OPTIMIZED)
    active.write(0, MINE)
    assert standby.read(0, 512) == MINE
    assert_protected(connect(second, OTHER_HOST_NQN), MINE)

    request = begin_write(active, THEIRS)
    first.pause()
    standby.fail_over(0, MINE)
    assert standby.ana_state() == OPTIMIZED
    active.io.handle(request)  # The old target finds this write complete when it goes on.
    first.resume()
    active.wait_until_fenced()
    first.wait_for_log("reopened volume v")
    back = connect(first)
    assert (back.ana_state(), back.read(0, 512)) == (NON_OPTIMIZED, MINE)

    second.kill()
    back.fail_over(512, THEIRS)
    back.flush()
    back.shut_down()
    assert image.export()[:1024] == MINE + THEIRS and not image.lock_owners()


def test_a_host_that_was_forced_out_stays_out_on_both_targets(ceph, lab):
    image = ceph.image(size="1M")
    first, second = two_targets(lab, image)
    active, standby = connect(first), connect(second)
    lab.path("theirs").write_bytes(THEIRS)
    assert HOST_NQN in lab.run("copy", "theirs", second.address, status=1).stderr
    lab.run("copy", "--force", "theirs", first.address)
    active.wait_until_fenced()
    with pytest.raises(Closed):
        standby.write(0, MINE)
    paths = [connect(target) for target in (first, second)]
    for path in paths:
        assert_protected(path, THEIRS)
    for path in paths:
        path.shut_down()
    connect(second).write(0, MINE)
