"""ucx:// on soft-RoCE in a guest, where UCX really puts and gets."""

import pytest
from harness import BUILD, ROOT, Lab, require_program, skip_required

# UCX's default queues take the emulated processor a third of a second for each worker.
PRELUDE = """
set -eu
PATH=$1:$PATH
export UCX_IB_RX_QUEUE_LEN=128 UCX_IB_RX_BUFS_GROW=128 UCX_IB_TX_BUFS_GROW=64
export UCX_UD_VERBS_ETH_DGID_CHECK=n
"""

SUITES = """
export UCX_TLS=rc CI=1
ucx_test --gtest_brief=1
FARBLOCK_TEST_LISTEN=ucx://$GUEST_RDMA_ADDR:0 FARBLOCK_TEST_SCALE=0.002 \
    conformance_test --gtest_brief=1
"""


def run_in_guest(lab: Lab, script: str) -> None:
    if not (BUILD / "libfarblock-ucx.so").exists():
        skip_required("the ucx plug-in was not built")
    require_program("qemu-system-x86_64")
    command = ["--", "sh", "-c", PRELUDE + script, "sh", str(BUILD)]
    done = lab.run_program(ROOT / "scripts/guest-run", *command, status=None, timeout=900)
    print(done.stdout, done.stderr)
    assert done.returncode == 0


@pytest.mark.guest
def test_the_conformance_suite_and_the_providers_own(lab: Lab) -> None:
    run_in_guest(lab, SUITES)
