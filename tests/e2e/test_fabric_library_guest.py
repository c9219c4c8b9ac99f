"""Sessions, pools, properties, examples, perf and persistence on RDMA, in one boot of a guest."""

import pytest
from fabric_lab import require_provider
from harness import BUILD, MIB, ROOT, Lab, require_program

# /var/tmp becomes ext4 on a disk, and /mnt ext4 with DAX on RAM that poses as persistent memory.
SCRIPT = """
set -e
modprobe -a ext4 nd_e820 nd_pmem
mkfs.ext4 -q -b 4096 /dev/pmem0
mount -o dax /dev/pmem0 /mnt
mount /dev/vda /var/tmp
export FARBLOCK_BUILD=$1 TMPDIR=/var/tmp PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 CI=1
FARBLOCK_TEST_LISTEN=rdma://$GUEST_RDMA_ADDR:0 FARBLOCK_TEST_SCALE=0.05 \
    "$1/fabric_library_test" --gtest_brief=1
cd "$2"
/usr/bin/python3 -m pytest -q --assert=plain --durations=3 -k 'rdma or dax' \
    test_fabric_examples.py test_perf.py fabric_library_guest.py
"""


@pytest.mark.guest
def test_the_library_on_rdma(lab: Lab) -> None:
    require_provider("rdma")
    require_program("qemu-system-x86_64")
    with lab.path("disk.img").open("wb") as disk:
        disk.truncate(16 * MIB)
    lab.run_program(require_program("mkfs.ext4"), "-q", "-b", 4096, "disk.img")
    options = ["--kernel-arg", "memmap=32M!1G"]
    options += ["--qemu-arg", "-drive", "--qemu-arg", "file=disk.img,format=raw,if=virtio"]
    command = ["sh", "-c", SCRIPT, "sh", str(BUILD), str(ROOT / "tests/e2e")]
    done = lab.run_program(
        ROOT / "scripts/guest-run", *options, "--", *command, status=None, timeout=900
    )
    print(done.stdout, done.stderr)
    assert done.returncode == 0
