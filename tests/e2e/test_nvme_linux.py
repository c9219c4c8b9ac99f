"""Linux 6.12 as the NVMe host. One boot of a guest runs the chosen files nvme_*_guest.py.

FARBLOCK_GUEST_TESTS chooses among their tests, as pytest's -k does.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import pytest
from fabric_lab import require_provider
from harness import BUILD, ROOT, Argument, Lab, require_program
from nvme_linux import HOST_ID, HOST_NQN

pytestmark = pytest.mark.guest

GUEST_SECONDS = 1500
FILES = {path.stem: path for path in sorted(Path(__file__).parent.glob("nvme_*_guest.py"))}

SCRIPT = f"""
modprobe -a nvme-tcp nvme-rdma ext4
mkdir -p /etc/nvme
echo {HOST_NQN} >/etc/nvme/hostnqn
echo {HOST_ID} >/etc/nvme/hostid
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 CI=1 PATH=$FARBLOCK_BUILD:$PATH
exec /usr/bin/python3 -m pytest -q --tb=short --durations=0 --durations-min=1 \\
    --junitxml=results.xml "$@"
"""


class Guest:
    """It starts its tests at once. Its working folder is the lab's."""

    def __init__(self, lab: Lab, files: list[Path], *flags: Argument) -> None:
        self.lab = lab
        tools = lab.run_program(ROOT / "scripts/get-nvme-tools", timeout=600).stdout.strip()
        self.process = lab.spawn_program(
            "sh", "-c", 'exec "$@" >guest.out', "sh",
            ROOT / "scripts/guest-run", "--timeout", GUEST_SECONDS, *flags, "--",
            "env", f"FARBLOCK_BUILD={BUILD}", f"FARBLOCK_NVME_TOOLS={tools}",
            "sh", "-ec", SCRIPT, "sh",
            "-k", os.environ.get("FARBLOCK_GUEST_TESTS", ""), *files,
            env={"GUEST_RUN_KERNEL": "linux-image-6.12-amd64"})

    def assert_passed(self, name: str) -> None:
        self.process.wait(GUEST_SECONDS + 60)
        print(self.lab.path("guest.out").read_text(errors="replace"), self.process.log())
        cases = [case for case in ElementTree.parse(self.lab.path("results.xml")).iter("testcase")
                 if case.attrib["classname"].endswith(name)]
        # A test that passed has no child element.
        assert cases and not [case.attrib["name"] for case in cases if len(case)]


@pytest.fixture(scope="module")
def guest(request: pytest.FixtureRequest) -> Iterator[Guest]:
    require_provider("rdma")
    for program in ("qemu-system-x86_64", "nvme", "fio"):
        require_program(program)
    tests = [item.name for item in request.session.items if item.path == request.path]
    with Lab() as lab:
        yield Guest(lab, [path for name, path in FILES.items() if any(name in t for t in tests)])


@pytest.mark.parametrize("name", FILES)
def test_in_the_guest(guest: Guest, name: str) -> None:
    guest.assert_passed(name)
