"""Linux fails over between two targets on one Ceph image.

Runs only in the guest of test_nvme_linux.py, which runs the targets outside it.
"""

from pathlib import Path

from harness import PATIENCE, eventually
from nvme_linux import linux_fixture  # noqa: F401
from nvme_linux import OUTSIDE


def ask_outside(step):
    Path(f"{step}.asked").touch()
    assert eventually(Path(f"{step}.done").exists, 4 * PATIENCE), f"{step} was not done"


def test_writes_outlive_a_killed_target_and_a_paused_one(lab, linux):
    lab.run_program("sh", "-ec", "modprobe virtio_net; ip address add 10.0.2.15/24 dev eth0; "
                    "ip link set eth0 up")
    ask_outside("start")
    first = linux.connect(f"nvme+tcp://{OUTSIDE[0]}")
    first.await_ana_state("optimized")
    second = linux.connect(f"nvme+tcp://{OUTSIDE[1]}")
    assert second.nqn == first.nqn
    second.await_ana_state("non-optimized")
    writer = linux.start_writer(first.disk())

    ask_outside("kill-first")
    second.await_ana_state("optimized")
    writer.await_progress()
    ask_outside("restart-first")
    first.await_state("live")
    first.await_ana_state("non-optimized")
    writer.await_progress()

    # Only a timeout shows that a target has paused. The default is 30 s.
    (timeout,) = second.sysfs.glob("nvme*c*n*/queue/io_timeout")
    timeout.write_text("4000")
    writer.await_progress()
    ask_outside("pause-second")
    first.await_ana_state("optimized")
    writer.await_progress()
    # The writes that it still holds are stale now. The writer would notice if one landed.
    ask_outside("resume-second")
    writer.finish()
    Path("written.img").write_bytes(writer.expected)
    assert "I/O error" not in linux.log()
