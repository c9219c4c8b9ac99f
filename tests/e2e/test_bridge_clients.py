"""The bridge under real clients: libblkio's tools, and farblock's own."""

import json
import signal
import subprocess
import time
from pathlib import Path

import pytest
from bridge_rig import IMAGE_BYTES, Rig
from harness import ROOT, Lab, skip_required

DRIVER = "virtio-blk-vhost-user"


@pytest.fixture(scope="module")
def blkio() -> Path:
    """The folder of libblkio's tools."""
    done = subprocess.run([ROOT / "scripts/get-libblkio"], capture_output=True, text=True)
    if done.returncode != 0:
        skip_required(f"scripts/get-libblkio failed: {done.stderr}")
    return Path(done.stdout.strip()) / "bin"


def test_blkio_info_describes_the_volume(lab: Lab, blkio: Path) -> None:
    Rig(lab, options=",block-size=4096")
    names = ("capacity", "request-alignment", "max-queues", "flush-needed")
    done = lab.run_program(blkio / "blkio-info", DRIVER, "path=v.sock", *names)
    shown = [line.split()[-1] for line in done.stdout.splitlines()]
    assert shown == [str(IMAGE_BYTES), "4096", "256", "true"]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_blkio_copy_and_bench_work(lab: Lab, blkio: Path, transport: str) -> None:
    rig = Rig(lab, transport=transport)
    for pattern in ("randwrite", "randread"):
        lab.run_program(
            *(blkio / "blkio-bench", f"--readwrite={pattern}", "--runtime=1", "--iodepth=32"),
            *("--num-threads=2", DRIVER, "path=v.sock"),
        )
    assert rig.image.read_bytes() != rig.content
    source = lab.random_file("source", IMAGE_BYTES, seed=2)
    lab.path("back").write_bytes(bytes(IMAGE_BYTES))
    copy = blkio / "blkio-copy"
    lab.run_program(copy, "--input-file=source", f"--output-blkio={DRIVER}", "path=v.sock")
    lab.run_program(copy, f"--input-blkio={DRIVER}", "path=v.sock", "--output-file=back")
    assert rig.image.read_bytes() == lab.path("back").read_bytes() == source.read_bytes()
    assert "failed" not in rig.bridge.log()


def test_libblkio_writes_and_reads_a_local_disk(lab: Lab, blkio: Path) -> None:
    bridge = lab.bridge("--disk", f"v.sock=file:image,size={IMAGE_BYTES}")
    source = lab.random_file("source", IMAGE_BYTES)
    lab.path("back").write_bytes(bytes(IMAGE_BYTES))
    copy = blkio / "blkio-copy"
    lab.run_program(copy, "--input-file=source", f"--output-blkio={DRIVER}", "path=v.sock")
    lab.run_program(copy, f"--input-blkio={DRIVER}", "path=v.sock", "--output-file=back")
    assert lab.path("image").read_bytes() == lab.path("back").read_bytes() == source.read_bytes()
    assert "failed" not in bridge.log()


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_verified_io_lives_through_restarts_of_the_bridge(lab: Lab, transport: str) -> None:
    rig = Rig(lab, transport=transport)
    bench = lab.spawn(
        *("bench", "vhost:v.sock", "--pattern", "randrw", "--verify", "--overwrite", "--json"),
        *("--depth", 64, "--queues", 2, "--seconds", 4),
    )
    rig.bridge.wait_for_log("has attached")
    time.sleep(0.5)
    restarts = 0
    while bench.running():
        rig.bridge.stop(signal.SIGKILL if restarts % 2 == 0 else signal.SIGTERM)
        rig.start_bridge()
        restarts += 1
        time.sleep(0.2)
    assert (json.loads(bench.output())["errors"], bench.wait()) == (0, 0)
    assert "waiting for it" in bench.log()
