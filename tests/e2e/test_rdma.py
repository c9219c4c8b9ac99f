"""rdma:// and ucx:// on soft-RoCE. One boot of a guest runs the scripts of all chosen tests."""

import json
import re
import shlex
from collections.abc import Iterator

import pytest
from fabric_lab import require_provider
from harness import BUILD, MIB, ROOT, Lab, require_program

pytestmark = pytest.mark.guest

SCRIPT_SECONDS = 900

PRELUDE = f"""
export FARBLOCK_BUILD={shlex.quote(str(BUILD))} PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 CI=1
export PATH=$FARBLOCK_BUILD:$PATH
# UCX's default queues take the emulated processor a third of a second for each worker.
export UCX_IB_RX_QUEUE_LEN=128 UCX_IB_RX_BUFS_GROW=128 UCX_IB_TX_BUFS_GROW=64
export UCX_UD_VERBS_ETH_DGID_CHECK=n XDG_RUNTIME_DIR=/dev/shm XDG_STATE_HOME=/dev/shm
pytest() {{
    cd {shlex.quote(str(ROOT / "tests/e2e"))}
    /usr/bin/python3 -m pytest -q --durations=5 "$@"
}}
"""

VERBS_SUITES = """
export FARBLOCK_TEST_LISTEN=rdma://$GUEST_RDMA_ADDR:0 FARBLOCK_TEST_SCALE=0.01
conformance_test --gtest_brief=1
verbs_device_test --gtest_brief=1
# Credits must have kept every sender from finding its receiver not ready.
grep -Hx 0 /sys/class/infiniband/$GUEST_RDMA_DEV/ports/1/hw_counters/send_rnr_err
"""

# A card that leaves remote access on, so that each keyed connection is proved on an isolated one.
OPEN_CARD = """
export LD_PRELOAD=$FARBLOCK_BUILD/libverbs_card_shim.so FARBLOCK_TEST_CARD=open-access
"""

# A peer whose card has no atomics contends with one whose card has. The owner's card does them all.
MIXED_CARDS = """
LD_PRELOAD=$FARBLOCK_BUILD/libverbs_card_shim.so FARBLOCK_TEST_CARD=plain-peers \\
    FARBLOCK_TEST_CALLS=/dev/shm/mixed conformance_test --gtest_filter='AtomicProcesses.*'
grep -q loopback /dev/shm/mixed
"""

# /run/disk is ext4 on a disk, and /run/dax ext4 with DAX on RAM that poses as persistent memory.
LIBRARY = """
modprobe -a ext4 nd_e820 nd_pmem
mkfs.ext4 -q -b 4096 /dev/pmem0
mkdir /run/dax /run/disk
mount -o dax /dev/pmem0 /run/dax
mount /dev/vda /run/disk
trap 'umount /run/dax /run/disk' EXIT
export TMPDIR=/run/disk FARBLOCK_DISK_FOLDER=/run/disk
FARBLOCK_TEST_LISTEN=rdma://$GUEST_RDMA_ADDR:0 FARBLOCK_TEST_SCALE=0.05 \\
    "$FARBLOCK_BUILD/fabric_library_test" --gtest_brief=1  # A death test needs its path.
pytest --assert=plain -k 'rdma or dax' test_fabric_examples.py test_perf.py fabric_library_guest.py
"""

UCX_PROGRAMS = """
export TMPDIR=/dev/shm  # For the snapshot that `copy` reads; 9p cannot hold one.
daemon() {
    name=$1
    shift
    mkfifo "/dev/shm/$name"
    "$@" --cpu 0 >"/dev/shm/$name" 2>"$name.log" &
    read -r _ address <"/dev/shm/$name"
}
verify() {
    farblock bench "$1" --verify --overwrite --pattern randrw --io-size 32KiB --depth 8 \
        --operations 100 --seconds 60 --json
}
target="farblock target --listen ucx://$GUEST_RDMA_ADDR:0 --insecure --volume v=ram:2MiB"

daemon target env UCX_SOCKADDR_TLS_PRIORITY=rdmacm UCX_TLS=rc $target
direct=$address served=$!
ss -Hltn >listeners.txt
daemon bridge farblock bridge --storage-server "$direct" --vhost /dev/shm/v.sock
verify "$address" >bridged.json
farblock copy in.img "$address"
kill $!
wait $!
# Root, as here, is not held to the limit.
prlimit --memlock=65536 farblock copy "$direct" out.img
verify "$direct" >direct.json

limited() {
    mebibytes=$1
    shift
    status=0
    timeout 60 prlimit --memlock=$((mebibytes << 20)) setpriv --bounding-set=-ipc_lock "$@" \
        >>limited.log 2>&1 || status=$?
    echo $status >>statuses.txt
}
limited 8 farblock info "$direct"
limited 9 farblock doctor ucx
limited 128 $target --cpu 0
limited 256 farblock info "$direct"
limited 1 env UCX_TLS=tcp farblock doctor ucx
kill $served
wait $served
"""

