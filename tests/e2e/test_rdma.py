"""The verbs provider on soft-RoCE. Each test boots a guest, and checks many things in it."""

import pytest
from fabric_lab import require_provider
from harness import BUILD, ROOT, Lab, require_program

pytestmark = pytest.mark.guest

FABRIC = """
set -e
export FARBLOCK_TEST_LISTEN=rdma://$GUEST_RDMA_ADDR:0 FARBLOCK_TEST_SCALE=0.01 CI=1
for suite in conformance verbs_device; do
    "$1/${suite}_test" --gtest_brief=1
done
# Credits must have kept every sender from finding its receiver not ready.
grep -Hx 0 /sys/class/infiniband/$GUEST_RDMA_DEV/ports/1/hw_counters/send_rnr_err
"""


def in_guest(lab: Lab, *command: object) -> None:
    require_provider("rdma")
    require_program("qemu-system-x86_64")
    words = [str(word) for word in command]
    done = lab.run_program(ROOT / "scripts/guest-run", "--", *words, status=None, timeout=900)
    print(done.stdout, done.stderr)
    assert done.returncode == 0


@pytest.mark.parametrize("shared", [0, 1], ids=["own_receives", "shared_receives"])
def test_the_fabric_conforms(lab: Lab, shared: int) -> None:
    in_guest(lab, "env", f"FARBLOCK_TEST_SRQ={shared}", "sh", "-c", FABRIC, "sh", BUILD)


def test_client_bridge_and_target(lab: Lab) -> None:
    variables = [f"FARBLOCK_BUILD={BUILD}", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", "CI=1"]
    checks = ROOT / "tests/e2e/rdma_guest.py"
    in_guest(lab, "env", *variables, "/usr/bin/python3", "-m", "pytest", "-q", checks)
