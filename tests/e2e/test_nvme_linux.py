"""Linux 6.12 as the NVMe host. One boot of a guest runs the chosen files nvme_*_guest.py.

FARBLOCK_GUEST_TESTS chooses among their tests, as pytest's -k does.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import pytest
from ceph_rig import cluster_fixture  # noqa: F401
from fabric_lab import require_provider
from harness import BUILD, ROOT, Lab, eventually, free_port, require_program
from nvme_linux import HOST_ID, HOST_NQN, OUTSIDE
from test_ceph_failover import HOLDS_WRITES

pytestmark = pytest.mark.guest

GUEST_SECONDS = 1500
FILES = {path.stem: path for path in sorted(Path(__file__).parent.glob("nvme_*_guest.py"))}
CEPH_FILE = "nvme_ceph_guest"

SCRIPT = f"""
modprobe -a nvme-tcp nvme-rdma ext4
mkdir -p /etc/nvme
echo {HOST_NQN} >/etc/nvme/hostnqn
echo {HOST_ID} >/etc/nvme/hostid
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PATH=$FARBLOCK_BUILD:$PATH
exec /usr/bin/python3 -m pytest -q --tb=short --durations=0 --durations-min=1 \\
    --junitxml=results.xml "$@"
"""


class Guest:
    """It starts its tests at once. Its working folder is the lab's."""

    def __init__(self, lab: Lab, files: list[Path]) -> None:
        self.lab = lab
        tools = lab.run_program(ROOT / "scripts/get-nvme-tools", timeout=600).stdout.strip()
        self.ports = [free_port() for _ in OUTSIDE]
        # With `restrict`, these forwards are all that the guest's network card reaches.
        network = "user,model=virtio-net-pci,restrict=on" + "".join(
            f",guestfwd=tcp:{address}-cmd:busybox nc 127.0.0.1 {port}"
            for address, port in zip(OUTSIDE, self.ports))
        self.process = lab.spawn_program(
            "sh", "-c", 'exec "$@" >guest.out', "sh",
            ROOT / "scripts/guest-run", "--timeout", GUEST_SECONDS,
            "--qemu-arg", "-nic", "--qemu-arg", network, "--",
            "env", f"FARBLOCK_BUILD={BUILD}", f"FARBLOCK_NVME_TOOLS={tools}",
            "sh", "-ec", SCRIPT, "sh",
            "-k", os.environ.get("FARBLOCK_GUEST_TESTS", ""), *files,
            env={"GUEST_RUN_KERNEL": "linux-image-6.12-amd64"})

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Waits until a test in the guest asks for this step, and tells it when that is done."""
        asked = self.lab.path(f"{name}.asked")
        eventually(lambda: asked.exists() or not self.process.running(), GUEST_SECONDS)
        assert asked.exists(), self.lab.path("guest.out").read_text(errors="replace")
        yield
        self.lab.path(f"{name}.done").touch()

    def assert_passed(self, name: str) -> None:
        self.process.wait(GUEST_SECONDS + 60)
        print(self.lab.path("guest.out").read_text(errors="replace"), self.process.log())
        cases = [case for case in ElementTree.parse(self.lab.path("results.xml")).iter("testcase")
                 if case.attrib["classname"].endswith(name)]
        # A test that has failed or was skipped has a child element.
        assert cases and not [case.attrib["name"] for case in cases if len(case)]


@pytest.fixture(scope="module")
def guest(request: pytest.FixtureRequest) -> Iterator[Guest]:
    require_provider("rdma")
    for program in ("qemu-system-x86_64", "nvme", "fio"):
        require_program(program)
    tests = [item.name for item in request.session.items if item.path == request.path]
    with Lab() as lab:
        yield Guest(lab, [path for name, path in FILES.items() if any(name in t for t in tests)])


@pytest.mark.parametrize("name", [CEPH_FILE])
def test_failover_between_two_targets_on_ceph(guest: Guest, ceph, lab, name: str) -> None:
    """Ceph and the targets run out here, where they are not emulated."""
    image = ceph.image(size="1M")

    def start(index):
        listener = f"nvme+tcp://127.0.0.1:{guest.ports[index]}"
        return image.target(lab, "--listen", listener, ceph_args=HOLDS_WRITES)

    with guest.step("start"):
        first, second = start(0), start(1)
    with guest.step("kill-first"):
        (owner,) = image.lock_owners()
        first.kill()
    with guest.step("restart-first"):
        assert owner in ceph.blocklist()
        start(0)
    with guest.step("pause-second"):
        second.pause()
    with guest.step("resume-second"):
        second.resume()
        second.wait_for_log("reopened volume v")
    guest.assert_passed(name)
    written = guest.lab.path("written.img").read_bytes()
    intact = image.export()[: len(written)] == written
    assert intact


@pytest.mark.parametrize("name", [name for name in FILES if name != CEPH_FILE])
def test_in_the_guest(guest: Guest, name: str) -> None:
    guest.assert_passed(name)
