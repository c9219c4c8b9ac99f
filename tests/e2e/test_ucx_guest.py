"""ucx:// on soft-RoCE in a guest, where UCX really puts and gets. One boot checks it all."""

import json
import re

import pytest
from harness import BUILD, MIB, ROOT, Lab, require_program, skip_required

# UCX's default queues take the emulated processor a third of a second for each worker.
PRELUDE = """
set -eu
PATH=$1:$PATH
export UCX_IB_RX_QUEUE_LEN=128 UCX_IB_RX_BUFS_GROW=128 UCX_IB_TX_BUFS_GROW=64
export UCX_UD_VERBS_ETH_DGID_CHECK=n XDG_RUNTIME_DIR=/dev/shm XDG_STATE_HOME=/dev/shm
"""

PROGRAMS = """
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
    print(done.stdout, done.stderr, *(log.read_text() for log in lab.folder.glob("*.log")))
    assert done.returncode == 0


@pytest.mark.guest
def test_the_programs_the_conformance_suite_and_the_providers_own(lab: Lab) -> None:
    image = lab.random_file("in.img", 2 * MIB).read_bytes()
    run_in_guest(lab, PROGRAMS + SUITES)

    assert lab.path("out.img").read_bytes() == image
    for name in ("direct.json", "bridged.json"):
        result = json.loads(lab.path(name).read_text())
        assert result["errors"] == 0 and result["verify"]["checked_bytes"] > 0
    log = lab.path("target.log").read_text()
    assert re.search(r"writes=[1-9]\d+ reads=[1-9]\d+", log)
    # UCX would warn of a request that is left when its worker ends.
    assert "warning" not in log + lab.path("bridge.log").read_text()
    assert lab.path("listeners.txt").read_text() == ""

    assert lab.path("statuses.txt").read_text().split() == ["1", "1", "1", "0", "0"]
    remedy = r"locked-memory limit is (\d+) MiB.*`ulimit -l`"
    assert re.findall(remedy, lab.path("limited.log").read_text()) == ["8", "9", "128"]
