"""Volumes on NFS. The host may have no NFS, so the tests of nfs_guest.py run in a guest."""

import pytest
from harness import BUILD, ROOT, Lab, require_program

pytestmark = pytest.mark.guest

GUEST_SECONDS = 900


def test_volumes_on_nfs(lab: Lab) -> None:
    require_program("qemu-system-x86_64")
    require_program("rpc.nfsd")
    lab.run_program(
        ROOT / "scripts/guest-run", "--timeout", GUEST_SECONDS, "--",
        "env", f"FARBLOCK_BUILD={BUILD}", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", "CI=1",
        "/usr/bin/python3", "-m", "pytest", "-q", "--durations=5", ROOT / "tests/e2e/nfs_guest.py",
        stdout=None, timeout=GUEST_SECONDS + 60)