UCX_SUITES = """
export UCX_TLS=rc
ucx_test --gtest_brief=1
FARBLOCK_TEST_LISTEN=ucx://$GUEST_RDMA_ADDR:0 FARBLOCK_TEST_SCALE=0.002 \
    conformance_test --gtest_brief=1
"""

# In this order: the last one adds devices.
SCRIPTS = {
    "verbs_own_receives": "export FARBLOCK_TEST_SRQ=0" + VERBS_SUITES + MIXED_CARDS,
    "verbs_shared_receives": OPEN_CARD + "export FARBLOCK_TEST_SRQ=1 FARBLOCK_TEST_KEY=1"
    + VERBS_SUITES,
    "library": LIBRARY,
    "ucx_programs": UCX_PROGRAMS,
    "ucx_suites": UCX_SUITES,
    # From the end of rdma_guest.py on, tests bring their own devices and leave the first alone.
    "commands": "pytest pages_guest.py loopback_guest.py rdma_memory_guest.py rdma_cards_guest.py "
    "rdma_guest.py rdma_faults_guest.py rdma_bond_guest.py",
}


@pytest.fixture(scope="module")
def guest(request: pytest.FixtureRequest) -> Iterator[Lab]:
    """The folder in which each script has left NAME.out and NAME.status."""
    require_provider("rdma")
    require_provider("ucx")
    require_program("qemu-system-x86_64")
    tests = [item.name for item in request.session.items if item.path == request.path]
    names = [name for name in SCRIPTS if any(name in test for test in tests)]
    with Lab() as lab:
        lab.random_file("in.img", 2 * MIB)
        lab.run_program(require_program("mkfs.ext4"), "-q", "-b", 4096, "disk.img", "16M")
        for name in names:
            lab.path(f"{name}.sh").write_text(PRELUDE + SCRIPTS[name])
        each = f"""for name; do
            timeout {SCRIPT_SECONDS} sh -eu $name.sh >$name.out 2>&1
            echo $? >$name.status
            echo "$name ended at $(cut -d' ' -f1 /proc/uptime) s"
        done"""
        seconds = 2 * SCRIPT_SECONDS
        done = lab.run_program(
            ROOT / "scripts/guest-run", "--timeout", seconds, "--kernel-arg", "memmap=32M!1G",
            "--qemu-arg", "-drive", "--qemu-arg", "file=disk.img,format=raw,if=virtio",
            "--", "sh", "-c", each, "sh", *names, status=None, timeout=seconds + 60)
        print(done.stdout, done.stderr)
        yield lab


def assert_passed(guest: Lab, name: str) -> None:
    print(guest.path(f"{name}.out").read_text(errors="replace"))
    assert guest.path(f"{name}.status").read_text() == "0\n"


@pytest.mark.parametrize("name", [name for name in SCRIPTS if name != "ucx_programs"])
def test_in_the_guest(guest: Lab, name: str) -> None:
    assert_passed(guest, name)


def test_ucx_programs_really_put_and_get_and_name_a_low_memory_limit(guest: Lab) -> None:
    print(*(log.read_text() for log in guest.folder.glob("*.log")))
    assert_passed(guest, "ucx_programs")
    image = guest.path("in.img").read_bytes()
    assert guest.path("out.img").read_bytes() == image
    for name in ("direct.json", "bridged.json"):
        result = json.loads(guest.path(name).read_text())
        assert result["errors"] == 0 and result["verify"]["checked_bytes"] > 0
    log = guest.path("target.log").read_text()
    assert re.search(r"writes=[1-9]\d+ reads=[1-9]\d+", log)
    # UCX would warn of a request that is left when its worker ends.
    warnings = re.findall(r"warning: ([^:\n]*)", log + guest.path("bridge.log").read_text())
    assert warnings == ["there is no key"]
    assert guest.path("listeners.txt").read_text() == ""

    assert guest.path("statuses.txt").read_text().split() == ["1", "1", "1", "0", "0"]
    remedy = r"locked-memory limit is (\d+) MiB.*`ulimit -l`"
    assert re.findall(remedy, guest.path("limited.log").read_text()) == ["8", "9", "128"]
